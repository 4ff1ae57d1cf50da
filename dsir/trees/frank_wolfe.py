"""Projection onto the hull of the trees, by Frank-Wolfe with pairwise steps."""

import numpy as np

from dsir.simd.jit import Floats, Integers, kernel
from dsir.trees.oracle import Room, best, differing, inner, move, room_for, total

_MOST_TREES = 100_000


def project(point: Floats, single_root: bool, tolerance: float, steps: int) -> tuple[Floats, bool]:
    """The nearest marginals, and whether the gap, which bounds the squared error, is within the tolerance."""
    size = len(point)
    near, rest = np.zeros((size, size)), np.empty((size, size))
    most = min(steps, _MOST_TREES) + 2
    trees, masses = np.empty((most, size), np.int64), np.empty(most)
    return near, _pairwise(
        point, single_root, tolerance, min(steps, 1 << 62), room_for(size), near, rest, trees, masses
    )


@kernel
def _pairwise(
    point: Floats,
    single_root: bool,
    tolerance: float,
    steps: int,
    room: Room,
    near: Floats,
    rest: Floats,
    trees: Integers,
    masses: Floats,
) -> bool:
    """`near` mixes the active trees. Each step moves mass from the worst of them to the best of all."""
    size, active = len(point), 1
    best(point, single_root, room, trees[0])
    move(near, trees[0], 1.0)
    masses[0] = 1.0
    for steps_left in range(steps, -1, -1):
        for head in range(size):
            for word in range(size):
                rest[head, word] = point[head, word] - near[head, word]
        top = best(rest, single_root, room, trees[active])
        if top - inner(rest, near) <= tolerance:
            return True
        if not steps_left or active == len(trees) - 1:
            break
        worst, least, to = 0, np.inf, active
        for k in range(active):
            score = total(rest, trees[k])
            if score < least:
                worst, least = k, score
            if score == top and not differing(trees[k], trees[active]):
                to = k
        if to == worst:  # the gap is rounding alone
            return True
        if to == active:
            masses[to], active = 0.0, active + 1
        step = min(masses[worst], (top - least) / (2 * differing(trees[to], trees[worst])))
        masses[to] += step
        masses[worst] -= step
        for word in range(1, size):
            near[trees[to, word], word] += step
            near[trees[worst, word], word] -= step
        if masses[worst] <= 0:
            active -= 1
            masses[worst] = masses[active]
            for word in range(1, size):
                trees[worst, word] = trees[active, word]
    return False
