"""The exact cut-off at which a quota is full, found without sorting or even gathering the documents' keys.

A document's rank is a 128-bit number: its key, mapped so that the best comes first, and then a number that
breaks ties. The cut-off is the rank of the first document that does not fit. Each round learns one more digit
of it from a histogram of the documents that share the digits so far. Histograms add up, so each shard makes
its own. Without ties, a billion documents take three rounds of 16 bits.

With --per, each group of documents has its own quota and cut-off, and all are found in the same rounds.
Without it, all documents are in one group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers

UInt64s = NDArray[np.uint64]

ONE_GROUP = np.zeros(1, np.int64)  # the groups' ids, without --per
_LAST = np.iinfo(np.uint64).max  # both halves of a cut-off that takes every document
_FEW_GROUPS = 16  # more are searched 8 bits at a time, so that a histogram stays small


class Ranks(NamedTuple):
    """The two halves of some documents' ranks, and the id of each one's group if there are groups."""

    high: UInt64s
    low: UInt64s
    groups: Integers | None = None

    def group_indices(self, groups: Integers) -> Integers | int:
        """Return the index of each document's group among the sorted ids `groups`."""
        if self.groups is None:
            return 0
        return np.searchsorted(groups, self.groups)


def key_ranks(keys: Floats) -> UInt64s:
    """Return integers that rise as the keys fall."""
    bits = (keys + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
    return np.where(bits < 0, bits, bits ^ np.iinfo(np.int64).max).view(np.uint64)


@dataclass(frozen=True)
class Cutoff:
    """Where one target's share of the budget ends. Each array has an entry for each group."""

    groups: Integers  # their ids, sorted
    high: UInt64s  # the halves of the first rank that is not taken
    low: UInt64s
    sizes: Integers  # of all that is taken, in the budget's unit

    @classmethod
    def at_key(cls, key: float) -> "Cutoff":
        """Return the cut-off that takes every document with this key or a higher one. Its size is unknown."""
        high = key_ranks(np.array([key])) + np.uint64(1)
        return cls(ONE_GROUP, high, np.zeros(1, np.uint64), np.zeros(1, np.int64))

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    @property
    def exhausted(self) -> NDArray[np.bool_]:
        """For each group, whether every candidate fitted."""
        return np.asarray(self.high == _LAST)

    def is_within(self, other: "Cutoff") -> NDArray[np.bool_]:
        """Return, for each group, whether `other` takes every document that this one does."""
        return np.asarray((self.high < other.high) | (self.high == other.high) & (self.low <= other.low))

    def takes(self, ranks: Ranks) -> NDArray[np.bool_]:
        """Return whether each document ranks before its group's cut-off."""
        at = ranks.group_indices(self.groups)
        high = self.high[at]
        return np.asarray((ranks.high < high) | (ranks.high == high) & (ranks.low < self.low[at]))


@dataclass(frozen=True)
class Prefix:
    """The leading bits of each group's cut-off, as far as a search has found them."""

    groups: Integers
    halves: UInt64s  # 2 × groups; the other bits are zero
    bits: int  # how many are known of each open group
    is_open: NDArray[np.bool_]  # whether the group's search goes on

    @property
    def digit_bits(self) -> int:
        return 16 if len(self.groups) <= _FEW_GROUPS else 8

    @property
    def bins(self) -> int:
        """The length of a histogram, which has a bin for each group and each value of the next digit."""
        return len(self.groups) << self.digit_bits

    def next_bins(self, ranks: Ranks) -> tuple[NDArray[np.intp], Integers]:
        """Return the indices of the documents that have their open group's prefix, and each one's bin."""
        half, known = divmod(self.bits, 64)
        at = ranks.group_indices(self.groups)
        searched = ranks.low if half else ranks.high
        has_prefix = np.full(len(searched), self.is_open[at])
        if half:
            has_prefix &= ranks.high == self.halves[0, at]
        if known:
            has_prefix &= (searched ^ self.halves[half, at]) >> np.uint64(64 - known) == 0
        indices = np.flatnonzero(has_prefix)
        bins = (searched[indices] << np.uint64(known) >> np.uint64(64 - self.digit_bits)).astype(np.int64)
        if not isinstance(at, int):
            bins += at[indices] << self.digit_bits
        return indices, bins

    def histogram(self, bins: Integers, sizes: Integers) -> Integers:
        """Return two rows: for each bin, how many documents are in it, and their total size."""
        return np.array([np.bincount(bins, weights, self.bins) for weights in (None, sizes)], np.int64)


def find_cutoff(pool_histogram: Callable[[Prefix], Integers], groups: Integers, quotas: Integers) -> Cutoff:
    """Return the cut-off that takes each group's documents from the best down, until one does not fit."""
    each = np.arange(len(groups))
    taken = np.zeros(len(groups), np.int64)
    prefix = Prefix(groups, np.zeros((2, len(groups)), np.uint64), 0, np.ones(len(groups), bool))
    while prefix.is_open.any():
        counts, sizes = pool_histogram(prefix).reshape(2, len(groups), -1)
        fits = np.cumsum(sizes, axis=1) <= (quotas - taken)[:, None]
        taken += (sizes * fits).sum(axis=1)
        digits = fits.argmin(axis=1)  # of the first bin that does not fit
        all_fit = fits[:, -1]
        half, known = divmod(prefix.bits, 64)
        halves = prefix.halves.copy()
        halves[half] |= digits.astype(np.uint64) << np.uint64(64 - known - prefix.digit_bits)
        halves[:, prefix.is_open & all_fit] = _LAST
        is_open = ~all_fit & (counts[each, digits] > 1)
        prefix = Prefix(groups, halves, prefix.bits + prefix.digit_bits, is_open)
    return Cutoff(groups, prefix.halves[0], prefix.halves[1], taken)


def find_cutoffs(
    next_cutoff: Callable[[Sequence[Cutoff], Integers], Cutoff],
    budget: int,
    shares: Sequence[float],
    group_sizes: Integers,
) -> list[Cutoff]:
    """Return each target's cut-off. `next_cutoff` finds one, given the earlier targets' and the quotas.

    A target's quota is its share of the budget, rounded down. The last target gets all that is left. The
    groups divide each quota in proportion to their sizes.
    """
    exact = [Fraction(repr(share)) for share in shares]  # 0.29 of 100 is 29, which floats get wrong
    cutoffs: list[Cutoff] = []
    left = apportioned(budget, group_sizes)
    for share in exact[:-1]:
        quotas = np.minimum(apportioned(budget * share // sum(exact), group_sizes), left)
        cutoffs.append(next_cutoff(tuple(cutoffs), quotas))
        left = left - cutoffs[-1].sizes
    return [*cutoffs, next_cutoff(tuple(cutoffs), left)]


def apportioned(amount: int, sizes: Integers) -> Integers:
    """Return whole numbers that add up to `amount`, in proportion to `sizes`, by the largest remainders."""
    total = int(sizes.sum())
    # In Python's integers, since the products may not fit in 64 bits.
    quotas, remainders = np.array([divmod(amount * size, total) for size in sizes.tolist()], np.int64).T
    quotas[np.argsort(-remainders, kind="stable")[: amount - quotas.sum()]] += 1
    return np.asarray(quotas)
