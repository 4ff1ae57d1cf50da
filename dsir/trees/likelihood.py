"""The baseline: a log-linear model of whole trees, fitted by L-BFGS."""

from typing import Any

import numpy as np
from scipy.optimize import minimize

from dsir.simd.jit import Floats
from dsir.trees.matrix_tree import log_sum_and_marginals
from dsir.trees.problem import Iterate, Problem, Watch

_CHECK_EVERY = 10


def likelihood(problem: Problem, steps: int, tolerance: float, _: np.random.Generator, watch: Watch) -> None:
    """The penalty makes |gradient|² / 2 l2 a duality gap, so this stops by the same rule as Marginal."""
    step, figures = 0, (0.0, 0.0)

    def objective(weights: Floats) -> tuple[float, Floats]:
        nonlocal figures
        value, slope = problem.l2 / 2 * float(weights @ weights), problem.l2 * weights
        for k, gold in enumerate(problem.gold):
            scores = problem.design.scores(k, weights)
            log_sum, marginals = log_sum_and_marginals(scores, problem.single_root)
            value += log_sum - float(np.vdot(scores, gold))
            problem.design.add(k, marginals - gold, 1.0, slope)
        figures = value / len(problem), float(slope @ slope) / (2 * problem.l2 * len(problem))
        return value, slope

    def after_step(intermediate_result: Any) -> None:
        nonlocal step
        step += 1
        if step == steps or figures[1] <= tolerance * figures[0]:
            raise StopIteration
        watch(None if step % _CHECK_EVERY else Iterate(step, intermediate_result.x.copy(), *figures))

    options = {"maxiter": steps, "ftol": 0, "gtol": 0}
    found = minimize(
        objective,
        np.zeros(problem.design.size),
        jac=True,
        method="L-BFGS-B",
        callback=after_step,
        options=options,
    )
    objective(found.x)
    watch(Iterate(step, found.x, *figures))
