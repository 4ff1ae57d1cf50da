"""The methods that find weights by a convex problem: which mixture of fixed models predicts a text best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.ngrams import Features
from dsir.mixture.samples import normalized
from dsir.mixture.search import FINDING, FoundWeights, MixMethod, WeightSearch
from dsir.proxies.runs import ALONE
from dsir.proxies.training import ProxyObjective, TrainNewProxy, Trial, token_losses
from dsir.proxies.windows import Windows
from dsir.reporting.mixture import has_signal
from dsir.runtime.config import cache_key
from dsir.simd.jit import Floats, Integers

_EM_TOLERANCE = 1e-6
_TARGET_EM_STEPS = 1000
_TARGET_FEATURES = Features(buckets=1 << 16)
_TARGET_SMOOTHING = 0.01

_SEARCH_EM_STEPS = 300
_DOMAIN_RUN = 0.1  # the run of one domain's proxy, as a share of a full run
_EQUAL_SHARES = 2  # without a target, it is at most this many times a domain's part of a uniform run
_EARLY = 0.25  # of that run; the loss is taken there too, to see how fast it falls
# The tokens that each domain's proxy is scored on, and the losses that all may have together.
_MAX_SCORED_TOKENS = 150_000
_MAX_LOSSES = 1 << 24
_POWERS = (1, 0.7, 0.5, 0.35)
_EPOCH_CAPS = (2, 4, 8, 16)


def best_mixture(
    probabilities: NDArray[np.floating[Any]],
    importance: Floats,
    groups: Integers,
    project: Callable[[Floats], Floats],
    max_steps: int,
) -> Floats:
    """Maximise Σ_t importance[t] log Σ_d w[d] probabilities[groups[d], t], and return w at each step.

    The problem is convex, and is solved by expectation-maximisation. `project` gives the nearest allowed
    mixture, which is an exact maximisation step.
    """
    importance = importance.astype(probabilities.dtype)
    trajectory = [project(np.ones(len(groups)))]
    while len(trajectory) < max_steps:
        group_weights = np.bincount(groups, trajectory[-1]).astype(probabilities.dtype)
        # Unlike a matrix product, einsum rounds alike however many threads there are.
        mixed = np.einsum("g,gt->t", group_weights, probabilities) + np.finfo(probabilities.dtype).tiny
        gains = np.einsum("gt,t->g", probabilities, importance / mixed)
        trajectory.append(project(trajectory[-1] * gains[groups]))
        if np.abs(trajectory[-1] - trajectory[-2]).max() < _EM_TOLERANCE:
            break
    return np.array(trajectory)


@dataclass(frozen=True)
class TargetMethod(MixMethod):
    """Finds the mixture whose n-gram distribution is closest to the targets'. It trains no proxy."""

    name = "target"
    takes_target = True
    needs_target = True

    def find(self, search: WeightSearch) -> FoundWeights:
        distributions = [_ngram_distribution(target.text.training) for target in search.targets]
        target = np.average(distributions, 0, search.target_shares)
        seen = target > 0
        # Domains that are alike have the mean of their distributions.
        groups = search.sample.groups
        means = np.zeros((groups.max() + 1, seen.sum()))
        for group, text in zip(groups, search.sample.texts, strict=True):
            means[group] += _ngram_distribution(text.training)[seen]
        means /= np.bincount(groups)[:, None]
        # A domain's sample lacks n-grams that the domain has.
        smoothed = (1 - _TARGET_SMOOTHING) * means + _TARGET_SMOOTHING / len(target)
        trajectory = best_mixture(smoothed, target[seen], groups, search.within_limits, _TARGET_EM_STEPS)
        return FoundWeights([trajectory[None]], trajectory[-1:], has_signal=True)


def _ngram_distribution(text: str) -> Floats:
    counts = _TARGET_FEATURES.zeros()
    _TARGET_FEATURES.count(Batch.of([text]), counts)
    shares: Floats = counts / max(counts.sum(), 1)
    return shares


class SearchGoal(NamedTuple):
    """The loss to minimise: the mean of the bits per byte on the texts `scored`, by their `shares`."""

    training: Windows  # of the domains, without what is scored
    scored: Windows
    shares: Floats

    @classmethod
    def of(cls, search: WeightSearch) -> "SearchGoal":
        """Return the goal of the targets, or without any that of a part of each domain."""
        data = search.data
        tokens = min(_MAX_SCORED_TOKENS, _MAX_LOSSES // (int(data.groups.max()) + 1))
        if data.targets:
            return cls(
                data.training, data.targets.thinned(tokens // len(search.targets)), search.target_shares
            )
        validation, rest = data.training.fold(0)
        return cls(rest, validation.thinned(tokens // len(data.groups)), data.uniform)

    def bits_per_byte(self, losses: NDArray[np.float16]) -> Floats:
        """Return proxies × texts, given proxies × the `token_losses` on the scored texts."""
        return self.scored.bits_per_byte(losses.sum(axis=2, dtype=float))


@dataclass(frozen=True)
class SearchMethod(MixMethod):
    """Searches for the mixture with the lowest loss on the targets, or else on the mean of the domains.

    A proxy is trained on each domain alone, and the mixture of their predictions that fits best is found, as
    in MixMin (Thudi et al. 2025). That mixture is too even, since small proxies gain from being averaged
    whatever they were trained on. So the problem is also solved with the probabilities raised to powers below
    1, which gives sharper mixtures, and proxies that are trained on each solution choose among them.
    """

    name = "search"
    takes_target = True

    def find(self, search: WeightSearch) -> FoundWeights:
        data = search.data
        goal = SearchGoal.of(search)
        losses = _domain_losses(search, goal, 1)

        # How much each scored text matters, for each of its tokens' nats.
        importances = [goal.shares * goal.scored.tokens_per_byte]
        if not search.targets:
            own = data.groups, np.arange(len(data.groups))
            own_losses = goal.bits_per_byte(losses)[own]
            is_learned = own_losses < data.byte_entropies  # which random characters are not
            if is_learned.any():
                goal = goal._replace(shares=goal.shares * is_learned)
            # More weight helps a domain in proportion to how fast its loss falls.
            falls = goal.bits_per_byte(_domain_losses(search, goal, _EARLY))[own] - own_losses
            importances = [goal.shares * goal.scored.tokens_per_byte, goal.shares * np.maximum(falls, 1e-6)]

        problems = [(importance, power) for importance in importances for power in _POWERS]
        solve = partial(_solve, search, goal.scored, losses)
        trajectories = search.runner.executor.local.call_each(solve, problems)
        trajectory = _best(search, goal, trajectories, "Trying mixtures")
        trajectory = _best(search, goal, _with_lower_caps(search, trajectory), "Trying fewer epochs")
        start = search.within_limits(data.uniform)
        return FoundWeights([trajectory[None]], trajectory[-1:], has_signal(trajectory[-1:], start))


def _domain_losses(search: WeightSearch, goal: SearchGoal, share: float) -> NDArray[np.float16]:
    """Train a proxy on each group of domains, for a `share` of its run. Returns groups × `token_losses`."""
    text = goal.training.merged(search.data.groups)
    full = search.proxy.spec
    windows = min(_DOMAIN_RUN * full.windows, float(np.median(text.counts)))
    if not search.targets:  # or a small domain's own proxy would lose even on its own text
        windows = min(windows, _EQUAL_SHARES * search.data.spec.windows / len(text.counts))
    runner = replace(search.runner, spec=full.shortened(share * windows))
    # A domain with less text than the others also has less of it at the early point.
    texts = [one.part(0, math.ceil(share * len(one.tokens))) for one in text.split()]
    seed = search.proxy.seed, FINDING, 0
    trials = [Trial(seed, ALONE, runner.spec.steps, text=k) for k in range(len(texts))]
    work = partial(_token_losses, texts, goal.scored)
    return runner.map(work, cache_key("token losses", texts, goal.scored), trials, "Learning each domain")


def _token_losses(
    texts: Sequence[Windows], scored: Windows, trial: Trial, train: TrainNewProxy
) -> NDArray[Any]:
    proxy, _ = train(ProxyObjective(ALONE), texts[trial.text])
    return token_losses(proxy, scored).astype(np.float16)


def _solve(
    search: WeightSearch, scored: Windows, losses: NDArray[np.float16], problem: tuple[Floats, float]
) -> Floats:
    """Return the steps to the best mixture of the proxies, given each text's importance and a power."""
    importance, power = problem
    probabilities = losses.reshape(len(losses), -1).astype(np.float32)
    probabilities -= probabilities.min(axis=0)  # a factor for each token changes nothing
    probabilities *= -power
    np.exp(probabilities, out=probabilities)
    # Padding is equally likely under every proxy, so it does not move the solution.
    of_windows = np.repeat(normalized(importance) / scored.predicted_counts, scored.counts)
    of_tokens = np.repeat(of_windows, losses.shape[2])
    return best_mixture(probabilities, of_tokens, search.data.groups, search.within_limits, _SEARCH_EM_STEPS)


def _with_lower_caps(search: WeightSearch, trajectory: Floats) -> list[Floats]:
    """Return the trajectory, and a copy with one more step for each lower epoch cap that changes it."""
    run_shares = search.data.training.run_shares
    trajectories = [trajectory]
    if run_shares is None:
        return trajectories
    limits = search.sample.limits[search.sample.trained]
    weights = trajectory[-1]
    for epochs in _EPOCH_CAPS:
        capped = replace(limits, caps=np.minimum(limits.caps, epochs * run_shares)).apply(weights)
        if np.isclose(capped.sum(), weights.sum()) and not np.allclose(capped, weights):
            trajectories.append(np.vstack([trajectory, capped]))
    return trajectories


def _best(search: WeightSearch, goal: SearchGoal, trajectories: Sequence[Floats], label: str) -> Floats:
    """Return the trajectory whose last mixture trains the best proxies."""
    if len(trajectories) == 1:
        return trajectories[0]
    mixtures = [trajectory[-1] for trajectory in trajectories]
    losses, _ = search.train_on(mixtures, goal.training, goal.scored, FINDING, label)
    return trajectories[int(np.average(losses.mean(axis=(1, 3)), 1, goal.shares).argmin())]
