"""Group DRO to convergence, by the exponential method of multipliers.

Each round takes group DRO's step on the weights implicitly, at the losses that the model will have after
it. That makes the model's objective a smooth one for L-BFGS, and the step stable however long it is.
Once the model is the best for the weights, the worst weights' loss less theirs bounds what is left to gain.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from dsir.robust.rules import capped_log_softmax, worst_weights
from dsir.shift.columns import Scaling, inverse_root
from dsir.shift.problem import Problem, Watcher, scores
from dsir.simd.jit import Floats

_FIRST_STEP, _GROWTH, _LONGEST_STEP = 2.0, 3.0, 1e4  # for losses of 1
_LEAST_LOSS = 1e-8
_FLOOR = -20.0  # of a log-weight between rounds, so that its group can come back
_MOST_ROUNDS = 200
_OPTIONS = {"ftol": 1e-15, "maxcor": 30, "maxls": 50, "maxfun": 1 << 30}
_lbfgs = partial(minimize, jac=True, method="L-BFGS-B")


class Exact:
    def __init__(self, problem: Problem, watcher: Watcher) -> None:
        self._problem, self._watcher = problem, watcher
        centre, second, _ = problem.moments()
        self._scaling = Scaling(centre, inverse_root(second + 10 * problem.l2 * (second > 0)))
        self._sizes, self._margins = problem.groups.sizes, problem.margins()
        self._limits = problem.objective.limits(self._sizes)
        self._log_weights = np.log(problem.objective.first_weights(self._sizes))
        self._iterations, self._stopped = 0, False

    def solve(self, max_iter: int, tol: float) -> bool:
        """Whether it converged, or was stopped by the watcher."""
        theta, step, level = self._problem.zeros().ravel(), _FIRST_STEP, 1.0
        # A round need only be as exact as its weights. If a later one were rougher, they could cycle.
        rough = 0.01 if self._limits.sum() > 1 + 1e-9 else 0
        for _ in range(_MOST_ROUNDS):
            value = partial(self._value, step / level, level)
            ends = {"maxiter": max_iter - self._iterations, "gtol": max(tol, rough) / np.sqrt(level)}
            theta = _lbfgs(value, theta, callback=self._moved, options=_OPTIONS | ends).x
            if self._stopped:
                return True
            value(theta)
            if not self._iterations:  # the start is the optimum
                self._moved(theta)
            self._log_weights, weights = np.maximum(self._proposed, _FLOOR), np.exp(self._proposed)
            worst = float(worst_weights(self._losses, self._limits) @ self._losses)
            assumed, level = level, max(worst + self._penalty, _LEAST_LOSS)
            gap = (worst - float(weights @ self._losses)) / level
            if self._iterations >= max_iter:
                return False
            if gap <= 10 * tol and rough <= tol and level > assumed / 10:
                return True
            step, rough = min(step * _GROWTH, _LONGEST_STEP), min(rough / _GROWTH, gap / 100)
        return False

    def _value(self, step: float, level: float, flat: Floats) -> tuple[float, Floats]:
        problem = self._problem
        data, codes = problem.data, problem.groups.codes
        self._coefficients = coefficients = self._scaling.coefficients(flat.reshape(data.X.shape[1] + 1, -1))
        losses, slopes = data.loss(scores(data.X, coefficients), data.y)
        self._losses = np.bincount(codes, losses) / self._sizes + self._margins
        self._proposed = capped_log_softmax(self._log_weights + step * self._losses, self._limits)
        self._penalty = problem.l2 * float(np.sum(coefficients[:-1] ** 2)) / 2
        weights = np.exp(self._proposed)
        value = weights @ (self._losses - (self._proposed - self._log_weights) / step) + self._penalty
        gradient = problem.gradient(data.X, (weights / self._sizes)[codes, None] * slopes, coefficients)
        return float(value) / level, self._scaling.gradient(gradient).ravel() / level

    def _moved(self, _: Any) -> None:
        """L-BFGS ends an iteration at the point that it evaluated last."""
        self._iterations += 1
        self._stopped = self._watcher(self._coefficients, np.exp(self._proposed))
        if self._stopped:
            raise StopIteration
