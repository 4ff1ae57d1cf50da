"""The one training loop. Objectives differ in the baseline that they subtract and in their rule.

What the loop asks of a proxy, and how large and long its runs are.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.features.subwords import Tokens
from dsir.proxies.windows import BatchSampler, Windows, predicted
from dsir.robust.rules import UpdateRule
from dsir.simd.jit import Floats, Integers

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


_SCORED_AT_ONCE = 256  # windows
_SIGNALS = "signals"


@dataclass(frozen=True)
class Objective:
    sampling: Floats  # the domains' shares of each batch
    rule: UpdateRule | None = None  # without one, all windows weigh the same
    baseline: Baseline | None = None
    clip: str | None = None  # raise each "token" to zero, or each domain's "mean"
    # Text that no model has learned from, to score in bits per byte. Without it, the batch is scored in nats.
    probe: Windows | None = None
    # If given, only these domains have an excess loss, and only while more weight could close that gap.
    learnable: NDArray[np.bool_] | None = None


class Watcher(Protocol):
    def resume(self) -> State | None:
        """The state that was last kept."""

    def stepped(self, steps: int) -> bool:
        """Hears of so many more steps, and says whether it is time to keep the state."""

    def keep(self, state: State) -> None: ...


def train(
    proxy: Proxy, objective: Objective, text: Windows, shape: Shape, seed: tuple[int, ...], watcher: Watcher
) -> Floats:
    """Returns the domains' weights at each step.

    A checkpoint is the proxy and what the rule was told. The rule and the dealers are replayed from that.
    """
    domains = len(text.counts)
    path, signals = np.empty((shape.steps, domains)), np.zeros((shape.steps, domains))
    done = 0
    if kept := watcher.resume():
        proxy.restore(kept)
        done = len(kept[_SIGNALS])
        signals[:done] = kept[_SIGNALS]
        watcher.stepped(done)
    dealer = BatchSampler(text, shape.batch, seed, shape.epochs)
    prober = objective.probe and BatchSampler(objective.probe, shape.batch, (*seed, 1))
    unit = objective.probe.per_byte if objective.probe else 1.0
    claimed = np.zeros(domains)  # the windows that batches drawn by the weights would have taken
    for step in range(shape.steps):
        # A weight only scales the windows that are dealt. It brings no more text, so it may never close its
        # domain's gap, and would grow for the whole run if its domain's text were not counted as used up.
        spent = dealer.spent | (claimed >= shape.epochs * text.counts)
        # The loss of a proxy that has seen nothing tells only of the vocabulary.
        live = objective.learnable is None or objective.learnable & ~spent & (step > 0)
        windows, owners = dealer.deal(objective.sampling)
        path[step] = objective.sampling
        if objective.rule:
            scored = prober.deal(np.full(domains, 1 / domains)) if prober else (windows, owners)
            if step >= done:
                signals[step] = np.where(live, unit * mean_excess(proxy, objective, *scored), 0)
            path[step] = objective.rule.update(signals[step])
        claimed += shape.batch * path[step]
        if step >= done:
            proxy.step(windows, path[step, owners] / objective.sampling[owners], (step + 0.5) / shape.steps)
            if watcher.stepped(1):
                watcher.keep({**proxy.state(), _SIGNALS: signals[: step + 1]})
    return path


def mean_excess(proxy: Proxy, objective: Objective, windows: Tokens, owners: Integers) -> Floats:
    """Each domain's loss above the baseline, per token; NaN if it has none here."""
    excess = proxy.losses(windows)
    if objective.baseline:
        excess -= objective.baseline(windows, owners)
    if objective.clip == "token":
        excess = np.maximum(excess, 0)
    domains = len(objective.sampling)
    tokens = np.bincount(owners, predicted(windows), domains)
    means: Floats = np.bincount(owners, excess.sum(axis=1), domains) / np.where(tokens, tokens, np.nan)
    return np.maximum(means, 0) if objective.clip else means


def bits_per_byte(proxy: Proxy, texts: Windows) -> Floats:
    starts = range(0, len(texts.tokens), _SCORED_AT_ONCE)
    nats = np.concatenate(
        [proxy.losses(texts.tokens[at : at + _SCORED_AT_ONCE]).sum(axis=1) for at in starts]
    )
    bits: Floats = np.add.reduceat(nats, texts.firsts) * texts.per_byte
    return bits / np.add.reduceat(predicted(texts.tokens), texts.firsts)
