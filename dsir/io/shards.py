"""Cut files into shards, the units of work, and plan which parts of the shards a sample of the pool reads.

Both plans depend on the files alone, never on the number of workers.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dsir.io.files import File

T = TypeVar("T")

# A file that can be cut gives this many shards, to spread over cores, within the two bounds on their size.
SHARDS_PER_FILE = 16
MIN_SHARD_BYTES = 16 << 20
SHARD_BYTES = 256 << 20
# Files under SMALL_BYTES share a shard, so that they do not each pay for a ledger entry and an output part.
SMALL_BYTES = 256 << 10
BUNDLE_BYTES = 16 << 20
BUNDLE_FILES = 2_000

WINDOW_BYTES = 64 << 10  # a sample reads the pool in windows of this size
# Compressed data unpacks to about this many times its size. A wrong guess changes the sample's size.
_COMPRESSION_RATIO = 4
_PARQUET_RATIO = 2
# Some files and row groups can be read only from their start. A sample reads just their head. But one
# that is over one part in this many of the pool may be sorted by domain, and is read through.
_HEAD_ONLY_PARTS = 64


@dataclass(frozen=True, slots=True)
class Span:
    """The lines or row groups that begin in the bytes `[start, stop)` of a file. None is the file's end."""

    file: File
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        """Bytes as stored, before any decompression."""
        return (self.file.size if self.stop is None else self.stop) - self.start


@dataclass(frozen=True, slots=True)
class Shard:
    """A whole file, a range of an uncompressed JSON Lines or a Parquet file, or a bundle of small files."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def name(self) -> str:
        first, *others = self.spans
        if others:
            return f"{first.file.name} and the {len(others):,} small files after it"
        if first.size < first.file.size:
            return f"{first.file.name}, bytes {first.start:,} to {first.start + first.size:,}"
        return first.file.name

    @property
    def identity(self) -> list[object]:
        return [[span.file.identity, span.start, span.stop] for span in self.spans]


@dataclass(frozen=True)
class ShardTask:
    """The base of an executor's work items that consist of a shard and some data for that shard alone."""

    shard: Shard

    @property
    def size(self) -> int:
        return self.shard.size

    @property
    def name(self) -> str:
        return self.shard.name


def plan_shards(files: Sequence[File], *, split: bool = True) -> list[Shard]:
    """Return shards that cover `files` in order. Without `split`, no file is cut."""
    groups: list[list[Span]] = []
    free_bytes = 0  # in the last group, if that is a bundle
    for file in files:
        if file.size < SMALL_BYTES:
            if free_bytes <= file.size or len(groups[-1]) == BUNDLE_FILES:
                groups.append([])
                free_bytes = BUNDLE_BYTES
            groups[-1].append(Span(file))
            free_bytes -= file.size
        else:
            wanted = min(file.size // MIN_SHARD_BYTES, SHARDS_PER_FILE)
            count = max(wanted, math.ceil(file.size / SHARD_BYTES)) if split and file.can_seek else 1
            cuts = [file.size * index // count for index in range(count)]
            groups += ([Span(file, start, stop)] for start, stop in itertools.zip_longest(cuts, cuts[1:]))
            free_bytes = 0
    return [Shard(tuple(group)) for group in groups]


def files_of_part(files: Sequence[File], number: int, count: int) -> list[File]:
    """Divide `files` into `count` consecutive parts of about equal bytes, and return part `number`, from 0.

    No file is cut, so that rows keep their numbers, and no bundle, so that the shards are the whole pool's.
    """
    total = sum(file.size for file in files) + 1
    part: list[File] = []
    start = 0
    for shard in plan_shards(files, split=False):
        if (2 * start + shard.size) * count // (2 * total) == number:  # the shard's middle decides
            part += (span.file for span in shard.spans)
        start += shard.size
    return part


def group_by_size(
    items: Iterable[T], size: Callable[[T], int], min_size: float, max_items: int | None = None
) -> Iterator[list[T]]:
    """Yield consecutive `items` in lists. A list ends once it reaches `min_size` or has `max_items`."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= min_size or len(group) == max_items:
            yield group
            group = []
            total = 0
    if group:
        yield group


@dataclass(frozen=True)
class ShardSample(ShardTask):
    """A shard's part of a sample. The pool is laid end to end, with one random window in each `stride`.

    All offsets and sizes here are estimates of unpacked bytes.
    """

    offset: int  # of the shard in the pool
    stride: int
    pool_bytes: int

    @property
    def identity(self) -> list[object]:
        return [self.shard.identity, self.offset, self.stride, self.pool_bytes, WINDOW_BYTES]

    @property
    def rate(self) -> float:
        """A row's chance to be in the sample, if files unpack as estimated."""
        return WINDOW_BYTES / self.stride

    @property
    def head_only_bytes(self) -> float:
        """The size up to which a file or row group that cannot seek is sampled from its head alone."""
        return self.pool_bytes / _HEAD_ONLY_PARTS

    def is_head_only(self, span: Span) -> bool:
        """Return whether only the head of `span` is read, so that its unpacked size stays an estimate."""
        return is_sequential(span.file) and estimated_bytes(span) <= self.head_only_bytes

    def windows_by_span(self) -> Iterator[tuple[Span, Iterable[tuple[int, int | None]]]]:
        """Yield each span in the sample with its windows, which count from its start and may pass its end."""
        offset = self.offset
        for span in self.shard.spans:
            size = estimated_bytes(span)
            if is_sequential(span.file) and not self.is_head_only(span):
                yield span, self._windows(offset, None)
            elif windows := list(self._windows(offset, size)):
                if is_sequential(span.file):
                    head = sum(stop - start for start, stop in windows)
                    yield span, [(0, head if head < size else None)]
                elif span.file.can_seek or windows[0][0] == 0:  # a text file is one row, at its first byte
                    yield span, windows
            offset += size

    def _windows(self, offset: int, size: int | None) -> Iterator[tuple[int, int]]:
        """The windows that overlap the `size` bytes at `offset` in the pool; endless without a size."""
        for stratum in itertools.count(offset // self.stride):
            jitter = int(random.Random(stratum).random() * (self.stride - WINDOW_BYTES))
            start = stratum * self.stride + jitter - offset
            stop = start + WINDOW_BYTES
            if size is not None and start >= size:
                return
            if stop > 0:
                yield max(start, 0), stop if size is None else min(stop, size)


def plan_sample(shards: Sequence[Shard], wanted_bytes: int) -> tuple[list[ShardSample], float]:
    """Plan to read about `wanted_bytes` from all over `shards`. Also returns a bound on the share read."""
    sizes = [sum(map(estimated_bytes, shard.spans)) for shard in shards]
    total = sum(sizes)
    stride = max(WINDOW_BYTES * total // wanted_bytes, WINDOW_BYTES)
    with_offsets = zip(shards, itertools.accumulate(sizes, initial=0), strict=False)
    samples = [ShardSample(shard, offset, stride, total) for shard, offset in with_offsets]
    max_share = WINDOW_BYTES / stride
    if any(sample.is_head_only(span) for sample in samples for span in sample.shard.spans):
        max_share *= _COMPRESSION_RATIO  # these files may hardly be compressed, which their heads do not show
    return [sample for sample in samples if any(sample.windows_by_span())], max_share


def estimated_bytes(span: Span) -> int:
    """Estimate the unpacked size of `span`, without reading it."""
    if span.file.format == "parquet":
        return span.size * _PARQUET_RATIO
    return span.size * _COMPRESSION_RATIO if span.file.compression else span.size


def estimated_total_bytes(files: Sequence[File]) -> int:
    """Estimate the unpacked size of all `files`, without reading them."""
    return sum(estimated_bytes(Span(file)) for file in files)


def is_sequential(file: File) -> bool:
    """Return whether a row of `file` can be reached only by reading the rows before it."""
    return not file.can_seek and file.format != "text"
