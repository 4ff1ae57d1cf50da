"""Fast hashes, 16 bytes a step: 32 bits for a token, and a 128-bit digest that identifies copies of a text.

Neither is meant to resist forgery. `twin.py` computes the token hash in plain Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dsir.batch import Batch
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    AHEAD,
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
    prefetch,
    put,
    shuffled,
    splat,
)

# Stored models depend on these. They are digits of pi and e, made odd.
START = 0x243F6A8885A308D3
STIR = 0x2B7E151628AED2A7
# Each has the byte 0xFF, which UTF-8 lacks, so no text can make a factor zero and wipe out a digest's state.
_SALT_A = 0x6A09E667F3BCFF09
_SALT_B = 0x3C6EF372FEFF82B5

# Row n sets the bytes after the first n of 16 to 0xFF. UTF-8 never has that byte, so tokens that are
# padded with it stay distinct.
_PADDING = np.frombuffer(b"".join(bytes(n).ljust(16, b"\xff") for n in range(17)), np.int64)
_DigestState = tuple[int, int, int, int]  # a position in the text, the bytes left, and two words
_LANES = 8
_NARROW = ir.VectorType(I32, _LANES)
_WIDE = ir.VectorType(I64, _LANES)


def digests(batch: Batch) -> Integers:
    """Return the digest of each text of a batch, as a row of two 64-bit words."""
    words = np.empty((len(batch), 2), np.int64)
    if len(batch):
        _digest(batch.data, batch.offsets, words)
    return words


def digest_to_uniform(words: Integers) -> Floats:
    """Turn words of digests into numbers in [0, 1)."""
    return (words.view(np.uint64) >> np.uint64(11)) / 2.0**53


def indices_in(known: Integers, words: Integers) -> Integers:
    """Return the index in the sorted array `known` of each word that is in it. Other words are left out."""
    if not len(known):
        return np.empty(0, np.int64)
    nearest: Integers = np.searchsorted(known, words) % len(known)
    return nearest[np.flatnonzero(known[nearest] == words)]


@kernel
def _digest(data: Bytes, offsets: Integers, out: Integers) -> None:
    """Each step waits for the last one's product, so two texts take their steps side by side."""
    count = len(out)
    first = 0
    second = 1
    one = _begin_digest(offsets, first)
    other = _begin_digest(offsets, min(second, count - 1))
    while max(first, second) < count:
        for _ in range(max(min(one[1], other[1]) - 1, 0) >> 4):
            prefetch(data, one[0] + AHEAD)
            prefetch(data, other[0] + AHEAD)
            one = _digest_step(one, load8(data, one[0]), load8(data, one[0] + 8))
            other = _digest_step(other, load8(data, other[0]), load8(data, other[0] + 8))
        if one[1] > other[1]:
            one, other = other, one
            first, second = second, first
        _end_digest(data, one, first, out)
        first = max(first, second) + 1
        one = _begin_digest(offsets, min(first, count - 1))
    if first < count:
        _end_digest(data, one, first, out)
    if second < count:
        _end_digest(data, other, second, out)


@helper
def _begin_digest(offsets: Integers, item: int) -> _DigestState:
    size = offsets[item + 1] - offsets[item]
    return offsets[item], size, START ^ size, STIR


@helper
def _digest_step(state: _DigestState, low: int, high: int) -> _DigestState:
    at, left, a, b = state
    return at + 16, left - 16, fold_multiply(low ^ _SALT_A, high ^ a), fold_multiply(high ^ _SALT_B, low ^ b)


@helper
def _end_digest(data: Bytes, state: _DigestState, item: int, out: Integers) -> None:
    while state[1] > 0:
        low, high = _load_padded(data, state[0], min(state[1], 16))
        state = _digest_step(state, low, high)
    out[item, 0] = fold_multiply(state[2] ^ _SALT_B, STIR)
    out[item, 1] = fold_multiply(state[3] ^ _SALT_A, START)


@helper
def hash_tokens(text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, seed: int, hashes: UInt32s) -> None:
    """Put the hash of each of the first `tokens` tokens of `text` in `hashes`."""
    for spare in range(tokens, tokens + _LANES):  # the last vector reads the text at these too
        put(starts, spare, 0)
    for first in range(0, tokens, WIDTH):
        unhashed = 0  # a mask of tokens
        run = min(tokens - first, WIDTH)
        for k in range(0, run, _LANES):
            unhashed |= _hash_short(text, starts, ends, first + k, START ^ seed, hashes) << k
        unhashed &= first_bits(run)
        while unhashed:
            t = first + lowest_bit(unhashed)
            unhashed = drop_lowest_bit(unhashed)
            at = get(starts, t)
            state = START ^ seed
            left = get(ends, t) - at
            while left > 16:
                state = fold_multiply(load8(text, at) ^ STIR, load8(text, at + 8) ^ state)
                at += 16
                left -= 16
            low, high = _load_padded(text, at, left)
            put(hashes, t, fold_multiply(low ^ STIR, high ^ state) >> 32)


@helper
def _load_padded(text: Bytes, at: int, size: int) -> tuple[int, int]:
    """Return the `size` bytes at `at`, padded to 16, as two words."""
    return load8(text, at) | get(_PADDING, 2 * size), load8(text, at + 8) | get(_PADDING, 2 * size + 1)


def _emit_short(code: Any, text: Array, starts: Array, ends: Array, at: Any, state: Any, out: Array) -> Any:
    if not text.targets("avx2"):  # narrower vectors lose to one 64-bit multiplication for each token
        return I64(2**_LANES - 1)
    sizes = code.sub(ends.load(at, _NARROW), starts.load(at, _NARROW))
    low, high = _emit_load_padded(code, text, starts, at, code.zext(sizes, _WIDE))
    out.store(at, _emit_fold_top(code, code.xor(low, _all(STIR)), code.xor(high, splat(code, state, _WIDE))))
    return code.zext(code.bitcast(code.icmp_signed(">", sizes, _NARROW([16] * _LANES)), I8), I64)


# Hash eight tokens of up to 16 bytes in one step. Returns the mask of the tokens that it did not hash.
_hash_short: Callable[[Bytes, UInt32s, UInt32s, int, int, UInt32s], int] = instruction(
    types.int64, _emit_short
)


def _emit_load_padded(code: Any, text: Array, starts: Array, at: Any, sizes: Any) -> list[Any]:
    """Emit `_load_padded` for each lane's token. Returns a vector of first words and one of second words."""
    offsets = [code.zext(starts.load(code.add(at, I64(lane)), I32), I64) for lane in range(_LANES)]
    parts = [code.bitcast(text.load(k, ir.VectorType(I8, 16)), ir.VectorType(I64, 2)) for k in offsets]
    while len(parts) > 2:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffled(code, a, b, range(2 * a.type.count)) for a, b in pairs]
    bits = code.shl(sizes, _all(3))
    words = []
    for word in range(2):
        padding = code.select(code.icmp_unsigned("<", bits, _all(64)), code.shl(_all(-1), bits), _all(0))
        words.append(code.or_(shuffled(code, parts[0], parts[1], range(word, 2 * _LANES, 2)), padding))
        bits = code.select(code.icmp_signed(">", bits, _all(64)), code.sub(bits, _all(64)), _all(0))
    return words


def _emit_fold_top(code: Any, left: Any, right: Any) -> Any:
    """Emit the top 32 bits of `fold_multiply` for each lane. Vectors multiply 32 bits at a time."""

    def halves(value: Any) -> tuple[Any, Any]:
        return code.and_(value, _all(2**32 - 1)), code.lshr(value, _all(32))

    a0, a1 = halves(left)
    b0, b1 = halves(right)
    low, carry = halves(code.add(code.mul(a1, b0), halves(code.mul(a0, b0))[1]))
    middle = code.add(code.mul(a0, b1), low)
    high = code.add(code.add(code.mul(a1, b1), carry), halves(middle)[1])
    return code.trunc(code.xor(halves(high)[1], middle), _NARROW)


def _all(value: int) -> Any:
    return _WIDE([value] * _LANES)
