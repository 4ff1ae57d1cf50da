"""Each rule takes the groups' mean losses in a batch, NaN for an absent group, and gives their weights."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import log_softmax, softmax

from dsir.simd.jit import Floats, Integers

_SMOOTHING = 1e-3  # the part of DoReMi's weight that is spread evenly
_RATE = 0.1  # of CVaR's moving average


class Rule(Protocol):
    def update(self, losses: Floats) -> Floats: ...


class DoReMi:
    """Xie et al. 2023. Its losses are excess losses; an absent group keeps its last, at first `unseen`."""

    def __init__(self, groups: int, unseen: float, step_size: float = 1.0) -> None:
        self._step_size = step_size
        self._excess = np.full(groups, unseen)
        self._weights = np.full(groups, 1 / groups)

    def update(self, losses: Floats) -> Floats:
        self._excess = np.where(np.isnan(losses), self._excess, losses)
        moved = softmax(np.log(self._weights) + self._step_size * self._excess)
        self._weights = (1 - _SMOOTHING) * moved + _SMOOTHING / len(moved)
        return self._weights


class GroupDro:
    """Sagawa et al. 2020. `sizes` count each group's training examples; an absent group's loss is 0."""

    def __init__(self, sizes: Integers, step_size: float, adjustment: float = 0.0) -> None:
        self._step_size = step_size
        self._adjustments = adjustment / np.sqrt(sizes)
        self.state = np.zeros(len(sizes))  # the log of the weights

    def update(self, losses: Floats) -> Floats:
        step = self._step_size * (np.nan_to_num(losses) + self._adjustments)
        self.state = log_softmax(self.state + step)
        return np.exp(self.state)


class Cvar:
    """Oren et al. 2019: the worst `alpha` of data with these `shares`, by a moving average of the losses."""

    def __init__(self, shares: Floats, alpha: float) -> None:
        self._most = shares / alpha
        self.state = np.full(len(shares), np.nan)  # the averages

    def update(self, losses: Floats) -> Floats:
        means = np.where(np.isnan(self.state), losses, self.state)
        self.state = means + _RATE * np.nan_to_num(losses - means)
        return worst_weights(self.state, self._most)


@dataclass(frozen=True)
class Pooled:
    """Another rule, for which groups with the same label all have the mean of their losses.

    `labels` are numbered from 0. With `parts`, such groups also divide their total weight in those
    proportions, which is for a rule that would break their tie by index.
    """

    rule: Rule
    labels: Integers
    parts: Floats | None = None

    def update(self, losses: Floats) -> Floats:
        present = ~np.isnan(losses)
        sums = np.bincount(self.labels, np.where(present, losses, 0))
        counts = np.bincount(self.labels, present)
        means = sums / np.where(counts, counts, np.nan)
        weights = self.rule.update(means[self.labels])
        if self.parts is None:
            return weights
        fractions = self.parts / np.bincount(self.labels, self.parts)[self.labels]
        divided: Floats = np.bincount(self.labels, weights)[self.labels] * fractions
        return divided


def worst_weights(losses: Floats, most: Floats) -> Floats:
    """The weights, each at `most` so much, under which the loss is highest. NaN ranks first."""
    order = np.argsort(np.nan_to_num(-losses, nan=-np.inf), kind="stable")
    weights = np.empty(len(order))
    weights[order] = np.diff(np.minimum(np.cumsum(most[order]), 1), prepend=0)
    return weights


def capped_log_softmax(logits: Floats, most: Floats) -> Floats:
    """The log of min(most, c × exp(logits)), for the c that makes them sum to 1. `most` sums to 1 or more.

    This is group DRO's step for weights that have limits, as CVaR's do.
    """
    limits, logits = np.log(most), logits - logits.max()
    order = np.argsort(limits - logits, kind="stable")
    left = 1 - (np.cumsum(most[order]) - most[order])
    free = np.logaddexp.accumulate(logits[order][::-1])[::-1]
    # Capping the first k gives a c that is too small, unless k is right.
    shift = np.max(np.log(left[left > 0]) - free[left > 0])
    capped: Floats = np.minimum(logits + shift, limits)
    return capped
