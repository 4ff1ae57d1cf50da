"""Pinned shares, and caps on how often a domain repeats."""

from dataclasses import dataclass

import numpy as np

from dsir.compiled.jit import Floats


@dataclass(frozen=True)
class Limits:
    pins: Floats  # NaN for a domain that is free
    caps: Floats  # the free ones' must add up to what the pins leave

    def __getitem__(self, domains: np.typing.NDArray[np.bool_]) -> "Limits":
        return Limits(self.pins[domains], self.caps[domains])

    def apply(self, weights: Floats) -> Floats:
        """The mixture within the limits that is nearest to `weights` in KL divergence.

        Free domains keep their proportions, but for those that would then pass their caps.
        """
        # What the capped domains cannot take has to go somewhere, even if all the rest are at zero.
        weights, result = np.maximum(weights, 1e-300), self.pins.copy()
        while (free := np.isnan(result)).any():
            shares = weights / weights[free].sum() * max(1 - np.nansum(result), 0)
            over = free & (shares > self.caps)
            settled = over if over.any() else free
            result[settled] = np.minimum(shares, self.caps)[settled]
        return result
