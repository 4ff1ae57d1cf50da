"""A weighted fit by Newton's method, and the trace in Shimodaira's criterion, from the same Hessian."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from dsir.shift.design import Design
from dsir.shift.linear import LabelledData
from dsir.shift.losses import RowMatrices
from dsir.simd.jit import Floats

MAX_DENSE_HESSIAN = 2_000  # coefficients; a larger Hessian is never formed
_TRACE_PROBES = 32
_MAX_STEPS = 200
_MAX_HALVINGS = 50
_TOLERANCE = 1e-12  # on twice what the next step would gain, in a loss of about 1
_DIVERGING_STEP = 0.1  # Each step adds about 1 to a logit that has no finite optimum.
_JITTER = 1e-13  # A category that has only one class has an infinite coefficient, and no curvature.


@dataclass(frozen=True)
class NewtonFit:
    coefficients: Floats
    scores: Floats
    losses: Floats  # of each row
    trace: float  # tr(J H⁻¹), as in IC_w
    converged: bool
    diverging: bool  # The loss has stopped falling, but some rows' scores still move.


def fit(
    data: LabelledData, design: Design, shares: Floats, ratios: Floats, start: Floats | None
) -> NewtonFit:
    """Minimise the mean loss, with rows weighted by `shares`, plus the design's penalty.

    The density `ratios` enter only the trace. `start` is the coefficients to begin from, or None for zeros.
    """
    width = len(data.loss.contrasts)  # scores in a row
    theta = np.zeros((len(design.penalty), width)) if start is None else design.theta(start)
    hessian_class = _DenseHessian if theta.size <= MAX_DENSE_HESSIAN else _ImplicitHessian
    penalty = design.penalty[:, None]

    def evaluate(theta: Floats) -> tuple[float, Floats, Floats, Floats]:
        scores = design.matrix @ theta
        losses, slopes = data.loss(scores, data.y)
        return shares @ losses + np.vdot(theta, penalty * theta) / 2, scores, losses, slopes

    value, scores, losses, slopes = evaluate(theta)
    for _ in range(_MAX_STEPS):
        hessian = hessian_class(design, shares, data.loss.curvature(scores), width)
        gradient = design.matrix.T @ (shares[:, None] * slopes) + penalty * theta
        step = hessian.solve(gradient)
        converged = bool(np.vdot(gradient, step) < _TOLERANCE)
        previous_value = value
        for _ in range(_MAX_HALVINGS):
            next_theta = theta - step
            value, scores, losses, slopes = evaluate(next_theta)
            if value <= previous_value - np.vdot(gradient, step) / 4 + _TOLERANCE:
                break
            step /= 2
        theta = next_theta
        if converged:
            break
    trace = hessian.trace(ratios * shares, slopes)
    diverging = bool(np.abs(design.matrix @ step)[shares > 0].max() > _DIVERGING_STEP)
    return NewtonFit(design.coefficients(theta), scores, losses, trace, converged, diverging)


class _DenseHessian:
    """Formed in full, and solved by its Cholesky factor."""

    def __init__(self, design: Design, weights: Floats, curvature: RowMatrices, width: int) -> None:
        self._design = design
        self._width = width
        hessian = self._sum_over_rows(weights, curvature)
        jitter = _JITTER * max(hessian.trace(), 1e-3)
        hessian[np.diag_indices_from(hessian)] += np.repeat(design.penalty, width) + jitter
        self._factor = cho_factor(hessian, check_finite=False)

    def solve(self, gradient: Floats) -> Floats:
        return np.reshape(cho_solve(self._factor, gradient.ravel(), check_finite=False), gradient.shape)

    def trace(self, weights: Floats, slopes: Floats) -> float:
        """Return tr(J H⁻¹), where J is the weighted sum of the outer products of the rows' gradients."""
        J = self._sum_over_rows(weights, lambda rows: slopes * (slopes * rows).sum(axis=1, keepdims=True))
        return float(cho_solve(self._factor, J, check_finite=False).trace())

    def _sum_over_rows(self, weights: Floats, matrices: RowMatrices) -> Floats:
        """Return the weighted sum of x xᵀ ⊗ M, for each row x of the design and its matrix M."""
        columns = len(self._design.penalty)
        total = np.empty((columns, self._width, columns, self._width))
        for a, unit_vector in enumerate(np.eye(self._width)):
            entries = matrices(np.broadcast_to(unit_vector, (len(weights), self._width)))
            for b in range(a + 1):
                total[:, a, :, b] = total[:, b, :, a] = self._design.gram(weights * entries[:, b])
        return total.reshape(columns * self._width, -1)


class _ImplicitHessian:
    """Known only by its products with vectors, and solved by conjugate gradients."""

    def __init__(self, design: Design, weights: Floats, curvature: RowMatrices, width: int) -> None:
        def multiply(vector: Floats) -> Floats:
            theta = vector.reshape(-1, width)
            by_row = weights[:, None] * curvature(design.matrix @ theta)
            return np.ravel(design.matrix.T @ by_row + (design.penalty[:, None] + _JITTER) * theta)

        size = len(design.penalty) * width
        self._design = design
        self._operator = LinearOperator((size, size), multiply, dtype=np.float64)

    def solve(self, gradient: Floats) -> Floats:
        return np.reshape(cg(self._operator, gradient.ravel(), rtol=1e-3, maxiter=1000)[0], gradient.shape)

    def trace(self, weights: Floats, slopes: Floats) -> float:
        """Estimate tr(J H⁻¹) by Hutchinson's method. Every fit draws the same signs, so they err alike."""
        random = np.random.default_rng(0)
        scaled_slopes = np.sqrt(weights)[:, None] * slopes
        total = 0.0
        for _ in range(_TRACE_PROBES):
            probe = self._design.matrix.T @ (scaled_slopes * random.choice([-1.0, 1.0], (len(slopes), 1)))
            total += float(np.vdot(probe, self.solve(probe)))
        return total / _TRACE_PROBES
