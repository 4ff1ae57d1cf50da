"""Object stores, through fsspec."""
