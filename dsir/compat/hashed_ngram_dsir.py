"""The class that most scripts use: importance resampling on hashed n-grams."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.compat import fitting
from dsir.compat.base import DSIR
from dsir.compat.cache import Array
from dsir.compat.drawing import Mask
from dsir.compat.driver import is_stock, stock
from dsir.compat.examples import (
    Input,
    Load,
    Parse,
    default_load_dataset_fn,
    default_parse_example_fn,
    is_path,
)
from dsir.compat.fitting import Counted, Fit
from dsir.compat.hashing import Hashing, get_ngram_counts, hash_buckets, tokenizer_named
from dsir.compat.ngram_driver import NgramDriver
from dsir.errors import UsageError, plain_os_errors
from dsir.io.sources import PathLike
from dsir.options import number_up_to
from dsir.pipeline.sample import REFERENCE_NGRAMS_PER_BUCKET
from dsir.scorers.dsir import log_ratio, shares_of
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats, Integers

__all__ = ["HashedNgramDSIR", "get_ngram_counts", "hash_buckets"]


@stock
class HashedNgramDSIR(DSIR):
    """An example's log-weight is the sum of `log_diff` over the buckets of its n-grams."""

    _dsir_driver = NgramDriver
    _dsir_fit: Fit | SelectionModel | None = None  # what `save` makes its model of
    target_laplace_smoothing = 0.0

    def __init__(
        self,
        raw_datasets: Sequence[Any],
        target_datasets: Sequence[Any],
        cache_dir: PathLike,
        raw_load_dataset_fn: Load = default_load_dataset_fn,
        raw_parse_example_fn: Parse | None = default_parse_example_fn,
        target_load_dataset_fn: Load = default_load_dataset_fn,
        target_parse_example_fn: Parse | None = default_parse_example_fn,
        num_proc: int | None = None,
        ngrams: int = 2,
        num_buckets: int = 10_000,
        tokenizer: str = "wordpunct",
        min_example_length: int = 100,
        separate_targets: bool = False,
        target_proportions: Sequence[float] | Floats | None = None,
        *,
        target_laplace_smoothing: float = 0.0,
    ) -> None:
        """`target_laplace_smoothing` is added to each of the target's counts."""
        hashing = Hashing.of(ngrams, num_buckets, tokenizer_named(tokenizer))
        self.ngrams, self.num_buckets, self.tokenizer = hashing.ngrams, hashing.buckets, hashing.tokenizer
        if not isinstance(min_example_length, int | float | np.number):
            raise UsageError(f"min_example_length must be a number, not {min_example_length!r}.")
        self.min_example_length = min_example_length
        self.target_laplace_smoothing = number_up_to("target_laplace_smoothing", target_laplace_smoothing)
        self.raw_probs: Floats | None = None
        self.target_probs: Floats | None = None
        self.log_diff: Floats | None = None
        raw, target = (
            (raw_load_dataset_fn, raw_parse_example_fn),
            (target_load_dataset_fn, target_parse_example_fn),
        )
        super().__init__(
            raw_datasets,
            target_datasets,
            cache_dir,
            *raw,
            *target,
            num_proc,
            separate_targets,
            target_proportions,
        )

    def featurizer(self, text: str) -> Array:
        """The count of each bucket."""
        return get_ngram_counts(text, self.ngrams, self.num_buckets, tokenizer=self.tokenizer)

    def importance_estimator(self, features: Array) -> float | Array:
        weight: float | Array = NgramDriver(self).log_diff @ features
        return weight

    def get_perexample_metadata(self, ex: Any, features: Array) -> Any:
        """The example's length in tokens."""
        return NgramDriver(self).hashing.length(features.sum())

    def perexample_metadata_filter(self, concat_metadata: Array) -> Mask:
        return concat_metadata >= self.min_example_length

    @plain_os_errors()
    def fit_importance_estimator(self, num_tokens_to_fit: str | float | None = "auto") -> None:
        """Count the targets, and about so many raw n-grams: "all", or by default 100,000 for each bucket."""
        most, separate = _limit(num_tokens_to_fit, self.num_buckets), self.separate_targets
        proportions, names = self.target_proportions, self.target_datasets
        if separate and proportions is not None and len(proportions) != len(names):
            raise UsageError(f"target_proportions must have one number for each of the {len(names)} targets.")
        raw = NgramDriver(self).raw()
        inputs = Input.each(names, "target", self.target_load_dataset_fn, self.target_parse_example_fn)
        targets = [_count(self, [its], most) for its in inputs] if separate else [_count(self, inputs, None)]
        pool, counts = _count(self, raw, most), np.array([its.counts for its in targets])
        if separate and proportions is None:
            self.target_proportions = shares_of(counts.sum(axis=1))
        smoothed = (counts if separate else counts[0]) + self.target_laplace_smoothing
        self.raw_probs, self.target_probs = shares_of(pool.counts), shares_of(smoothed)
        self.log_diff = log_ratio(smoothed, pool.counts)
        self._dsir_fit = Fit(pool, targets) if is_stock(self._fit_bow) else None

    def _fit_bow(
        self,
        paths: Sequence[Any],
        num_tokens_to_fit: int | None = None,
        load_dataset_fn: Load = default_load_dataset_fn,
        parse_example_fn: Parse | None = default_parse_example_fn,
    ) -> Integers:
        """Some datasets' counts, for a subclass that changes the fit."""
        role = "raw" if _keys(paths) == _keys(self.raw_datasets) else "target"
        inputs = Input.each(paths, role, load_dataset_fn, parse_example_fn)
        return fitting.count(inputs, NgramDriver(self).hashing, num_tokens_to_fit, self.num_proc).counts


def _keys(datasets: Sequence[Any]) -> list[Any]:
    """Arrays and DataFrames do not answer == with a truth value."""
    return [its if is_path(its) else id(its) for its in datasets]


def _limit(given: str | float | None, buckets: int) -> int | None:
    if given == "auto":
        return REFERENCE_NGRAMS_PER_BUCKET * buckets
    return None if given in ("all", None, math.inf) else int(number_up_to("num_tokens_to_fit", given))


def _count(script: HashedNgramDSIR, inputs: Sequence[Input], most: int | None) -> Counted:
    if is_stock(script._fit_bow):
        return fitting.count(inputs, NgramDriver(script).hashing, most, script.num_proc)
    names, its = [its.given for its in inputs], inputs[0]
    counts = script._fit_bow(
        names, num_tokens_to_fit=most, load_dataset_fn=its.load, parse_example_fn=its.parse
    )
    return Counted(its.name, np.asarray(counts))
