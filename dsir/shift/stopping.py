"""Which of a fit's iterates is kept: the last, or the best for the worst group of a validation set."""

import numpy as np

from dsir.compiled.jit import Floats, Integers
from dsir.errors import DataError
from dsir.shift.groups import Groups
from dsir.shift.linear import Data
from dsir.shift.problem import scores

Validation = tuple[Data, Groups]


class Keeper:
    """A watcher. Of iterates that score alike it keeps the later, which is nearer to the optimum."""

    def __init__(self, validation: Validation | None, patience: int) -> None:
        self._validation, self._patience = validation, patience
        self.iterations = 0
        self.scores: list[float] = []

    def __call__(self, coefficients: Floats, weights: Floats) -> bool:
        self.iterations += 1
        if self._validation:
            data, groups = self._validation
            merits = data.loss.merit(scores(data.X, coefficients), data.y)
            self.scores.append(float(np.nanmin(groups.means(merits))) * data.unit**2)
        if not self.scores or self.scores[-1] == max(self.scores):
            self.coefficients, self.weights = coefficients, weights
        return bool(self.scores) and self.iterations - 1 - int(np.argmax(self.scores)) >= self._patience


def held_out(groups: Groups, fraction: float, random: np.random.RandomState) -> tuple[Integers, Integers]:
    """Rows to train on and rows to validate on. Each group has some of both, unless it has one row alone."""
    held = np.zeros(len(groups.codes), bool)
    for rows in groups.members():
        held[random.permutation(rows)[: min(max(round(fraction * len(rows)), 1), len(rows) - 1)]] = True
    if not held.any():
        raise DataError("Each group has 1 sample, so early stopping can hold none out. Give X_val and y_val.")
    return np.flatnonzero(~held), np.flatnonzero(held)
