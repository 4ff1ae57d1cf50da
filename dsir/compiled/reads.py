"""Many small reads of a file in one call. Threads that give up the GIL for each read queue for it."""

import os
from typing import Any

from numba import types

from dsir.compiled.jit import Bytes, Integers, kernel

_external: Any = types.ExternalFunction
_pread = _external("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


def read_stretches(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    """Fill `out[bounds[k] : bounds[k + 1]]` from `starts[k]`, and say how many were filled.

    It stops at the first that one call does not fill, so that an ordinary read may find out why.
    """
    if len(bounds) != len(starts) + 1 or bounds[0] < 0 or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("bounds must rise, and be one more than the starts")
    if bounds[-1] > len(out) or not out.flags.carray:
        raise ValueError("a stretch lies outside the buffer")
    return _read(descriptor, starts, bounds, out) if hasattr(os, "pread") else 0


@kernel
def _read(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    for k in range(len(starts)):
        size = bounds[k + 1] - bounds[k]
        if _pread(descriptor, out[bounds[k] :].ctypes.data, size, starts[k]) != size:
            return k
    return len(starts)
