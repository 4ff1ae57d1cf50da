"""The "stochastic" and "game" solvers: Adam on the weights, with gradients from the adversary's strategy."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from dsir.simd.jit import Floats, kernel
from dsir.trees.play import play
from dsir.trees.problem import Iterate, OnStep, TrainingProblem

_LEARNING_RATE = 0.1
_ITERATES = 20  # how many iterates a run reports
_TURNS = 100


def stochastic(problem: TrainingProblem, steps: int, _: float, rng: Generator, on_step: OnStep) -> None:
    """Run Adam on batches of 200 sentences, whose games are played for a fixed number of turns."""
    _adam(problem, lambda index, scores: play(scores, problem.games[index], _TURNS), 200, steps, rng, on_step)


def game(problem: TrainingProblem, steps: int, _: float, rng: Generator, on_step: OnStep) -> None:
    """Run Adam on batches of 10 sentences, whose games are solved by double oracle."""
    _adam(problem, problem.solve_game, 10, steps, rng, on_step)


def _adam(
    problem: TrainingProblem,
    strategies_of: Callable[[int, Floats], Floats],
    batch_size: int,
    steps: int,
    rng: Generator,
    on_step: OnStep,
) -> None:
    """`strategies_of` returns a sentence's p and q, given its index and its scores."""
    batch_size = min(batch_size, len(problem))
    features = problem.features
    weights = np.zeros(features.size)
    moments = np.zeros((2, features.size))
    for step in range(1, steps + 1):
        batch = rng.choice(len(problem), batch_size, replace=False).tolist()
        adversaries = ((index, strategies_of(index, features.scores(index, weights))[1]) for index in batch)
        gradient_sum = problem.excess_features(adversaries)
        # The rate falls to 0, or else the weights would keep circling the minimum.
        rate = _LEARNING_RATE * (1 - (step - 1) / steps)
        _update(weights, moments, gradient_sum, 1 / batch_size, problem.l2 / len(problem), rate, step)
        if (steps - step) % max(steps // _ITERATES, 1):
            on_step(None)
        else:
            on_step(Iterate(step, weights.copy()))


@kernel
def _update(
    weights: Floats, moments: Floats, gradient_sum: Floats, scale: float, decay: float, rate: float, step: int
) -> None:
    means = moments[0]
    squares = moments[1]
    rate /= 1 - 0.9**step
    bias_correction = 1 / (1 - 0.999**step)
    for k in range(len(weights)):
        gradient = gradient_sum[k] * scale + decay * weights[k]
        means[k] += 0.1 * (gradient - means[k])
        squares[k] += 0.001 * (gradient * gradient - squares[k])
        weights[k] -= rate * means[k] / (np.sqrt(squares[k] * bias_correction) + 1e-8)
