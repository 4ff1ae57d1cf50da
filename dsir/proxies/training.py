"""Training proxies: the sizes of runs, the one training loop, and the cache of runs.

Methods of finding weights differ only in their objective: the baseline to subtract, and the update rule.
A finished run is a ledger entry, and so is the checkpoint of a long run that is under way.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dsir.features.subwords import Tokens
from dsir.proxies.repetition import COUNT_MODEL_DECAY, Repetition
from dsir.proxies.windows import BatchSampler, Windows, predicted_tokens
from dsir.robust.rules import UpdateRule
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger
from dsir.simd.jit import Floats, Integers

_CHECKPOINT_SECONDS = 60.0
_MIN_STEPS = 30
_SCORING_BATCH = 256  # windows
_BLOCKS = 16  # of a held-out text, to tell how much a loss depends on which text was held out
_RULE_INPUTS = "rule_inputs"  # an array in a checkpoint

ProxyState = Mapping[str, NDArray[Any]]
# Gives the losses to subtract from a proxy's, for windows and their domains in rising order.
Baseline = Callable[[Tokens, Integers], Floats]


class Proxy(Protocol):
    """A small language model."""

    def losses(self, windows: Tokens) -> Floats:
        """Return the loss in nats of each token but a window's first. The loss of padding is 0."""

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        """Learn from windows of these weights, whose mean is about 1. `progress` goes from 0 to 1."""

    def state(self) -> ProxyState: ...

    def restore(self, state: ProxyState) -> None: ...


@dataclass(frozen=True)
class ProxySpec:
    """The size of a proxy and of its training run."""

    steps: int
    batch: int  # windows in a batch
    context: int  # tokens in a window
    epochs: float  # how often the same text can teach this proxy anything
    layers: int = 0
    width: int = 0
    learning_rate: float = 0.0
    repeat_decay: float = 0.0  # see repetition.py

    @property
    def windows(self) -> int:
        return self.steps * self.batch

    @property
    def tokens(self) -> int:
        return self.windows * self.context

    @property
    def thinning(self) -> float:
        """How many times shorter than the user's a run must be, to have fresh text for its repeats."""
        return max(self.repeat_decay, 1)

    def shortened(self, windows: float) -> "ProxySpec":
        """Return a run of at most so many `windows`, and at least one. A short run has small batches."""
        if windows >= self.windows:
            return self
        batch = min(self.batch, max(int(windows) // min(self.steps, _MIN_STEPS), 1))
        return replace(self, batch=batch, steps=min(max(int(windows) // batch, 1), self.steps))

    def standing_for(self, tokens: float, domains: int = 1) -> "ProxySpec":
        """Return the longest run that can stand for the user's, of so many of the proxy's `tokens`.

        A batch still holds all `domains`.
        """
        return self.shortened(max(tokens / self.thinning / self.context, _MIN_STEPS * domains))

    def repetition(self, text: Windows) -> Repetition | None:
        """Return how a run repeats the texts, if their sizes beside the user's run are known."""
        if text.run_shares is None:
            return None
        return Repetition(np.maximum(text.run_shares * self.windows, 1), self.repeat_decay)

    def windows_needed(self, text: Windows, mixture: Floats) -> Floats:
        """Return how many different windows of each text a run on the `mixture` takes."""
        repetition = self.repetition(text)
        draws = mixture * self.windows
        return repetition.fresh(draws) if repetition else draws

    def fitted(self, windows: Integers, steps: int | None) -> "ProxySpec":
        """Adapt the run to domains with so many `windows` each, and to the `steps` that the user asked for.

        A batch grows to hold every domain. The run is shortened to end when the median domain's text does.
        """
        batch = max(self.batch, len(windows))
        available = len(windows) * float(np.quantile(windows, 0.5, method="lower")) * self.epochs
        wanted = steps or max(self.steps * self.batch // batch, _MIN_STEPS)
        return replace(self, batch=batch, steps=int(min(wanted, max(available / batch, _MIN_STEPS))))


# Makes an untrained proxy from its spec, the size of its vocabulary and a seed.
ProxyFactory = Callable[[ProxySpec, int, int], Proxy]

# Counting a text twice only makes a count model overconfident. A transformer gains from about four
# passes (Muennighoff et al. 2023).
NGRAM_SPEC = ProxySpec(steps=500, batch=80, context=64, epochs=1, repeat_decay=COUNT_MODEL_DECAY)
TRANSFORMER_SPECS = {
    "tiny": ProxySpec(1200, batch=16, context=128, epochs=4, layers=2, width=64, learning_rate=6e-3),
    "small": ProxySpec(4000, batch=64, context=256, epochs=4, layers=6, width=256, learning_rate=1.5e-3),
    "base": ProxySpec(4000, batch=64, context=1024, epochs=4, layers=12, width=768, learning_rate=6e-4),
}


@dataclass(frozen=True)
class ProxyObjective:
    """How a run draws its batches, and how it weighs the domains in them."""

    sampling: Floats  # the domains' shares of each batch
    rule: UpdateRule | None = None  # without one, all windows weigh the same
    baseline: Baseline | None = None
    clip: str | None = None  # which excess is raised to zero: each "token"'s, or each domain's "mean"
    # Text that no model has learned from, to score in bits per byte. Without it, the batch is scored in nats.
    validation: Windows | None = None
    # If given, only these domains have an excess loss, and only while more weight could close that gap.
    learnable: NDArray[np.bool_] | None = None


class Checkpointer:
    """Keeps the checkpoint of one run in the ledger, and reports the run's progress."""

    def __init__(self, ledger: Ledger, key: str, progress: Progress) -> None:
        self._ledger = ledger
        self._key = key
        self._progress = progress
        self._saved_at = time.monotonic()

    def load(self) -> ProxyState | None:
        entry = self._ledger.load(self._key)
        return entry and entry[1]

    def advance(self, steps: int) -> bool:
        """Count so many more steps as done, and return whether it is time to save."""
        self._progress(steps)
        return time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS

    def save(self, state: ProxyState) -> None:
        self._ledger.put(self._key, {}, **state)
        self._saved_at = time.monotonic()


def train(
    proxy: Proxy,
    objective: ProxyObjective,
    text: Windows,
    spec: ProxySpec,
    seed: tuple[int, ...],
    checkpointer: Checkpointer,
) -> Floats:
    """Train the proxy on the domains' `text`, and return their weights at each step: steps × domains.

    A checkpoint holds the proxy and the losses that the rule was given. The rule and the samplers are
    replayed from those.
    """
    domain_count = len(text.counts)
    trajectory = np.empty((spec.steps, domain_count))
    rule_inputs = np.zeros((spec.steps, domain_count))
    steps_done = 0
    if checkpoint := checkpointer.load():
        proxy.restore(checkpoint)
        steps_done = len(checkpoint[_RULE_INPUTS])
        rule_inputs[:steps_done] = checkpoint[_RULE_INPUTS]
        checkpointer.advance(steps_done)
    sampler = BatchSampler(text, spec.batch, seed, spec.epochs, spec.repetition(text))
    validation_sampler = objective.validation and BatchSampler(objective.validation, spec.batch, (*seed, 1))
    unit = objective.validation.to_bits_per_byte if objective.validation else 1.0
    weighted_draws = np.zeros(domain_count)  # the windows that batches drawn by the weights would have taken
    for step in range(spec.steps):
        # A weight only scales the windows that are drawn. It brings no more text, so it may never close its
        # domain's gap, and would grow for the whole run if its domain's text were not counted as used up.
        exhausted = sampler.is_used_up(weighted_draws)
        # At step 0 the proxy has seen nothing, so its loss tells only of the vocabulary.
        has_excess = objective.learnable is None or objective.learnable & ~exhausted & (step > 0)
        windows, domains, counted = sampler.draw(objective.sampling)
        trajectory[step] = objective.sampling
        if objective.rule:
            scored = (windows, domains)
            if validation_sampler:
                scored = validation_sampler.draw(np.full(domain_count, 1 / domain_count))[:2]
            if step >= steps_done:
                rule_inputs[step] = np.where(has_excess, unit * mean_excess(proxy, objective, *scored), 0)
            trajectory[step] = objective.rule.update(rule_inputs[step])
        weighted_draws += spec.batch * trajectory[step]
        if step >= steps_done:
            weights = counted * trajectory[step, domains] / objective.sampling[domains]
            proxy.step(windows, weights, (step + 0.5) / spec.steps)
            if checkpointer.advance(1):
                checkpointer.save({**proxy.state(), _RULE_INPUTS: rule_inputs[: step + 1]})
    return trajectory


def mean_excess(proxy: Proxy, objective: ProxyObjective, windows: Tokens, domains: Integers) -> Floats:
    """Return each domain's loss per token above the baseline, or NaN if it has no token in `windows`."""
    excess = proxy.losses(windows)
    if objective.baseline:
        excess -= objective.baseline(windows, domains)
    if objective.clip == "token":
        excess = np.maximum(excess, 0)
    domain_count = len(objective.sampling)
    tokens = np.bincount(domains, predicted_tokens(windows), domain_count)
    means: Floats = np.bincount(domains, excess.sum(axis=1), domain_count) / np.where(tokens, tokens, np.nan)
    return np.maximum(means, 0) if objective.clip else means


def token_losses(proxy: Proxy, texts: Windows) -> Floats:
    """Return the proxy's loss in nats on each token of each window of the `texts`."""
    batches = np.split(texts.tokens, range(_SCORING_BATCH, len(texts.tokens), _SCORING_BATCH))
    return np.concatenate([proxy.losses(batch) for batch in batches])


def bits_per_byte(proxy: Proxy, texts: Windows) -> Floats:
    """Return the proxy's loss on each of the `texts`."""
    return texts.bits_per_byte(token_losses(proxy, texts).sum(axis=1))


def block_losses(proxy: Proxy, texts: Windows) -> Floats:
    """Return the proxy's bits per byte as texts × blocks of consecutive windows.

    Blocks differ in length. So a block's distance from its text's loss is scaled by its length, which makes
    the mean of the blocks the text's loss, and their spread that loss's sampling error.
    """
    nats = token_losses(proxy, texts).sum(axis=1)
    losses = texts.bits_per_byte(nats)
    owners = np.repeat(np.arange(len(losses)), texts.counts)
    blocks = (np.arange(len(owners)) - texts.starts[owners]) * _BLOCKS // texts.counts[owners]
    excess = nats * texts.to_bits_per_byte[owners] - losses[owners] * predicted_tokens(texts.tokens)
    sums = np.bincount(owners * _BLOCKS + blocks, excess, len(losses) * _BLOCKS).reshape(-1, _BLOCKS)
    return np.asarray(losses[:, None] + _BLOCKS * sums / texts.predicted_counts[:, None])


@dataclass(frozen=True)
class Trial:
    """A task for an executor, which trains one or two proxies."""

    seed: tuple[int, int, int]  # --seed, the trial's purpose, and the repeat
    mixture: Floats  # of the reference model, of the batches, or to be checked
    size: int  # steps, for the progress bar
    text: int = 0  # which one to train on, of several that are not mixed
    name: str = "a training run"

    @property
    def repeat(self) -> int:
        return self.seed[2]


# Trains a new proxy for an objective, on a text. Returns the proxy, and the weights at each step.
TrainNewProxy = Callable[[ProxyObjective, Windows], tuple[Proxy, Floats]]
TrialWork = Callable[[Trial, TrainNewProxy], NDArray[Any]]


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials, or takes their results from the ledger."""

    spec: ProxySpec
    vocabulary_size: int
    new_proxy: ProxyFactory
    ledger: Ledger
    executor: Executor

    def map(self, work: TrialWork, work_key: str, trials: Sequence[Trial], label: str) -> NDArray[Any]:
        """Stack the results of `work` on each trial. `work_key` must cover all else that `work` uses."""
        results = self.executor.map(partial(self._run, work, work_key), trials, label, unit="step")
        return np.array(in_order(results))

    def _run(self, work: TrialWork, work_key: str, trial: Trial, progress: Progress) -> NDArray[Any]:
        key = cache_key("trial", work_key, self.spec, self.vocabulary_size, trial)
        if entry := self.ledger.get(key, "result"):
            return entry[1][0]
        checkpoint_keys: list[str] = []

        def train_new_proxy(objective: ProxyObjective, text: Windows) -> tuple[Proxy, Floats]:
            checkpoint_keys.append(cache_key(key, len(checkpoint_keys)))
            proxy_seed = int(np.random.SeedSequence(trial.seed).generate_state(1)[0])
            proxy = self.new_proxy(self.spec, self.vocabulary_size, proxy_seed)
            checkpointer = Checkpointer(self.ledger, checkpoint_keys[-1], progress)
            return proxy, train(proxy, objective, text, self.spec, trial.seed, checkpointer)

        result = work(trial, train_new_proxy)
        self.ledger.put(key, {}, result=result)
        for checkpoint_key in checkpoint_keys:
            self.ledger.drop(checkpoint_key)
        return result
