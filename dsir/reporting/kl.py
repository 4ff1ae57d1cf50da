"""KL reduction: how much closer to the target a selection's n-grams are than a random sample's.

For the confidence interval, rows are split into groups by their digest, and a bootstrap reweights the groups.
So copies move together, and a row that is in both samples cancels out of their difference, as it should.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.ngrams import Features
from dsir.simd.jit import Floats, Integers

# A selector can exploit the collisions of its own hash, so the report measures with another.
KL_FEATURES = Features("fast", ngrams=2, buckets=1 << 16, seed=0x5EED_0F_1D6E)
GROUPS = 32
LEVEL = 0.95  # of the confidence interval
_REPLICATES = 100
_REPLICATES_AT_ONCE = 10
# Weights and log-ratios are scaled to whole numbers, so products are exact in whatever order BLAS adds them.
_WEIGHT_SCALE = 1024
_LOG_RATIO_SCALE = 2**20
_PSEUDO_COUNT = 0.5
_MIN_ROWS = 16  # a row is cut to the smallest sample's size over this,
_MIN_ROW_CHARS = 10_000  # but not to fewer characters than this
_PAPER_BUCKETS = 10_000
_PAPER_SMOOTHING = 1e-10


@dataclass(frozen=True)
class Measure:
    """A target's n-gram distribution, and bootstrap replicates of the KL reduction for that target."""

    p: Floats
    replicates: Floats  # three rows: with the samples reweighted, with the target, and with both

    @classmethod
    def mix(cls, measures: Sequence["Measure"], weights: Sequence[float]) -> "Measure":
        """Return the measure of a weighted mixture of targets. The reduction is linear in the target."""
        p = np.average([measure.p for measure in measures], axis=0, weights=weights)
        return cls(p, np.average([measure.replicates for measure in measures], axis=0, weights=weights))


class Comparison:
    """Compares a selection with a random sample, given the `grouped_counts` of each.

    Both must count equally many n-grams, since a smaller sample seems further from any target.
    """

    def __init__(self, selected: Integers, random: Integers) -> None:
        self._rng = np.random.default_rng(0)
        self._groups = min(np.count_nonzero(counts.any(axis=1)) for counts in (selected, random))
        self._selected = _smoothed(selected.sum(axis=0))
        self._random = _smoothed(random.sum(axis=0))
        weights = self._bootstrap_weights()
        samples = [selected.astype(float), random.astype(float)]
        self._log_ratios = np.empty((_REPLICATES, selected.shape[1]))
        for first in range(0, _REPLICATES, _REPLICATES_AT_ONCE):
            rows = slice(first, first + _REPLICATES_AT_ONCE)
            p_selected, p_random = (_smoothed(weights[rows] @ counts / _WEIGHT_SCALE) for counts in samples)
            self._log_ratios[rows] = np.round(np.log(p_selected / p_random) * _LOG_RATIO_SCALE)

    def measure(self, target: Integers) -> Measure:
        """Bootstrap the KL reduction for a target, given its `grouped_counts`."""
        weights = self._bootstrap_weights()
        totals = target.sum(axis=1)
        # The sum of log-ratios over each group of the target: as observed, and under each replicate.
        observed = (target * np.log(self._selected / self._random)).sum(axis=1)
        resampled = self._log_ratios @ target.T.astype(float) / _LOG_RATIO_SCALE
        sizes = (weights * totals).sum(axis=1)
        replicates = (
            resampled.sum(axis=1) / totals.sum(),
            (weights * observed).sum(axis=1) / sizes,
            (weights * resampled).sum(axis=1) / sizes,
        )
        return Measure(target.sum(axis=0) / totals.sum(), np.array(replicates))

    def figures(self, measure: Measure) -> dict[str, Any]:
        """Return the report's entries for a target: both divergences, the reduction and its interval."""
        from scipy.special import stdtrit

        before = divergence(measure.p, self._random)
        after = divergence(measure.p, self._selected)
        samples, target, both = measure.replicates
        # Chance in the samples also shows when the target alone is reweighted, and must count only once.
        variance = samples.var() + max(target.var() - (both - samples - target).var(), 0)
        margin = float(stdtrit(max(self._groups - 1, 1), (1 + LEVEL) / 2) * np.sqrt(variance))
        reduction = before - after
        interval = [reduction - margin, reduction + margin]
        return {"kl_random": before, "kl_selected": after, "kl_reduction": reduction, "interval": interval}

    def _bootstrap_weights(self) -> Floats:
        """Draw a Poisson bootstrap. A trace of every group stays, so that no replicate is empty."""
        return (self._rng.poisson(size=(_REPLICATES, GROUPS)) * _WEIGHT_SCALE + 1).astype(np.float64)


def grouped_counts(batch: Batch, features: Features, most: int | None = None) -> Integers:
    """Count each group's n-grams under `features`. With `most`, count only so many, from the first rows."""
    counts = np.zeros((GROUPS, features.buckets), np.int64)
    groups = digests(batch)[:, 0] % GROUPS
    if most is not None:
        bounds = features.extract(batch).bounds
        last = int(np.searchsorted(bounds, most, "right")) - 1
        if last < len(batch):  # this row fits only in part, so evenly spaced n-grams of it count
            buckets = features.extract(batch.take(slice(last, last + 1)), listing=True).listed
            needed = most - bounds[last]
            np.add.at(counts[groups[last]], buckets[np.arange(needed) * len(buckets) // max(needed, 1)], 1)
            groups[last:] = -1
    for group in range(GROUPS):
        features.count(batch.take(groups == group), counts[group])
    return counts


def trim_long_rows(samples: Sequence[Batch]) -> list[Batch]:
    """Cut the samples' very long rows to their middle, or one book could be all of a small sample."""
    limit = max(min(len(sample.joined) for sample in samples) // _MIN_ROWS, _MIN_ROW_CHARS)

    def middle(text: str) -> str:
        return text[max(len(text) - limit, 0) // 2 :][:limit]

    return [
        Batch.of(middle(rows[row]) for row in range(len(rows))) if (rows.sizes > limit).any() else rows
        for rows in samples
    ]


def divergence(p: Floats, q: Floats) -> float:
    """Return KL(p || q) in nats."""
    seen = p > 0
    return float(np.sum(p[seen] * np.log(p[seen] / q[seen])))


def paper_features(features: Features, buckets: int = _PAPER_BUCKETS) -> Features:
    """Return the selector's own features, with the number of buckets that the paper measures with."""
    return replace(features, buckets=buckets)


def paper_reduction(target: Integers, pool: Integers, selected: Integers) -> float:
    """Return the KL reduction as Xie et al. (2023) compute it, from three sets of bucket counts."""
    p, q, s = (counts / counts.sum() for counts in (target, pool, selected))
    return float(np.sum(p * (np.log(s + _PAPER_SMOOTHING) - np.log(q + _PAPER_SMOOTHING))))


def _smoothed(counts: Integers | Floats) -> Floats:
    smoothed: Floats = np.add(counts, _PSEUDO_COUNT, dtype=np.float64)
    smoothed /= smoothed.sum(axis=-1, keepdims=True)
    return smoothed
