"""The design matrices of the training sentences: linear maps from weights to arc scores, for the solvers."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from dsir.simd.jit import Floats, Integers, UInt32s, kernel
from dsir.trees.templates import BUCKETS, FEATURE_VALUE, Templates, arc_scores


class ArcFeatures(Protocol):
    """F is the feature matrix of the sentence at `index`, with a row for each arc and `size` columns."""

    size: int

    def scores(self, index: int, weights: Floats) -> Floats:
        """Return F @ weights, as [head, dependent]."""

    def add(self, index: int, arcs: Floats, factor: float, weights: Floats) -> None:
        """Add factor * F' @ arcs to `weights`."""

    def squared_norm(self, index: int, arcs: Floats) -> float:
        """Return |F' @ arcs|²."""


class TemplateFeatures:
    """A weight for each bucket that occurs, in order of appearance, so a sentence's weights lie together."""

    def __init__(self, templates: Templates, sentence_count: int) -> None:
        self._sentences = []  # each sentence's weight indices, and each arc's span of them
        self.size = 0
        number_of_bucket = np.zeros(BUCKETS, np.uint32)
        buckets = np.empty(BUCKETS, np.uint32)
        for index in range(sentence_count):
            indices, spans = templates.arc_buckets(index)
            self.size = _renumber(indices, number_of_bucket, buckets, self.size)
            self._sentences.append((indices.copy(), spans))
        self.buckets = buckets[: self.size]  # the bucket of each weight
        self._zeros = np.zeros(self.size)

    def scores(self, index: int, weights: Floats) -> Floats:
        return arc_scores(*self._sentences[index], weights)

    def add(self, index: int, arcs: Floats, factor: float, weights: Floats) -> None:
        _add(*self._sentences[index], arcs, factor * FEATURE_VALUE, weights)

    def squared_norm(self, index: int, arcs: Floats) -> float:
        self.add(index, arcs, 1.0, self._zeros)
        return _sum_squares_and_clear(*self._sentences[index], arcs, self._zeros)


class BilinearFeatures:
    """An arc's features are the outer product of its head's and dependent's vectors. It is never formed."""

    def __init__(self, vectors: Sequence[Floats]) -> None:
        self._vectors = vectors
        self._grams = [nodes @ nodes.T for nodes in vectors]
        self._width = vectors[0].shape[1]
        self.size = self._width**2

    def scores(self, index: int, weights: Floats) -> Floats:
        return self._vectors[index] @ weights.reshape(self._width, -1) @ self._vectors[index].T

    def add(self, index: int, arcs: Floats, factor: float, weights: Floats) -> None:
        weights += (self._vectors[index].T @ (factor * arcs @ self._vectors[index])).ravel()

    def squared_norm(self, index: int, arcs: Floats) -> float:
        return float(np.vdot(self._grams[index] @ arcs, arcs @ self._grams[index]))


class ConcatenatedFeatures:
    """Several kinds of features side by side, each with its own slice of the weights."""

    def __init__(self, parts: Sequence[ArcFeatures]) -> None:
        offsets = [0, *accumulate(part.size for part in parts)]
        self._parts = [(part, slice(*ends)) for part, ends in zip(parts, pairwise(offsets), strict=True)]
        self.size = offsets[-1]

    def scores(self, index: int, weights: Floats) -> Floats:
        return reduce(np.add, [part.scores(index, weights[columns]) for part, columns in self._parts])

    def add(self, index: int, arcs: Floats, factor: float, weights: Floats) -> None:
        for part, columns in self._parts:
            part.add(index, arcs, factor, weights[columns])

    def squared_norm(self, index: int, arcs: Floats) -> float:
        return sum(part.squared_norm(index, arcs) for part, _ in self._parts)


@kernel
def _renumber(indices: UInt32s, number_of_bucket: UInt32s, buckets: UInt32s, count: int) -> int:
    """Replace each bucket in `indices` by its weight's index, and return the new number of weights."""
    for k, bucket in enumerate(indices):
        if not number_of_bucket[bucket]:  # numbers count from 1, so 0 means not seen yet
            buckets[count] = bucket
            count += 1
            number_of_bucket[bucket] = count
        indices[k] = number_of_bucket[bucket] - 1
    return count


@kernel
def _add(indices: UInt32s, spans: Integers, arcs: Floats, factor: float, weights: Floats) -> None:
    for head in range(len(arcs)):
        for word in range(len(arcs)):
            amount = arcs[head, word] * factor
            if amount != 0:
                for index in indices[spans[head, word, 0] : spans[head, word, 1]]:
                    weights[index] += amount


@kernel
def _sum_squares_and_clear(indices: UInt32s, spans: Integers, arcs: Floats, weights: Floats) -> float:
    """Return the sum of the squares of the weights that `_add` changed, and set those back to 0."""
    squares = 0.0
    for head in range(len(arcs)):
        for word in range(len(arcs)):
            if arcs[head, word] != 0:
                for index in indices[spans[head, word, 0] : spans[head, word, 1]]:
                    squares += weights[index] ** 2
                    weights[index] = 0.0
    return squares
