"""Domain weights: the proxies, the loop that trains them, clusters, caps, and the trainers' formats."""
