"""A group DRO problem for a linear model, as the two solvers see it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dsir.shift.columns import moments
from dsir.shift.groups import Groups
from dsir.shift.linear import LabelledData, Matrix
from dsir.shift.objective import GroupObjective
from dsir.simd.jit import Floats

# Takes the coefficients and the groups' weights after each iteration or epoch, and returns True to stop.
IterateCallback = Callable[[Floats, Floats], bool]


@dataclass(frozen=True)
class Problem:
    """Coefficients have a column for each score, and the intercepts as their last row."""

    data: LabelledData
    groups: Groups
    objective: GroupObjective
    l2: float
    intercept: bool

    def zero_coefficients(self) -> Floats:
        return np.zeros((self.data.X.shape[1] + 1, len(self.data.loss.contrasts)))

    def margins(self) -> Floats:
        """Return the objective's margins, in the units of the loss on scaled y."""
        return self.objective.margins(self.groups.sizes) / self.data.y_scale**2

    def moments(self) -> tuple[Floats, Floats, Floats]:
        """Return the columns' centres, second and fourth moments, under the groups' initial weights."""
        sizes = self.groups.sizes
        shares = (self.objective.initial_weights(sizes) / sizes)[self.groups.codes]
        return moments(self.data.X, shares, self.intercept)

    def gradient(self, X: Matrix, slopes: Floats, coefficients: Floats) -> Floats:
        """Return the penalised loss's gradient, from the rows `X` and their already weighted `slopes`."""
        by_intercept = slopes.sum(axis=0) if self.intercept else np.zeros(slopes.shape[1])
        return np.vstack([X.T @ slopes + self.l2 * coefficients[:-1], by_intercept])
