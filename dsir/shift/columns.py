"""The centres and spreads of a matrix's columns. Solvers work on scaled columns, so users need not scale."""

import numpy as np
from scipy import sparse

from dsir.compiled.jit import Floats
from dsir.shift.linear import Matrix

_BLOCK = 1 << 16  # numbers, which stay in the cache
_ROUNDING = 1e-13  # of a column's mean; a smaller spread is no spread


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
    def summed(values: Floats) -> Floats:
        sums: Floats = shares @ sparse.csr_array((values, X.indices, X.indptr), X.shape)
        return sums

    zeros = 1 - summed(np.ones(X.nnz))
    zeros[zeros < 1e-12] = 0
    squares = (X.data - centre[X.indices]) ** 2
    return summed(squares) + zeros * centre**2, summed(squares**2) + zeros * centre**4
