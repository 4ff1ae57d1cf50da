"""The "marginal" solver: Frank-Wolfe on the adversary's arc marginals, from which the weights follow.

It moves one sentence at a time, with a line search. The paper moves all at once, by a fixed schedule.
"""

import numpy as np
from numpy.random import Generator

from dsir.simd.jit import Floats, kernel
from dsir.trees.oracle import inner
from dsir.trees.play import SentenceGame, play_turn
from dsir.trees.problem import Iterate, OnStep, TrainingProblem

_CHECK_EVERY = 10
# The matrices in a sentence's state: p, q, their running means over the steps, and q's next direction.
_P, _Q, _MEAN_P, _MEAN_Q, _DIRECTION = range(5)


def marginal(problem: TrainingProblem, steps: int, tolerance: float, rng: Generator, on_step: OnStep) -> None:
    """Make `steps` passes over the sentences, or stop at a duality gap of `tolerance` times the objective."""
    features = problem.features
    # Both players start at the gold trees, where the weights are 0.
    states = [np.stack([gold] * 5) for gold in problem.gold]
    weights = np.zeros(features.size)
    for step in range(1, steps + 1):
        max_length = 2 / (step + 1)
        for index in rng.permutation(len(problem)).tolist():
            state = states[index]
            game = problem.games[index]
            gain, squared_distance = _set_direction(features.scores(index, weights), state, max_length, game)
            length = 0.0
            if gain > 0:
                curvature = features.squared_norm(index, state[_DIRECTION]) / problem.l2
                curvature += game.smoothing * squared_distance
                length = max_length if gain >= max_length * curvature else gain / curvature
                features.add(index, state[_DIRECTION], -length / problem.l2, weights)
            _advance(state, length, 4 / (step + 3))
        if step % _CHECK_EVERY and step < steps:
            on_step(None)
            continue
        # These weights minimise against the mean q, so their lower bound also bounds the least objective.
        mean_weights = problem.excess_features(enumerate(state[_MEAN_Q] for state in states)) / -problem.l2
        bounds = problem.bounds(mean_weights, lambda index, _: states[index][_MEAN_P : _MEAN_Q + 1])
        low, _, high = bounds.tolist()
        on_step(Iterate(step, mean_weights, high, max(high - low, 0.0)))
        if high - low <= tolerance * abs(high):
            return


@kernel
def _set_direction(scores: Floats, state: Floats, step: float, game: SentenceGame) -> tuple[float, float]:
    """Play a turn, and aim q at the adversary's best tree. Return the gain and the squared distance to it."""
    gain = play_turn(scores, state, step, game)
    direction = state[_DIRECTION]
    for head in range(len(direction)):
        for word in range(1, len(direction)):
            direction[head, word] = (game.heads[word] == head) - state[_Q, head, word]
    return gain, inner(direction, direction)


@kernel
def _advance(state: Floats, length: float, mean_rate: float) -> None:
    """Move q along its direction, and update the running means of p and q."""
    for head in range(state.shape[1]):
        for word in range(1, state.shape[1]):
            state[_Q, head, word] += length * state[_DIRECTION, head, word]
            state[_MEAN_P, head, word] += mean_rate * (state[_P, head, word] - state[_MEAN_P, head, word])
            state[_MEAN_Q, head, word] += mean_rate * (state[_Q, head, word] - state[_MEAN_Q, head, word])
