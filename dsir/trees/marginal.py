"""The Marginal solver: Frank-Wolfe on the adversary's arc marginals, from which the weights follow.

It moves one sentence at a time, as far as is best. The paper moves all at once, by a fixed schedule.
"""

import numpy as np

from dsir.simd.jit import Floats, kernel
from dsir.trees.oracle import inner
from dsir.trees.play import Board, turn
from dsir.trees.problem import Iterate, Problem, Watch

_CHECK_EVERY = 10


def marginal(problem: Problem, steps: int, tolerance: float, rng: np.random.Generator, watch: Watch) -> None:
    """A step is a pass over the sentences."""
    design = problem.design
    # p, q, their means over the steps, and q's next direction. At the gold trees the weights are 0.
    states = [np.stack([gold] * 5) for gold in problem.gold]
    weights = np.zeros(design.size)
    for step in range(1, steps + 1):
        longest = 2 / (step + 1)
        for k in rng.permutation(len(problem)).tolist():
            state, board, length = states[k], problem.boards[k], 0.0
            gain, square = _aim(design.scores(k, weights), state, longest, board)
            if gain > 0:
                curvature = design.square(k, state[4]) / problem.l2 + board.smoothing * square
                length = longest if gain >= longest * curvature else gain / curvature
                design.add(k, state[4], -length / problem.l2, weights)
            _go(state, length, 4 / (step + 3))
        if step % _CHECK_EVERY and step < steps:
            watch(None)
            continue
        # At the weights that minimise against q, the lower bound is one on the least objective too.
        mean = problem.excess((k, state[3]) for k, state in enumerate(states)) / -problem.l2
        low, _, high = problem.bounds(mean, lambda k, _: states[k][2:4]).tolist()
        watch(Iterate(step, mean, high, max(high - low, 0.0)))
        if high - low <= tolerance * abs(high):
            return


@kernel
def _aim(scores: Floats, state: Floats, step: float, board: Board) -> tuple[float, float]:
    """Take a turn, and set the way from q to its best tree. Returns the slope and the squared distance."""
    gain, way = turn(scores, state, step, board), state[4]
    for head in range(len(way)):
        for word in range(1, len(way)):
            way[head, word] = (board.heads[word] == head) - state[1, head, word]
    return gain, inner(way, way)


@kernel
def _go(state: Floats, length: float, share: float) -> None:
    for head in range(state.shape[1]):
        for word in range(1, state.shape[1]):
            state[1, head, word] += length * state[4, head, word]
            for player in range(2):
                state[2 + player, head, word] += share * (
                    state[player, head, word] - state[2 + player, head, word]
                )
