"""Which parts of a large pool to read, to learn what all of it is like.

Cutting files into units of work. The cuts depend on the files alone, never on the workers.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from dsir.io.files import File

# A plain file is cut in PIECES, to spread over cores, within these bounds on their size.
PIECES = 16
LEAST_SHARD_BYTES = 16 << 20
SHARD_BYTES = 256 << 20
# Files under SMALL_BYTES share a shard, so that they do not each pay for a ledger entry and an output part.
SMALL_BYTES = 256 << 10
BUNDLE_BYTES = 16 << 20
BUNDLE_FILES = 2_000


@dataclass(frozen=True, slots=True)
class Span:
    """The lines or row groups of a file that begin in `[start, stop)` of its bytes. None is its end."""

    file: File
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        """Bytes as stored."""
        return (self.file.size if self.stop is None else self.stop) - self.start


@dataclass(frozen=True, slots=True)
class Shard:
    """A file, a range of plain JSON Lines or of Parquet, or a bundle of small files."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def name(self) -> str:
        first, *others = self.spans
        if others:
            return f"{first.file.name} and the {len(others):,} small files after it"
        cut = f", bytes {first.start:,} to {first.start + first.size:,}"
        return first.file.name + cut * (first.size < first.file.size)

    @property
    def identity(self) -> list[object]:
        return [[span.file.identity, span.start, span.stop] for span in self.spans]


@dataclass(frozen=True)
class ShardTask:
    """A base for items that are a shard, and something for its task alone."""

    shard: Shard

    @property
    def size(self) -> int:
        return self.shard.size

    @property
    def name(self) -> str:
        return self.shard.name


def plan_shards(files: Sequence[File], *, split: bool = True) -> list[Shard]:
    """Shards that cover the files in order. Without `split`, no file is cut."""
    groups: list[list[Span]] = []
    room = 0  # left in the last group, if that is a bundle
    for file in files:
        if file.size < SMALL_BYTES:
            if room <= file.size or len(groups[-1]) == BUNDLE_FILES:
                groups.append([])
                room = BUNDLE_BYTES
            groups[-1].append(Span(file))
            room -= file.size
        else:
            pieces = max(min(file.size // LEAST_SHARD_BYTES, PIECES), -(-file.size // SHARD_BYTES))
            pieces = pieces if split and file.divisible else 1
            cuts = [file.size * piece // pieces for piece in range(pieces)]
            groups += ([Span(file, start, stop)] for start, stop in zip(cuts, [*cuts[1:], None], strict=True))
            room = 0
    return [Shard(tuple(group)) for group in groups]


def files_of_part(files: Sequence[File], number: int, count: int) -> list[File]:
    """The files of one of `count` stretches of about equal bytes, from 0.

    No file is cut, so that rows keep their numbers in it, and no bundle, so that the shards are the pool's.
    """
    total, before, taken = sum(file.size for file in files) + 1, 0, list[File]()
    for shard in plan_shards(files, split=False):
        if (2 * before + shard.size) * count // (2 * total) == number:
            taken += (span.file for span in shard.spans)
        before += shard.size
    return taken


WINDOW_BYTES = 64 << 10
# Compressed text unpacks to about this many times its size. A wrong guess changes the sample's size.
_TYPICAL_RATIO, _PARQUET_RATIO = 4, 2
# A file or a row group that can be read only from its head is read through if it is more than one part in
# this many of the pool, as it may be sorted by domain. Of the others only the head is read.
_FEW_FILES = 64


def estimated_bytes(span: Span) -> int:
    if span.file.format == "parquet":
        return span.size * _PARQUET_RATIO
    return span.size * (_TYPICAL_RATIO if span.file.compression else 1)


def estimated_total_bytes(files: Sequence[File]) -> int:
    return sum(estimated_bytes(Span(file)) for file in files)


def is_serial(file: File) -> bool:
    """Whether its rows can be reached only through those before them."""
    return not file.divisible and file.format != "text"


def _head_only(span: Span, pool_bytes: int) -> bool:
    return is_serial(span.file) and estimated_bytes(span) * _FEW_FILES <= pool_bytes


@dataclass(frozen=True)
class ShardSample(ShardTask):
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
            size = estimated_bytes(span)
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


def plan_sample(shards: Sequence[Shard], wanted_bytes: int) -> tuple[list[ShardSample], float]:
    """About `wanted_bytes` from all over the shards, and the largest share of them that this can be."""
    sizes = [sum(map(estimated_bytes, shard.spans)) for shard in shards]
    total = sum(sizes)
    stride = max(WINDOW_BYTES * total // wanted_bytes, WINDOW_BYTES)
    samples, origin = [], 0
    for shard, size in zip(shards, sizes, strict=True):
        sample = ShardSample(shard, origin, stride, total)
        if any(sample.stretches()):
            samples.append(sample)
        origin += size
    # Reading heads does not test the guess of how far files unpack, and they may hardly do so.
    guessed = any(_head_only(span, total) for shard in shards for span in shard.spans)
    return samples, WINDOW_BYTES / stride * (_TYPICAL_RATIO if guessed else 1)
