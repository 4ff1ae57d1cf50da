"""From an encoder's vectors to those of the bilinear features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dsir.simd.jit import Floats
from dsir.trees.encoder import Vectors

# Training time grows with the square of the width, and BERT's weaker half of directions adds little.
_MOST_DIRECTIONS = 384
_CONSTANT = 0.5


@dataclass(frozen=True)
class Embedding:
    """Standardises the vectors, keeps their main directions, and scales them to unit length on average."""

    mean: Vectors
    basis: Vectors

    @classmethod
    def fit(cls, vectors: Sequence[Vectors]) -> Self:
        words = np.concatenate(vectors)
        mean = words.mean(axis=0)
        words -= mean
        deviations = np.maximum(words.std(axis=0), 1e-6)
        words /= deviations
        variances, directions = np.linalg.eigh((words.T @ words).astype(float) / len(words))
        kept = slice(-min(_MOST_DIRECTIONS, len(words)), None)
        basis = directions[:, kept] / deviations[:, None] / np.sqrt(max(variances[kept].sum(), 1))
        return cls(mean, basis.astype(np.float32))

    def nodes(self, vectors: Vectors) -> Floats:
        """A row for the root and for each word. The last column is constant, and its sign marks the root."""
        nodes = np.zeros((len(vectors) + 1, self.basis.shape[1] + 1))
        nodes[1:, :-1] = (vectors - self.mean) @ self.basis
        nodes[0, -1], nodes[1:, -1] = -_CONSTANT, _CONSTANT
        return nodes
