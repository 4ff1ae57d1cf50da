"""The Stochastic and Game solvers: Adam on the weights, with the adversary's reply for a gradient."""

from collections.abc import Callable

import numpy as np

from dsir.simd.jit import Floats, kernel
from dsir.trees.play import played
from dsir.trees.problem import Iterate, Problem, Watch

# A sentence's p and q, from its number and its scores.
Reply = Callable[[int, Floats], Floats]
_RATE = 0.1
_CHECKS = 20
_TURNS = 100


def stochastic(problem: Problem, steps: int, _: float, rng: np.random.Generator, watch: Watch) -> None:
    _adam(problem, lambda k, scores: played(scores, problem.boards[k], _TURNS), 200, steps, rng, watch)


def game(problem: Problem, steps: int, _: float, rng: np.random.Generator, watch: Watch) -> None:
    _adam(problem, problem.solved, 10, steps, rng, watch)


def _adam(
    problem: Problem, reply: Reply, batch: int, steps: int, rng: np.random.Generator, watch: Watch
) -> None:
    """The rate falls to 0, without which the weights would keep circling the minimum."""
    batch, design = min(batch, len(problem)), problem.design
    weights, moments = np.zeros(design.size), np.zeros((2, design.size))

    for step in range(1, steps + 1):
        drawn = rng.choice(len(problem), batch, replace=False).tolist()
        excess = problem.excess((k, reply(k, design.scores(k, weights))[1]) for k in drawn)
        rate = _RATE * (1 - (step - 1) / steps)
        _update(weights, moments, excess, 1 / batch, problem.l2 / len(problem), rate, step)
        if (steps - step) % max(steps // _CHECKS, 1):
            watch(None)
        else:
            watch(Iterate(step, weights.copy()))


@kernel
def _update(
    weights: Floats, moments: Floats, excess: Floats, scale: float, decay: float, rate: float, step: int
) -> None:
    means, squares = moments[0], moments[1]
    rate, unbiased = rate / (1 - 0.9**step), 1 / (1 - 0.999**step)
    for k in range(len(weights)):
        slope = excess[k] * scale + decay * weights[k]
        means[k] += 0.1 * (slope - means[k])
        squares[k] += 0.001 * (slope * slope - squares[k])
        weights[k] -= rate * means[k] / (np.sqrt(squares[k] * unbiased) + 1e-8)
