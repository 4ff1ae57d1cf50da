"""Gumbel top-k: sampling rows without replacement, in proportion to their importance weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Floats, Integers
from dsir.selection.cutoff import Cutoff, Prefix, find_cutoff, histogram
from dsir.selection.noise import gumbel

NOT_TAKEN = -1


@dataclass(frozen=True)
class Scores:
    """Some rows of a pool."""

    numbers: Integers  # in the whole pool
    log_weights: Floats  # a row of them for each target
    tokens: Integers
    bytes: Integers

    def sizes(self, unit: str) -> Integers:
        return np.ones_like(self.tokens) if unit == "documents" else getattr(self, unit)


@dataclass(frozen=True)
class Draw:
    """Targets draw in turn, each with its own noise, from the rows that the earlier ones left."""

    unit: str
    seed: int = 0
    top_k: bool = False
    min_tokens: int = 0

    def eligible(self, scores: Scores) -> NDArray[np.bool_]:
        return scores.tokens >= max(self.min_tokens, 1)

    def takers(self, scores: Scores, cutoffs: Sequence[Cutoff]) -> Integers:
        """The target that takes each row, or NOT_TAKEN."""
        takers = np.full(len(scores.numbers), NOT_TAKEN, np.int64)
        for target, cutoff in enumerate(cutoffs):
            rows, keys = self._candidates(scores, takers, target)
            takers[rows[cutoff.takes(keys, scores.numbers[rows])]] = target
        return takers

    def histogram(self, scores: Scores, cutoffs: Sequence[Cutoff], prefix: Prefix) -> Integers:
        """These rows' part in the search for the cut-off that comes after `cutoffs`."""
        rows, keys = self._candidates(scores, self.takers(scores, cutoffs), len(cutoffs))
        return histogram(keys, scores.numbers[rows], scores.sizes(self.unit)[rows], prefix)

    def _candidates(self, scores: Scores, takers: Integers, target: int) -> tuple[NDArray[np.intp], Floats]:
        rows = np.flatnonzero(self.eligible(scores) & (takers == NOT_TAKEN))
        keys = scores.log_weights[target, rows]
        return rows, keys if self.top_k else keys + gumbel(scores.numbers[rows], self.seed, target)


def find_cutoffs(
    merged_histogram: Callable[[Sequence[Cutoff], Prefix], Integers], budget: int, shares: Sequence[float]
) -> list[Cutoff]:
    """Each target's quota is its share of the budget, rounded down. The last also gets what is left."""
    exact = [Fraction(repr(share)) for share in shares]  # 0.29 of 100 is 29, which floats get wrong
    cutoffs: list[Cutoff] = []
    for target, share in enumerate(exact):
        left = budget - sum(cutoff.size for cutoff in cutoffs)
        quota = left if target == len(exact) - 1 else budget * share // sum(exact)
        cutoffs.append(find_cutoff(partial(merged_histogram, tuple(cutoffs)), quota))
    return cutoffs
