"""What a draw is expected to take from a sample of the pool, for estimates that are made before scoring."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.candidates import Draw
from dsir.pipeline.cutoffs import ONE_GROUP
from dsir.sampling import inclusion_probabilities
from dsir.scorers.base import PoolSample
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class ExpectedDraw:
    """A draw from the documents of a sample. Each method takes one target's log-weights for them.

    A document's *chances* are how many of its `copies` are taken, on average.
    """

    top_k: bool
    sizes: Floats  # of the documents, in the budget's unit
    groups: Integers  # the ids of the sample's groups, sorted
    members: list[NDArray[np.intp]]  # of each group
    group_shares: Floats  # of the sample, in the budget's unit

    @classmethod
    def of(cls, draw: Draw, sample: PoolSample) -> "ExpectedDraw":
        sizes = sample.sizes(draw.unit)
        if "group" not in sample.kept.columns or not len(sizes):
            return cls(draw.top_k, sizes, ONE_GROUP, [np.arange(len(sizes))], np.ones(1))
        groups, indices, counts = np.unique(sample.kept["group"], return_inverse=True, return_counts=True)
        members = np.split(np.argsort(indices, kind="stable"), np.cumsum(counts)[:-1])
        totals = np.bincount(indices, sizes * sample.copies)
        return cls(draw.top_k, sizes, groups, members, totals / totals.sum())

    def filling(self, log_weights: Floats, copies: Floats, quotas: Floats) -> tuple[Floats, Floats]:
        """Return the chances that fill each group's quota, and each group's cut-off."""
        chances = np.zeros(len(copies))
        cutoffs = np.empty(len(self.groups))
        fill = _best_first if self.top_k else inclusion_probabilities
        for k, at in enumerate(self.members):
            chances[at], cutoffs[k] = fill(log_weights[at], self.sizes[at], copies[at], float(quotas[k]))
        return chances, cutoffs

    def above(self, log_weights: Floats, copies: Floats, cutoffs: Floats) -> Floats:
        """Return the chances of reaching each group's cut-off."""
        margins = np.empty(len(copies))
        for at, cutoff in zip(self.members, cutoffs, strict=True):
            margins[at] = log_weights[at] - cutoff
        if self.top_k:
            return copies * (margins >= 0)
        return np.asarray(copies * -np.expm1(-np.exp(np.minimum(margins, 5))))

    def sizes_above(self, log_weights: Floats, copies: Floats, min_keys: Sequence[float]) -> Floats:
        """Return how much each target takes in turn under --min-score, given all targets' `log_weights`."""
        sizes = []
        for of_target, min_key in zip(log_weights, min_keys, strict=True):
            taken = self.above(of_target, copies, np.array([min_key]))
            sizes.append(np.nansum(taken * self.sizes))
            copies = copies - taken
        return np.array(sizes)

    def totals(self, values: Floats) -> Floats:
        """Return each group's sum of the documents' `values`."""
        return np.array([values[at].sum() for at in self.members])


def _best_first(log_weights: Floats, sizes: Floats, copies: Floats, quota: float) -> tuple[Floats, float]:
    """Return what `inclusion_probabilities` does, for a draw without noise. Ties share a chance."""
    levels, indices = np.unique(-log_weights, return_inverse=True)
    level_sizes = np.bincount(indices, sizes * copies, len(levels))
    before = np.cumsum(level_sizes) - level_sizes
    taken = np.clip((quota - before) / np.maximum(level_sizes, 1e-300), 0, 1)
    reached = levels[before <= quota]
    return copies * taken[indices], -float(reached[-1]) if len(reached) else 0.0
