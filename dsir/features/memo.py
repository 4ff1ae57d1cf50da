"""The buckets of n-grams that came up lately, so that most need no SHA-256.

A slot is three words: an n-gram's bytes, filled up with 0xFF, and in the last three bytes its bucket. UTF-8
never has 0xFF, so a slot that matches is that very n-gram. The latest n-gram takes the slot.
"""

import threading
from functools import lru_cache

import numpy as np

from dsir.compiled.jit import Bytes, Integers, helper
from dsir.compiled.simd import fold_multiply, get, load8, prefetch, put
from dsir.features.hashing import START, STIR

SLOTS = 1 << 18
KEY_WORDS = 4  # where the slot begins, and the three words
_LONGEST = 20  # a key matches only if its 21st byte is filling, which that of an unused slot is not
_KEY_BITS = 40  # of the last word
_FILL = np.frombuffer(b"".join(bytes(n).ljust(24, b"\xff") for n in range(_LONGEST + 2)), np.int64)
_THREAD = threading.local()


def memo_for(buckets: int) -> Integers:
    """This thread's. It keeps two, since the report counts with other buckets in between."""
    if not hasattr(_THREAD, "memos"):
        _THREAD.memos = lru_cache(2)(lambda _: np.zeros(3 * SLOTS, np.int64))
    memo: Integers = _THREAD.memos(buckets)
    return memo


@helper
def put_key(memo: Integers, text: Bytes, at: int, size: int, keys: Integers, to: int) -> None:
    """Write an n-gram's key, and start fetching its slot."""
    fill = 3 * min(size, _LONGEST + 1)
    first, second = load8(text, at) | get(_FILL, fill), load8(text, at + 8) | get(_FILL, fill + 1)
    third = (load8(text, at + 16) | get(_FILL, fill + 2)) & (1 << _KEY_BITS) - 1
    mixed = fold_multiply(first ^ STIR, second ^ third ^ START) >> 32 & 0xFFFFFFFF
    slot = 3 * (mixed * (len(memo) // 3) >> 32)
    prefetch(memo, slot)
    prefetch(memo, slot + 2)
    for k, word in enumerate((slot, first, second, third)):
        put(keys, KEY_WORDS * to + k, word)


@helper
def _key(keys: Integers, at: int) -> tuple[int, int, int, int]:
    at *= KEY_WORDS
    return get(keys, at), get(keys, at + 1), get(keys, at + 2), get(keys, at + 3)


@helper
def recall(memo: Integers, keys: Integers, at: int) -> tuple[bool, int]:
    """Whether the n-gram is known, and if so its bucket. It takes no branch, as none could be foreseen."""
    slot, first, second, third = _key(keys, at)
    last = get(memo, slot + 2)
    differs = get(memo, slot) ^ first | get(memo, slot + 1) ^ second | (last ^ third) & (1 << _KEY_BITS) - 1
    return (differs == 0) & (third >> 32 == 0xFF), last >> _KEY_BITS & 0xFFFFFF


@helper
def remember(memo: Integers, keys: Integers, at: int, bucket: int) -> None:
    slot, first, second, third = _key(keys, at)
    put(memo, slot, first)
    put(memo, slot + 1, second)
    put(memo, slot + 2, third | bucket << _KEY_BITS)
