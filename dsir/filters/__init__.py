"""Filters: each is one reason to drop a document."""
