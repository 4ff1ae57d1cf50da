"""Random numbers that are a function of a row's number, so that no order of work can change them."""

import hashlib

import numpy as np

from dsir.compiled.jit import Floats, Integers


def uniform(numbers: Integers, *stream: int | str) -> Floats:
    """One number in (0, 1) for each row, independent between streams.

    This is SplitMix64 (Steele, Lea and Flood 2014), whose state is a counter.
    """
    start = int.from_bytes(hashlib.sha256(repr(stream).encode()).digest()[:8])
    state = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return ((state >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def gumbel(numbers: Integers, seed: int, target: int) -> Floats:
    noise: Floats = -np.log(-np.log(uniform(numbers, "gumbel", seed, target)))
    return noise


def inclusion(logits: Floats, sizes: Floats, available: Floats, budget: float) -> tuple[Floats, float]:
    """How many of each row's `available` copies a Gumbel top-k draw takes on average, and its cut-off."""
    from scipy.optimize import brentq

    def chances(cut: float) -> Floats:
        found: Floats = -np.expm1(-np.exp(np.clip(logits - cut, -200, 5))) * available
        return found

    def excess(cut: float) -> float:
        return float((chances(cut) * sizes).sum() - budget)

    low, high = logits.min(initial=0) - 5, logits.max(initial=0) + 100
    cut = low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high, xtol=1e-4)
    return chances(cut), float(cut)
