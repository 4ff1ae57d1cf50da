"""The stages of a selection, from sampling the pool to writing the report."""
