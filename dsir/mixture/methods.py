"""The methods that find domain weights, and the options of the search.

A method is a frozen dataclass whose fields are its own options. To add one, list it in `METHODS`.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from dsir.batch import Batch
from dsir.errors import UsageError, flag_of
from dsir.features.ngrams import Features
from dsir.features.subwords import BytePairs, Vocabulary
from dsir.io.sources import is_given
from dsir.mixture.samples import DomainSample, MixTarget, normalized
from dsir.options import number_up_to, one_of, positive_number, share, whole_number
from dsir.proxies.ngram import bigram_baseline
from dsir.proxies.training import (
    NGRAM_SPEC,
    TRANSFORMER_SPECS,
    ProxyObjective,
    ProxySpec,
    TrainNewProxy,
    Trial,
    TrialRunner,
    bits_per_byte,
)
from dsir.proxies.windows import FOLDS, Windows
from dsir.reporting.mixture import has_signal
from dsir.robust.rules import Cvar, DoReMi, GroupDro, TiedGroups
from dsir.runtime.config import Options, cache_key, section, setting
from dsir.simd.jit import Floats, Integers

log = logging.getLogger(__name__)

# The purpose of a trial is part of its seed, so that the check's proxies are fresh ones.
FINDING = 0
CHECKING = 1
_MIN_SAMPLE_BYTES = 64 << 20
_MAX_SAMPLE_BYTES = 1 << 30
_STEP_SIZE = 0.01  # for a run of NGRAM_SPEC.steps
_ROUND_TOLERANCE = 1e-3  # DoReMi's rounds stop once no weight moves this far
_REFERENCE_TEST_TOKENS = 4096  # of each domain, to tell whether DoReMi's reference has learned it
_TARGET_FEATURES = Features(buckets=1 << 16)
_TARGET_SMOOTHING = 0.01
_MAX_EM_STEPS = 1000
_EM_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ProxyData:
    """All that trials know of the trained domains, and the size of their runs."""

    spec: ProxySpec
    vocabulary_size: int
    training: Windows
    heldout: Windows  # of the domains, and then of the targets
    documents: Integers
    groups: Integers  # domains that are alike have the same number
    byte_entropies: Floats

    @classmethod
    def of(
        cls,
        sample: DomainSample,
        targets: Sequence[MixTarget],
        tokenizer: Vocabulary | None,
        config: "SearchConfig",
    ) -> "ProxyData":
        """Tokenize the samples, by default with byte pairs that are learned from them."""
        spec = config.spec
        training_texts = [text.training for text in sample.texts]
        vocabulary = tokenizer or BytePairs(training_texts)
        training = Windows.of(training_texts, vocabulary, spec.context)
        heldout_texts = [text.heldout for text in sample.texts] + [target.text.heldout for target in targets]
        heldout = Windows.of(heldout_texts, vocabulary, spec.context)
        spec = spec.fitted(training.counts - training.counts // FOLDS, config.steps)
        if spec.steps < (config.steps or 0):
            log.warning("--steps is lowered to %d, since most domains have no text for more.", spec.steps)
        documents = np.array([domain.documents for domain in sample.domains.values()])[sample.trained]
        entropies = np.array([text.byte_entropy for text in sample.texts])
        return cls(spec, vocabulary.size, training, heldout, documents, sample.groups, entropies)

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

    config: "SearchConfig"
    sample: DomainSample
    targets: Sequence[MixTarget]
    data: ProxyData
    runner: TrialRunner

    @property
    def natural(self) -> Floats:
        """The natural mixture of the trained domains."""
        return normalized(self.sample.natural[self.sample.trained])

    def within_limits(self, weights: Floats) -> Floats:
        """Apply the pins and caps to weights of the trained domains."""
        return self.sample.limits[self.sample.trained].apply(weights)

    def trials(self, purpose: int, mixture: Floats, proxies: int = 1) -> list[Trial]:
        """Return a trial of the `mixture` for each repeat. Each trial trains so many `proxies`."""
        seeds = [(self.config.seed, purpose, repeat) for repeat in range(self.config.repeats)]
        return [Trial(seed, mixture, proxies * self.data.spec.steps) for seed in seeds]


@dataclass(frozen=True)
class FoundWeights:
    """The weights of the trained domains."""

    rounds: list[Floats]  # for each round, the weights over training: repeats × steps × domains
    by_repeat: Floats  # repeats × domains
    has_signal: bool  # whether any weight moved by more than chance


class MixMethod(ABC):
    name: ClassVar[str]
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


class RobustMethod(MixMethod):
    """A method that updates the weights while it trains a proxy. The result is their mean over the steps."""

    @abstractmethod
    def objective(
        self, data: ProxyData, trial: Trial, train: TrainNewProxy
    ) -> tuple[ProxyObjective, Windows]:
        """Return the proxy's objective in one trial, and the text to train it on."""

    def run(self, search: WeightSearch, trials: Sequence[Trial], label: str = "Finding weights") -> Floats:
        """Return the weights over training: trials × steps × domains."""
        work = partial(self._trajectory, search.data)
        return search.runner.map(work, cache_key(self, search.data.key), trials, label)

    def _trajectory(self, data: ProxyData, trial: Trial, train: TrainNewProxy) -> Floats:
        return train(*self.objective(data, trial, train))[1]


@dataclass(frozen=True)
class DoReMiMethod(RobustMethod):
    """Favours the domains where a proxy is furthest behind a reference model (Xie et al. 2023)."""

    name = "doremi"

    rounds: int = setting("rounds")
    paper: bool = setting("paper")
    reference: str = setting("reference")
    clip: str = setting("clip")
    step_size: float | None = setting("step_size", omit=None)

    @classmethod
    def from_options(cls, given: Options) -> Self:
        paper = "paper" in given
        reference = given.get("reference", "natural" if paper else "uniform")
        clip = given.get("clip", "mean" if given["proxy"] == "ngram" and not paper else "token")
        return cls(
            whole_number("--rounds", given.get("rounds", 1), 1),
            paper,
            one_of("--reference", str(reference), ("uniform", "natural")),
            one_of("--clip", str(clip), ("token", "mean")),
            _checked_step_size(given.get("step_size", 1.0 if paper else None)),
        )

    def adapt(self, spec: ProxySpec) -> ProxySpec:
        return replace(spec, epochs=math.inf) if self.paper else spec

    def find(self, search: WeightSearch) -> FoundWeights:
        reference = search.natural if self.reference == "natural" else search.data.uniform
        one_round = replace(self, rounds=1)  # so that a run with more rounds reuses these trials
        rounds = []
        for number in range(1, self.rounds + 1):
            label = f"Finding weights, round {number}" if self.rounds > 1 else "Finding weights"
            rounds.append(one_round.run(search, search.trials(FINDING, reference, proxies=2), label))
            result = search.within_limits(rounds[-1].mean(axis=(0, 1)))
            if np.abs(result - reference).max() < _ROUND_TOLERANCE:
                break
            reference = result
        return _averaged(rounds, start=search.data.uniform)

    def objective(
        self, data: ProxyData, trial: Trial, train: TrainNewProxy
    ) -> tuple[ProxyObjective, Windows]:
        validation, text = (None, data.training) if self.paper else data.training.fold(trial.repeat)
        reference, _ = train(ProxyObjective(trial.mixture), text)
        learnable = None
        if validation:
            # A reference that is no better than a count of bytes has learned only its own vocabulary.
            losses = bits_per_byte(reference, validation.thinned(_REFERENCE_TEST_TOKENS))
            learnable = losses < data.byte_entropies
        rule = DoReMi(len(data.groups), math.log(data.vocabulary_size), data.step_size(self.step_size))
        objective = ProxyObjective(
            data.uniform,
            TiedGroups(rule, data.groups),
            baseline=lambda windows, _: reference.losses(windows),
            clip=self.clip,
            validation=validation,
            learnable=learnable,
        )
        return objective, text


@dataclass(frozen=True)
class GroupDroMethod(RobustMethod):
    """Favours the domains with the highest loss of any kind, even that of noise (Sagawa et al. 2020)."""

    name = "group-dro"
    counts_unlearned = True

    step_size: float | None = setting("step_size", omit=None)
    group_adjustment: float = setting("group_adjustment")

    @classmethod
    def from_options(cls, given: Options) -> Self:
        step_size = _checked_step_size(given.get("step_size"))
        return cls(step_size, number_up_to("--group-adjustment", given.get("group_adjustment", 0)))

    def find(self, search: WeightSearch) -> FoundWeights:
        uniform = search.data.uniform
        return _averaged([self.run(search, search.trials(FINDING, uniform))], start=uniform)

    def objective(
        self, data: ProxyData, trial: Trial, train: TrainNewProxy
    ) -> tuple[ProxyObjective, Windows]:
        validation, text = data.training.fold(trial.repeat)
        rule = GroupDro(data.documents, data.step_size(self.step_size), self.group_adjustment)
        return ProxyObjective(trial.mixture, TiedGroups(rule, data.groups), validation=validation), text


@dataclass(frozen=True)
class CvarMethod(RobustMethod):
    """Favours the fraction `alpha` of the pool that is furthest behind bigram models (Oren et al. 2019)."""

    name = "cvar"
    fallbacks = ("natural",)  # the others may break CVaR's cap on each weight

    alpha: float = setting("alpha")

    @classmethod
    def from_options(cls, given: Options) -> Self:
        return cls(share("--alpha", given.get("alpha", 0.2)))

    def find(self, search: WeightSearch) -> FoundWeights:
        return _averaged([self.run(search, search.trials(FINDING, search.natural))], start=search.natural)

    def objective(
        self, data: ProxyData, trial: Trial, train: TrainNewProxy
    ) -> tuple[ProxyObjective, Windows]:
        validation, text = data.training.fold(trial.repeat)
        bigrams = bigram_baseline(text.thinned(data.spec.tokens // len(data.groups)), data.vocabulary_size)
        rule = TiedGroups(Cvar(trial.mixture, self.alpha), data.groups, trial.mixture)
        return ProxyObjective(trial.mixture, rule, bigrams, validation=validation), text


@dataclass(frozen=True)
class TargetMethod(MixMethod):
    """Finds the mixture whose n-gram distribution is closest to the targets'. It trains no proxy."""

    name = "target"

    def find(self, search: WeightSearch) -> FoundWeights:
        distributions = [_ngram_distribution(target.text.training) for target in search.targets]
        target = np.average(distributions, 0, np.array([target.share for target in search.targets], float))
        # Domains that are alike have the mean of their distributions.
        groups = search.sample.groups
        means = np.zeros((groups.max() + 1, _TARGET_FEATURES.buckets))
        for group, text in zip(groups, search.sample.texts, strict=True):
            means[group] += _ngram_distribution(text.training)
        means /= np.bincount(groups)[:, None]
        trajectory = closest_mixture(target, [means[group] for group in groups], search.within_limits)
        return FoundWeights([trajectory[None]], trajectory[-1:], has_signal=True)


METHODS = {method.name: method for method in (DoReMiMethod, GroupDroMethod, CvarMethod, TargetMethod)}


@dataclass(frozen=True)
class SearchConfig:
    """The options of `dsir mix` that say how weights are found, checked and with their defaults."""

    method_name: str = setting("method")
    proxy: str = setting("proxy")
    seed: int = setting("seed")
    size: str | None = setting("size", omit=None)
    steps: int | None = setting("steps", omit=None)
    repeats: int = setting("repeats")
    method: MixMethod = section()

    @classmethod
    def from_options(cls, options: Options) -> "SearchConfig":
        """Check the keywords of `mix`, and refuse those that the method or the proxy has no use for."""
        has_target = is_given(options["target"])
        method = one_of("--method", options["method"] or ("target" if has_target else "doremi"), METHODS)
        is_ngram = one_of("--proxy", options["proxy"], ("ngram", "transformer")) == "ngram"
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        for name in given:
            flag = flag_of(name)
            used_by = [key for key, kind in METHODS.items() if name in {field.name for field in fields(kind)}]
            if used_by and method not in used_by:
                raise UsageError(f"{flag} is for --method {' or '.join(used_by)}, not {method}.")
            if is_ngram and name in ("size", "device"):
                raise UsageError(f"{flag} is for --proxy transformer.")
        one_of("--device", str(given.get("device", "cpu")), ("cpu", "cuda"))
        if (method == "target") != has_target or (options["target_field"] and not has_target):
            raise UsageError("--target, --target-field and --method target go together; --target is needed.")
        return cls(
            method,
            options["proxy"],
            whole_number("--seed", options["seed"]),
            None if is_ngram else one_of("--size", str(given.get("size", "tiny")), TRANSFORMER_SPECS),
            whole_number("--steps", given["steps"], 1) if "steps" in given else None,
            whole_number("--repeats", given.get("repeats", FOLDS if is_ngram else 1), 1),
            METHODS[method].from_options(given),
        )

    @property
    def spec(self) -> ProxySpec:
        return self.method.adapt(TRANSFORMER_SPECS[self.size] if self.size else NGRAM_SPEC)

    @property
    def sample_bytes(self) -> int:
        """A sample that is large enough to give a domain several times an equal share without repeating."""
        tokens = replace(self.spec, steps=self.steps or self.spec.steps).tokens
        return min(max(16 * tokens, _MIN_SAMPLE_BYTES), _MAX_SAMPLE_BYTES)


def closest_mixture(target: Floats, domains: Sequence[Floats], project: Callable[[Floats], Floats]) -> Floats:
    """Minimise KL(target ‖ Σ w_i domain_i) by expectation-maximisation, and return w at each step.

    The problem is convex. `project` gives the nearest allowed mixture, which is an exact maximisation step.
    """
    seen = target > 0
    wanted = target[seen]
    # A domain's sample lacks n-grams that the domain has.
    smoothed = (1 - _TARGET_SMOOTHING) * np.array([domain[seen] for domain in domains])
    smoothed += _TARGET_SMOOTHING / len(target)
    trajectory = [project(np.ones(len(domains)))]
    while len(trajectory) < _MAX_EM_STEPS:
        # Unlike a matrix product, einsum rounds alike however many threads there are.
        mixed = np.einsum("d,db->b", trajectory[-1], smoothed)
        trajectory.append(project(trajectory[-1] * np.einsum("db,b->d", smoothed, wanted / mixed)))
        if np.abs(trajectory[-1] - trajectory[-2]).max() < _EM_TOLERANCE:
            break
    return np.array(trajectory)


def _ngram_distribution(text: str) -> Floats:
    counts = _TARGET_FEATURES.zeros()
    _TARGET_FEATURES.count(Batch.of([text]), counts)
    shares: Floats = counts / max(counts.sum(), 1)
    return shares


def _averaged(rounds: list[Floats], start: Floats) -> FoundWeights:
    by_repeat = rounds[-1].mean(axis=1)
    return FoundWeights(rounds, by_repeat, has_signal(by_repeat, start))


def _checked_step_size(given: object) -> float | None:
    return None if given is None else positive_number("--step-size", given)
