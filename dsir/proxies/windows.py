"""The domains' text as windows of tokens, and the batches that are drawn from the windows.

Rows are packed end to end, as trainers pack them, so their lengths do not affect a domain's weight.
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
_MAX_HELDOUT_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class SplitText:
    """A domain's or a target's sample. Nothing is learned from `heldout`, not even the weights."""

    training: str
    heldout: str

    @classmethod
    def of(cls, text: str) -> "SplitText":
        """Hold out the first tenth of `text`, up to a limit."""
        cut = min(len(text) // 10, _MAX_HELDOUT_CHARACTERS)
        return cls(text[cut:], text[:cut])

    @property
    def byte_entropy(self) -> float:
        """The bits per byte of a model that knows only how common each byte is."""
        counts = np.bincount(np.frombuffer(self.training[:_MAX_HELDOUT_CHARACTERS].encode(), np.uint8))
        return float(entr(counts / counts.sum()).sum() / math.log(2))


@dataclass(frozen=True)
class Windows:
    """Several texts, cut into windows of equal length. A text's last window is padded.

    Each window begins with the last token of the one before, which serves only as context.
    """

    tokens: Tokens  # a row for each window, text after text
    counts: Integers  # how many windows each text has
    tokens_per_byte: Floats  # of each text

    @classmethod
    def of(cls, texts: Sequence[str], vocabulary: Vocabulary, context: int) -> "Windows":
        """Encode the `texts`, and cut them into windows that each predict `context` tokens."""
        parts = []
        tokens_per_byte = []
        for text in texts:
            tokens = vocabulary.encode(text)
            # Token 0 stands before the text, so that the text's first token is predicted too.
            padded = np.pad(tokens, (1, -len(tokens) % context), constant_values=(0, PADDING))
            parts.append(np.lib.stride_tricks.sliding_window_view(padded, context + 1)[::context])
            tokens_per_byte.append(len(tokens) / len(text.encode()))
        return _joined(parts, np.array(tokens_per_byte))

    @property
    def starts(self) -> Integers:
        """The index of each text's first window."""
        return np.cumsum(self.counts) - self.counts

    @property
    def to_bits_per_byte(self) -> Floats:
        """For each text, the factor that turns nats per token into bits per byte."""
        return self.tokens_per_byte / math.log(2)

    def by_text(self) -> list[Tokens]:
        return np.split(self.tokens, self.starts[1:])

    def thinned(self, tokens: int) -> "Windows":
        """Return evenly spaced windows, with about `tokens` tokens of each text that has more."""
        parts = [windows[:: max(windows.size // tokens, 1)] for windows in self.by_text()]
        return _joined(parts, self.tokens_per_byte)

    def fold(self, number: int) -> tuple["Windows", "Windows"]:
        """Return one of each text's FOLDS parts, and the rest. With fewer windows, the two share one."""
        parts = []
        rests = []
        for windows in self.by_text():
            rotated = np.roll(windows, -(number * len(windows) // FOLDS), axis=0)
            parts.append(rotated[: max(len(windows) // FOLDS, 1)])
            rests.append(rotated[len(windows) // FOLDS :])
        return _joined(parts, self.tokens_per_byte), _joined(rests, self.tokens_per_byte)

    def merged(self, groups: Integers) -> "Windows":
        """Join the texts of each group into one. `groups` gives each text's group, numbered from 0."""
        order = np.argsort(np.repeat(groups, self.counts), kind="stable")
        counts = np.bincount(groups, self.counts).astype(np.int64)
        tokens = np.add.reduceat(predicted_tokens(self.tokens), self.starts)
        tokens_per_byte = np.bincount(groups, tokens) / np.bincount(groups, tokens / self.tokens_per_byte)
        return Windows(self.tokens[order], counts, tokens_per_byte)


class BatchSampler:
    """Draws each domain's windows in a random order, `epochs` times over, and after that only padding.

    The order depends on the seed alone, so runs on two mixtures differ by as little text as they can.
    """

    def __init__(self, windows: Windows, batch: int, seed: Sequence[int], epochs: float = np.inf) -> None:
        self._windows = windows
        self._batch = batch
        self._random = np.random.default_rng(seed)
        self._starts = windows.starts
        orders = [self._random.permutation(count) for count in windows.counts]
        self._order = np.concatenate(orders) + np.repeat(self._starts, windows.counts)
        self._drawn = np.zeros_like(windows.counts)
        self._max_draws = epochs * windows.counts

    @property
    def exhausted(self) -> NDArray[np.bool_]:
        """Which domains have only padding left."""
        return self._drawn >= self._max_draws

    def draw(self, shares: Floats) -> tuple[Tokens, Integers]:
        """Return a batch, and its windows' domains in rising order. Each share holds to within one window."""
        points = (np.arange(self._batch) + self._random.random()) / self._batch
        domains = np.searchsorted(np.cumsum(shares)[:-1], points, "right")
        draw_numbers = self._drawn[domains] + np.arange(self._batch) - np.searchsorted(domains, domains)
        self._drawn += np.bincount(domains, minlength=len(shares))
        within_epoch: Integers = draw_numbers % self._windows.counts[domains]
        tokens = self._windows.tokens[self._order[self._starts[domains] + within_epoch]]
        tokens[draw_numbers >= self._max_draws[domains], 1:] = PADDING
        return tokens, domains


def predicted_tokens(windows: Tokens) -> Integers:
    """Count the tokens of each window that have a loss."""
    counts: Integers = np.count_nonzero(windows[:, 1:] != PADDING, axis=1)
    return counts


def _joined(parts: list[Tokens], tokens_per_byte: Floats) -> Windows:
    return Windows(np.concatenate(parts), np.array([len(part) for part in parts]), tokens_per_byte)
