"""Which parts of a large pool to read, to learn what all of it is like."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from dsir.corpus.files import File
from dsir.corpus.shards import OnShard, Shard, Span

WINDOW_BYTES = 64 << 10
# Compressed text unpacks to about this many times its size. A wrong guess changes the sample's size.
_TYPICAL_RATIO, _PARQUET_RATIO = 4, 2
# A file or a row group that can be read only from its head is read through if it is more than one part in
# this many of the pool, as it may be sorted by domain. Of the others only the head is read.
_FEW_FILES = 64


def likely_bytes(span: Span) -> int:
    if span.file.format == "parquet":
        return span.size * _PARQUET_RATIO
    return span.size * (_TYPICAL_RATIO if span.file.compression else 1)


def likely_total(files: Sequence[File]) -> int:
    return sum(likely_bytes(Span(file)) for file in files)


def is_serial(file: File) -> bool:
    """Whether its rows can be reached only through those before them."""
    return not file.divisible and file.format != "text"


def _head_only(span: Span, pool_bytes: int) -> bool:
    return is_serial(span.file) and likely_bytes(span) * _FEW_FILES <= pool_bytes


@dataclass(frozen=True)
class Sample(OnShard):
    """The pool is laid end to end, and one window is placed at random in each `stride` bytes of it."""

    origin: int  # the shard's place in the pool
    stride: int
    pool_bytes: int

    @property
    def identity(self) -> list[object]:
        return [self.shard.identity, self.origin, self.stride, self.pool_bytes, WINDOW_BYTES]

    @property
    def rate(self) -> float:
        """A row's chance to be in the sample, if files unpack as guessed."""
        return WINDOW_BYTES / self.stride

    @property
    def small(self) -> float:
        return self.pool_bytes / _FEW_FILES

    def is_guess(self, span: Span) -> bool:
        return _head_only(span, self.pool_bytes)

    def stretches(self) -> Iterator[tuple[Span, Iterator[tuple[int, int | None]]]]:
        """Each span that is in the sample, with its parts, counted from its start. They may pass its end."""
        origin = self.origin
        for span in self.shard.spans:
            size = likely_bytes(span)
            if is_serial(span.file) and not _head_only(span, self.pool_bytes):
                yield span, self._windows(origin, None)
            elif windows := list(self._windows(origin, size)):
                if is_serial(span.file):
                    head = sum(stop - start for start, stop in windows)
                    yield span, iter([(0, head if head < size else None)])
                elif span.file.divisible or windows[0][0] == 0:
                    yield span, iter(windows)
            origin += size

    def _windows(self, origin: int, size: int | None) -> Iterator[tuple[int, int]]:
        for stratum in count(origin // self.stride):
            jitter = int(random.Random(stratum).random() * (self.stride - WINDOW_BYTES))
            start = stratum * self.stride + jitter - origin
            stop = start + WINDOW_BYTES
            if size is not None and start >= size:
                return
            if stop > 0:
                yield max(start, 0), stop if size is None else min(stop, size)


def spread(shards: Sequence[Shard], wanted_bytes: int) -> tuple[list[Sample], float]:
    """About `wanted_bytes` from all over the shards, and the largest share of them that this can be."""
    sizes = [sum(map(likely_bytes, shard.spans)) for shard in shards]
    total = sum(sizes)
    stride = max(WINDOW_BYTES * total // wanted_bytes, WINDOW_BYTES)
    samples, origin = [], 0
    for shard, size in zip(shards, sizes, strict=True):
        sample = Sample(shard, origin, stride, total)
        if any(sample.stretches()):
            samples.append(sample)
        origin += size
    # Reading heads does not test the guess of how far files unpack, and they may hardly do so.
    guessed = any(_head_only(span, total) for shard in shards for span in shard.spans)
    return samples, WINDOW_BYTES / stride * (_TYPICAL_RATIO if guessed else 1)
