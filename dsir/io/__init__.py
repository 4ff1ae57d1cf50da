"""From paths to files, shards and batches of text, and from rows back to files. Knows nothing of n-grams."""
