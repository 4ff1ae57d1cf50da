"""A weighted fit by Newton's method, and the trace in Shimodaira's criterion, from the same Hessian."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from dsir.shift.design import Design
from dsir.shift.linear import Data
from dsir.shift.losses import RowMatrices
from dsir.simd.jit import Floats

MOST_FACTORISED = 2_000  # coefficients; a larger Hessian is never formed
PROBES = 32
_MOST_STEPS, _MOST_HALVINGS = 200, 50
_DONE = 1e-12  # twice what the next step would gain, in a loss of about 1
_STILL_MOVING = 0.1  # Newton's method adds about 1 to a logit that has no best value
_JITTER = 1e-13  # a category with one class alone has a coefficient without end, and no curvature


class _Factorised:
    def __init__(self, design: Design, weights: Floats, curvature: RowMatrices, scores: int) -> None:
        self._design, self._scores = design, scores
        hessian = self._summed(weights, curvature)
        jitter = _JITTER * max(hessian.trace(), 1e-3)
        hessian[np.diag_indices_from(hessian)] += np.repeat(design.penalty, scores) + jitter
        self._factor = cho_factor(hessian, check_finite=False)

    def _summed(self, weights: Floats, matrices: RowMatrices) -> Floats:
        columns, scores = len(self._design.penalty), self._scores
        total = np.empty((columns, scores, columns, scores))
        for a, unit in enumerate(np.eye(scores)):
            entries = matrices(np.broadcast_to(unit, (len(weights), scores)))
            for b in range(a + 1):
                total[:, a, :, b] = total[:, b, :, a] = self._design.gram(weights * entries[:, b])
        return total.reshape(columns * scores, -1)

    def solve(self, gradient: Floats) -> Floats:
        return np.reshape(cho_solve(self._factor, gradient.ravel(), check_finite=False), gradient.shape)

    def trace(self, weights: Floats, slopes: Floats) -> float:
        outer = self._summed(weights, lambda rows: slopes * (slopes * rows).sum(axis=1, keepdims=True))
        return float(cho_solve(self._factor, outer, check_finite=False).trace())


class _Iterative:
    def __init__(self, design: Design, weights: Floats, curvature: RowMatrices, scores: int) -> None:
        def times(flat: Floats) -> Floats:
            theta = flat.reshape(-1, scores)
            bent = weights[:, None] * curvature(design.matrix @ theta)
            return np.ravel(design.matrix.T @ bent + (design.penalty[:, None] + _JITTER) * theta)

        size = len(design.penalty) * scores
        self._design, self._hessian = design, LinearOperator((size, size), times, dtype=np.float64)

    def solve(self, gradient: Floats) -> Floats:
        return np.reshape(cg(self._hessian, gradient.ravel(), rtol=1e-3, maxiter=1000)[0], gradient.shape)

    def trace(self, weights: Floats, slopes: Floats) -> float:
        """Hutchinson's estimate. Every fit draws the same signs, so the errors of two fits are alike."""
        random, roots, total = np.random.default_rng(0), np.sqrt(weights)[:, None] * slopes, 0.0
        for _ in range(PROBES):
            probe = self._design.matrix.T @ (roots * random.choice([-1.0, 1.0], (len(roots), 1)))
            total += float(np.vdot(probe, self.solve(probe)))
        return total / PROBES


@dataclass(frozen=True)
class Fit:
    coefficients: Floats
    scores: Floats
    losses: Floats
    trace: float  # of J times the inverse of H
    converged: bool
    runaway: bool  # the loss has stopped falling, but some rows' scores still move


def fit(data: Data, design: Design, shares: Floats, ratios: Floats, start: Floats | None) -> Fit:
    """Minimise the mean loss under `shares`, plus the design's penalty."""
    scores_each = len(data.loss.contrasts)
    theta = np.zeros((len(design.penalty), scores_each)) if start is None else design.theta(start)
    kind = _Factorised if theta.size <= MOST_FACTORISED else _Iterative
    shrink = design.penalty[:, None]

    def at(theta: Floats) -> tuple[float, Floats, Floats, Floats]:
        scores = design.matrix @ theta
        losses, slopes = data.loss(scores, data.y)
        return shares @ losses + np.vdot(theta, shrink * theta) / 2, scores, losses, slopes

    value, scores, losses, slopes = at(theta)
    for _ in range(_MOST_STEPS):
        hessian = kind(design, shares, data.loss.curvature(scores), scores_each)
        gradient = design.matrix.T @ (shares[:, None] * slopes) + shrink * theta
        step = hessian.solve(gradient)
        converged, before = np.vdot(gradient, step) < _DONE, value
        for _ in range(_MOST_HALVINGS):
            value, scores, losses, slopes = at(moved := theta - step)
            if value <= before - np.vdot(gradient, step) / 4 + _DONE:
                break
            step /= 2
        theta = moved
        if converged:
            break
    trace = hessian.trace(ratios * shares, slopes)
    runaway = np.abs(design.matrix @ step)[shares > 0].max() > _STILL_MOVING
    return Fit(design.coefficients(theta), scores, losses, trace, bool(converged), bool(runaway))
