"""Cut files into shards, the units of work. They depend on the files alone, not on the number of workers."""

import itertools
import math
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

# Compressed data unpacks to about this many times its size. A wrong guess changes the sample's size.
_COMPRESSION_RATIO = 4
_PARQUET_RATIO = 2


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
