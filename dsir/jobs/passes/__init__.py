"""The passes over a pool. Each maps a task over shards and merges the results."""
