"""What a kernel does with one document's buckets."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers, UInt32s, helper
from dsir.simd.vectors import (
    I64,
    LANES,
    WORDS,
    Array,
    append_words,
    count_bits,
    first_bits,
    get,
    instruction,
    put,
    splat,
)

# An n-gram is fresh unless its bucket came up among the NEAR before it in the document, and novel unless
# among the FAR. The unigrams come first and then the bigrams, so these are spans of tokens. With few buckets
# they are shorter, or collisions alone would leave little. Stored `match` models depend on these numbers.
NEAR, FAR, BUCKETS_PER_STEP = 256, 4096, 8

_RUN = 1024  # n-grams whose times are held at once
_MOST_NARROW = 1 << 18  # buckets; with more, winding the clock back costs more than a small table saves

# When each bucket last came up, by a clock that counts n-grams; room for a run; and the clock's last time.
Window = tuple[NDArray[np.unsignedinteger], UInt32s, int]
# The window's times, `counts` and `listed` may each be empty, which leaves out that part of the work.
Results = tuple[Window, Integers, UInt32s, Floats, Floats, Integers, Integers]


def window_for(buckets: int) -> Window:
    kind, last = (np.uint16, 2**16 - 1) if buckets <= _MOST_NARROW else (np.uint32, 2**30)
    return np.zeros(buckets, kind), np.empty(_RUN, np.uint32), last


def _emit_earlier(code: Any, times: Array, at: Any, first: Any, moving: Any) -> Any:
    vector, limits = times.load(at, WORDS), code.add(splat(code, moving, WORDS), WORDS(list(range(LANES))))
    earlier = code.or_(*(code.icmp_signed("<", vector, its) for its in (splat(code, first, WORDS), limits)))
    return code.zext(code.bitcast(earlier, ir.IntType(LANES)), I64)


# The mask of the 16 times from an index that are before `first`, or before `moving` plus their lane.
_earlier: Callable[[UInt32s, int, int, int], int] = instruction(types.int64, _emit_earlier)


@helper
def _keep_fresh(buckets: UInt32s, grams: int, clock: int, window: Window) -> tuple[int, int, int]:
    """Move the fresh buckets to the front; count them and the novel, and give the new clock."""
    last_seen, times, last = window
    fresh, novel, far = 0, 0, min(FAR, len(last_seen) // BUCKETS_PER_STEP)
    near, first = min(NEAR, far), clock
    for start in range(0, grams, _RUN):
        run = min(_RUN, grams - start)
        if clock + run > last:  # wind it back, to just after the window
            back = last_seen.dtype.type(clock - far - 1)
            for bucket in range(len(last_seen)):
                last_seen[bucket] = max(last_seen[bucket], back) - back
            clock, first = far + 1, max(first - (clock - far - 1), 1)
        # In a loop of its own: a store whose place hangs on a look-up would hold up all later look-ups.
        for k in range(run):
            bucket = get(buckets, start + k)
            put(times, k, get(last_seen, bucket))
            put(last_seen, bucket, clock + k)
        for k in range(0, run, LANES):
            inside = first_bits(min(run - k, LANES))
            chosen = _earlier(times, k, first, clock + k - near) & inside
            fresh = append_words(buckets, start + k, chosen, buckets, fresh)
            novel += count_bits(_earlier(times, k, first, clock + k - far) & inside)
        clock += run
    return fresh, novel, clock


@helper
def tally(buckets: UInt32s, grams: int, clock: int, document: int, results: Results) -> int:
    """Count and list the first `grams` buckets, and sum each table over them.

    `clock` starts at 1, and the next is returned. `bounds` gets the running total of those tallied.
    """
    window, counts, listed, tables, sums, bounds, novel = results
    if len(window[0]):
        grams, novel[document], clock = _keep_fresh(buckets, grams, clock, window)
    first = bounds[document]
    bounds[document + 1] = first + grams
    if len(counts):
        for k in range(grams):
            counts[buckets[k]] += 1
    if len(listed):
        for k in range(grams):
            put(listed, first + k, get(buckets, k))
    for t in range(len(tables)):
        # Four sums hide the adder's latency. Their order is fixed, so every processor rounds alike.
        a = b = c = d = 0.0
        for quad in range(grams >> 2):
            a += tables[t, buckets[4 * quad]]
            b += tables[t, buckets[4 * quad + 1]]
            c += tables[t, buckets[4 * quad + 2]]
            d += tables[t, buckets[4 * quad + 3]]
        for k in range(grams & ~3, grams):
            a += tables[t, buckets[k]]
        sums[t, document] = (a + b) + (c + d)
    return clock
