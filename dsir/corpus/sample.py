"""Which parts of a large pool to read, to learn what all of it is like."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from dsir.corpus.paths import File
from dsir.corpus.shards import Shard, Span
from dsir.corpus.stream import Stream

WINDOW_BYTES = 64 << 10
# Compressed text unpacks to about this many times its size. A wrong guess changes the sample's size.
_TYPICAL_RATIO = 4
# A compressed file that is more than one part in this many of the pool is read through, as it may be
# sorted by domain. Of the others only the head is read.
_FEW_FILES = 64
_PROBES, _PROBE_BYTES = 8, 8 << 20


def likely_bytes(span: Span) -> int:
    return span.size * (_TYPICAL_RATIO if span.file.compression else 1)


def likely_total(files: Sequence[File]) -> int:
    return sum(likely_bytes(Span(file)) for file in files)


def _head_only(span: Span, pool_bytes: int) -> bool:
    return span.file.compression is not None and likely_bytes(span) * _FEW_FILES <= pool_bytes


@dataclass(frozen=True)
class Sample:
    """The pool is laid end to end, and one window is placed at random in each `stride` bytes of it."""

    shard: Shard
    origin: int  # the shard's place in the pool
    stride: int
    pool_bytes: int

    @property
    def size(self) -> int:
        return self.shard.size

    @property
    def identity(self) -> list[object]:
        return [self.shard.identity, self.origin, self.stride, self.pool_bytes, WINDOW_BYTES]

    @property
    def rate(self) -> float:
        """A row's chance to be in the sample, if files unpack as guessed."""
        return WINDOW_BYTES / self.stride

    def is_guess(self, span: Span) -> bool:
        return _head_only(span, self.pool_bytes)

    def stretches(self) -> Iterator[tuple[Span, Iterator[tuple[int, int | None]]]]:
        """Each span that has a part in the sample, with its parts. These may go on past the file's end."""
        origin = self.origin
        for span in self.shard.spans:
            size = likely_bytes(span)
            if span.file.compression and not _head_only(span, self.pool_bytes):
                yield span, self._windows(origin, None)
            elif windows := list(self._windows(origin, size)):
                if span.file.compression:
                    head = sum(stop - start for start, stop in windows)
                    yield span, iter([(0, head if head < size else None)])
                else:
                    yield span, iter([(span.start + start, span.start + stop) for start, stop in windows])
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


def correction(files: Sequence[File]) -> float:
    """How many times larger than guessed the compressed files are, by the beginnings of a few."""
    packed = [file for file in files if file.compression]
    stored: list[int] = []
    unpacked = 0
    for file in packed[:: -(-len(packed) // _PROBES)]:
        with Stream(Span(file), stored.append) as stream:
            unpacked += sum(size for _, _, size in stream.blocks(0, _PROBE_BYTES))
    return unpacked / sum(stored) / _TYPICAL_RATIO
