"""The partition function and the arc marginals, by the matrix-tree theorem (Koo et al. 2007)."""

import numpy as np

from dsir.simd.jit import Floats
from dsir.trees.oracle import best_heads

# The marginals are differences of the inverse's entries, so their error is about 1e-16 times the largest.
_MAX_INVERSE = 1e4


def log_sum_and_marginals(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    """Return the log of the sum of exp(score) over all trees, and each arc's share of that sum."""
    scores = scores.copy()
    np.fill_diagonal(scores, -np.inf)
    maxima = scores[:, 1:].max(axis=0)
    scores[:, 1:] -= maxima
    scores[:, 0] = -np.inf
    log_sum, marginals = by_inverse(scores, single_root) or by_elimination(scores, single_root)
    return log_sum + float(maxima.sum()), marginals


def by_inverse(scores: Floats, single_root: bool) -> tuple[float, Floats] | None:
    """Invert the Laplacian. Return None if it is nearly singular, as when the best heads form a cycle."""
    weights = np.exp(scores)
    # These are views, which turn `weights` into the marginals in place.
    roots = weights[0, 1:]
    arcs = weights[1:, 1:]
    if single_root:
        # Every tree has exactly one root arc, so their common scale can be taken out.
        root_scale = scores[0].max()
        laplacian = np.diag(arcs.sum(axis=0)) - arcs
        laplacian[0] = roots[:] = np.exp(scores[0, 1:] - root_scale)
    else:
        root_scale = 0
        laplacian = np.diag(arcs.sum(axis=0) + roots) - arcs
    sign, log_sum = np.linalg.slogdet(laplacian)
    if sign <= 0:
        return None
    inverse = np.linalg.inv(laplacian)
    if not np.abs(inverse).max() < _MAX_INVERSE:
        return None
    if single_root:
        roots *= inverse[:, 0]
        inverse[:, 0] = 0
    else:
        roots *= inverse.diagonal()
    arcs *= inverse.diagonal() - inverse.T
    return float(log_sum + root_scale), weights.clip(0, 1)


def by_elimination(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    """Remove the words one at a time, joining the arcs through each. This only adds, and works in logs.

    The best tree's root word goes last. Every other word then keeps a likely head among those left, so no
    step divides by a masked arc.
    """
    root_word = int(best_heads(scores, single_root).argmin()) + 1
    order = np.arange(len(scores))
    order[[1, root_word]] = root_word, 1
    swapped = np.ix_(order, order)
    log_sum, marginals = _eliminate(scores[swapped], single_root)
    return log_sum, marginals[swapped]


def _eliminate(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    size = len(scores)
    first_head = np.full(size, int(single_root))
    first_head[1] = 0  # with a single root, only the last word left may attach to the root
    reduced = scores.copy()
    pivots = np.zeros(size)

    def paths_through(k: int) -> Floats:
        paths: Floats = reduced[:k, k, None] + reduced[k, :k] - pivots[k]
        np.fill_diagonal(paths, -np.inf)
        return paths

    for k in range(size - 1, 0, -1):
        pivots[k] = np.logaddexp.reduce(reduced[first_head[k] : k, k])
        reduced[:k, :k] = np.logaddexp(reduced[:k, :k], paths_through(k))
    # Differentiate those steps in reverse order. Each term is a probability.
    divisors = np.where(np.isfinite(reduced), reduced, 0)
    marginals = np.zeros((size, size))
    for k in range(1, size):
        paths = marginals[:k, :k] * np.exp(paths_through(k) - divisors[:k, :k])
        marginals[k, :k] = paths.sum(axis=0)
        marginals[:k, k] = paths.sum(axis=1)
        heads = slice(first_head[k], k)
        marginals[heads, k] += (1 - paths.sum()) * np.exp(reduced[heads, k] - pivots[k])
    return float(pivots.sum()), (marginals * np.exp(scores - divisors)).clip(0, 1)
