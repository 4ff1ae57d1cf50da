"""The buckets of n-grams that a batch has already had, so that most need no SHA-256.

A slot is three words: an n-gram's bytes, filled up with 0xFF, and in the last three bytes its bucket. UTF-8
never has 0xFF, so a slot that matches is that very n-gram. The latest n-gram takes the slot.
"""

import numpy as np

from dsir.compiled.jit import Bytes, Integers, helper
from dsir.compiled.simd import fold_multiply, get, load8, put
from dsir.features.fast import START, STIR

LONGEST = 20  # one byte of filling always remains, so an unused slot, which is zero, matches nothing
_KEY_BITS = 40  # of the last word
_FEWEST_SLOTS, _MOST_SLOTS = 1 << 4, 1 << 15  # more would not stay in the processor's cache
_FILL = np.frombuffer(b"".join(bytes(n).ljust(24, b"\xff") for n in range(LONGEST + 1)), np.int64)


def empty_memo(text_bytes: int) -> Integers:
    slots = min(max(1 << (text_bytes // 8).bit_length(), _FEWEST_SLOTS), _MOST_SLOTS)
    return np.zeros(3 * slots, np.int64)


@helper
def _entry(memo: Integers, text: Bytes, at: int, size: int) -> tuple[int, int, int, int]:
    """Where an n-gram's slot begins, and the words of its key."""
    fill = 3 * min(size, LONGEST)
    first, second = load8(text, at) | get(_FILL, fill), load8(text, at + 8) | get(_FILL, fill + 1)
    third = (load8(text, at + 16) | get(_FILL, fill + 2)) & (1 << _KEY_BITS) - 1
    mixed = fold_multiply(first ^ STIR, second ^ third ^ START) >> 32 & 0xFFFFFFFF
    return 3 * (mixed * (len(memo) // 3) >> 32), first, second, third


@helper
def recall(memo: Integers, text: Bytes, at: int, size: int) -> tuple[bool, int]:
    """Whether the n-gram is known, and if so its bucket. It takes no branch, as none could be foreseen."""
    slot, first, second, third = _entry(memo, text, at, size)
    last = get(memo, slot + 2)
    differs = get(memo, slot) ^ first | get(memo, slot + 1) ^ second | (last ^ third) & (1 << _KEY_BITS) - 1
    return (differs == 0) & (size <= LONGEST), last >> _KEY_BITS & 0xFFFFFF


@helper
def remember(memo: Integers, text: Bytes, at: int, size: int, bucket: int) -> None:
    if size <= LONGEST:
        slot, first, second, third = _entry(memo, text, at, size)
        put(memo, slot, first)
        put(memo, slot + 1, second)
        put(memo, slot + 2, third | bucket << _KEY_BITS)
