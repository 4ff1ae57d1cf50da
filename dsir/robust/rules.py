"""Each rule takes the groups' mean losses in a batch, NaN for an absent group, and gives their weights."""

from typing import Protocol

import numpy as np
from scipy.special import log_softmax, softmax

from dsir.compiled.jit import Floats, Integers


class Rule(Protocol):
    def update(self, losses: Floats) -> Floats: ...


class DoReMi:
    """Xie et al. 2023. Its losses are excess losses; an absent group keeps its last, at first `unseen`."""

    def __init__(self, groups: int, unseen: float, step_size: float = 1.0, smoothing: float = 1e-3) -> None:
        self._step_size, self._smoothing = step_size, smoothing
        self._excess = np.full(groups, unseen)
        self._weights = np.full(groups, 1 / groups)

    def update(self, losses: Floats) -> Floats:
        self._excess = np.where(np.isnan(losses), self._excess, losses)
        moved = softmax(np.log(self._weights) + self._step_size * self._excess)
        self._weights = (1 - self._smoothing) * moved + self._smoothing / len(moved)
        return self._weights


class GroupDro:
    """Sagawa et al. 2020. `sizes` count each group's training examples; an absent group's loss is 0."""

    def __init__(self, sizes: Integers, step_size: float = 0.01, adjustment: float = 0.0) -> None:
        self._step_size = step_size
        self._adjustments = adjustment / np.sqrt(sizes)
        self._log_weights = np.zeros(len(sizes))

    def update(self, losses: Floats) -> Floats:
        step = self._step_size * (np.nan_to_num(losses) + self._adjustments)
        self._log_weights = log_softmax(self._log_weights + step)
        return np.exp(self._log_weights)


class Cvar:
    """Oren et al. 2019: the worst `alpha` of data with these `shares`, by a moving average of the losses."""

    def __init__(self, shares: Floats, alpha: float = 0.2, rate: float = 0.1) -> None:
        self._most, self._rate = shares / alpha, rate
        self._means = np.full(len(shares), np.nan)

    def update(self, losses: Floats) -> Floats:
        means = np.where(np.isnan(self._means), losses, self._means)
        self._means = means + self._rate * np.nan_to_num(losses - means)
        order = np.argsort(np.nan_to_num(-self._means, nan=-np.inf), kind="stable")
        weights = np.empty(len(order))
        weights[order] = np.diff(np.minimum(np.cumsum(self._most[order]), 1), prepend=0)
        return weights
