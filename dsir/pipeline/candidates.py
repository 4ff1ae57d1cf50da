"""Gumbel top-k: sampling rows without replacement, in proportion to their importance weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.cutoff import Cutoff, Prefix, histogram, next_digits
from dsir.sampling import gumbel
from dsir.simd.jit import Bytes, Floats, Integers

NOT_TAKEN = -1
# Why a document is left out; the first reason that holds is counted. A verdict is its place here, plus 1.
REASONS = ("empty", "excluded", "min_tokens", "quality_filter", "duplicate")
PASSED, EMPTY, EXCLUDED, TOO_SHORT, LOW_QUALITY, DUPLICATE = range(6)
_AT_ONCE = 1 << 16  # rows, so that the steps from a score to a digit stay in the cache


@dataclass(frozen=True)
class Scores:
    """Some rows of a pool."""

    numbers: Integers  # in the whole pool
    log_weights: Floats  # a row of them for each target, at a temperature of 1
    tokens: Integers
    bytes: Integers
    screened: Bytes | None = None  # the verdicts that need the text
    copies: Sequence[NDArray[np.bool_]] = ()  # for each target so far, the rows that a better copy displaces

    def sizes(self, unit: str) -> Integers:
        return np.ones_like(self.tokens) if unit == "documents" else getattr(self, unit)

    def slices(self) -> Iterator[tuple[slice, "Scores"]]:
        for at in (slice(first, first + _AT_ONCE) for first in range(0, len(self.numbers) or 1, _AT_ONCE)):
            screened, copies = (
                None if self.screened is None else self.screened[at],
                [c[at] for c in self.copies],
            )
            yield (
                at,
                Scores(
                    self.numbers[at],
                    self.log_weights[:, at],
                    self.tokens[at],
                    self.bytes[at],
                    screened,
                    copies,
                ),
            )


@dataclass(frozen=True)
class Draw:
    """Targets draw in turn, each with its own noise, from the rows that the earlier ones left."""

    unit: str
    seed: int = 0
    top_k: bool = False
    min_tokens: int = 0
    temperature: float = 1.0

    def takers(self, scores: Scores, cutoffs: Sequence[Cutoff]) -> Integers:
        """The target that takes each row, or NOT_TAKEN."""
        takers = np.full(len(scores.numbers), NOT_TAKEN, np.int64)
        for at, part in scores.slices():
            for target, cutoff in enumerate(cutoffs):
                rows, keys = self.candidates(part, takers[at], target)
                takers[at][rows[cutoff.takes(keys, part.numbers[rows])]] = target
        return takers

    def histogram(self, scores: Scores, cutoffs: Sequence[Cutoff], prefix: Prefix) -> Integers:
        """These rows' part in the search for the cut-off that comes after `cutoffs`."""
        found = []
        for _, part in scores.slices():
            rows, keys = self.candidates(part, self.takers(part, cutoffs), len(cutoffs))
            near, digits = next_digits(keys, part.numbers[rows], prefix)
            found.append((digits, part.sizes(self.unit)[rows[near]]))
        return histogram(*map(np.concatenate, zip(*found, strict=True)))

    def verdicts(self, scores: Scores, takers: Integers, cutoffs: Sequence[Cutoff]) -> Bytes:
        """A copy counts as left out only if its key would have had it taken."""
        found = verdicts(scores.tokens, self.min_tokens, scores.screened)
        for target, copies in enumerate(scores.copies):
            rows = np.flatnonzero(copies & (takers == NOT_TAKEN))
            above = cutoffs[target].takes(self._keys(scores, rows, target), scores.numbers[rows])
            found[rows[above]] = DUPLICATE
        return found

    def candidates(self, scores: Scores, takers: Integers, target: int) -> tuple[NDArray[np.intp], Floats]:
        """The rows that a target may draw, and their keys."""
        free = (verdicts(scores.tokens, self.min_tokens, scores.screened) == PASSED) & (takers == NOT_TAKEN)
        rows = np.flatnonzero(free & ~scores.copies[target] if target < len(scores.copies) else free)
        return rows, self._keys(scores, rows, target)

    def _keys(self, scores: Scores, rows: NDArray[np.intp], target: int) -> Floats:
        keys: Floats = scores.log_weights[target][rows] / self.temperature
        return keys if self.top_k else keys + gumbel(scores.numbers[rows], self.seed, target)


def verdicts(tokens: Integers, min_tokens: int, screened: Bytes | None) -> Bytes:
    found = np.zeros(len(tokens), np.uint8) if screened is None else screened.copy()
    found[(tokens < min_tokens) & (found != EXCLUDED)] = TOO_SHORT
    found[tokens == 0] = EMPTY
    return found


def find_cutoffs(
    cutoff_after: Callable[[Sequence[Cutoff], int], Cutoff], budget: int, shares: Sequence[float]
) -> list[Cutoff]:
    """Each target's quota is its share of the budget, rounded down. The last also gets what is left."""
    exact = [Fraction(repr(share)) for share in shares]  # 0.29 of 100 is 29, which floats get wrong
    cutoffs: list[Cutoff] = []
    for target, share in enumerate(exact):
        left = budget - sum(cutoff.size for cutoff in cutoffs)
        quota = left if target == len(exact) - 1 else budget * share // sum(exact)
        cutoffs.append(cutoff_after(tuple(cutoffs), quota))
    return cutoffs
