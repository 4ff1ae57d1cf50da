"""What the loop asks of a proxy, and how large and long its runs are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Floats, Integers
from dsir.mixture.bpe import Tokens

State = Mapping[str, NDArray[Any]]
# Losses to subtract from a proxy's, given windows and their domains in rising order.
Baseline = Callable[[Tokens, Integers], Floats]

_FEWEST_STEPS = 30


class Proxy(Protocol):
    def losses(self, windows: Tokens) -> Floats:
        """The loss in nats of each token but a window's first; 0 for padding."""

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        """Learn from windows of these weights, whose mean is about 1. `progress` goes from 0 to 1."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


@dataclass(frozen=True)
class Shape:
    steps: int
    batch: int  # windows
    context: int  # tokens of a window
    epochs: float  # how often the same text can teach this proxy anything
    layers: int = 0
    width: int = 0
    learning_rate: float = 0.0

    @property
    def tokens(self) -> int:
        return self.steps * self.batch * self.context

    def fitted(self, windows: Integers, steps: int | None) -> "Shape":
        """For domains of so many windows: every batch has them all, and the median one lasts the run."""
        batch = max(self.batch, len(windows))
        lasting = len(windows) * float(np.quantile(windows, 0.5, method="lower")) * self.epochs
        wanted = steps or max(self.steps * self.batch // batch, _FEWEST_STEPS)
        return replace(self, batch=batch, steps=int(min(wanted, max(lasting / batch, _FEWEST_STEPS))))


# Counting a text twice only makes a count model overconfident. A transformer gains from about four
# passes (Muennighoff et al. 2023).
NGRAM = Shape(steps=500, batch=80, context=64, epochs=1)
SIZES = {
    "tiny": Shape(steps=1200, batch=16, context=128, epochs=4, layers=2, width=64, learning_rate=6e-3),
    "small": Shape(steps=4000, batch=64, context=256, epochs=4, layers=6, width=256, learning_rate=1.5e-3),
    "base": Shape(steps=4000, batch=64, context=1024, epochs=4, layers=12, width=768, learning_rate=6e-4),
}
