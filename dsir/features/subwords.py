"""Subword vocabularies for the proxies, and the small one that dsir learns from a sample."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Integers, kernel

Tokens = NDArray[np.int32]

_TRAINING_CHARS = 4 << 20  # from which byte pairs are learned
_MIN_PAIR_COUNT = 8  # occurrences that earn a pair a token
# A learned token holds letters (1), digits (2), white space (3) or other bytes (0), after one space at most.
_KIND_TESTS = (str.isalpha, str.isdigit, str.isspace)
_ASCII_KINDS = np.select([[test(chr(byte)) for byte in range(128)] for test in _KIND_TESTS], [1, 2, 3])


class Vocabulary(Protocol):
    """A tokenizer whose tokens are the numbers below `size`."""

    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> Tokens: ...


class BytePairs:
    """A byte-pair vocabulary, learned from equally much of each text, so that the proxies need no download.

    It loses nothing of a text, so a loss in its tokens is a true number of bits. Many pairs are merged in
    each round, which makes learning and encoding a few dozen passes.
    """

    size = 2048

    def __init__(self, texts: Sequence[str]) -> None:
        tokens = _bytes_of("\n".join(text[: _TRAINING_CHARS // len(texts)] for text in texts))
        self._merged = np.zeros((self.size, self.size), np.int16)  # the token for each pair, or 0
        self._rounds: list[int] = []  # how many tokens there are after each
        # The kinds of each token's first and last byte. Bytes outside ASCII count as letters.
        first = np.resize(np.pad(_ASCII_KINDS, (0, 128), constant_values=_ASCII_KINDS[ord("a")]), self.size)
        last = first.copy()
        known = 256
        while known < self.size:
            counts = np.bincount(tokens[:-1] * known + tokens[1:])
            pairs = np.flatnonzero(counts >= _MIN_PAIR_COUNT)
            left, right = np.divmod(pairs[np.argsort(-counts[pairs], kind="stable")], known)
            allowed = (last[left] == first[right]) | (left == ord(" "))
            chosen = _disjoint_pairs(left[allowed], right[allowed], min(known // 8, self.size - known))
            if not chosen:
                break
            for a, b in chosen:
                self._merged[a, b] = known
                first[known] = first[a]
                last[known] = last[b]
                known += 1
            self._rounds.append(known)
            tokens = tokens[: _merge(tokens, self._merged, known)]

    def encode(self, text: str) -> Tokens:
        tokens = _bytes_of(text)
        for known in self._rounds:
            tokens = tokens[: _merge(tokens, self._merged, known)]
        return tokens.copy()


def _bytes_of(text: str) -> Tokens:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def _disjoint_pairs(left: Integers, right: Integers, most: int) -> list[tuple[int, int]]:
    """Return those of the first `most` pairs that cannot overlap an earlier one in a text."""
    chosen: list[tuple[int, int]] = []
    for a, b in zip(left[:most].tolist(), right[:most].tolist(), strict=True):
        if not any(a == d or b == c for c, d in chosen):
            chosen.append((a, b))
    return chosen


@kernel
def _merge(tokens: Tokens, merged: NDArray[np.int16], known: int) -> int:
    """Replace each pair whose token is below `known`, in place. Returns the new length."""
    at = length = 0
    while at < len(tokens):
        pair = merged[tokens[at], tokens[at + 1]] if at + 1 < len(tokens) else 0
        joins = 0 < pair < known
        tokens[length] = pair if joins else tokens[at]
        at = at + 1 + joins
        length += 1
    return length
