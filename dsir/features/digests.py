"""A 128-bit digest of each text, by which copies are known. It is fast, and not meant to resist forgery."""

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Bytes, Integers, kernel
from dsir.compiled.simd import fold_multiply, load8
from dsir.features.hashing import START, STIR, last_words

# Each has the byte 0xFF, which UTF-8 lacks, so no text can make a factor zero and wipe out the state.
_FIRST, _SECOND = 0x6A09E667F3BCFF09, 0x3C6EF372FEFF82B5


def digests(batch: Batch) -> Integers:
    """Two words for each text."""
    found = np.empty((len(batch), 2), np.int64)
    _digest(batch.data, batch.offsets, found)
    return found


def lots(words: Integers) -> np.typing.NDArray[np.float64]:
    """A number in [0, 1) for each word of a digest."""
    return (words.view(np.uint64) >> np.uint64(11)) / 2.0**53


def places_in(known: Integers, words: Integers) -> Integers:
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
