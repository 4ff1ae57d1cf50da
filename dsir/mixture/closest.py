"""The mixture whose n-gram distribution is closest to a target's."""

from collections.abc import Callable, Sequence

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Floats
from dsir.features.ngrams import Features

FEATURES = Features(buckets=1 << 16)
_SMOOTHING = 0.01
_MOST_STEPS, _SETTLED = 1000, 1e-6


def distribution(text: str) -> Floats:
    counts = FEATURES.zeros()
    FEATURES.count(Batch.of([text]), counts)
    shares: Floats = counts / max(counts.sum(), 1)
    return shares


def closest(target: Floats, domains: Sequence[Floats], within: Callable[[Floats], Floats]) -> Floats:
    """The path to the weights w that minimise KL(target ‖ Σ w_i domain_i), by expectation-maximisation.

    The problem is convex, and `within`, the nearest mixture that is allowed, is an exact maximisation step.
    """
    wanted, seen = target[target > 0], target > 0
    # A domain's sample lacks n-grams that the domain has.
    chances = (1 - _SMOOTHING) * np.array([domain[seen] for domain in domains]) + _SMOOTHING / len(target)
    path = [within(np.ones(len(domains)))]
    while len(path) < _MOST_STEPS:
        # Unlike a matrix product, einsum rounds alike however many threads there are.
        mixed = np.einsum("d,db->b", path[-1], chances)
        path.append(within(path[-1] * np.einsum("db,b->d", chances, wanted / mixed)))
        if np.abs(path[-1] - path[-2]).max() < _SETTLED:
            break
    return np.array(path)
