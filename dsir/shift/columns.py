"""Centring and scaling a matrix's columns. The solvers work on scaled columns, so users need not scale."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dsir.shift.linear import Matrix
from dsir.simd.jit import Floats

_BLOCK_ENTRIES = 1 << 16  # few enough to stay in the processor's cache
_ROUNDING = 1e-13  # A column is constant if its spread is under this fraction of its mean.


@dataclass(frozen=True)
class Scaling:
    """Converts between `coefficients`, of the user's columns, and `theta`, of centred and scaled ones.

    In both, the intercepts are the last row.
    """

    centre: Floats
    scale: Floats

    def coefficients(self, theta: Floats) -> Floats:
        slopes = self.scale[:, None] * theta[:-1]
        return np.vstack([slopes, theta[-1] - self.centre @ slopes])

    def theta(self, coefficients: Floats) -> Floats:
        slopes = coefficients[:-1]
        return np.vstack([slopes / self.scale[:, None], coefficients[-1] + self.centre @ slopes])

    def theta_gradient(self, gradient: Floats) -> Floats:
        """Convert a gradient with respect to the coefficients into one with respect to theta."""
        centred = gradient[:-1] - self.centre[:, None] * gradient[-1]
        return np.vstack([self.scale[:, None] * centred, gradient[-1]])


def moments(X: Matrix, shares: Floats, centred: bool) -> tuple[Floats, Floats, Floats]:
    """Return each column's centre, and its second and fourth moments about that centre.

    Rows are weighted by `shares`, which sum to 1. The centre is the mean if `centred`, and otherwise 0.
    """
    centre = shares @ X if centred else np.zeros(X.shape[1])
    second, fourth = (_sparse_moments if sparse.issparse(X) else _dense_moments)(X, shares, centre)
    varies = second > (_ROUNDING * centre) ** 2
    return centre, np.where(varies, second, 0), np.where(varies, fourth, 0)


def inverse_root(values: Floats) -> Floats:
    """Return 1 / sqrt(values), but 0 for 0, so that the coefficient of a constant column stays at 0."""
    return np.divide(1, np.sqrt(values), out=np.zeros(len(values)), where=values > 0)


def _dense_moments(X: Floats, shares: Floats, centre: Floats) -> tuple[Floats, Floats]:
    second, fourth = np.zeros((2, len(centre)))
    block_rows = _BLOCK_ENTRIES // len(centre) + 1
    for start in range(0, len(X), block_rows):
        rows = slice(start, start + block_rows)
        powers = X[rows] - centre
        for total in (second, fourth):
            total += shares[rows] @ np.square(powers, out=powers)
    return second, fourth


def _sparse_moments(X: Matrix, shares: Floats, centre: Floats) -> tuple[Floats, Floats]:
    stored_share, second, fourth = np.zeros((3, len(centre)))
    block_rows = max(_BLOCK_ENTRIES, 4 * len(centre)) * len(shares) // max(X.nnz, 1) + 1
    for start in range(0, len(shares), block_rows):
        rows = slice(start, start + block_rows)
        block = X[rows]  # a copy
        block.sum_duplicates()
        squares = np.square(block.data - centre.take(block.indices))
        for total, values in ((stored_share, np.ones(len(squares))), (second, squares), (fourth, squares**2)):
            block.data = values
            total += block.T @ shares[rows]
    zero_share = np.where(stored_share < 1 - 1e-12, 1 - stored_share, 0)
    return second + zero_share * centre**2, fourth + zero_share * centre**4
