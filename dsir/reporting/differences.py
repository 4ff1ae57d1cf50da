"""Whether two proxies' losses differ by more than chance.

Losses come as seeds × blocks, where a block is a part of the held-out text. Chance enters twice: by the seed,
which also chooses the text that is trained on, and by which text was held out.
"""

from typing import NamedTuple

import numpy as np

from dsir.simd.jit import Floats

# In bits per byte. A smaller difference between proxies does not carry over to a larger model.
MIN_DIFFERENCE = 0.01
MIN_DIFFERENCE_OF_ONE_SEED = 0.02
_LARGE_DIFFERENCE = 0.1  # one that is still within its interval is undecided
_ERROR_RATE = 0.05
MIN_HELDOUT_BYTES = 5_000  # less gets a warning

NO_DIFFERENCE = "no difference"
UNDECIDED = "undecided"


class Difference(NamedTuple):
    """A mean difference, and half the width of its confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, gaps: Floats, comparisons: int = 1) -> "Difference":
        """Summarise the `gaps` between two losses, as seeds × blocks.

        The intervals of so many `comparisons` all hold together, 95 times in 100. The variance between the
        seeds is added to that between the blocks, with Welch and Satterthwaite's degrees of freedom.
        """
        from scipy.stats import t

        samples = [means for means in (gaps.mean(axis=1), gaps.mean(axis=0)) if len(means) > 1]
        variances = np.array([means.var(ddof=1) / len(means) for means in samples])
        margin = 0.0
        if variances.any():
            shares = variances / variances.sum()
            freedom = 1 / (shares**2 / [len(means) - 1 for means in samples]).sum()
            margin = float(t.isf(_ERROR_RATE / 2 / comparisons, freedom) * np.sqrt(variances.sum()))
        if len(gaps) == 1:
            margin = max(margin, MIN_DIFFERENCE_OF_ONE_SEED)
        return cls(float(gaps.mean()), margin)

    @property
    def counts(self) -> bool:
        """Whether it is beyond chance, and large enough to matter."""
        return abs(self.mean) > max(self.margin, MIN_DIFFERENCE)

    @property
    def verdict(self) -> str:
        """What it says of the first of the two losses."""
        if self.counts:
            return "better" if self.mean < 0 else "worse"
        return UNDECIDED if abs(self.mean) > _LARGE_DIFFERENCE else NO_DIFFERENCE

    @property
    def interval(self) -> list[float]:
        return [self.mean - self.margin, self.mean + self.margin]
