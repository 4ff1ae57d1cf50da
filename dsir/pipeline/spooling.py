"""Which rows the scoring pass keeps in the spool: those that the checks or the report may want."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.candidates import DocumentScores, Draw
from dsir.pipeline.spool import Spool
from dsir.sampling import uniform
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class Spooling:
    """A guess, made from a sample. If it is wrong, some files are read again, and the result is the same."""

    spool: Spool
    draw: Draw
    cutoffs: list[float]  # for each target, the provisional cut-off
    pool_rate: float  # more than a document's chance to be in the report's sample of the pool

    def keeps(self, scores: DocumentScores, row_offsets: Integers) -> NDArray[np.bool_]:
        """Return whether each document's row is kept."""
        is_kept = pool_priorities(scores, row_offsets, self.draw.seed) < self.pool_rate
        return is_kept | self.draw.is_above(scores, self.cutoffs)


def pool_priorities(scores: DocumentScores, row_offsets: Integers, seed: int) -> Floats:
    """Return a random number for each document. The report's sample of the pool has those under its rate."""
    return uniform(scores.digests + row_offsets, "sample", seed, 2)
