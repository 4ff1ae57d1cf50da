"""A 128-bit digest of each text, by which copies are known. It is fast, and not meant to resist forgery.

The hash of a token, 16 bytes a step. `twin.py` says the same in plain Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dsir.batch import Batch
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    I8,
    I32,
    I64,
    WIDTH,
    Array,
    drop_lowest_bit,
    first_bits,
    fold_multiply,
    get,
    instruction,
    load8,
    lowest_bit,
    put,
    shuffled,
    splat,
)

# Stored models depend on these. They are digits of pi and e, made odd.
START, STIR = 0x243F6A8885A308D3, 0x2B7E151628AED2A7

# Row n sets the bytes after the first n of 16 to 0xFF. UTF-8 never has that byte, so tokens that are
# filled up with it stay distinct.
_FILL = np.frombuffer(b"".join(bytes(n).ljust(16, b"\xff") for n in range(17)), np.int64)
_LANES = 8
_NARROW, _WIDE = ir.VectorType(I32, _LANES), ir.VectorType(I64, _LANES)


@helper
def last_words(text: Bytes, at: int, left: int) -> tuple[int, int]:
    """The `left` bytes at `at`, filled up to 16."""
    return load8(text, at) | get(_FILL, 2 * left), load8(text, at + 8) | get(_FILL, 2 * left + 1)


def _all(value: int) -> Any:
    return _WIDE([value] * _LANES)


def _first_words(code: Any, text: Array, starts: Array, at: Any, sizes: Any) -> list[Any]:
    """`last_words` of each lane's token: all the first words, and all the second."""
    places = [code.zext(starts.load(code.add(at, I64(lane)), I32), I64) for lane in range(_LANES)]
    parts = [code.bitcast(text.load(its, ir.VectorType(I8, 16)), ir.VectorType(I64, 2)) for its in places]
    while len(parts) > 2:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffled(code, a, b, range(2 * a.type.count)) for a, b in pairs]
    bits, words = code.shl(sizes, _all(3)), []
    for word in range(2):
        fill = code.select(code.icmp_unsigned("<", bits, _all(64)), code.shl(_all(-1), bits), _all(0))
        words.append(code.or_(shuffled(code, parts[0], parts[1], range(word, 2 * _LANES, 2)), fill))
        bits = code.select(code.icmp_signed(">", bits, _all(64)), code.sub(bits, _all(64)), _all(0))
    return words


def _folded_top(code: Any, left: Any, right: Any) -> Any:
    """The top 32 bits of `fold_multiply`. Vectors multiply 32 bits at a time."""

    def halves(value: Any) -> tuple[Any, Any]:
        return code.and_(value, _all(2**32 - 1)), code.lshr(value, _all(32))

    (a0, a1), (b0, b1) = halves(left), halves(right)
    low, carry = halves(code.add(code.mul(a1, b0), halves(code.mul(a0, b0))[1]))
    middle = code.add(code.mul(a0, b1), low)
    high = code.add(code.add(code.mul(a1, b1), carry), halves(middle)[1])
    return code.trunc(code.xor(halves(high)[1], middle), _NARROW)


def _emit_short(code: Any, text: Array, starts: Array, ends: Array, at: Any, state: Any, out: Array) -> Any:
    if not text.targets("avx2"):  # narrower vectors lose to one 64-bit multiplication for each token
        return I64(2**_LANES - 1)
    sizes = code.sub(ends.load(at, _NARROW), starts.load(at, _NARROW))
    low, high = _first_words(code, text, starts, at, code.zext(sizes, _WIDE))
    out.store(at, _folded_top(code, code.xor(low, _all(STIR)), code.xor(high, splat(code, state, _WIDE))))
    return code.zext(code.bitcast(code.icmp_signed(">", sizes, _NARROW([16] * _LANES)), I8), I64)


# Hash eight tokens in one step. Gives the mask of those that are still to do.
_hash_short: Callable[[Bytes, UInt32s, UInt32s, int, int, UInt32s], int] = instruction(
    types.int64, _emit_short
)


@helper
def hash_tokens(text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, seed: int, hashes: UInt32s) -> None:
    for spare in range(tokens, tokens + _LANES):  # the last vector reads the text at these too
        put(starts, spare, 0)
    for first in range(0, tokens, WIDTH):
        long, run = 0, min(tokens - first, WIDTH)
        for k in range(0, run, _LANES):
            long |= _hash_short(text, starts, ends, first + k, START ^ seed, hashes) << k
        long &= first_bits(run)
        while long:
            t, long = first + lowest_bit(long), drop_lowest_bit(long)
            at, state = get(starts, t), START ^ seed
            left = get(ends, t) - at
            while left > 16:
                state = fold_multiply(load8(text, at) ^ STIR, load8(text, at + 8) ^ state)
                at, left = at + 16, left - 16
            low, high = last_words(text, at, left)
            put(hashes, t, fold_multiply(low ^ STIR, high ^ state) >> 32)


# Each has the byte 0xFF, which UTF-8 lacks, so no text can make a factor zero and wipe out the state.
_FIRST, _SECOND = 0x6A09E667F3BCFF09, 0x3C6EF372FEFF82B5


def digests(batch: Batch) -> Integers:
    """Two words for each text."""
    found = np.empty((len(batch), 2), np.int64)
    _digest(batch.data, batch.offsets, found)
    return found


def digest_to_uniform(words: Integers) -> np.typing.NDArray[np.float64]:
    """A number in [0, 1) for each word of a digest."""
    return (words.view(np.uint64) >> np.uint64(11)) / 2.0**53


def indices_in(known: Integers, words: Integers) -> Integers:
    """Where the sorted words `known` have each of those `words` that they have."""
    if not len(known):
        return np.empty(0, np.int64)
    nearest: Integers = np.searchsorted(known, words) % len(known)
    return nearest[np.flatnonzero(known[nearest] == words)]


@kernel
def _digest(data: Bytes, offsets: Integers, out: Integers) -> None:
    for item in range(len(out)):
        at, left = offsets[item], offsets[item + 1] - offsets[item]
        a, b = START ^ left, STIR
        while left > 0:
            low, high = (load8(data, at), load8(data, at + 8)) if left > 16 else last_words(data, at, left)
            a, b = fold_multiply(low ^ _FIRST, high ^ a), fold_multiply(high ^ _SECOND, low ^ b)
            at, left = at + 16, left - 16
        out[item, 0], out[item, 1] = fold_multiply(a ^ _SECOND, STIR), fold_multiply(b ^ _FIRST, START)
