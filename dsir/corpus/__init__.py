"""Paths to shards to batches of text, and rows back to files. Knows nothing of n-grams."""
