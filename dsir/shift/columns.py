"""The centres and spreads of a matrix's columns. Solvers work on scaled columns, so users need not scale."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dsir.shift.linear import Matrix
from dsir.simd.jit import Floats

_BLOCK = 1 << 16  # numbers, which stay in the cache
_ROUNDING = 1e-13  # of a column's mean; a smaller spread is no spread


@dataclass(frozen=True)
class Scaling:
    """The coordinates of centred and scaled columns; the intercepts are the last row."""

    centre: Floats
    scale: Floats

    def coefficients(self, theta: Floats) -> Floats:
        slopes = self.scale[:, None] * theta[:-1]
        return np.vstack([slopes, theta[-1] - self.centre @ slopes])

    def theta(self, coefficients: Floats) -> Floats:
        slopes = coefficients[:-1]
        return np.vstack([slopes / self.scale[:, None], coefficients[-1] + self.centre @ slopes])

    def gradient(self, plain: Floats) -> Floats:
        return np.vstack([self.scale[:, None] * (plain[:-1] - self.centre[:, None] * plain[-1]), plain[-1]])


def moments(X: Matrix, shares: Floats, centred: bool) -> tuple[Floats, Floats, Floats]:
    """Each column's centre, and its second and fourth moments about that, if the rows have these `shares`."""
    centre = shares @ X if centred else np.zeros(X.shape[1])
    second, fourth = (_of_sparse if sparse.issparse(X) else _of_dense)(X, shares, centre)
    varies = second > (_ROUNDING * centre) ** 2
    return centre, second * varies, fourth * varies


def inverse_root(values: Floats) -> Floats:
    """Zero for zero, so that the coefficient of a constant column stays at zero."""
    return np.divide(1, np.sqrt(values), out=np.zeros(len(values)), where=values > 0)


def _of_dense(X: Floats, shares: Floats, centre: Floats) -> tuple[Floats, Floats]:
    second, fourth, step = np.zeros(len(centre)), np.zeros(len(centre)), _BLOCK // len(centre) + 1
    for at in range(0, len(X), step):
        powers = X[at : at + step] - centre
        for total in (second, fourth):
            total += shares[at : at + step] @ np.square(powers, out=powers)
    return second, fourth


def _of_sparse(X: Matrix, shares: Floats, centre: Floats) -> tuple[Floats, Floats]:
    filled, second, fourth = totals = np.zeros((3, len(centre)))
    step = max(_BLOCK, 4 * len(centre)) * len(shares) // max(X.nnz, 1) + 1
    for at in range(0, len(shares), step):
        block = X[at : at + step]  # a copy
        block.sum_duplicates()
        squares = np.square(block.data - centre.take(block.indices))
        for total, values in zip(totals, (np.ones(len(squares)), squares, squares**2), strict=True):
            block.data = values
            total += block.T @ shares[at : at + step]
    zeros = np.where(filled < 1 - 1e-12, 1 - filled, 0)
    return second + zeros * centre**2, fourth + zeros * centre**4
