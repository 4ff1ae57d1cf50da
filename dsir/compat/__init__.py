"""The classes and functions of the `data-selection` package, version 1.0.3, on dsir's pipeline."""

from dsir.compat.base import DSIR
from dsir.compat.examples import default_load_dataset_fn, default_parse_example_fn
from dsir.compat.hashed_ngram_dsir import HashedNgramDSIR
from dsir.compat.hashing import get_ngram_counts, hash_buckets

__all__ = [
    "DSIR",
    "HashedNgramDSIR",
    "default_load_dataset_fn",
    "default_parse_example_fn",
    "get_ngram_counts",
    "hash_buckets",
]
