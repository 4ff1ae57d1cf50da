"""The domains' text as windows of tokens, and the batches that are dealt from them.

Rows are packed end to end, as trainers pack them, so their lengths have no say in a domain's weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from dsir.features.subwords import Tokens, Vocabulary
from dsir.simd.jit import Floats, Integers

PADDING = -1
FOLDS = 5
_MOST_ASIDE = 1 << 18  # characters


def predicted(windows: Tokens) -> Integers:
    """How many tokens of each window have a loss."""
    counts: Integers = np.count_nonzero(windows[:, 1:] != PADDING, axis=1)
    return counts


@dataclass(frozen=True)
class Text:
    """A domain's sample. Nothing is learned from `heldout`, not even the weights."""

    training: str
    heldout: str

    @classmethod
    def split(cls, text: str) -> "Text":
        aside = min(len(text) // 10, _MOST_ASIDE)
        return cls(text[aside:], text[:aside])

    @property
    def byte_entropy(self) -> float:
        """The bits per byte of a model that knows only how common each byte is."""
        counts = np.bincount(np.frombuffer(self.training[:_MOST_ASIDE].encode(), np.uint8))
        return float(entr(counts / counts.sum()).sum() / math.log(2))


@dataclass(frozen=True)
class Windows:
    """Each row begins with the last token of the row before, as context alone. A text's last is padded."""

    tokens: Tokens
    counts: Integers  # of each text's rows
    density: Floats  # each text's tokens per byte

    @classmethod
    def of(cls, texts: Sequence[str], vocabulary: Vocabulary, context: int) -> "Windows":
        parts, density = [], []
        for text in texts:
            tokens = vocabulary.encode(text)
            # Token 0 stands before the text, so that its first is predicted too.
            padded = np.pad(tokens, (1, -len(tokens) % context), constant_values=(0, PADDING))
            parts.append(np.lib.stride_tricks.sliding_window_view(padded, context + 1)[::context])
            density.append(len(tokens) / len(text.encode()))
        return cls._joined(parts, np.array(density))

    @property
    def firsts(self) -> Integers:
        return np.cumsum(self.counts) - self.counts

    @property
    def per_byte(self) -> Floats:
        """What turns each text's nats per token into bits per byte."""
        return self.density / math.log(2)

    def each(self) -> list[Tokens]:
        return np.split(self.tokens, self.firsts[1:])

    def thinned(self, tokens: int) -> "Windows":
        """Evenly spaced rows, with about so many tokens of each text that has more."""
        return self._joined([rows[:: max(rows.size // tokens, 1)] for rows in self.each()], self.density)

    def fold(self, number: int) -> tuple["Windows", "Windows"]:
        """One of each text's FOLDS parts, and the rest. If it has fewer rows than that, they share one."""
        parts, rests = [], []
        for rows in self.each():
            turned = np.roll(rows, -(number * len(rows) // FOLDS), axis=0)
            parts.append(turned[: max(len(rows) // FOLDS, 1)])
            rests.append(turned[len(rows) // FOLDS :])
        return self._joined(parts, self.density), self._joined(rests, self.density)

    def merged(self, groups: Integers) -> "Windows":
        """One text for each group, with the rows of all its texts. `groups` numbers each text's, from 0."""
        rows = np.argsort(np.repeat(groups, self.counts), kind="stable")
        counts = np.bincount(groups, self.counts).astype(np.int64)
        tokens = np.add.reduceat(predicted(self.tokens), self.firsts)
        density = np.bincount(groups, tokens) / np.bincount(groups, tokens / self.density)
        return Windows(self.tokens[rows], counts, density)

    @classmethod
    def _joined(cls, parts: list[Tokens], density: Floats) -> "Windows":
        return cls(np.concatenate(parts), np.array([len(part) for part in parts]), density)


class BatchSampler:
    """Deals each domain's windows in a random order, `epochs` times over, and then only padding.

    The order depends on the seed alone, so runs on two mixtures differ by as little text as they can.
    """

    def __init__(self, windows: Windows, batch: int, seed: Sequence[int], epochs: float = np.inf) -> None:
        self._windows, self._batch, self._random = windows, batch, np.random.default_rng(seed)
        self._firsts = windows.firsts
        orders = map(self._random.permutation, windows.counts)
        self._order = np.concatenate(
            [first + order for first, order in zip(self._firsts, orders, strict=True)]
        )
        self._dealt, self._most = np.zeros_like(windows.counts), epochs * windows.counts

    @property
    def spent(self) -> NDArray[np.bool_]:
        return self._dealt >= self._most

    def deal(self, shares: Floats) -> tuple[Tokens, Integers]:
        """A batch, and its rows' domains in rising order. Each has its share to within one row."""
        points = (np.arange(self._batch) + self._random.random()) / self._batch
        domains = np.searchsorted(np.cumsum(shares)[:-1], points, "right")
        places = self._dealt[domains] + np.arange(self._batch) - np.searchsorted(domains, domains)
        self._dealt += np.bincount(domains, minlength=len(shares))
        turns: Integers = places % self._windows.counts[domains]
        rows = self._order[self._firsts[domains] + turns]
        tokens = self._windows.tokens[rows]
        tokens[places >= self._most[domains], 1:] = PADDING
        return tokens, domains
