"""The training runs of `dsir mix`: those that find weights, and those that check them.

A finished run is a ledger entry, and so is the checkpoint of a long one that is under way.
"""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial

import numpy as np

from dsir.mixture.options import Limits, Method
from dsir.proxies.ngram import bigram_baseline
from dsir.proxies.training import Objective, Proxy, Shape, State, bits_per_byte, train
from dsir.proxies.windows import Windows
from dsir.robust.rules import Cvar, DoReMi, GroupDro, TiedGroups
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Floats, Integers

CHECKPOINT_SECONDS = 60.0
SETTLED = 1e-3  # rounds stop once no weight moves this far
_GLANCE = 4096  # tokens
_FINDING, _CHECKING = 0, 1  # fresh proxies have seeds of their own


@dataclass(frozen=True)
class Trial:
    seed: tuple[int, int, int]  # --seed, the purpose, and the repeat
    mixture: Floats  # of the reference, of the batches, or to check
    size: int  # steps
    name: str = "a training run"


class _Keeper:
    def __init__(self, ledger: Ledger, key: str, progress: Progress) -> None:
        self._ledger, self._key, self._tick, self._kept = ledger, key, progress, time.monotonic()

    def resume(self) -> State | None:
        entry = self._ledger.load(self._key)
        return entry and entry[1]

    def stepped(self, steps: int) -> bool:
        self._tick(steps)
        return time.monotonic() - self._kept >= CHECKPOINT_SECONDS

    def keep(self, state: State) -> None:
        self._ledger.put(self._key, {}, **state)
        self._kept = time.monotonic()


# Trains a new proxy for an objective, on a text. Returns it, and the weights at each step.
_Train = Callable[[Objective, Windows], tuple[Proxy, Floats]]


@dataclass(frozen=True)
class Trials:
    method: Method
    shape: Shape
    vocabulary: int
    training: Windows
    heldout: Windows
    documents: Integers
    groups: Integers  # domains that are alike have the same number
    byte_entropies: Floats
    new_proxy: Callable[[Shape, int, int], Proxy]
    ledger: Ledger
    executor: Executor

    def find(self, natural: Floats, limits: Limits) -> list[Floats]:
        """For each round, the paths of the weights: repeats × steps × domains."""
        method, rounds = self.method, list[Floats]()
        mixture = natural if method.method == "cvar" or method.reference == "natural" else self._uniform
        steps = self.shape.steps * (1 + (method.method == "doremi"))
        while len(rounds) < method.rounds:
            trials = [Trial((method.seed, _FINDING, k), mixture, steps) for k in range(method.repeats)]
            label = "Finding weights" + (f", round {len(rounds) + 1}" if method.rounds > 1 else "")
            rounds.append(self._run(self._find, trials, label))
            before, mixture = mixture, limits.apply(rounds[-1].mean(axis=(0, 1)))
            if np.abs(mixture - before).max() < SETTLED:
                break
        return rounds

    def check(self, mixtures: Mapping[str, Floats]) -> dict[str, Floats]:
        """Held-out bits per byte of fresh proxies on each mixture: repeats × texts.

        Domains that are alike are trained on as one, and each has the mean of their losses. Otherwise a
        mixture could win by which of them happen to have more text, or harder held-out text.
        """
        seeds = [(self.method.seed, _CHECKING, k) for k in range(self.method.repeats)]
        trials = []
        for mixture in mixtures.values():
            shares = np.bincount(self.groups, mixture)
            trials += [Trial(seed, shares / shares.sum(), self.shape.steps) for seed in seeds]
        found = self._run(self._check, trials, "Checking them")
        return dict(zip(mixtures, np.split(found, len(mixtures)), strict=True))

    def _find(self, trial: Trial, trained: _Train) -> Floats:
        method, uniform = self.method, self._uniform
        probe, text = (None, self.training) if method.paper else self.training.fold(trial.seed[2])
        if method.method == "cvar":
            bigrams = bigram_baseline(text.thinned(self.shape.tokens // len(uniform)), self.vocabulary)
            cvar = TiedGroups(Cvar(trial.mixture, method.alpha), self.groups, trial.mixture)
            objective = Objective(trial.mixture, cvar, bigrams, probe=probe)
        elif method.method == "group-dro":
            rule = GroupDro(self.documents, method.step_size_for(self.shape), method.group_adjustment)
            objective = Objective(uniform, TiedGroups(rule, self.groups), probe=probe)
        else:
            reference = trained(Objective(trial.mixture), text)[0]
            doremi = DoReMi(len(uniform), math.log(self.vocabulary), method.step_size_for(self.shape))
            # A reference that is no better than a count of bytes has learned only its own vocabulary.
            learnable = (
                bits_per_byte(reference, probe.thinned(_GLANCE)) < self.byte_entropies if probe else None
            )
            objective = Objective(
                uniform,
                TiedGroups(doremi, self.groups),
                lambda rows, _: reference.losses(rows),
                method.clip,
                probe,
                learnable,
            )
        return trained(objective, text)[1]

    def _check(self, trial: Trial, trained: _Train) -> Floats:
        proxy = trained(Objective(trial.mixture), self.training.merged(self.groups))[0]
        losses = bits_per_byte(proxy, self.heldout)
        domains = len(self.groups)  # the targets come after them
        means = np.bincount(self.groups, losses[:domains]) / np.bincount(self.groups)
        losses[:domains] = means[self.groups]
        return losses

    def _run(self, work: Callable[[Trial, _Train], Floats], trials: Sequence[Trial], label: str) -> Floats:
        return np.array(in_order(self.executor.map(partial(self._once, work), trials, label, unit="step")))

    def _once(self, work: Callable[[Trial, _Train], Floats], trial: Trial, progress: Progress) -> Floats:
        rule = self.method.settings | {"repeats": None, "rounds": None} if trial.seed[1] == _FINDING else None
        key = digest("trial", self._identity, rule, trial.seed, trial.mixture.tolist())
        if entry := self.ledger.get(key, "result"):
            return entry[1][0]
        checkpoints: list[str] = []

        def trained(objective: Objective, text: Windows) -> tuple[Proxy, Floats]:
            checkpoints.append(digest(key, len(checkpoints)))
            start = int(np.random.SeedSequence(trial.seed).generate_state(1)[0])
            proxy = self.new_proxy(self.shape, self.vocabulary, start)
            keeper = _Keeper(self.ledger, checkpoints[-1], progress)
            return proxy, train(proxy, objective, text, self.shape, trial.seed, keeper)

        result = work(trial, trained)
        self.ledger.put(key, {}, result=result)
        for checkpoint in checkpoints:
            self.ledger.drop(checkpoint)
        return result

    @cached_property
    def _uniform(self) -> Floats:
        return np.full(len(self.documents), 1 / len(self.documents))

    @cached_property
    def _identity(self) -> list[object]:
        texts = hashlib.sha256()
        for windows in (self.training, self.heldout):
            for array in vars(windows).values():
                texts.update(array.data)
        domains = [self.documents.tolist(), self.groups.tolist()]
        return [astuple(self.shape), self.vocabulary, domains, texts.hexdigest()]
