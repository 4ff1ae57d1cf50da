"""From batches of text to tokens and hashed n-grams: the kernels, and their twin in plain Python."""
