"""Update rules that move weight towards the groups with the highest loss.

A rule's `stored_name` identifies it in saved states, and must never change.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import log_softmax, softmax

from dsir.simd.jit import Floats, Integers

_SMOOTHING = 1e-3  # the part of DoReMi's weight that is spread evenly
_AVERAGING_RATE = 0.1  # of CVaR's moving average


class UpdateRule(Protocol):
    def update(self, losses: Floats) -> Floats:
        """Return the groups' new weights, given their mean losses in a batch. An absent group's is NaN."""


class DoReMi:
    """Xie et al. 2023. It is given excess losses. An absent group keeps its last one, at first `unseen`."""

    stored_name = "DoReMi"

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
    """Sagawa et al. 2020. `sizes` count each group's training examples. An absent group's loss is 0."""

    stored_name = "GroupDro"

    def __init__(self, sizes: Integers, step_size: float, adjustment: float = 0.0) -> None:
        self._step_size = step_size
        self._adjustments = adjustment / np.sqrt(sizes)
        self.state = np.zeros(len(sizes))  # the log of the weights

    def update(self, losses: Floats) -> Floats:
        step = self._step_size * (np.nan_to_num(losses) + self._adjustments)
        self.state = log_softmax(self.state + step)
        return np.exp(self.state)


class Cvar:
    """Oren et al. 2019: weight on the worst fraction `alpha` of data whose groups have these `shares`."""

    stored_name = "Cvar"

    def __init__(self, shares: Floats, alpha: float) -> None:
        self._caps = shares / alpha
        self.state = np.full(len(shares), np.nan)  # the moving average of each group's loss

    def update(self, losses: Floats) -> Floats:
        means = np.where(np.isnan(self.state), losses, self.state)
        self.state = means + _AVERAGING_RATE * np.nan_to_num(losses - means)
        return worst_weights(self.state, self._caps)


@dataclass(frozen=True)
class TiedGroups:
    """Wraps a rule, so that groups with the same label all have the mean of their losses.

    `labels` are numbered from 0. With `proportions`, such groups also divide their total weight in those
    proportions. That is for a rule that would otherwise break their tie by index.
    """

    stored_name = "Pooled"

    rule: UpdateRule
    labels: Integers
    proportions: Floats | None = None

    def update(self, losses: Floats) -> Floats:
        present = ~np.isnan(losses)
        sums = np.bincount(self.labels, np.where(present, losses, 0))
        counts = np.bincount(self.labels, present)
        means = sums / np.where(counts, counts, np.nan)
        weights = self.rule.update(means[self.labels])
        if self.proportions is None:
            return weights
        fractions = self.proportions / np.bincount(self.labels, self.proportions)[self.labels]
        divided: Floats = np.bincount(self.labels, weights)[self.labels] * fractions
        return divided


def worst_weights(losses: Floats, caps: Floats) -> Floats:
    """Return the weights within `caps` under which the mean of `losses` is highest. NaN ranks first."""
    order = np.argsort(np.nan_to_num(-losses, nan=-np.inf), kind="stable")
    weights = np.empty(len(order))
    weights[order] = np.diff(np.minimum(np.cumsum(caps[order]), 1), prepend=0)
    return weights


def capped_log_softmax(logits: Floats, caps: Floats) -> Floats:
    """Return the log of min(caps, c × exp(logits)), for the c that makes these sum to 1.

    `caps` must sum to 1 or more. This is group DRO's step for weights that have caps, as CVaR's do.
    """
    log_caps = np.log(caps)
    logits = logits - logits.max()
    order = np.argsort(log_caps - logits, kind="stable")
    remaining = 1 - (np.cumsum(caps[order]) - caps[order])
    uncapped = np.logaddexp.accumulate(logits[order][::-1])[::-1]
    # Capping the first k gives a c that is too small, unless k is right.
    shift = np.max(np.log(remaining[remaining > 0]) - uncapped[remaining > 0])
    capped: Floats = np.minimum(logits + shift, log_caps)
    return capped
