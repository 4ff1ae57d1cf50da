"""The sum of exp(score) over all trees, and each arc's share of it (Koo et al. 2007)."""

import numpy as np

from dsir.simd.jit import Floats
from dsir.trees.oracle import best_heads

# The marginals are differences of the inverse's entries, so their error is about 1e-16 times the largest.
_LARGEST_INVERSE = 1e4


def log_sum_and_marginals(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    scores = scores.copy()
    np.fill_diagonal(scores, -np.inf)
    tops = scores[:, 1:].max(axis=0)
    scores[:, 1:] -= tops
    scores[:, 0] = -np.inf
    log_sum, marginals = by_inverse(scores, single_root) or by_elimination(scores, single_root)
    return log_sum + float(tops.sum()), marginals


def by_inverse(scores: Floats, single_root: bool) -> tuple[float, Floats] | None:
    """None if the Laplacian is too near to singular, as when the best heads form a cycle by a wide margin."""
    weights = np.exp(scores)
    roots, arcs = weights[0, 1:], weights[1:, 1:]
    laplacian = np.diag(arcs.sum(axis=0) + roots * (not single_root)) - arcs
    if single_root:
        # Any one root arc is in every tree, so their common scale can go.
        scale = scores[0].max()
        laplacian[0] = roots[:] = np.exp(scores[0, 1:] - scale)
    sign, log_sum = np.linalg.slogdet(laplacian)
    if sign <= 0 or not np.abs(inverse := np.linalg.inv(laplacian)).max() < _LARGEST_INVERSE:
        return None
    if single_root:
        roots *= inverse[:, 0]
        inverse[:, 0] = 0
    else:
        roots *= inverse.diagonal()
    arcs *= inverse.diagonal() - inverse.T
    return float(log_sum + (scale if single_root else 0)), weights.clip(0, 1)


def by_elimination(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    """Remove the words one at a time, joining the arcs through each. This only adds, and in logs.

    The best tree's top word goes last. Every other word then keeps a likely head among those left, so none is
    divided by an arc that is masked.
    """
    order, top = np.arange(len(scores)), int(best_heads(scores, single_root).argmin()) + 1
    order[[1, top]] = top, 1
    swapped = np.ix_(order, order)
    log_sum, marginals = _eliminate(scores[swapped], single_root)
    return log_sum, marginals[swapped]


def _eliminate(scores: Floats, single_root: bool) -> tuple[float, Floats]:
    size, first = len(scores), np.full(len(scores), int(single_root))
    first[1] = 0  # a single root is a root that is taken only when no word is left
    joined, pivots = scores.copy(), np.zeros(size)

    def through(k: int) -> Floats:
        paths: Floats = joined[:k, k, None] + joined[k, :k] - pivots[k]
        np.fill_diagonal(paths, -np.inf)
        return paths

    for k in range(size - 1, 0, -1):
        pivots[k] = np.logaddexp.reduce(joined[first[k] : k, k])
        joined[:k, :k] = np.logaddexp(joined[:k, :k], through(k))
    # The derivative of those steps, in reverse, with each term a probability.
    divisors, marginals = np.where(np.isfinite(joined), joined, 0), np.zeros((size, size))
    for k in range(1, size):
        paths = marginals[:k, :k] * np.exp(through(k) - divisors[:k, :k])
        marginals[k, :k], marginals[:k, k] = paths.sum(axis=0), paths.sum(axis=1)
        marginals[first[k] : k, k] += (1 - paths.sum()) * np.exp(joined[first[k] : k, k] - pivots[k])
    return float(pivots.sum()), (marginals * np.exp(scores - divisors)).clip(0, 1)
