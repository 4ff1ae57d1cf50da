"""What a kernel does with one document's buckets: drop repeats, count them, list them and sum tables.

An n-gram is *fresh* unless its bucket occurs among the NEAR n-grams before it in the document, and *novel*
unless among the FAR before it. Unigrams come first and then bigrams, so these windows are runs of tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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

# Stored `match` models depend on these three numbers.
NEAR = 256
FAR = 4096
BUCKETS_PER_STEP = 8  # no window is longer than the buckets over this, or collisions would leave little

_RUN = 1024  # n-grams whose times are held at once
_MAX_16_BIT_BUCKETS = 1 << 18  # with more, winding the clock back costs more than a small table saves


class RepeatWindow(NamedTuple):
    """When each bucket last occurred, by a clock that counts n-grams."""

    last_seen: NDArray[np.unsignedinteger]
    run_times: UInt32s  # scratch: when the buckets of a run of n-grams had last occurred
    max_time: int


class TallyBuffers(NamedTuple):
    """The arrays behind an `NgramResult`. An empty window, `counts` or `listed` skips that work."""

    window: RepeatWindow
    counts: Integers
    listed: UInt32s
    tables: Floats
    sums: Floats
    bounds: Integers
    novel: Integers


def window_for(buckets: int) -> RepeatWindow:
    """Allocate the window for a number of buckets."""
    if buckets <= _MAX_16_BIT_BUCKETS:
        return RepeatWindow(np.zeros(buckets, np.uint16), np.empty(_RUN, np.uint32), 2**16 - 1)
    return RepeatWindow(np.zeros(buckets, np.uint32), np.empty(_RUN, np.uint32), 2**30)


@helper
def tally(buckets: UInt32s, count: int, clock: int, document: int, buffers: TallyBuffers) -> int:
    """Tally the first `count` buckets as those of `document`. Returns the next `clock`, which starts at 1."""
    window, counts, listed, tables, sums, bounds, novel = buffers
    if len(window.last_seen):
        count, novel[document], clock = _keep_fresh(buckets, count, clock, window)
    first = bounds[document]
    bounds[document + 1] = first + count
    if len(counts):
        for k in range(count):
            counts[buckets[k]] += 1
    if len(listed):
        for k in range(count):
            put(listed, first + k, get(buckets, k))
    for t in range(len(tables)):
        # Four sums hide the adder's latency. Their order is fixed, so every processor rounds alike.
        a = b = c = d = 0.0
        for quad in range(count >> 2):
            a += tables[t, buckets[4 * quad]]
            b += tables[t, buckets[4 * quad + 1]]
            c += tables[t, buckets[4 * quad + 2]]
            d += tables[t, buckets[4 * quad + 3]]
        for k in range(count & ~3, count):
            a += tables[t, buckets[k]]
        sums[t, document] = (a + b) + (c + d)
    return clock


@helper
def _keep_fresh(buckets: UInt32s, count: int, clock: int, window: RepeatWindow) -> tuple[int, int, int]:
    """Move the fresh buckets to the front. Returns the numbers of fresh and of novel ones, and the clock."""
    last_seen, run_times, max_time = window
    fresh = novel = 0
    far = min(FAR, len(last_seen) // BUCKETS_PER_STEP)
    near = min(NEAR, far)
    document_start = clock
    for start in range(0, count, _RUN):
        run = min(_RUN, count - start)
        if clock + run > max_time:  # wind the clock back, to just after the window
            back = last_seen.dtype.type(clock - far - 1)
            for bucket in range(len(last_seen)):
                last_seen[bucket] = max(last_seen[bucket], back) - back
            document_start = max(document_start - (clock - far - 1), 1)
            clock = far + 1
        # In a loop of its own: a store whose address depends on a look-up would hold up all later look-ups.
        for k in range(run):
            bucket = get(buckets, start + k)
            put(run_times, k, get(last_seen, bucket))
            put(last_seen, bucket, clock + k)
        for k in range(0, run, LANES):
            inside = first_bits(min(run - k, LANES))
            chosen = _earlier(run_times, k, document_start, clock + k - near) & inside
            fresh = append_words(buckets, start + k, chosen, buckets, fresh)
            novel += count_bits(_earlier(run_times, k, document_start, clock + k - far) & inside)
        clock += run
    return fresh, novel, clock


def _emit_earlier(code: Any, times: Array, at: Any, fixed: Any, moving: Any) -> Any:
    vector = times.load(at, WORDS)
    lane_limits = code.add(splat(code, moving, WORDS), WORDS(list(range(LANES))))
    masks = [code.icmp_signed("<", vector, limits) for limits in (splat(code, fixed, WORDS), lane_limits)]
    return code.zext(code.bitcast(code.or_(*masks), ir.IntType(LANES)), I64)


# Return the mask of the 16 times from an index that are before `fixed`, or before `moving` plus their lane.
_earlier: Callable[[UInt32s, int, int, int], int] = instruction(types.int64, _emit_earlier)
