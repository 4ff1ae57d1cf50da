"""Which parts of its shards a sample of the pool reads. The plan depends on the files alone.

The pool is laid end to end, and one random *window* is read in each *stride*. All offsets and sizes here are
estimates of unpacked bytes.

A compressed file, or a Parquet row group, can be read only from its start. A sample *from heads* takes its
share from there, which costs little, but is fair only if the file is not sorted. Any other sample chooses
some such files at random, and reads through them to their windows.
"""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dsir.io import shards
from dsir.io.files import File
from dsir.io.shards import Shard, ShardTask, Span, estimated_bytes, is_sequential

WINDOW_BYTES = 64 << 10
FILES_READ_THROUGH = 64  # each then stands for under 2% of the pool
_SMALL_FILE_STRIDE = 4  # in windows; this many times the sample is unpacked of files that share a shard
# To reach one row of Parquet takes decoding a page, which often has about this many bytes. Windows are made
# longer and fewer, until those pages are this share of the pool.
_PAGE_BYTES = 5 << 20
_DECODED_SHARE = 0.025
_MIN_PARQUET_WINDOWS = 64


@dataclass(frozen=True, slots=True)
class SpanSample:
    """A span's part of a sample."""

    span: Span
    offset: int  # of the span in the pool
    window: int
    stride: int
    from_heads: bool = False

    @property
    def size_is_guess(self) -> bool:
        """Whether only the file's head is read, so that its unpacked size stays an estimate."""
        return self.from_heads and is_sequential(self.span.file)

    def windows(self) -> Iterable[tuple[int, int | None]]:
        """Return the windows, which count from the span's start and may pass its end."""
        if self.stride <= self.window:
            return [(0, None)]
        if is_sequential(self.span.file) and not self.from_heads:
            return self._overlapping(None)
        size = estimated_bytes(self.span)
        windows = list(self._overlapping(size))
        if windows and self.size_is_guess:
            head = sum(stop - start for start, stop in windows)
            return [(0, head if head < size else None)]
        if windows and windows[0][0] and not self.span.file.can_seek:
            return []  # a text file is one row, at its first byte
        return windows

    def _overlapping(self, size: int | None) -> Iterator[tuple[int, int]]:
        """Yield the windows that overlap the span's first `size` bytes; without a size, endlessly."""
        for stratum in itertools.count(self.offset // self.stride):
            jitter = int(_random(stratum) * (self.stride - self.window))
            start = stratum * self.stride + jitter - self.offset
            stop = start + self.window
            if size is not None and start >= size:
                return
            if stop > 0:
                yield max(start, 0), stop if size is None else min(stop, size)


@dataclass(frozen=True)
class ShardSample(ShardTask):
    """A shard's part of a sample."""

    parts: tuple[SpanSample, ...]  # of the spans that have a window
    rate: float  # a row's chance to be in the sample, if files unpack as estimated


def plan_sample(all_shards: Sequence[Shard], wanted_bytes: int, from_heads: bool) -> list[ShardSample]:
    """Plan to read about `wanted_bytes` from all over the shards."""
    spans = [span for shard in all_shards for span in shard.spans]
    stride = max(WINDOW_BYTES * sum(map(estimated_bytes, spans)) // wanted_bytes, WINDOW_BYTES)
    rate = WINDOW_BYTES / stride
    parquet_scale = _parquet_scale(spans, stride)
    chooser = _FileChooser(spans, rate, from_heads)
    samples = []
    offset = 0
    for shard in all_shards:
        parts = []
        for span in shard.spans:
            part = SpanSample(span, offset, WINDOW_BYTES, stride, from_heads and has_heads(span))
            if part.from_heads and span.file.format == "parquet":
                part = replace(part, window=parquet_scale * WINDOW_BYTES, stride=parquet_scale * stride)
            elif _is_read_from_start(span.file) and not part.from_heads:
                part = replace(part, stride=chooser.stride_in(span))
            if part.stride and part.windows():
                parts.append(part)
            offset += estimated_bytes(span)
        if parts:
            samples.append(ShardSample(shard, tuple(parts), rate))
    return samples


def has_heads(span: Span) -> bool:
    """Return whether a sample from heads reads only the start of this span, or of its row groups."""
    return span.file.size >= shards.SMALL_BYTES and _is_read_from_start(span.file)


def _is_read_from_start(file: File) -> bool:
    return is_sequential(file) or file.format == "parquet"


def _parquet_scale(spans: Sequence[Span], stride: int) -> int:
    """Return how many times longer the windows and the strides are in Parquet's heads."""
    size = sum(estimated_bytes(span) for span in spans if span.file.format == "parquet")
    most_windows = max(_MIN_PARQUET_WINDOWS, _DECODED_SHARE * size / _PAGE_BYTES)
    return max(round(size / stride / most_windows), 1)


class _FileChooser:
    """Chooses the files to read through, evenly over the pool, and in proportion to their sizes.

    A file with a lower chance gets denser windows, so every row has the same chance, `rate`.
    """

    def __init__(self, spans: Sequence[Span], rate: float, from_heads: bool) -> None:
        size = sum(estimated_bytes(span) for span in spans if _is_read_from_start(span.file))
        self._chance_per_byte = 0 if from_heads else FILES_READ_THROUGH / max(size, 1)
        self._rate = rate
        self._position = 0.0  # the sum of the chances so far; each unit of it has one random point
        self._stride = 0

    def stride_in(self, span: Span) -> int:
        """Return the stride in the next span, or 0 if its file is not chosen."""
        if not span.start:
            self._stride = self._stride_in_file(estimated_bytes(Span(span.file)))
        return self._stride

    def _stride_in_file(self, size: int) -> int:
        least_chance = self._rate * min(max(size / WINDOW_BYTES, 1), _SMALL_FILE_STRIDE)
        chance = min(max(size * self._chance_per_byte, least_chance), 1)
        points = 1
        if chance < 1:
            start = self._position
            self._position += chance
            units = range(int(start), int(self._position) + 1)
            points = sum(start <= unit + _random(unit) < self._position for unit in units)
        return max(round(WINDOW_BYTES * chance / self._rate / points), WINDOW_BYTES) if points else 0


def _random(seed: int) -> float:
    return random.Random(seed).random()
