"""Which of a fit's iterates is kept: the last, or the best for the worst group of a validation set."""

import warnings

import numpy as np

from dsir.errors import DataError
from dsir.robust.rules import worst_weights
from dsir.shift.groups import Groups
from dsir.shift.linear import Data
from dsir.shift.objective import Objective
from dsir.shift.problem import scores
from dsir.simd.jit import Floats, Integers

Validation = tuple[Data, Groups]
_FEWEST = 10  # rows; with fewer, one row moves a score by over a tenth


class Keeper:
    """A watcher that keeps the last iterate."""

    def __init__(self) -> None:
        self.iterations = 0
        self.scores: list[float] = []

    def __call__(self, coefficients: Floats, weights: Floats) -> bool:
        self.iterations += 1
        self.coefficients, self.weights = coefficients, weights
        return False


class Stopper(Keeper):
    """Keeps the best by the worst group's score, or under CVaR the worst groups'. Their loss breaks ties."""

    def __init__(self, validation: Validation, objective: Objective, patience: int) -> None:
        super().__init__()
        (self._data, self._groups), self._patience = validation, patience
        sizes = self._groups.sizes
        self._present = np.flatnonzero(sizes)
        self._limits = (objective.limits(sizes) if objective.kind == "cvar" else np.ones(len(sizes)))[
            self._present
        ]
        self._best, self._best_at = (-np.inf, -np.inf), 0
        if (deciding := self._present[self._limits / sizes[self._present] > 1 / _FEWEST]).size:
            warnings.warn(
                f"The group {self._groups.labels[deciding[0]]!r} has under {_FEWEST} validation rows, so "
                "chance may decide when to stop. Give more, merge small groups, or turn early_stopping off.",
                stacklevel=3,
            )

    def __call__(self, coefficients: Floats, weights: Floats) -> bool:
        self.iterations += 1
        data, found = self._data, scores(self._data.X, coefficients)
        standing = self._worst(data.loss.merit(found, data.y)), self._worst(-data.loss(found, data.y)[0])
        self.scores.append(standing[0] * data.unit**2)
        if standing > self._best or self.iterations == 1:
            self._best, self._best_at = standing, self.iterations
            self.coefficients, self.weights = coefficients, weights
        return self.iterations - self._best_at >= self._patience

    def _worst(self, merits: Floats) -> float:
        means = self._groups.means(merits)[self._present]
        return float(worst_weights(-means, self._limits) @ means)


def held_out(groups: Groups, fraction: float, random: np.random.RandomState) -> tuple[Integers, Integers]:
    """Rows to train on and rows to validate on. Each group has some of both, unless it has one row alone."""
    held = np.zeros(len(groups.codes), bool)
    for rows in groups.members():
        held[random.permutation(rows)[: min(max(round(fraction * len(rows)), 1), len(rows) - 1)]] = True
    if not held.any():
        raise DataError("Each group has 1 sample, so early stopping can hold none out. Give X_val and y_val.")
    return np.flatnonzero(~held), np.flatnonzero(held)
