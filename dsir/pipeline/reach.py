"""How far down the ranking to look for leaks and copies. A *reach* is a share of the pool, or of a domain."""

import numpy as np

from dsir.simd.jit import Floats, Integers

HEADROOM = 1.2
_SPARE_DOCUMENTS = 100
# Near-copies lose their advantage only if two of them are checked. At this reach, 30 nearly always have two.
_REACH_FOR_VERSIONS = 0.12
_MAX_HEADROOM = 8
_MIN_GROWTH = 1.5
_MAX_GROWTH = 16


def first_reach(share: float, documents: float, draws_copies: bool) -> float:
    """Return the reach for a budget that is this `share` of some `documents`. It may be above 1.

    `draws_copies` says whether copies are dropped and the draw has noise.
    """
    reach = HEADROOM * share + _SPARE_DOCUMENTS / documents
    if draws_copies:
        return max(reach, min(_MAX_HEADROOM * share, _REACH_FOR_VERSIONS))
    return reach


def growth(quotas: Floats | Integers, left: Integers) -> Floats:
    """Return by how much to multiply each reach, within which the checks `left` too little for its quota."""
    factors: Floats = np.clip(HEADROOM * quotas / np.maximum(left, 1), _MIN_GROWTH, _MAX_GROWTH)
    return factors
