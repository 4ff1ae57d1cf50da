"""Solver callbacks that keep one iterate: the last, or the best for the worst group of a validation set."""

import warnings

import numpy as np

from dsir.errors import DataError
from dsir.robust.rules import worst_weights
from dsir.shift.groups import Groups
from dsir.shift.linear import LabelledData, linear_scores
from dsir.shift.objective import GroupObjective
from dsir.simd.jit import Floats, Integers

_MIN_ROWS = 10  # In a smaller validation group, one row moves the accuracy by over a tenth.


class LastIterate:
    """Keeps the latest `coefficients` and group `weights`, and never stops the solver."""

    def __init__(self) -> None:
        self.iterations = 0
        self.validation_scores: list[float] = []

    def __call__(self, coefficients: Floats, weights: Floats) -> bool:
        self.iterations += 1
        self.coefficients = coefficients
        self.weights = weights
        return False


class EarlyStopping(LastIterate):
    """Keeps the iterate whose worst validation group (under CVaR, groups) scores best. Loss breaks ties."""

    def __init__(self, data: LabelledData, groups: Groups, objective: GroupObjective, patience: int) -> None:
        super().__init__()
        self._data = data
        self._groups = groups
        self._patience = patience
        self._best = (-np.inf, -np.inf)
        self._best_iteration = 0
        sizes = groups.sizes
        max_weights = objective.max_weights(sizes) if objective.kind == "cvar" else np.ones(len(sizes))
        self._present = np.flatnonzero(sizes)
        self._max_weights = max_weights[self._present]
        too_small = self._present[self._max_weights / sizes[self._present] > 1 / _MIN_ROWS]
        if too_small.size:
            warnings.warn(
                f"The group {groups.labels[too_small[0]]!r} has under {_MIN_ROWS} validation rows, so "
                "chance may decide when to stop. Give more, merge small groups, or turn early_stopping off.",
                stacklevel=3,
            )

    def __call__(self, coefficients: Floats, weights: Floats) -> bool:
        self.iterations += 1
        data = self._data
        scores = linear_scores(data.X, coefficients)
        losses, _ = data.loss(scores, data.y)
        metric = self._worst_mean(data.loss.metric(scores, data.y))
        self.validation_scores.append(metric * data.y_scale**2)
        quality = (metric, self._worst_mean(-losses))
        if quality > self._best or self.iterations == 1:
            self._best = quality
            self._best_iteration = self.iterations
            self.coefficients = coefficients
            self.weights = weights
        return self.iterations - self._best_iteration >= self._patience

    def _worst_mean(self, values: Floats) -> float:
        """Return the worst groups' mean of the rows' `values`, of which higher is better."""
        means = self._groups.means(values)[self._present]
        return float(worst_weights(-means, self._max_weights) @ means)


def split_by_group(
    groups: Groups, fraction: float, random: np.random.RandomState
) -> tuple[Integers, Integers]:
    """Return training rows, and a `fraction` of each group to validate on. A group's last row is kept."""
    held_out = np.zeros(len(groups.codes), bool)
    for rows in groups.members():
        count = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
        held_out[random.permutation(rows)[:count]] = True
    if not held_out.any():
        raise DataError("Each group has 1 sample, so early stopping can hold none out. Give X_val and y_val.")
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)
