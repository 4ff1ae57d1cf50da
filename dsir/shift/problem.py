"""A group DRO problem for a linear model, as its two solvers see it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dsir.shift.columns import moments
from dsir.shift.groups import Groups
from dsir.shift.linear import Data, Matrix
from dsir.shift.objective import Objective
from dsir.simd.jit import Floats

# Hears of the coefficients and the groups' weights after each iteration or epoch. True ends the fit.
Watcher = Callable[[Floats, Floats], bool]


@dataclass(frozen=True)
class Problem:
    """Coefficients have a column for each score, and the intercepts as their last row."""

    data: Data
    groups: Groups
    objective: Objective
    l2: float
    intercept: bool

    def zeros(self) -> Floats:
        return np.zeros((self.data.X.shape[1] + 1, len(self.data.loss.contrasts)))

    def margins(self) -> Floats:
        return self.objective.margins(self.groups.sizes) / self.data.unit**2

    def moments(self) -> tuple[Floats, Floats, Floats]:
        sizes = self.groups.sizes
        shares = (self.objective.first_weights(sizes) / sizes)[self.groups.codes]
        return moments(self.data.X, shares, self.intercept)

    def gradient(self, X: Matrix, slopes: Floats, coefficients: Floats) -> Floats:
        """From slopes that are already weighted."""
        return np.vstack([X.T @ slopes + self.l2 * coefficients[:-1], self.intercept * slopes.sum(axis=0)])


def scores(X: Matrix, coefficients: Floats) -> Floats:
    found: Floats = X @ coefficients[:-1] + coefficients[-1]
    return found
