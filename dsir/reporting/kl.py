"""KL reduction: how much closer to the target a selection's n-grams are than a random sample's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.compiled.jit import Floats, Integers
from dsir.features.ngrams import Features

FORMAT_VERSION = 1
# A selector can chase the collisions of its own hash, so the judge has another.
JUDGE = Features("fast", ngrams=2, buckets=1 << 16, seed=0x5EED_0F_1D6E)
_PSEUDO_COUNT = 0.5


def divergence(p: Floats, q: Floats) -> float:
    """KL(p || q) in nats."""
    seen = p > 0
    return float(np.sum(p[seen] * np.log(p[seen] / q[seen])))


def kl_report(
    heldout: Integers, shares: Sequence[float], selected: Integers, random: Integers
) -> dict[str, Any]:
    """The figures for the targets' mixture, and under `targets` for each. None if a sample is empty."""
    grams = int(min(selected.sum(), random.sum()))
    # Fewer counts look further from any target, so the larger sample is thinned to the smaller's size.
    thin = np.random.default_rng(0).binomial
    smoothed = [thin(counts, grams / max(counts.sum(), 1)) + _PSEUDO_COUNT for counts in (random, selected)]

    def figures(p: Floats) -> dict[str, float | None]:
        if not grams:
            return dict.fromkeys(("kl_random", "kl_selected", "kl_reduction"))
        before, after = (divergence(p, q / q.sum()) for q in smoothed)
        return {"kl_random": before, "kl_selected": after, "kl_reduction": before - after}

    each = heldout / heldout.sum(axis=1, keepdims=True)
    mixture = np.average(each, axis=0, weights=shares)
    targets = [figures(p) for p in each]
    return {"format_version": FORMAT_VERSION, **figures(mixture), "sample_ngrams": grams, "targets": targets}
