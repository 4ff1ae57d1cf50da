"""Rising curves from a linear model's predictions to its labels, fitted on held-out predictions."""

from typing import NamedTuple

import numpy as np

from dsir.scorers.regression import Ridge, SparseMatrix, SparseRows, fit_logistic
from dsir.simd.jit import Floats

_KNEE_QUANTILE = 0.8  # of the predictions
_SLOPE_SPREAD = 0.3  # the prior standard deviation of a change to the slope
_LEAST_SLOPE = 0.1  # with no slope, all scores would be equal


class Calibration(NamedTuple):
    """A prediction p becomes `slope` p + `shift`, which rises `top_slope` times as fast above `knee`."""

    slope: float
    shift: float
    knee: float = 0.0
    top_slope: float = 1.0

    def apply(self, predictions: Floats) -> Floats:
        """Return the calibrated predictions."""
        straight = self.slope * predictions + self.shift
        bent: Floats = straight + (self.top_slope - 1) * np.maximum(straight - self.knee, 0)
        return bent


def logistic_curve(predictions: Floats, labels: Floats) -> Calibration:
    """Return what turns predictions into the log-odds of the label 1, by Platt's method."""
    ones = labels.sum()
    zeros = len(labels) - ones
    # Labels short of 0 and 1 keep the slope finite if the classes do not overlap.
    softened = np.where(labels == 1, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    mean = float(predictions.mean())
    penalty = 0.01 * float(predictions.var()) + 1e-12
    curve = fit_logistic(_matrix_of([predictions - mean]), softened, penalty)
    slope = max(float(curve.coefficients[0]), _LEAST_SLOPE)
    return Calibration(slope, curve.intercept - slope * mean)


def bent_line(predictions: Floats, labels: Floats) -> Calibration:
    """Return a line with one bend through the labels. A linear model tends to understate the highest."""
    knee = float(np.quantile(predictions, _KNEE_QUANTILE))
    sides = [np.minimum(predictions - knee, 0), np.maximum(predictions - knee, 0)]
    errors = labels - predictions
    penalty = float(errors.var()) / _SLOPE_SPREAD**2 + 1e-30
    changes = Ridge(_matrix_of(sides), errors, np.ones(len(errors))).solve(penalty).coefficients
    below, above = np.maximum(1 + changes, _LEAST_SLOPE).tolist()
    score_at_knee = float((labels - below * sides[0] - above * sides[1]).mean())
    return Calibration(below, score_at_knee - below * knee, score_at_knee, above / below)


def _matrix_of(columns: list[Floats]) -> SparseMatrix:
    height = len(columns[0])
    indices = np.tile(np.arange(len(columns), dtype=np.uint32), height)
    rows = SparseRows(len(columns) * np.arange(height + 1), indices, np.column_stack(columns).ravel())
    return SparseMatrix.of(rows, len(columns))
