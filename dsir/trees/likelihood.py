"""The "likelihood" solver, which is the baseline: a log-linear model of whole trees, fitted by L-BFGS."""

from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.optimize import minimize

from dsir.simd.jit import Floats
from dsir.trees.matrix_tree import log_sum_and_marginals
from dsir.trees.problem import Iterate, OnStep, TrainingProblem

_CHECK_EVERY = 10


def likelihood(problem: TrainingProblem, steps: int, tolerance: float, _: Generator, on_step: OnStep) -> None:
    """Run L-BFGS for `steps`, or until the duality gap is within `tolerance` times the objective."""
    step = 0
    objective = gap = 0.0  # at the weights that were evaluated last

    def value_and_gradient(weights: Floats) -> tuple[float, Floats]:
        nonlocal objective, gap
        value = problem.l2 / 2 * float(weights @ weights)
        gradient = problem.l2 * weights
        for index, gold in enumerate(problem.gold):
            scores = problem.features.scores(index, weights)
            log_sum, marginals = log_sum_and_marginals(scores, problem.single_root)
            value += log_sum - float(np.vdot(scores, gold))
            problem.features.add(index, marginals - gold, 1.0, gradient)
        objective = value / len(problem)
        # The penalty makes the objective strongly convex, so |gradient|² / (2 l2) is a duality gap.
        gap = float(gradient @ gradient) / (2 * problem.l2 * len(problem))
        return value, gradient

    def after_step(intermediate_result: Any) -> None:
        nonlocal step
        step += 1
        if step == steps or gap <= tolerance * objective:
            raise StopIteration
        on_step(None if step % _CHECK_EVERY else Iterate(step, intermediate_result.x.copy(), objective, gap))

    start = np.zeros(problem.features.size)
    options = {"maxiter": steps, "ftol": 0, "gtol": 0}
    result = minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", callback=after_step, options=options
    )
    value_and_gradient(result.x)
    on_step(Iterate(step, result.x, objective, gap))
