"""The linear map from weights to the arc scores of the training sentences: all that a solver sees."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from dsir.simd.jit import Floats, Integers, UInt32s, kernel
from dsir.trees.templates import BUCKETS, VALUE, Templates, scores_of


class Design(Protocol):
    """With F the features of sentence k, a row for each arc."""

    size: int

    def scores(self, k: int, weights: Floats) -> Floats:
        """F weights."""

    def add(self, k: int, arcs: Floats, factor: float, weights: Floats) -> None:
        """weights += factor F' arcs."""

    def square(self, k: int, arcs: Floats) -> float:
        """|F' arcs|²."""


class Hashed:
    """The buckets that occur get numbers in order of appearance, so a sentence's own lie together."""

    def __init__(self, templates: Templates, sentences: int) -> None:
        self._lists, self.size = [], 0
        numbers, buckets = np.zeros(BUCKETS, np.uint32), np.empty(BUCKETS, np.uint32)
        for k in range(sentences):
            listed, spans = templates.listed(k)
            self.size = _renumber(listed, numbers, buckets, self.size)
            self._lists.append((listed.copy(), spans))
        self.buckets, self._zeros = buckets[: self.size], np.zeros(self.size)

    def scores(self, k: int, weights: Floats) -> Floats:
        return scores_of(*self._lists[k], weights)

    def add(self, k: int, arcs: Floats, factor: float, weights: Floats) -> None:
        _add(*self._lists[k], arcs, factor * VALUE, weights)

    def square(self, k: int, arcs: Floats) -> float:
        self.add(k, arcs, 1.0, self._zeros)
        return _clear(*self._lists[k], arcs, self._zeros)


class Bilinear:
    """An arc's features are the outer product of its ends' vectors, which is never formed."""

    def __init__(self, vectors: Sequence[Floats]) -> None:
        self._vectors, self._grams = vectors, [its @ its.T for its in vectors]
        self._width = vectors[0].shape[1]
        self.size = self._width**2

    def scores(self, k: int, weights: Floats) -> Floats:
        return self._vectors[k] @ weights.reshape(self._width, -1) @ self._vectors[k].T

    def add(self, k: int, arcs: Floats, factor: float, weights: Floats) -> None:
        weights += (self._vectors[k].T @ (factor * arcs @ self._vectors[k])).ravel()

    def square(self, k: int, arcs: Floats) -> float:
        return float(np.vdot(self._grams[k] @ arcs, arcs @ self._grams[k]))


class Joined:
    """Several kinds of features, side by side."""

    def __init__(self, parts: Sequence[Design]) -> None:
        edges = [0, *accumulate(part.size for part in parts)]
        self._parts = [(part, slice(*its)) for part, its in zip(parts, pairwise(edges), strict=True)]
        self.size = edges[-1]

    def scores(self, k: int, weights: Floats) -> Floats:
        return reduce(np.add, [part.scores(k, weights[own]) for part, own in self._parts])

    def add(self, k: int, arcs: Floats, factor: float, weights: Floats) -> None:
        for part, own in self._parts:
            part.add(k, arcs, factor, weights[own])

    def square(self, k: int, arcs: Floats) -> float:
        return sum(part.square(k, arcs) for part, _ in self._parts)


@kernel
def _renumber(listed: UInt32s, numbers: UInt32s, buckets: UInt32s, count: int) -> int:
    for k, bucket in enumerate(listed):
        if not numbers[bucket]:
            buckets[count] = bucket
            count += 1
            numbers[bucket] = count
        listed[k] = numbers[bucket] - 1
    return count


@kernel
def _add(listed: UInt32s, spans: Integers, arcs: Floats, factor: float, weights: Floats) -> None:
    for head in range(len(arcs)):
        for word in range(len(arcs)):
            amount = arcs[head, word] * factor
            if amount != 0:
                for number in listed[spans[head, word, 0] : spans[head, word, 1]]:
                    weights[number] += amount


@kernel
def _clear(listed: UInt32s, spans: Integers, arcs: Floats, weights: Floats) -> float:
    """Undo `_add`, and return the sum of the squares."""
    squares = 0.0
    for head in range(len(arcs)):
        for word in range(len(arcs)):
            if arcs[head, word] != 0:
                for number in listed[spans[head, word, 0] : spans[head, word, 1]]:
                    squares += weights[number] ** 2
                    weights[number] = 0.0
    return squares
