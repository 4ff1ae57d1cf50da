"""SHA-256 (FIPS 180-4) of many short messages at once, one in each vector lane.

The work space has a row for each 32-bit word and a column for each lane. Of the standard's eight
working variables only `a` and `e` are computed: the others are those two in earlier rounds.
"""

from itertools import islice
from math import isqrt

import numpy as np

from dsir.compiled.jit import Bytes, Integers, Words, helper
from dsir.compiled.simd import get, load8, put, swap_bytes

LANES = 32
_W, _A, _E, _ROWS = 0, 64, 132, 200  # the first row of the schedule, and of the two histories
WORK_SIZE = _ROWS * LANES
_WORD = 0xFFFFFFFF

_PRIMES = list(islice((n for n in range(2, 400) if all(n % d for d in range(2, n))), 64))
_INITIAL = np.array([isqrt(prime << 64) & _WORD for prime in _PRIMES[:8]], np.uint32)
_ROUND = np.array([int(prime ** (1 / 3) * 2**32) & _WORD for prime in _PRIMES], np.uint32)
# The row of each word of the state, before the first round.
_STATE = np.array([_A + 3, _A + 2, _A + 1, _A, _E + 3, _E + 2, _E + 1, _E], np.int64)


@helper
def _narrow(value: int) -> int:
    """Numba widens all arithmetic to 64 bits; this shows LLVM that twice as many lanes fit a vector."""
    return np.uint32(value)  # type: ignore[return-value]


@helper
def _rotate(word: int, by: int) -> int:
    return _narrow(word >> by | word << 32 - by)


@helper
def _compress(work: Words) -> None:
    for t in range(_W + 16, _W + 64):
        for at in range(t * LANES, (t + 1) * LANES):
            x, y = get(work, at - 15 * LANES), get(work, at - 2 * LANES)
            small0 = _rotate(x, 7) ^ _rotate(x, 18) ^ x >> 3
            small1 = _rotate(y, 17) ^ _rotate(y, 19) ^ y >> 10
            put(work, at, get(work, at - 16 * LANES) + small0 + get(work, at - 7 * LANES) + small1)
    for t in range(64):
        constant = get(_ROUND, t)
        for at in range(t * LANES, (t + 1) * LANES):
            i, j = at + _A * LANES, at + _E * LANES
            a, b, c = get(work, i + 3 * LANES), get(work, i + 2 * LANES), get(work, i + LANES)
            e, f, g = get(work, j + 3 * LANES), get(work, j + 2 * LANES), get(work, j + LANES)
            big0 = _rotate(a, 2) ^ _rotate(a, 13) ^ _rotate(a, 22)
            big1 = _rotate(e, 6) ^ _rotate(e, 11) ^ _rotate(e, 25)
            common = _narrow(get(work, j) + big1 + (e & f ^ ~e & g) + constant + get(work, at))
            put(work, i + 4 * LANES, common + big0 + (a & b ^ a & c ^ b & c))
            put(work, j + 4 * LANES, common + get(work, i))
    for word in range(8):
        for at in range(_STATE[word] * LANES, (_STATE[word] + 1) * LANES):
            put(work, at, get(work, at) + get(work, at + 64 * LANES))


@helper
def _last_block(size: int) -> int:
    return size + 8 >> 6


@helper
def _load_block(text: Bytes, start: int, size: int, block: int, work: Words, lane: int) -> None:
    """Put one block of a padded message in a lane whose schedule is zero."""
    left = size - 64 * block
    for pair in range(min((left >> 3) + 1, 8)):
        chunk, used = load8(text, start + 64 * block + 8 * pair), left - 8 * pair
        if used < 8:
            chunk = chunk & ~(-1 << 8 * used) | 0x80 << 8 * used
        chunk = swap_bytes(chunk)
        put(work, 2 * pair * LANES + lane, chunk >> 32)
        put(work, (2 * pair + 1) * LANES + lane, chunk)
    if block == _last_block(size):
        put(work, 14 * LANES + lane, size >> 29)
        put(work, 15 * LANES + lane, size << 3)


def place_values(modulus: int) -> Integers:
    """What each word of a digest is worth, modulo a number of at most 2**24."""
    return np.array([pow(2, 32 * (7 - word), modulus) for word in range(8)], np.int64)


@helper
def digests_modulo(
    text: Bytes, starts: Words, ends: Words, modulus: int, values: Integers, work: Words, out: Words
) -> None:
    """For up to LANES stretches of `text`, the digest as a big-endian integer, modulo `modulus`."""
    for word in range(8):
        for lane in range(LANES):
            put(work, _STATE[word] * LANES + lane, get(_INITIAL, word))
    block = last = 0
    while block <= last:
        for at in range(16 * LANES):
            put(work, at, 0)
        for lane in range(len(out)):
            size = get(ends, lane) - get(starts, lane)
            last = max(last, _last_block(size))
            _load_block(text, get(starts, lane), size, block, work, lane)
        _compress(work)
        for lane in range(len(out)):
            if block == _last_block(get(ends, lane) - get(starts, lane)):
                total = 0
                for word in range(8):
                    total += get(work, _STATE[word] * LANES + lane) * values[word]
                put(out, lane, total % modulus)
        block += 1
