"""Which documents a budget takes: Gumbel top-k sampling, and its exact cut-off. Arrays in, arrays out.

A document's key is its log-weight plus Gumbel noise. Taking the highest keys draws documents without
replacement, in proportion to their weights. The cut-off is found without sorting or even gathering the keys.

A document's rank is a 128-bit number: its key, mapped so that the best comes first, and then its number in
the pool, which gives a tie to the earlier document. The cut-off is the rank of the first document that does
not fit. Each round learns 16 more of its bits from a histogram of the documents that share the bits so far.
Histograms add up, so each shard makes its own. Without ties, a billion documents take three rounds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dsir.filters.base import KEPT, with_length_reasons
from dsir.sampling import gumbel, gumbel_of_copies
from dsir.simd.jit import Bytes, Floats, Integers

NOT_SELECTED = -1
_BITS = 16
BINS = 1 << _BITS
_DIGITS = 128 // _BITS
_SLICE_DOCUMENTS = 1 << 16  # few enough that the steps from a score to a digit stay in the processor's cache

Prefix = tuple[int, ...]  # the leading 16-bit digits of a rank


@dataclass(frozen=True)
class DocumentScores:
    """The scores and sizes of consecutive documents of a pool."""

    numbers: Integers  # in the whole pool
    scores: Floats  # targets × documents; a log-weight is a score divided by the temperature
    tokens: Integers
    bytes: Integers
    digests: Integers  # of the texts; the noise follows from them
    drop_reasons: Bytes | None = None  # from the filters
    check_reasons: Bytes | None = None  # from the checks for leaks and copies
    # Under --no-dedupe, two rows: each document's index among the exact copies of its text, and their count.
    copies: Integers | None = None

    def sizes(self, unit: str) -> Integers:
        """Return each document's size in documents, tokens or bytes."""
        return np.ones_like(self.tokens) if unit == "documents" else getattr(self, unit)

    def slices(self) -> Iterator[tuple[slice, "DocumentScores"]]:
        """Yield small slices of the documents, each with its position among them."""
        for first in range(0, len(self.numbers) or 1, _SLICE_DOCUMENTS):
            at = slice(first, first + _SLICE_DOCUMENTS)
            columns = {name: column[..., at] for name, column in vars(self).items() if column is not None}
            yield at, DocumentScores(**columns)


@dataclass(frozen=True)
class Cutoff:
    """Where one target's share of the budget ends."""

    prefix: Prefix  # of the first rank that is not taken; its other digits are zero
    size: int  # of all that is taken, in the budget's unit

    @property
    def exhausted(self) -> bool:
        """Whether every candidate fitted."""
        return not self.prefix

    @property
    def key(self) -> float | None:
        """No document that is taken has a lower key, and no other candidate has a higher one."""
        if self.exhausted:
            return None
        bits = np.uint64(self._rank >> 64).view(np.int64)
        return float((bits if bits < 0 else bits ^ np.iinfo(np.int64).max).view(np.float64))

    @property
    def _rank(self) -> int:
        return sum(digit << _BITS * (_DIGITS - 1 - k) for k, digit in enumerate(self.prefix))

    def is_within(self, other: "Cutoff") -> bool:
        """Return whether `other` takes every document that this one does."""
        return other.exhausted or (not self.exhausted and self._rank <= other._rank)

    def takes(self, keys: Floats, numbers: Integers) -> NDArray[np.bool_]:
        """Return whether each document, given by its key and number, ranks before the cut-off."""
        if self.exhausted:
            return np.ones(len(keys), bool)
        high, low = map(np.uint64, divmod(self._rank, 1 << 64))
        highs = _key_ranks(keys)
        taken: NDArray[np.bool_] = (highs < high) | (highs == high) & (numbers.astype(np.uint64) < low)
        return taken


@dataclass(frozen=True)
class Draw:
    """How documents are drawn. Targets draw in turn, each with its own noise, from what is left."""

    unit: str
    seed: int = 0
    top_k: bool = False
    min_tokens: int = 0
    temperature: float = 1.0
    dedupe: bool = False  # whether copies are dropped

    def candidates(
        self, scores: DocumentScores, selected_by: Integers, target: int
    ) -> tuple[NDArray[np.intp], Floats]:
        """Return the indices and keys of the documents that a target may draw."""
        free = with_length_reasons(scores.drop_reasons, scores.tokens, self.min_tokens) == KEPT
        free &= selected_by == NOT_SELECTED
        if scores.check_reasons is not None:
            free &= scores.check_reasons == KEPT
        indices = np.flatnonzero(free)
        return indices, self._keys(scores, indices, target)

    def is_above(self, scores: DocumentScores, keys: Sequence[float]) -> NDArray[np.bool_]:
        """Return whether each document passes the filters, and reaches any target's value in `keys`."""
        above = np.zeros(len(scores.numbers), bool)
        for target, lowest in enumerate(keys):
            indices, found = self.candidates(scores, np.full(len(above), NOT_SELECTED), target)
            above[indices[found >= lowest]] = True
        return above

    def selected_by(self, scores: DocumentScores, cutoffs: Sequence[Cutoff]) -> Integers:
        """Return the target that selects each document, or NOT_SELECTED."""
        targets = np.full(len(scores.numbers), NOT_SELECTED, np.int64)
        for at, part in scores.slices():
            for target, cutoff in enumerate(cutoffs):
                indices, keys = self.candidates(part, targets[at], target)
                targets[at][indices[cutoff.takes(keys, part.numbers[indices])]] = target
        return targets

    def histogram(self, scores: DocumentScores, cutoffs: Sequence[Cutoff], prefix: Prefix) -> Integers:
        """Return these documents' histogram for the cut-off of the target that comes after `cutoffs`."""
        digits, sizes = [], []
        for _, part in scores.slices():
            indices, keys = self.candidates(part, self.selected_by(part, cutoffs), len(cutoffs))
            with_prefix, part_digits = next_digits(keys, part.numbers[indices], prefix)
            digits.append(part_digits)
            sizes.append(part.sizes(self.unit)[indices[with_prefix]])
        return histogram(np.concatenate(digits), np.concatenate(sizes))

    def drop_reasons(self, scores: DocumentScores, cutoffs: Sequence[Cutoff]) -> Bytes:
        """Return each document's drop reason. A leak or a copy counts only if its key is above a cut-off."""
        reasons = with_length_reasons(scores.drop_reasons, scores.tokens, self.min_tokens)
        if scores.check_reasons is not None:
            indices = np.flatnonzero(scores.check_reasons != KEPT)
            for target, cutoff in enumerate(cutoffs):
                above = indices[cutoff.takes(self._keys(scores, indices, target), scores.numbers[indices])]
                reasons[above] = scores.check_reasons[above]
        return reasons

    def orders(
        self, scores: DocumentScores, indices: NDArray[np.intp], targets: Integers, target_count: int
    ) -> NDArray[np.uint64]:
        """Return integers that rise in the order in which documents are drawn: by target, then by key."""
        target_bits = np.uint64(target_count.bit_length())
        orders = targets.astype(np.uint64) << np.uint64(64) - target_bits
        for target in range(target_count):
            drawn = targets == target
            orders[drawn] |= _key_ranks(self._keys(scores, indices[drawn], target)) >> target_bits
        return orders

    def _keys(self, scores: DocumentScores, indices: NDArray[np.intp], target: int) -> Floats:
        log_weights: Floats = scores.scores[target][indices] / self.temperature
        if self.top_k:
            return log_weights
        digests = scores.digests[indices]
        noise = gumbel(digests, self.seed, target)
        if scores.copies is not None:
            at = np.flatnonzero(scores.copies[1, indices] > 1)
            copy_indices, counts = scores.copies[:, indices[at]]
            noise[at] = gumbel_of_copies(digests[at], copy_indices, counts, self.seed, target)
        return log_weights + noise


def next_digits(
    keys: Floats, numbers: Integers, prefix: Prefix
) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
    """Return the indices of the documents whose ranks begin with `prefix`, and each one's next digit."""
    halves = _key_ranks(keys), numbers.astype(np.uint64)

    def digit(k: int, indices: NDArray[np.intp] | slice) -> NDArray[np.uint16]:
        half, shift = divmod(_BITS * k, 64)
        return (halves[half][indices] >> np.uint64(64 - _BITS - shift)).astype(np.uint16)

    indices = np.flatnonzero(digit(0, slice(None)) == prefix[0]) if prefix else np.arange(len(keys))
    for k, wanted in enumerate(prefix[1:], 1):
        indices = indices[digit(k, indices) == wanted]
    return indices, digit(len(prefix), indices)


def histogram(digits: NDArray[np.uint16], sizes: Integers) -> Integers:
    """Return two rows: for each digit, how many documents have it, and their total size."""
    return np.array([np.bincount(digits, weights, BINS) for weights in (None, sizes)], np.int64)


def find_cutoff(pool_histogram: Callable[[Prefix], Integers], budget: int) -> Cutoff:
    """Return the cut-off that takes documents from the best key down, until one does not fit."""
    prefix: Prefix = ()
    taken = 0
    while True:
        counts, sizes = pool_histogram(prefix)
        digit = int(np.searchsorted(np.cumsum(sizes), budget - taken, "right"))
        taken += int(sizes[:digit].sum())
        if digit == BINS:
            return Cutoff((), taken)
        prefix += (digit,)
        if counts[digit] == 1:
            return Cutoff(prefix, taken)


def find_cutoffs(
    next_cutoff: Callable[[Sequence[Cutoff], int], Cutoff], budget: int, shares: Sequence[float]
) -> list[Cutoff]:
    """Return each target's cut-off. `next_cutoff` finds one, given the earlier targets' and a quota.

    A target's quota is its share of the budget, rounded down. The last target gets all that is left.
    """
    exact = [Fraction(repr(share)) for share in shares]  # 0.29 of 100 is 29, which floats get wrong
    cutoffs: list[Cutoff] = []
    for share in exact[:-1]:
        cutoffs.append(next_cutoff(tuple(cutoffs), budget * share // sum(exact)))
    left = budget - sum(cutoff.size for cutoff in cutoffs)
    return [*cutoffs, next_cutoff(tuple(cutoffs), left)]


def _key_ranks(keys: Floats) -> NDArray[np.uint64]:
    """Return integers that rise as the keys fall."""
    bits = (keys + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
    return np.where(bits < 0, bits, bits ^ np.iinfo(np.int64).max).view(np.uint64)
