"""Block sizes and weights under which Levanter draws the shares that were asked for.

Levanter fills each block of sequences with the same number from every domain: its weight times the block
size, rounded down. What is left of the block goes to the domain with the highest number.
"""

from dataclasses import dataclass

import numpy as np

from dsir.compiled.jit import Floats, Integers

LARGEST_BLOCK = 65535  # Levanter keeps a place within a block in 16 bits
_BLOCKS = (2048, 4096, 8192, 16384, 32768, LARGEST_BLOCK)  # the first is its default
_TOLERANCE = 0.01  # relative to a share


@dataclass(frozen=True)
class Block:
    size: int
    weights: list[float] | list[int]  # to put in the config
    drawn: Floats  # the shares that Levanter then draws


def block_for(shares: Floats) -> Block:
    """The smallest block that keeps each of the `shares`, which add up to 1, within 1%; or else the largest.

    If even there the remainder would inflate a domain, the weights become whole numbers that add up to the
    block size. Levanter scales them back to exactly those numbers, so nothing remains.
    """
    for size in _BLOCKS:
        drawn = _levanters_counts(shares, size) / size
        errors = drawn / shares - 1
        if np.abs(errors).max() <= _TOLERANCE:
            break
    if errors.max() <= _TOLERANCE:
        return Block(size, shares.tolist(), drawn)
    counts = _nearest_counts(shares, size)
    return Block(size, counts.tolist(), counts / size)


def _levanters_counts(shares: Floats, size: int) -> Integers:
    # A product that is whole here may fall just short in Levanter, which reads the share from a decimal.
    counts = (shares * size * (1 - 1e-9)).astype(np.int64)
    counts[counts.argmax()] += size - counts.sum()
    return counts


def _nearest_counts(shares: Floats, size: int) -> Integers:
    """Whole numbers that add up to `size`, each less than 1 from its share, by the largest remainders."""
    exact = shares * size
    counts = exact.astype(np.int64)
    order = np.argsort(counts - exact, kind="stable")
    counts[order[: size - counts.sum()]] += 1
    return counts
