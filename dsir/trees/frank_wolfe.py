"""Projection onto the convex hull of the trees, by Frank-Wolfe with pairwise steps."""

import numpy as np

from dsir.simd.jit import Floats, Integers, kernel
from dsir.trees.oracle import TreeWorkspace, decode, hamming, inner, move_towards, new_workspace, tree_score

_MAX_ACTIVE_TREES = 100_000


def project(point: Floats, single_root: bool, tolerance: float, steps: int) -> tuple[Floats, bool]:
    """Return the arc marginals nearest to `point`, and whether their squared error is within `tolerance`."""
    size = len(point)
    steps = min(steps, 1 << 62)  # the kernel counts in 64 bits
    marginals = np.zeros((size, size))
    residual = np.empty((size, size))
    trees = np.empty((min(steps, _MAX_ACTIVE_TREES) + 2, size), np.int64)
    masses = np.empty(len(trees))
    workspace = new_workspace(size)
    converged = _pairwise(point, single_root, tolerance, steps, workspace, marginals, residual, trees, masses)
    return marginals, converged


@kernel
def _pairwise(
    point: Floats,
    single_root: bool,
    tolerance: float,
    steps: int,
    workspace: TreeWorkspace,
    marginals: Floats,
    residual: Floats,
    trees: Integers,
    masses: Floats,
) -> bool:
    """`marginals` mixes the active trees. Each step moves mass from the worst of them to the best of all."""
    size = len(point)
    active = 1
    decode(point, single_root, workspace, trees[0])
    move_towards(marginals, trees[0], 1.0)
    masses[0] = 1.0
    for steps_left in range(steps, -1, -1):
        for head in range(size):
            for word in range(size):
                residual[head, word] = point[head, word] - marginals[head, word]
        best_score = decode(residual, single_root, workspace, trees[active])
        if best_score - inner(residual, marginals) <= tolerance:  # the duality gap bounds the squared error
            return True
        if not steps_left or active == len(trees) - 1:
            break
        best = active
        worst = 0
        worst_score = np.inf
        for k in range(active):
            score = tree_score(residual, trees[k])
            if score < worst_score:
                worst = k
                worst_score = score
            if score == best_score and not hamming(trees[k], trees[active]):
                best = k
        if best == worst:  # the gap is only rounding error
            return True
        if best == active:
            masses[best] = 0.0
            active += 1
        step = min(masses[worst], (best_score - worst_score) / (2 * hamming(trees[best], trees[worst])))
        masses[best] += step
        masses[worst] -= step
        for word in range(1, size):
            marginals[trees[best, word], word] += step
            marginals[trees[worst, word], word] -= step
        if masses[worst] <= 0:
            active -= 1
            masses[worst] = masses[active]
            for word in range(1, size):
                trees[worst, word] = trees[active, word]
    return False
