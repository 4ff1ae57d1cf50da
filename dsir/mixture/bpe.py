"""A small byte-pair vocabulary, learned from the sample so that the proxies need no download.

It loses nothing of the text, so a loss in its tokens is a true number of bits. Many pairs are merged in each
round, which makes learning and encoding a few dozen passes.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Integers, kernel

Tokens = NDArray[np.int32]

SIZE = 2048
LEARNED_FROM = 4 << 20  # characters
_FEWEST = 8  # occurrences that earn a pair a token
_SPACE = ord(" ")
# A token holds letters, digits, white space or other marks, after one space at most.
_KINDS = np.array([c.isalpha() + 2 * c.isdigit() + 3 * c.isspace() for c in map(chr, range(128))])


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> Tokens: ...


class BytePairs:
    size = SIZE

    def __init__(self, texts: Sequence[str]) -> None:
        """Learn from equally much of each text."""
        tokens = _bytes_of("\n".join(text[: LEARNED_FROM // len(texts)] for text in texts))
        self._merged = np.zeros((SIZE, SIZE), np.int16)  # the token for each pair, or 0
        self._rounds: list[int] = []  # how many tokens there are after each
        first = np.resize(np.pad(_KINDS, (0, 128), constant_values=_KINDS[ord("a")]), SIZE)
        last, known = first.copy(), 256
        while known < SIZE:
            counts = np.bincount(tokens[:-1] * known + tokens[1:])
            pairs = np.flatnonzero(counts >= _FEWEST)
            left, right = np.divmod(pairs[np.argsort(-counts[pairs], kind="stable")], known)
            fit = (last[left] == first[right]) | (left == _SPACE)
            chosen = _apart(left[fit], right[fit], min(known // 8, SIZE - known))
            if not chosen:
                break
            for a, b in chosen:
                self._merged[a, b], first[known], last[known] = known, first[a], last[b]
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


def _apart(left: Integers, right: Integers, most: int) -> list[tuple[int, int]]:
    """Those of the first `most` pairs that cannot overlap an earlier one in a text."""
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
        at, length = at + 1 + joins, length + 1
    return length
