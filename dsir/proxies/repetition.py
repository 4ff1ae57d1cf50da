"""How a proxy's short run repeats its texts as often as the user's run would.

Each text is shrunk by the same factor as the run. A transformer then simply reads its text again.

A count model learns all of a text at first sight, so a repeat would teach it nothing. A network does learn
from repeats: E epochs of U tokens are worth as much as U + U R (1 - exp(-(E - 1) / R)) fresh tokens, with R
about 15 (Muennighoff et al. 2023). So a count model is given that much fresh text.

A network also overfits, by how often its run as a whole has read its text. So the rest of a count model's run
is text that it has seen, counted as many times as the run has epochs. That makes it overconfident too.
"""

from typing import NamedTuple

import numpy as np

from dsir.simd.jit import Floats, Integers

COUNT_MODEL_DECAY = 15.0  # R above


class Repetition(NamedTuple):
    """How the texts of one run repeat."""

    sizes: Floats  # the windows in one epoch of each text
    decay: float  # R above, or 0 for a proxy that simply reads its text again

    def fresh(self, draws: Floats | Integers) -> Floats:
        """Return how many of each text's first so many `draws` are new windows."""
        first_epoch: Floats = np.minimum(draws, self.sizes)
        if not self.decay:
            return first_epoch
        most = self.decay * self.sizes
        return first_epoch - most * np.expm1((first_epoch - draws) / most)

    def windows(self, draws: Integers, texts: Integers, totals: Integers) -> tuple[Integers, Floats]:
        """Return the number of the window that each of some draws takes, and how many times it counts.

        `draws` has each one's number among those of its text, from 0, and `totals` all texts' draws so far.
        The repeats go through the earlier windows in turn.
        """
        of_draws = self._replace(sizes=self.sizes[texts])
        before = of_draws.fresh(draws).astype(np.int64)
        is_fresh = of_draws.fresh(draws + 1).astype(np.int64) > before
        numbers = np.where(is_fresh, before, (draws - before) % np.maximum(before, 1))
        epochs = totals.sum() / np.minimum(totals, self.sizes).sum() if self.decay else 1.0
        return numbers, np.where(is_fresh, 1.0, epochs)
