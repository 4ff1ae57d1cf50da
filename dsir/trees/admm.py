"""Projection onto the convex hull of the trees, by consensus ADMM.

The hull is the intersection of n + 1 simpler sets. In the first, each word's head probabilities sum to 1.
In the k-th of the others, the undirected edges can be directed away from word k.
"""

import numpy as np

from dsir.simd.jit import Floats, helper, kernel

MAX_WORDS = 200  # memory is cubic: ADMM keeps three matrices for each word
_RHO_GROWTH = 1.1
_MAX_SWEEPS = 200
_INNER_TOLERANCE = 0.01  # of the inner projections, as a fraction of the last residual


def project(point: Floats, single_root: bool, tolerance: float, steps: int) -> tuple[Floats, bool]:
    """Return the arc marginals nearest to `point`, and whether every residual is within `tolerance`."""
    size = len(point)
    marginals = np.zeros((size, size))
    per_word = np.zeros((3, size, size, size))
    rho = np.ones(size)
    scratch = np.zeros((2, size, size))
    converged = _admm(point, single_root, tolerance, steps, marginals, per_word, rho, scratch, np.empty(size))
    return marginals, converged


@kernel
def _admm(
    point: Floats,
    single_root: bool,
    tolerance: float,
    steps: int,
    marginals: Floats,
    per_word: Floats,
    rho: Floats,
    scratch: Floats,
    column: Floats,
) -> bool:
    size = len(point)
    consensus = scratch[0]
    previous = scratch[1]
    local = per_word[0]
    duals = per_word[1]
    directed = per_word[2]
    _project_onto_heads(point, single_root, marginals, column)
    residual = 1.0
    for _ in range(steps):
        for k in range(1, size):
            penalty = size * rho[k]
            for i in range(size):
                for j in range(size):
                    shared = marginals[i, j] + duals[k, i, j]
                    local[k, i, j] = (2 * point[i, j] + penalty * shared) / (2 + penalty)
            _project_onto_edges(local[k], k, directed[k], column, residual * _INNER_TOLERANCE)
        for i in range(size):
            for j in range(size):
                weighted_sum = 2 * point[i, j]
                total_weight = 2.0
                for k in range(1, size):
                    weighted_sum += size * rho[k] * (local[k, i, j] - duals[k, i, j])
                    total_weight += size * rho[k]
                consensus[i, j] = weighted_sum / total_weight
                previous[i, j] = marginals[i, j]
        _project_onto_heads(consensus, single_root, marginals, column)
        change = _distance(marginals, previous)
        residual = 0.0
        for k in range(1, size):
            primal = _distance(marginals, local[k])
            dual = rho[k] * change
            residual = max(residual, primal, dual)
            growth = 1.0
            if primal > dual:
                growth = _RHO_GROWTH
            elif primal < dual:
                growth = 1 / _RHO_GROWTH
            rho[k] *= growth
            for i in range(size):
                for j in range(size):
                    duals[k, i, j] = (duals[k, i, j] + marginals[i, j] - local[k, i, j]) / growth
        if residual <= tolerance:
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
def _simplex_threshold(column: Floats) -> float:
    """Return what projection onto the simplex subtracts. Michelot's rule needs no sort, and ignores -inf."""
    threshold = -np.inf
    previous_count = len(column) + 1
    while True:
        mass = 0.0
        count = 0
        for value in column:
            if value > threshold:
                mass += value
                count += 1
        if not 0 < count < previous_count:
            return threshold
        threshold = (mass - 1) / count
        previous_count = count


@kernel
def _project_onto_heads(point: Floats, single_root: bool, marginals: Floats, column: Floats) -> None:
    """Make each word's heads sum to 1. For one root, bisect for the penalty at which root arcs do too."""
    size = len(point)
    low = high = 0.0
    if single_root:
        for word in range(1, size):
            for head in range(1, size):
                root_margin = point[0, word] - point[head, word]
                low = min(low, root_margin - 1)
                high = max(high, root_margin + 1)
    while True:
        root_penalty = (low + high) / 2
        root_mass = 0.0
        for word in range(1, size):
            for head in range(size):
                column[head] = point[head, word]
            column[0] -= root_penalty
            column[word] = -np.inf
            threshold = _simplex_threshold(column)
            for head in range(size):
                marginals[head, word] = max(column[head] - threshold, 0.0)
            root_mass += marginals[0, word]
        if abs(root_mass - 1) < 1e-13 or not low < root_penalty < high:
            return
        if root_mass > 1:
            low = root_penalty
        else:
            high = root_penalty


@kernel
def _project_onto_edges(point: Floats, k: int, directed: Floats, column: Floats, tolerance: float) -> None:
    """Project `point` in place. `directed` holds the edges directed away from k, as a warm start."""
    size = len(point)
    for _ in range(_MAX_SWEEPS):
        change = 0.0
        for j in range(size):
            if j != k:
                for i in range(size):
                    column[i] = point[i, j] + point[j, i] - directed[j, i]
                column[j] = -np.inf
                threshold = _simplex_threshold(column)
                for i in range(size):
                    mass = max(column[i] - threshold, 0.0)
                    change = max(change, abs(mass - directed[i, j]))
                    directed[i, j] = mass
        if change <= tolerance:
            break
    for i in range(size):
        for j in range(i):
            half = (directed[i, j] + directed[j, i] - point[i, j] - point[j, i]) / 2
            point[i, j] += half
            point[j, i] += half
