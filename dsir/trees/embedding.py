"""Reduces an encoder's word vectors to the shorter vectors that the bilinear features use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dsir.simd.jit import Floats
from dsir.trees.encoder import Vectors

# Training time grows with the square of the width, and the weaker half of BERT's components adds little.
_MAX_COMPONENTS = 384
_BIAS = 0.5


@dataclass(frozen=True)
class Embedding:
    """Standardises vectors, keeps their principal components, and scales them to unit length on average."""

    mean: Vectors
    basis: Vectors

    @classmethod
    def fit(cls, vectors: Sequence[Vectors]) -> Self:
        """Fit to the word vectors of each training sentence."""
        words = np.concatenate(vectors)
        mean = words.mean(axis=0)
        words -= mean
        deviations = np.maximum(words.std(axis=0), 1e-6)
        words /= deviations
        variances, components = np.linalg.eigh((words.T @ words).astype(float) / len(words))
        kept = slice(-min(_MAX_COMPONENTS, len(words)), None)
        basis = components[:, kept] / deviations[:, None] / np.sqrt(max(variances[kept].sum(), 1))
        return cls(mean, basis.astype(np.float32))

    def node_vectors(self, vectors: Vectors) -> Floats:
        """Return a row for the root and for each word. The last column is a bias, negative for the root."""
        nodes = np.zeros((len(vectors) + 1, self.basis.shape[1] + 1))
        nodes[1:, :-1] = (vectors - self.mean) @ self.basis
        nodes[0, -1] = -_BIAS
        nodes[1:, -1] = _BIAS
        return nodes
