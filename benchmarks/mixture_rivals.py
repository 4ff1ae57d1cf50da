"""The published searches that mixture.py sets against dsir's. Each fits a regression to proxies' losses.

They use dsir's proxies, text and limits, so only the search differs.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares, minimize
from sklearn.ensemble import HistGradientBoostingRegressor

from dsir.mixture.convex import SearchGoal
from dsir.mixture.methods import METHODS
from dsir.mixture.search import FINDING, FoundWeights, MixMethod

OLMIX_PULL = 0.05  # the weight of the KL divergence from the natural mixture
REGMIX_RUNS = 512
REGMIX_CANDIDATES = 100_000
REGMIX_BEST = 100


def random_runs(search, count):
    """Train a proxy on each of `count` random mixtures. Returns them, their losses, and the texts' shares."""
    goal = SearchGoal.of(search)
    centre = search.within_limits(search.data.uniform)
    draws = np.random.default_rng(search.proxy.seed).dirichlet(centre * len(centre), count)
    mixtures = np.array([search.within_limits(draw) for draw in draws])
    one_seed = replace(search, proxy=replace(search.proxy, repeats=1))
    losses, _ = one_seed.train_on(mixtures, goal.training, goal.scored, FINDING, "Random mixtures")
    return mixtures, losses.mean(axis=(1, 3)), goal.shares / goal.shares.sum()


def found(search, weights):
    weights = search.within_limits(weights)[None]
    return FoundWeights([weights[None]], weights, has_signal=True)


@dataclass(frozen=True)
class Olmix(MixMethod):
    """Fits c + exp(A · p) to each text's loss, and minimises the mean with a pull to the natural mixture."""

    name = "olmix"
    takes_target = True

    def find(self, search):
        natural = search.natural
        mixtures, losses, shares = random_runs(search, 3 * (len(natural) + 1))
        slopes = np.array([self._slopes(mixtures, of_text) for of_text in losses.T])
        caps = search.sample.limits[search.sample.trained].caps
        best = minimize(
            lambda p: shares @ np.exp(slopes @ p) + OLMIX_PULL * p @ np.log(p / natural),
            search.within_limits(natural),
            bounds=[(1e-6, min(cap, 1)) for cap in caps],
            constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
            tol=1e-9,
        )
        return found(search, best.x)

    @staticmethod
    def _slopes(mixtures, losses):
        start = np.append(np.full(mixtures.shape[1], np.log(0.3)), losses.min() - 0.3)
        lowest = np.append(np.full(mixtures.shape[1], -np.inf), 0)
        fit = least_squares(
            lambda x: x[-1] + np.exp(mixtures @ x[:-1]) - losses, start, bounds=(lowest, np.inf), max_nfev=100
        )
        return fit.x[:-1]


@dataclass(frozen=True)
class RegMix(MixMethod):
    """Fits boosted trees to the loss, and averages the random mixtures that they predict to be best."""

    name = "regmix"
    takes_target = True

    def find(self, search):
        mixtures, losses, shares = random_runs(search, REGMIX_RUNS)
        trees = HistGradientBoostingRegressor(min_samples_leaf=5).fit(mixtures, losses @ shares)
        random = np.random.default_rng(search.proxy.seed + 1)
        candidates = random.dirichlet(np.full(mixtures.shape[1], 0.5), REGMIX_CANDIDATES)
        return found(search, candidates[np.argsort(trees.predict(candidates))[:REGMIX_BEST]].mean(axis=0))


def add_methods():
    """Make the rivals methods of `dsir.mix`, and return their names."""
    METHODS.update(olmix=Olmix, regmix=RegMix)
    return ["olmix", "regmix"]
