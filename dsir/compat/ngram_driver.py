"""The driver of `HashedNgramDSIR`, which uses dsir's kernels for whatever the user has not overridden."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from dsir.compat import weighing
from dsir.compat.cache import Array, Cache, Stamp
from dsir.compat.drawing import Mask
from dsir.compat.driver import Driver, Selector, is_builtin
from dsir.compat.examples import VirtualShard
from dsir.compat.fitting import FittedCounts, model_from_counts
from dsir.compat.hashing import Hashing, TokenizeFn, wordpunct
from dsir.compat.weighing import KernelEstimator
from dsir.errors import DsirError
from dsir.runtime.ledger import digest
from dsir.scorers.dsir import DsirScorer, shares_of
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats
from dsir.stores.url import AnyPath


class NgramSelector(Selector, Protocol):
    """What the driver uses of a `HashedNgramDSIR`."""

    ngrams: int
    num_buckets: int
    tokenizer: TokenizeFn
    min_example_length: int
    target_laplace_smoothing: float
    log_diff: Floats | None
    _dsir_fit: FittedCounts | SelectionModel | None


class NgramDriver(Driver):
    selector: NgramSelector

    @property
    def hashing(self) -> Hashing:
        return Hashing.checked(self.selector.ngrams, self.selector.num_buckets, self.selector.tokenizer)

    @property
    def log_diff(self) -> Floats:
        if self.selector.log_diff is None:
            raise DsirError("There is no estimator yet. Call fit_importance_estimator() or load() first.")
        return np.asarray(self.selector.log_diff, float)

    def weigh_all(self, shards: Sequence[VirtualShard], out: Cache) -> None:
        estimator = self._kernel_estimator(self.selector.get_perexample_metadata)
        if not estimator:
            super().weigh_all(shards, out)
        elif shards[0].dataset.file_dsir_parses:
            weighing.by_pipeline(estimator, shards, out, self.cache.ledger_folder, self.selector.num_proc)
        else:
            weighing.by_batch(estimator, shards, out, self.selector.num_proc)

    def stamp(self, shards: Sequence[VirtualShard]) -> Stamp:
        selector = self.selector
        hashing = self.hashing
        stamp = super().stamp(shards)
        hash_settings = (hashing.ngrams, hashing.buckets, hashing.tokenizer is wordpunct)
        settings = digest(stamp.settings, hash_settings, float(selector.target_laplace_smoothing))
        if selector.log_diff is None:
            return Stamp(stamp.pool, settings)
        estimator = self._kernel_estimator(selector.get_perexample_metadata)
        builtin = bool(estimator and shards[0].dataset.file_dsir_parses)
        return Stamp(stamp.pool, settings, self._estimator_digest(), builtin)

    def apply_filter(self, metadata: Iterator[Array]) -> Mask:
        passes = self.selector.perexample_metadata_filter
        if is_builtin(passes):  # It judges each example alone, so it need not be given all at once.
            return np.concatenate([passes(lengths) for lengths in metadata])
        return super().apply_filter(metadata)

    def to_model(self) -> SelectionModel | None:
        fit = self.selector._dsir_fit
        if fit is None or self.selector.log_diff is None:
            return None
        estimator = self._kernel_estimator()
        if not estimator:
            return None
        scorer = estimator.scorer
        counts = fit.target_counts if isinstance(fit, SelectionModel) else [t.counts for t in fit.targets]
        shares = self.proportions()
        matches_fit = np.shape(counts) == scorer.tables.shape and len(shares) == len(counts)
        if not (matches_fit and np.isfinite(scorer.tables).all()):
            return None  # The script has replaced what was fitted.
        model = fit if isinstance(fit, SelectionModel) else model_from_counts(scorer, fit)
        targets = tuple(replace(t, share=share) for t, share in zip(model.targets, shares, strict=True))
        min_tokens = max(math.ceil(self.selector.min_example_length), 0)
        return replace(model, features=scorer.features, scorer=scorer, targets=targets, min_tokens=min_tokens)

    def attributes_from_model(self, model: SelectionModel, path: AnyPath) -> dict[str, Any]:
        is_plain = model.features.kind == "reference" and not model.chunk and model.temperature == 1
        if not (isinstance(model.scorer, DsirScorer) and is_plain):
            raise DsirError(
                f"{path} does not score as this class does. Use it with dsir.select or dsir.Model, or fit "
                "one with `--features reference` and no --method, --chunk or --temperature."
            )
        separate = len(model.targets) > 1
        rows = slice(None) if separate else 0  # data-selection's arrays are flat for a single target.
        shares = np.array([target.share for target in model.targets])
        return {
            "ngrams": model.features.ngrams,
            "num_buckets": model.features.buckets,
            "tokenizer": wordpunct,
            "min_example_length": model.min_tokens,
            "separate_targets": separate,
            "target_proportions": shares_of(shares) if separate else None,
            "raw_probs": shares_of(model.pool_counts),
            "target_probs": shares_of(model.target_counts[rows]),
            "log_diff": model.scorer.tables[rows],
        }

    def _estimator_digest(self) -> str:
        log_diff = self.log_diff
        return digest(self.hashing.ngrams, log_diff.shape, hashlib.sha256(log_diff.tobytes()).hexdigest())

    def _kernel_estimator(self, *other_methods: Callable[..., Any]) -> KernelEstimator | None:
        """Return None unless the kernel can replace the featurizer, the estimator and the `other_methods`."""
        selector = self.selector
        hashing = self.hashing
        builtin = is_builtin(selector.featurizer, selector.importance_estimator, *other_methods)
        if not (hashing.features and builtin):
            return None
        log_diff = self.log_diff
        if log_diff.ndim not in (1, 2) or log_diff.shape[-1] != hashing.buckets:
            raise DsirError(
                f"log_diff's shape is {log_diff.shape}, for {hashing.buckets} buckets. Fit again."
            )
        scorer = DsirScorer(hashing.features, np.ascontiguousarray(np.atleast_2d(log_diff)))
        return KernelEstimator(hashing, scorer, log_diff.shape[:-1], self._estimator_digest())
