"""What a method of finding weights is given, what it returns, and the base class of the methods."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import ClassVar, Self

import numpy as np

from dsir.features.subwords import BytePairs, Vocabulary
from dsir.mixture.samples import DomainSample, MixTarget, normalized
from dsir.proxies.config import ProxyConfig
from dsir.proxies.training import (
    NGRAM_SPEC,
    ProxyObjective,
    ProxySpec,
    TrainNewProxy,
    Trial,
    TrialRunner,
    block_losses,
)
from dsir.proxies.windows import FOLDS, Windows
from dsir.runtime.config import Options, cache_key
from dsir.simd.jit import Floats, Integers

log = logging.getLogger(__name__)

# The purpose of a trial is part of its seed, so that the check's proxies are fresh ones.
FINDING = 0
CHECKING = 1
_STEP_SIZE = 0.01  # for a run of NGRAM_SPEC.steps
# Runs on fixed mixtures are shortened until a mixture lacks text for no more than this share of its run,
# but not below that share of a full run.
_MAX_LACKING = 0.05
_SHORTEST_RUN = 1 / 16
_SHORTENING = 0.8


@dataclass(frozen=True)
class ProxyData:
    """All that trials know of the trained domains, and the size of their runs."""

    spec: ProxySpec
    vocabulary_size: int
    training: Windows
    heldout: Windows  # of the domains, and then of the targets; only the check may use it
    targets: Windows | None  # the start of the targets' text that is not held out
    documents: Integers
    groups: Integers  # domains that are alike have the same number
    byte_entropies: Floats

    @classmethod
    def of(
        cls,
        sample: DomainSample,
        targets: Sequence[MixTarget],
        tokenizer: Vocabulary | None,
        spec: ProxySpec,
        steps: int | None,
        train_tokens: int | None,
    ) -> "ProxyData":
        """Tokenize the samples, by default with byte pairs that are learned from them."""
        training_texts = [text.training for text in sample.texts]
        vocabulary = tokenizer or BytePairs(training_texts)
        windows_of = partial(Windows.of, vocabulary=vocabulary, context=spec.context)
        training = windows_of(training_texts)
        heldout = windows_of([text.heldout for text in [*sample.texts, *(target.text for target in targets)]])
        infos = list(compress(sample.domains.values(), sample.trained))
        spec = spec.fitted(training.counts - training.counts // FOLDS, steps)
        if spec.steps < (steps or 0):
            log.warning("--steps is lowered to %d, since most domains have no text for more.", spec.steps)
        if train_tokens:
            training = replace(training, run_shares=sample.tokens[sample.trained] / train_tokens)
            pool_tokens = training.tokens_per_byte @ [info.bytes for info in infos]
            spec = spec.standing_for(
                pool_tokens * train_tokens / sample.tokens[sample.trained].sum(), len(infos)
            )
        return cls(
            spec=spec,
            vocabulary_size=vocabulary.size,
            training=training,
            heldout=heldout,
            targets=windows_of([target.validation for target in targets]) if targets else None,
            documents=np.array([info.documents for info in infos]),
            groups=sample.groups,
            byte_entropies=np.array([text.byte_entropy for text in sample.texts]),
        )

    @cached_property
    def key(self) -> str:
        return cache_key(self)

    @property
    def uniform(self) -> Floats:
        return np.full(len(self.groups), 1 / len(self.groups))

    def step_size(self, given: float | None) -> float:
        """Return the update rule's step size. By default, weights can move equally far in any run."""
        return given or _STEP_SIZE * NGRAM_SPEC.steps / self.spec.steps


@dataclass(frozen=True)
class WeightSearch:
    """What a method is given, and what the check of its weights is given."""

    proxy: ProxyConfig
    sample: DomainSample
    targets: Sequence[MixTarget]
    data: ProxyData
    runner: TrialRunner

    @property
    def natural(self) -> Floats:
        """The natural mixture of the trained domains."""
        return normalized(self.sample.natural[self.sample.trained])

    @property
    def target_shares(self) -> Floats:
        return np.array([target.share for target in self.targets], float)

    def within_limits(self, weights: Floats) -> Floats:
        """Apply the pins and caps to weights of the trained domains."""
        return self.sample.limits[self.sample.trained].apply(weights)

    def trials(self, purpose: int, mixture: Floats, proxies: int = 1) -> list[Trial]:
        """Return a trial of the `mixture` for each repeat. Each trial trains so many `proxies`."""
        seeds = [(self.proxy.seed, purpose, repeat) for repeat in range(self.proxy.repeats)]
        return [Trial(seed, mixture, proxies * self.runner.spec.steps) for seed in seeds]

    def train_on(
        self, mixtures: Sequence[Floats], text: Windows, scored: Windows, purpose: int, label: str
    ) -> tuple[Floats, ProxySpec]:
        """Train proxies on `mixtures` of the trained domains' `text`, and score them on the texts `scored`.

        Returns mixtures × repeats × `block_losses`, and the size of the runs. Domains that are alike are
        trained on as one. Otherwise a mixture could win by which of them happen to have more text.
        """
        text = text.merged(self.data.groups)
        shares = [normalized(np.bincount(self.data.groups, mixture).astype(float)) for mixture in mixtures]
        sized = replace(self, runner=replace(self.runner, spec=self._spec_with_text_for(shares, text)))
        trials = [trial for mixture in shares for trial in sized.trials(purpose, mixture)]
        losses = sized.runner.map(
            partial(_mixture_losses, text, scored), cache_key(text, scored), trials, label
        )
        return losses.reshape(len(mixtures), -1, *losses.shape[1:]), sized.runner.spec

    def _spec_with_text_for(self, mixtures: Sequence[Floats], text: Windows) -> ProxySpec:
        """Return a run that the sample can fill. A longer one would favour mixtures that follow its sizes."""
        spec = self.data.spec
        shortest = _SHORTEST_RUN * self.proxy.spec.tokens
        while not self.proxy.steps and spec.tokens > shortest:
            needed = np.array([spec.windows_needed(text, mixture) for mixture in mixtures])
            lacking = np.maximum(needed - spec.epochs * text.counts, 0).sum(axis=1)
            if lacking.max() <= _MAX_LACKING * spec.windows:
                break
            spec = spec.shortened(_SHORTENING * spec.windows)
        return spec


def _mixture_losses(text: Windows, scored: Windows, trial: Trial, train: TrainNewProxy) -> Floats:
    proxy, _ = train(ProxyObjective(trial.mixture), text)
    return block_losses(proxy, scored)


@dataclass(frozen=True)
class FoundWeights:
    """The weights of the trained domains."""

    rounds: list[Floats]  # for each round, the weights at each step: repeats × steps × domains
    by_repeat: Floats  # repeats × domains
    has_signal: bool  # whether any weight moved by more than chance


class MixMethod(ABC):
    """A way to find weights. It is a frozen dataclass whose fields are its own options."""

    name: ClassVar[str]
    takes_target: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    # The usual mixtures that are written instead, if the check shows one of them to be better.
    fallbacks: ClassVar[tuple[str, ...]] = ("natural", "square-root", "uniform")
    # Whether the check also counts domains that no proxy can learn, such as random characters.
    counts_unlearned: ClassVar[bool] = False

    @classmethod
    def from_options(cls, given: Options) -> Self:
        """Check the method's own options. `given` has only those that the user set, and `proxy`."""
        return cls()

    def adapt(self, spec: ProxySpec) -> ProxySpec:
        """Return the spec that the method's proxies are to use, in the search and in the check."""
        return spec

    @abstractmethod
    def find(self, search: WeightSearch) -> FoundWeights: ...
