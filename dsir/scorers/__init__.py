"""Scorers: each gives every document a score."""
