"""The losses of linear models, as functions of their scores: an array with a row for each example."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg import helmert
from scipy.special import expit, log_softmax, softmax

from dsir.simd.jit import Floats

# Multiplies each row by a symmetric matrix of its own.
RowMatrices = Callable[[Floats], Floats]


class Loss(Protocol):
    contrasts: Floats  # scores @ contrasts are the model's outputs

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        """Each row's loss, and its slopes."""

    def curvature(self, scores: Floats) -> RowMatrices:
        """Each row's second derivatives."""

    def merit(self, scores: Floats, y: Any) -> Floats:
        """For each row, 1 if its class is predicted and otherwise 0; or minus its squared error."""


class Squared:
    """Half the squared error."""

    contrasts = np.ones((1, 1))

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        errors = scores - y[:, None]
        return errors[:, 0] ** 2 / 2, errors

    def curvature(self, scores: Floats) -> RowMatrices:
        return lambda rows: rows

    def merit(self, scores: Floats, y: Any) -> Floats:
        return -2 * self(scores, y)[0]


class Logistic:
    contrasts = np.ones((1, 1))

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        signs = 1.0 - 2 * y
        against = signs * scores[:, 0]
        return np.logaddexp(0, against), (signs * expit(against))[:, None]

    def curvature(self, scores: Floats) -> RowMatrices:
        variances = expit(scores) * expit(-scores)
        return lambda rows: variances * rows

    def merit(self, scores: Floats, y: Any) -> Floats:
        return np.asarray((scores[:, 0] > 0) == y, np.float64)


class Softmax:
    """With a score fewer than classes, so that the fit is unique. Orthonormal contrasts keep L2 as it is."""

    def __init__(self, classes: int) -> None:
        self.contrasts: Floats = helmert(classes)

    def __call__(self, scores: Floats, y: Any) -> tuple[Floats, Floats]:
        logs, own = log_softmax(scores @ self.contrasts, axis=1), (np.arange(len(y)), y)
        slopes = np.exp(logs)
        slopes[own] -= 1
        return -logs[own], slopes @ self.contrasts.T

    def curvature(self, scores: Floats) -> RowMatrices:
        chances = softmax(scores @ self.contrasts, axis=1)

        def times(rows: Floats) -> Floats:
            moved = chances * (rows @ self.contrasts)
            product: Floats = (moved - chances * moved.sum(axis=1, keepdims=True)) @ self.contrasts.T
            return product

        return times

    def merit(self, scores: Floats, y: Any) -> Floats:
        return np.asarray((scores @ self.contrasts).argmax(axis=1) == y, np.float64)
