"""The order of the candidates in the search for copies, which keeps the better of two.

That search has only 25 to 50 bits for a document's place, the fewer the larger the pool. They hold its tier,
its target, its key, and a few bits to break ties. `threshold.py` explains the tiers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.candidates import NOT_SELECTED, DocumentScores, Draw
from dsir.pipeline.cutoffs import Cutoff, UInt64s, key_ranks
from dsir.simd.jit import Integers

_TIE_SHARE = 4  # one bit in so many breaks ties


@dataclass(frozen=True)
class Ordering:
    """A document is in the first of the `tiers` whose cut-offs take it, or else comes after them all."""

    target_count: int
    tiers: Sequence[Sequence[Cutoff]] = ()
    # The candidates' highest and lowest key. Keys that differ only in their last digits need it to be narrow.
    key_range: tuple[float, float] | None = None

    def orders(
        self, draw: Draw, scores: DocumentScores, indices: NDArray[np.intp], targets: Integers, bits: int
    ) -> UInt64s:
        """Return integers that rise from the best of some documents down, and need only their top `bits`.

        `targets` has the target that draws each, or NOT_SELECTED if its order does not matter.
        """
        tier_indices = np.full(len(indices), len(self.tiers))
        for k in reversed(range(len(self.tiers))):
            tier_indices[draw.selected_by(scores, self.tiers[k])[indices] != NOT_SELECTED] = k
        leading_bits = ((len(self.tiers) + 1) * self.target_count).bit_length()
        orders: UInt64s = (tier_indices * self.target_count + targets).astype(np.uint64) << np.uint64(
            64 - leading_bits
        )
        above_ties = np.uint64(bits - bits // _TIE_SHARE)
        for target in range(self.target_count):
            drawn = targets == target
            ranks = draw.ranks(scores, indices[drawn], target)
            order = self._spread(ranks.high) >> np.uint64(leading_bits)
            if draw.has_ties(scores):
                below = np.uint64(64) - above_ties
                order = order >> below << below | ranks.low >> above_ties
            orders[drawn] |= order
        return orders

    def _spread(self, ranks: UInt64s) -> UInt64s:
        """Return the ranks of keys without the leading bits that all in `key_range` have in common."""
        if self.key_range is None:
            return ranks
        best, worst = key_ranks(np.array(self.key_range)).tolist()
        unused_bits = 64 - max(worst - best, 1).bit_length()
        spread: UInt64s = (ranks - np.uint64(best)) << np.uint64(unused_bits)
        return spread
