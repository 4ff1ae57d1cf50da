"""The robust methods of finding weights, the table of all methods, and the options that choose one.

To add a method, subclass `MixMethod` and list it in `METHODS`.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np

from dsir.errors import UsageError, flag_of
from dsir.io.sources import is_given
from dsir.mixture.convex import SearchMethod, TargetMethod
from dsir.mixture.search import FINDING, FoundWeights, MixMethod, ProxyData, WeightSearch
from dsir.options import number_up_to, one_of, positive_number, share, whole_number
from dsir.proxies.config import ProxyConfig
from dsir.proxies.ngram import bigram_baseline
from dsir.proxies.training import (
    ProxyObjective,
    ProxySpec,
    TrainNewProxy,
    Trial,
    bits_per_byte,
)
from dsir.proxies.windows import FOLDS, Windows
from dsir.reporting.mixture import has_signal
from dsir.robust.rules import Cvar, DoReMi, GroupDro, TiedGroups
from dsir.runtime.config import Options, cache_key, section, setting
from dsir.simd.jit import Floats

_MIN_SAMPLE_BYTES = 64 << 20
_MAX_SAMPLE_BYTES = 1 << 30
_ROUND_TOLERANCE = 1e-3  # DoReMi's rounds stop once no weight moves this far
_REFERENCE_TEST_TOKENS = 4096  # of each domain, to tell whether DoReMi's reference has learned it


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


METHODS = {
    method.name: method for method in (DoReMiMethod, GroupDroMethod, CvarMethod, SearchMethod, TargetMethod)
}


@dataclass(frozen=True)
class SearchConfig:
    """The options of `dsir mix` that say how weights are found, checked and with their defaults."""

    method_name: str = setting("method")
    proxy: ProxyConfig = section()
    method: MixMethod = section()

    @classmethod
    def from_options(cls, options: Options) -> "SearchConfig":
        """Check the keywords of `mix`, and refuse those that the method or the proxy has no use for."""
        has_target = is_given(options["target"])
        method = one_of("--method", options["method"] or ("search" if has_target else "doremi"), METHODS)
        proxy = ProxyConfig.from_options(options, ngram_repeats=FOLDS, transformer_repeats=1)
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        for name in given:
            used_by = [key for key, kind in METHODS.items() if name in {field.name for field in fields(kind)}]
            if used_by and method not in used_by:
                raise UsageError(f"{flag_of(name)} is for --method {' or '.join(used_by)}, not {method}.")
        if has_target and not METHODS[method].takes_target:
            takers = [key for key, kind in METHODS.items() if kind.takes_target]
            raise UsageError(f"--target is for --method {' or '.join(takers)}, not {method}.")
        if not has_target and (METHODS[method].needs_target or options["target_field"]):
            raise UsageError("--target is needed for --method target, and for --target-field.")
        return cls(method, proxy, METHODS[method].from_options(given))

    @property
    def spec(self) -> ProxySpec:
        return self.method.adapt(self.proxy.spec)

    @property
    def sample_bytes(self) -> int:
        """A sample that is large enough to give a domain several times an equal share without repeating."""
        tokens = replace(self.spec, steps=self.proxy.steps or self.spec.steps).tokens
        return min(max(16 * tokens, _MIN_SAMPLE_BYTES), _MAX_SAMPLE_BYTES)


def _averaged(rounds: list[Floats], start: Floats) -> FoundWeights:
    by_repeat = rounds[-1].mean(axis=1)
    return FoundWeights(rounds, by_repeat, has_signal(by_repeat, start))


def _checked_step_size(given: object) -> float | None:
    return None if given is None else positive_number("--step-size", given)
