"""Batches of text to n-gram buckets, counts and table sums."""
