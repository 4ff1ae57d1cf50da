"""Text as windows of tokens, and the batches that are drawn from the windows.

Rows are packed end to end, as trainers pack them, so their lengths do not affect what is learned.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from dsir.features.subwords import Tokens, Vocabulary
from dsir.proxies.repetition import Repetition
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
    # If the user's run is known: the size of what each text is a sample of, as a share of that run.
    run_shares: Floats | None = None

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
        return cls(np.concatenate(parts), _lengths(parts), np.array(tokens_per_byte))

    @property
    def starts(self) -> Integers:
        """The index of each text's first window."""
        return np.cumsum(self.counts) - self.counts

    @property
    def to_bits_per_byte(self) -> Floats:
        """For each text, the factor that turns nats per token into bits per byte."""
        return self.tokens_per_byte / math.log(2)

    @property
    def predicted_counts(self) -> Integers:
        """How many of each text's tokens have a loss."""
        return np.add.reduceat(predicted_tokens(self.tokens), self.starts)

    def bits_per_byte(self, nats: Floats) -> Floats:
        """Return the loss on each text, given the summed loss of each window along the last axis."""
        return np.add.reduceat(nats, self.starts, axis=-1) * self.to_bits_per_byte / self.predicted_counts

    def by_text(self) -> list[Tokens]:
        return np.split(self.tokens, self.starts[1:])

    def split(self) -> list["Windows"]:
        """Return each text on its own, without `run_shares`."""
        pairs = zip(self.by_text(), self.tokens_per_byte, strict=True)
        return [Windows(tokens, _lengths([tokens]), np.array([ratio])) for tokens, ratio in pairs]

    def part(self, first: int, count: int) -> "Windows":
        """Return `count` windows of a single text from the window `first` on, wrapping around at its end."""
        return self._with_parts([self.tokens.take(range(first, first + count), axis=0, mode="wrap")])

    def thinned(self, tokens: int) -> "Windows":
        """Return evenly spaced windows, with about `tokens` tokens of each text that has more."""
        parts = [windows[:: max(round(windows.size / max(tokens, 1)), 1)] for windows in self.by_text()]
        return self._with_parts(parts)

    def fold(self, number: int) -> tuple["Windows", "Windows"]:
        """Return one of each text's FOLDS parts, and the rest. With fewer windows, the two share one."""
        parts = []
        rests = []
        for windows in self.by_text():
            rotated = np.roll(windows, -(number * len(windows) // FOLDS), axis=0)
            parts.append(rotated[: max(len(windows) // FOLDS, 1)])
            rests.append(rotated[len(windows) // FOLDS :])
        return self._with_parts(parts), self._with_parts(rests)

    def merged(self, groups: Integers) -> "Windows":
        """Join the texts of each group into one. `groups` gives each text's group, numbered from 0."""
        order = np.argsort(np.repeat(groups, self.counts), kind="stable")
        counts = np.bincount(groups, self.counts).astype(np.int64)
        tokens = self.predicted_counts
        tokens_per_byte = np.bincount(groups, tokens) / np.bincount(groups, tokens / self.tokens_per_byte)
        run_shares = None if self.run_shares is None else np.bincount(groups, self.run_shares).astype(float)
        return Windows(self.tokens[order], counts, tokens_per_byte, run_shares)

    def _with_parts(self, parts: list[Tokens]) -> "Windows":
        return replace(self, tokens=np.concatenate(parts), counts=_lengths(parts))


class DrawnWindows(NamedTuple):
    tokens: Tokens
    domains: Integers  # in rising order
    weights: Floats  # how many times each window counts


class BatchSampler:
    """Draws each domain's windows in a random order, `epochs` times over, and after that only padding.

    The order depends on the seed alone, so runs on two mixtures differ by as little text as they can.
    With a `repetition`, some draws repeat an earlier one, and do not count towards the `epochs`.
    """

    def __init__(
        self,
        windows: Windows,
        batch: int,
        seed: Sequence[int],
        epochs: float = np.inf,
        repetition: Repetition | None = None,
    ) -> None:
        self._repetition = repetition
        self._windows = windows
        self._batch = batch
        self._random = np.random.default_rng(seed)
        self._starts = windows.starts
        orders = [self._random.permutation(count) for count in windows.counts]
        self._order = np.concatenate(orders) + np.repeat(self._starts, windows.counts)
        self._drawn = np.zeros_like(windows.counts)
        self._max_draws = epochs * windows.counts

    def is_used_up(self, other_draws: Floats) -> NDArray[np.bool_]:
        """Return which domains have only padding left, or would after so many `other_draws` instead."""
        draws = np.maximum(self._drawn, other_draws)
        if self._repetition:
            draws = self._repetition.fresh(draws)
        return np.asarray(draws >= self._max_draws)

    def draw(self, shares: Floats) -> DrawnWindows:
        """Return a batch. Each domain's share holds to within one window."""
        points = (np.arange(self._batch) + self._random.random()) / self._batch
        domains = np.searchsorted(np.cumsum(shares)[:-1], points, "right")
        draw_numbers = self._drawn[domains] + np.arange(self._batch) - np.searchsorted(domains, domains)
        self._drawn += np.bincount(domains, minlength=len(shares))
        weights = np.ones(self._batch)
        if self._repetition:
            draw_numbers, weights = self._repetition.windows(draw_numbers, domains, self._drawn)
        within_epoch: Integers = draw_numbers % self._windows.counts[domains]
        tokens = self._windows.tokens[self._order[self._starts[domains] + within_epoch]]
        tokens[draw_numbers >= self._max_draws[domains], 1:] = PADDING
        return DrawnWindows(tokens, domains, weights)


def predicted_tokens(windows: Tokens) -> Integers:
    """Count the tokens of each window that have a loss."""
    counts: Integers = np.count_nonzero(windows[:, 1:] != PADDING, axis=1)
    return counts


def _lengths(parts: list[Tokens]) -> Integers:
    return np.array([len(part) for part in parts])
