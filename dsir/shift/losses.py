"""The losses of linear models, as functions of their scores: an array with a row for each example."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg import helmert
from scipy.special import expit, log_softmax, softmax

from dsir.simd.jit import Floats

# A function that multiplies each row of an array by that row's own symmetric matrix.
RowMatrices = Callable[[Floats], Floats]


class RowLoss(Protocol):
    contrasts: Floats  # The model's outputs are scores @ contrasts.

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        """Return each row's loss, and its slopes: the loss's derivatives by the row's scores."""

    def curvature(self, scores: Floats) -> RowMatrices:
        """Return each row's matrix of second derivatives."""

    def metric(self, scores: Floats, y: Any) -> Floats:
        """Return each row's accuracy, 1 or 0; for a regression, minus its squared error."""


class SquaredLoss:
    """Half the squared error."""

    contrasts = np.ones((1, 1))

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        errors = scores - y[:, None]
        return errors[:, 0] ** 2 / 2, errors

    def curvature(self, scores: Floats) -> RowMatrices:
        return lambda rows: rows

    def metric(self, scores: Floats, y: Any) -> Floats:
        return -2 * self(scores, y)[0]


class LogisticLoss:
    contrasts = np.ones((1, 1))

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        signs = 1.0 - 2 * y
        wrong_logits = signs * scores[:, 0]
        return np.logaddexp(0, wrong_logits), (signs * expit(wrong_logits))[:, None]

    def curvature(self, scores: Floats) -> RowMatrices:
        variances = expit(scores) * expit(-scores)
        return lambda rows: variances * rows

    def metric(self, scores: Floats, y: Any) -> Floats:
        return np.asarray((scores[:, 0] > 0) == y, np.float64)


class SoftmaxLoss:
    """Has one score fewer than classes, so that the fit is unique. Orthonormal contrasts preserve L2."""

    def __init__(self, classes: int) -> None:
        self.contrasts: Floats = helmert(classes)

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        log_probabilities = log_softmax(scores @ self.contrasts, axis=1)
        true_class = (np.arange(len(y)), y)
        slopes = np.exp(log_probabilities)
        slopes[true_class] -= 1
        return -log_probabilities[true_class], slopes @ self.contrasts.T

    def curvature(self, scores: Floats) -> RowMatrices:
        probabilities = softmax(scores @ self.contrasts, axis=1)

        def multiply(rows: Floats) -> Floats:
            scaled = probabilities * (rows @ self.contrasts)
            product: Floats = (scaled - probabilities * scaled.sum(axis=1, keepdims=True)) @ self.contrasts.T
            return product

        return multiply

    def metric(self, scores: Floats, y: Any) -> Floats:
        return np.asarray((scores @ self.contrasts).argmax(axis=1) == y, np.float64)
