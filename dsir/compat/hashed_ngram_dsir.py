"""The class that most scripts use: importance resampling on hashed n-grams."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.compat.base import DSIR
from dsir.compat.cache import Array
from dsir.compat.drawing import Mask
from dsir.compat.driver import is_builtin, register_builtin
from dsir.compat.examples import (
    InputDataset,
    LoadFn,
    ParseFn,
    default_load_dataset_fn,
    default_parse_example_fn,
    is_path,
)
from dsir.compat.fitting import DatasetCounts, FittedCounts, count_ngrams
from dsir.compat.hashing import TOKENIZERS, Hashing, get_ngram_counts, hash_buckets
from dsir.compat.ngram_driver import NgramDriver
from dsir.errors import UsageError, plain_os_errors
from dsir.io.sources import PathLike
from dsir.options import number_up_to
from dsir.pipeline.sample import REFERENCE_NGRAMS_PER_BUCKET
from dsir.scorers.dsir import log_ratio, shares_of
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats, Integers

__all__ = ["HashedNgramDSIR", "get_ngram_counts", "hash_buckets"]


@register_builtin
class HashedNgramDSIR(DSIR):
    """An example's log-weight is the sum of `log_diff` over the buckets of its n-grams.

    The arguments that are not listed here are those of `DSIR`.

    Args:
        ngrams: The greatest length of an n-gram, in tokens.
        num_buckets: The number of buckets that n-grams are hashed into.
        tokenizer: "wordpunct", or "word_tokenize", which needs nltk.
        min_example_length: Examples with fewer tokens are never selected.
        target_laplace_smoothing: A pseudo-count that is added to each of the target's buckets.
    """

    _dsir_driver = NgramDriver
    _dsir_fit: FittedCounts | SelectionModel | None = None  # what `save` makes its model from
    target_laplace_smoothing = 0.0

    def __init__(
        self,
        raw_datasets: Sequence[Any],
        target_datasets: Sequence[Any],
        cache_dir: PathLike,
        raw_load_dataset_fn: LoadFn = default_load_dataset_fn,
        raw_parse_example_fn: ParseFn | None = default_parse_example_fn,
        target_load_dataset_fn: LoadFn = default_load_dataset_fn,
        target_parse_example_fn: ParseFn | None = default_parse_example_fn,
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
        if tokenizer not in TOKENIZERS:
            raise UsageError(f"tokenizer must be {' or '.join(TOKENIZERS)}, not {tokenizer!r}.")
        hashing = Hashing.checked(ngrams, num_buckets, TOKENIZERS[tokenizer])
        if not isinstance(min_example_length, int | float | np.number):
            raise UsageError(f"min_example_length must be a number, not {min_example_length!r}.")
        self.ngrams = hashing.ngrams
        self.num_buckets = hashing.buckets
        self.tokenizer = hashing.tokenizer
        self.min_example_length = min_example_length
        self.target_laplace_smoothing = number_up_to("target_laplace_smoothing", target_laplace_smoothing)
        self.raw_probs: Floats | None = None
        self.target_probs: Floats | None = None
        self.log_diff: Floats | None = None
        super().__init__(
            raw_datasets,
            target_datasets,
            cache_dir,
            raw_load_dataset_fn,
            raw_parse_example_fn,
            target_load_dataset_fn,
            target_parse_example_fn,
            num_proc,
            separate_targets,
            target_proportions,
        )

    def featurizer(self, text: str) -> Array:
        """Return how many of the n-grams of `text` fall in each bucket."""
        return get_ngram_counts(text, self.ngrams, self.num_buckets, tokenizer=self.tokenizer)

    def importance_estimator(self, features: Array) -> float | Array:
        """Return `log_diff @ features`: the log-weight, or with `separate_targets` one for each target."""
        weight: float | Array = NgramDriver(self).log_diff @ features
        return weight

    def get_perexample_metadata(self, ex: Any, features: Array) -> Any:
        """Return the length in tokens of the example `ex`, which is worked out from its `features`."""
        return NgramDriver(self).hashing.token_count(features.sum())

    def perexample_metadata_filter(self, concat_metadata: Array) -> Mask:
        """Return which of the lengths in `concat_metadata` reach `min_example_length`."""
        return concat_metadata >= self.min_example_length

    @plain_os_errors()
    def fit_importance_estimator(self, num_tokens_to_fit: str | float | None = "auto") -> None:
        """Count the n-grams of the targets and the raw data, for `target_probs`, `raw_probs` and `log_diff`.

        Args:
            num_tokens_to_fit: About how many n-grams to count of the raw data, and of each separate target:
                a number, "all", or "auto" for 100,000 for each bucket.
        """
        max_ngrams = _max_ngrams(num_tokens_to_fit, self.num_buckets)
        sources = self.target_datasets
        proportions = self.target_proportions
        if self.separate_targets and proportions is not None and len(proportions) != len(sources):
            raise UsageError(
                f"target_proportions must have one number for each of the {len(sources)} targets."
            )
        raw = NgramDriver(self).raw_datasets()
        datasets = InputDataset.list_of(
            sources, "target", self.target_load_dataset_fn, self.target_parse_example_fn
        )
        if self.separate_targets:
            targets = [_count(self, [dataset], max_ngrams) for dataset in datasets]
        else:
            targets = [_count(self, datasets, None)]
        pool = _count(self, raw, max_ngrams)

        counts = np.array([target.counts for target in targets])
        if self.separate_targets and proportions is None:
            self.target_proportions = shares_of(counts.sum(axis=1))
        smoothed = (counts if self.separate_targets else counts[0]) + self.target_laplace_smoothing
        self.raw_probs = shares_of(pool.counts)
        self.target_probs = shares_of(smoothed)
        self.log_diff = log_ratio(smoothed, pool.counts)
        self._dsir_fit = FittedCounts(pool, targets) if is_builtin(self._fit_bow) else None

    def _fit_bow(
        self,
        paths: Sequence[Any],
        num_tokens_to_fit: int | None = None,
        load_dataset_fn: LoadFn = default_load_dataset_fn,
        parse_example_fn: ParseFn | None = default_parse_example_fn,
    ) -> Integers:
        """Return the datasets' bucket counts. A subclass that changes the fit may call or override this."""
        role = "raw" if _comparable(paths) == _comparable(self.raw_datasets) else "target"
        datasets = InputDataset.list_of(paths, role, load_dataset_fn, parse_example_fn)
        return count_ngrams(datasets, NgramDriver(self).hashing, num_tokens_to_fit, self.num_proc).counts


def _comparable(sources: Sequence[Any]) -> list[Any]:
    """Replace arrays, DataFrames and the like by their ids, since their == gives no truth value."""
    return [source if is_path(source) else id(source) for source in sources]


def _max_ngrams(num_tokens_to_fit: str | float | None, buckets: int) -> int | None:
    if num_tokens_to_fit == "auto":
        return REFERENCE_NGRAMS_PER_BUCKET * buckets
    if num_tokens_to_fit in ("all", None, math.inf):
        return None
    return int(number_up_to("num_tokens_to_fit", num_tokens_to_fit))


def _count(selector: HashedNgramDSIR, datasets: Sequence[InputDataset], limit: int | None) -> DatasetCounts:
    """Count the datasets' n-grams, by the user's `_fit_bow` if there is one."""
    if is_builtin(selector._fit_bow):
        return count_ngrams(datasets, NgramDriver(selector).hashing, limit, selector.num_proc)
    sources = [dataset.source for dataset in datasets]
    first = datasets[0]
    counts = selector._fit_bow(
        sources, num_tokens_to_fit=limit, load_dataset_fn=first.load, parse_example_fn=first.parse
    )
    return DatasetCounts(first.name, np.asarray(counts))
