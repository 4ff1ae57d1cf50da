"""Group DRO solved to convergence, by the exponential method of multipliers.

Each round takes group DRO's step on the groups' weights implicitly: at the losses that the model will have
after the step. That makes the model's objective smooth enough for L-BFGS, and the step stable however long
it is. Once the model is optimal for the current weights, the duality gap (the loss under the worst weights,
less the loss under the current ones) bounds what is left to gain.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from dsir.robust.rules import capped_log_softmax, worst_weights
from dsir.shift.columns import Scaling, inverse_root
from dsir.shift.linear import linear_scores
from dsir.shift.problem import IterateCallback, Problem
from dsir.simd.jit import Floats

# The step on the groups' log-weights, for losses of about 1. It grows with each round.
_FIRST_STEP = 2.0
_STEP_GROWTH = 3.0
_MAX_STEP = 1e4
_MIN_LOSS_SCALE = 1e-8
_MIN_LOG_WEIGHT = -20.0  # between rounds, so that a group which lost its weight can regain it
_MAX_ROUNDS = 200
_LBFGS_OPTIONS = {"ftol": 1e-15, "maxcor": 30, "maxls": 50, "maxfun": 1 << 30}
_lbfgs = partial(minimize, jac=True, method="L-BFGS-B")


class ExactSolver:
    """Solves one problem, and reports each L-BFGS iteration to the callback."""

    def __init__(self, problem: Problem, callback: IterateCallback) -> None:
        self._problem = problem
        self._callback = callback
        centre, variance, _ = problem.moments()
        self._scaling = Scaling(centre, inverse_root(np.where(variance > 0, variance + 10 * problem.l2, 0)))
        self._margins = problem.margins()
        self._max_weights = problem.objective.max_weights(problem.groups.sizes)
        self._log_weights = np.log(problem.objective.initial_weights(problem.groups.sizes))
        self._iterations = 0
        self._stopped = False

    def solve(self, max_iter: int, tol: float) -> bool:
        """Return whether the fit converged, or the callback stopped it, within `max_iter` iterations."""
        theta = self._problem.zero_coefficients().ravel()
        step = _FIRST_STEP
        loss_scale = 1.0
        # A round need only be as exact as its weights. If a later round were less exact, they could cycle.
        round_tol = 0.01 if self._max_weights.sum() > 1 + 1e-9 else 0
        for _ in range(_MAX_ROUNDS):
            evaluate = partial(self._evaluate, step / loss_scale, loss_scale)
            stop = {"maxiter": max_iter - self._iterations, "gtol": max(tol, round_tol) / np.sqrt(loss_scale)}
            theta = _lbfgs(evaluate, theta, callback=self._report, options=_LBFGS_OPTIONS | stop).x
            if self._stopped:
                return True
            evaluate(theta)
            if not self._iterations:  # The start is the optimum.
                self._report(theta)
            self._log_weights = np.maximum(self._next_log_weights, _MIN_LOG_WEIGHT)
            worst_loss = float(worst_weights(self._losses, self._max_weights) @ self._losses)
            assumed_scale = loss_scale
            loss_scale = max(worst_loss + self._penalty, _MIN_LOSS_SCALE)
            gap = (worst_loss - float(np.exp(self._next_log_weights) @ self._losses)) / loss_scale
            if self._iterations >= max_iter:
                return False
            if gap <= 10 * tol and round_tol <= tol and loss_scale > assumed_scale / 10:
                return True
            step = min(step * _STEP_GROWTH, _MAX_STEP)
            round_tol = min(round_tol / _STEP_GROWTH, gap / 100)
        return False

    def _evaluate(self, step: float, loss_scale: float, theta: Floats) -> tuple[float, Floats]:
        """Return the round's objective and gradient at `theta`, and remember the model and losses there."""
        problem = self._problem
        data = problem.data
        groups = problem.groups
        self._coefficients = self._scaling.coefficients(theta.reshape(data.X.shape[1] + 1, -1))
        row_losses, slopes = data.loss(linear_scores(data.X, self._coefficients), data.y)
        self._losses = groups.means(row_losses) + self._margins
        self._next_log_weights = capped_log_softmax(
            self._log_weights + step * self._losses, self._max_weights
        )
        self._penalty = problem.l2 * float(np.sum(self._coefficients[:-1] ** 2)) / 2
        weights = np.exp(self._next_log_weights)
        value = weights @ (self._losses - (self._next_log_weights - self._log_weights) / step) + self._penalty
        weighted_slopes = (weights / groups.sizes)[groups.codes, None] * slopes
        gradient = problem.gradient(data.X, weighted_slopes, self._coefficients)
        return float(value) / loss_scale, self._scaling.theta_gradient(gradient).ravel() / loss_scale

    def _report(self, _: Any) -> None:
        """Pass the callback the point that was evaluated last, which is where L-BFGS ends an iteration."""
        self._iterations += 1
        self._stopped = self._callback(self._coefficients, np.exp(self._next_log_weights))
        if self._stopped:
            raise StopIteration
