"""Projection onto the hull of the trees, by consensus ADMM.

The hull is where n + 1 simpler sets meet. In the first, each word's heads sum to 1. In the k-th other,
the undirected edges could be directed away from word k.
"""

import numpy as np

from dsir.simd.jit import Floats, helper, kernel

# It keeps three matrices for each word.
MOST_WORDS = 200
_GROWTH = 1.1
_SWEEPS = 200
_SLACK = 0.01  # of the last residual: how exact the inner projections need to be


def project(point: Floats, single_root: bool, tolerance: float, steps: int) -> tuple[Floats, bool]:
    """The nearest marginals, and whether every residual is within the tolerance."""
    size = len(point)
    near, copies, spare = np.zeros((size, size)), np.zeros((3, size, size, size)), np.zeros((2, size, size))
    done = _admm(point, single_root, tolerance, steps, near, copies, np.ones(size), spare, np.empty(size))
    return near, done


@kernel
def _admm(
    point: Floats,
    single_root: bool,
    tolerance: float,
    steps: int,
    near: Floats,
    copies: Floats,
    rho: Floats,
    spare: Floats,
    column: Floats,
) -> bool:
    size, wanted, before = len(point), spare[0], spare[1]
    local, duals, directed = copies[0], copies[1], copies[2]
    _onto_heads(point, single_root, near, column)
    worst = 1.0
    for _ in range(steps):
        for k in range(1, size):
            for i in range(size):
                for j in range(size):
                    pull = size * rho[k]
                    local[k, i, j] = (2 * point[i, j] + pull * (near[i, j] + duals[k, i, j])) / (2 + pull)
            _onto_edges(local[k], k, directed[k], column, worst * _SLACK)
        for i in range(size):
            for j in range(size):
                pulled, pull = 2 * point[i, j], 2.0
                for k in range(1, size):
                    pulled += size * rho[k] * (local[k, i, j] - duals[k, i, j])
                    pull += size * rho[k]
                wanted[i, j], before[i, j] = pulled / pull, near[i, j]
        _onto_heads(wanted, single_root, near, column)
        moved, worst = _distance(near, before), 0.0
        for k in range(1, size):
            primal, dual = _distance(near, local[k]), rho[k] * moved
            worst = max(worst, primal, dual)
            growth = _GROWTH if primal > dual else 1 / _GROWTH if primal < dual else 1.0
            rho[k] *= growth
            for i in range(size):
                for j in range(size):
                    duals[k, i, j] = (duals[k, i, j] + near[i, j] - local[k, i, j]) / growth
        if worst <= tolerance:
            return True
    return False


@helper
def _distance(first: Floats, second: Floats) -> float:
    squares = 0.0
    for i in range(len(first)):
        for j in range(len(first)):
            squares += (first[i, j] - second[i, j]) ** 2
    return float(np.sqrt(squares))


@kernel
def _threshold(column: Floats) -> float:
    """What the simplex's projection subtracts. Michelot's rule needs no sort, and passes over -inf."""
    level, kept = -np.inf, len(column) + 1
    while True:
        mass, count = 0.0, 0
        for value in column:
            if value > level:
                mass, count = mass + value, count + 1
        if not 0 < count < kept:
            return level
        level, kept = (mass - 1) / count, count


@kernel
def _onto_heads(point: Floats, single_root: bool, near: Floats, column: Floats) -> None:
    """For a single root, search for the price of a root arc at which those arcs sum to 1."""
    size, low, high = len(point), 0.0, 0.0
    for word in range(1, size * single_root):
        for head in range(1, size):
            lead = point[0, word] - point[head, word]
            low, high = min(low, lead - 1), max(high, lead + 1)
    while True:
        price, roots = (low + high) / 2, 0.0
        for word in range(1, size):
            for head in range(size):
                column[head] = point[head, word]
            column[0] -= price
            column[word] = -np.inf
            level = _threshold(column)
            for head in range(size):
                near[head, word] = max(column[head] - level, 0.0)
            roots += near[0, word]
        if abs(roots - 1) < 1e-13 or not low < price < high:
            return
        low, high = (price, high) if roots > 1 else (low, price)


@kernel
def _onto_edges(point: Floats, k: int, directed: Floats, column: Floats, tolerance: float) -> None:
    """In place. `directed` is the direction of the edges away from k, which starts from the last call's."""
    size = len(point)
    for _ in range(_SWEEPS):
        change = 0.0
        for j in range(size):
            if j != k:
                for i in range(size):
                    column[i] = point[i, j] + point[j, i] - directed[j, i]
                column[j] = -np.inf
                level = _threshold(column)
                for i in range(size):
                    mass = max(column[i] - level, 0.0)
                    change, directed[i, j] = max(change, abs(mass - directed[i, j])), mass
        if change <= tolerance:
            break
    for i in range(size):
        for j in range(i):
            half = (directed[i, j] + directed[j, i] - point[i, j] - point[j, i]) / 2
            point[i, j] += half
            point[j, i] += half
