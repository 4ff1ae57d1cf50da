"""Which rows the scoring pass keeps in the spool: those that the checks or the report may want."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.filters.base import reason_code
from dsir.pipeline.candidates import DocumentScores, Draw
from dsir.pipeline.spool import Spool
from dsir.sampling import uniform
from dsir.simd.jit import Floats, Integers


@dataclass(frozen=True)
class Spooling:
    """A guess, made from a sample. If it is wrong, some files are read again, and the result is the same."""

    spool: Spool
    draw: Draw
    cutoffs: Floats  # the provisional ones, as targets × groups
    groups: Integers  # their ids, sorted; a group of --per that the sample lacks is kept whole
    pool_rate: float  # more than a document's chance to be in the report's sample of the pool

    def keeps(self, scores: DocumentScores) -> NDArray[np.bool_]:
        """Return whether the row of each of some consecutive documents is kept."""
        is_kept = pool_priorities(scores.digests, 0, self.draw.seed) < self.pool_rate
        is_kept[:1] = True  # its priority is not known, since the document before it is not
        if scores.drop_reasons is not None:
            is_kept &= scores.drop_reasons != reason_code("where")
        indices = self.draw.candidates(scores)
        at = np.zeros(len(indices), np.int64)
        if scores.groups is not None:
            at = np.searchsorted(self.groups[:-1], scores.groups[indices])
            is_kept[indices[self.groups[at] != scores.groups[indices]]] = True
        for target, cutoffs in enumerate(self.cutoffs):
            is_kept[indices[self.draw.keys(scores, indices, target) >= cutoffs[at]]] = True
        return is_kept


def pool_priorities(digests: Integers, digest_before: int, seed: int) -> Floats:
    """Return a random number for consecutive documents. The report's sample has those under its rate.

    It follows from a document's text and the text before it. So it does not depend on how the pool is stored,
    and yet differs between the scattered copies of a text.
    """
    return uniform(2 * digests + np.append(digest_before, digests)[:-1], "sample", seed, 2)
