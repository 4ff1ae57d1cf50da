"""Read the rows of a shard, or of a sample of one, as blocks, and group the blocks into segments.

A segment is a part of a shard with a ledger entry of its own, so a crash in a huge file costs one segment.
The entry is filed under the position at which the segment starts, and gives the next segment's as "next".
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dsir.batch import Batch
from dsir.io import shards, stream
from dsir.io.columns import Mask
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.records import Reader
from dsir.io.rows import RowBlock
from dsir.io.sample_plan import ShardSample, has_heads
from dsir.io.shards import Shard, ShardTask, Span
from dsir.runtime.executor import Progress, read_ahead
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Integers

SEGMENT_BYTES = 256 << 20
SEGMENT_ROWS = 1 << 19  # bounds the scores that a later pass holds at once
_MAX_GROUP_ITEMS = 64
_PROBED_FILES = 8
_PROBE_BYTES = 8 << 20

Position = list[int]  # the index of a span in its shard, and an offset in that span
T = TypeVar("T")


def read_blocks(
    item: Shard | ShardSample,
    reader: Reader,
    progress: Progress,
    keep: Sequence[str] | None = (),
    start: Position | None = None,
) -> Iterator[tuple[Span, Iterator[RowBlock]]]:
    """Yield each span of a shard or a sample with its blocks of rows, to be read before the next span.

    A shard is read from the position `start`. `keep` names the fields to keep, as for `open_span`.
    """
    if isinstance(item, ShardSample):
        for part in item.parts:
            head_only = part.size_is_guess and item.rate < 1
            with open_span(part.span, reader, progress, keep, verify=not head_only) as cursor:
                yield part.span, cursor.sample(iter(part.windows()), part.from_heads)
        return
    first_span, offset = start or start_of(item)
    for index, span in enumerate(item.spans[first_span:], first_span):
        with open_span(span, reader, progress, keep, whole=True) as cursor:
            blocks = cursor.rows(offset if index == first_span else None)
            if span.size < shards.SMALL_BYTES:
                yield span, blocks
            else:
                with closing(read_ahead(blocks)) as blocks:
                    yield span, blocks


def group_small(items: Iterable[T], size: Callable[[T], int], blocks: float = 1 / 16) -> Iterator[list[T]]:
    """Group `items` up to the bytes of this many `blocks`, so that small ones share the cost of each step."""
    return shards.group_by_size(items, size, blocks * stream.BLOCK_BYTES, _MAX_GROUP_ITEMS)


class JoinedRows(NamedTuple):
    """The rows of several blocks. The fields are those of `RowBlock`."""

    batch: Batch
    row_offsets: Integers
    sizes: Integers
    skipped: int
    matches: Mask | None = None

    @classmethod
    def of(cls, blocks: Sequence[RowBlock]) -> "JoinedRows":
        batch = blocks[0].batch if len(blocks) == 1 else Batch.join([block.batch for block in blocks])
        row_offsets = np.concatenate([block.row_offsets for block in blocks])
        sizes = np.concatenate([block.sizes for block in blocks])
        masks = [block.matches for block in blocks if block.matches is not None]
        matches = np.concatenate(masks) if masks else None
        return cls(batch, row_offsets, sizes, sum(block.skipped for block in blocks), matches)


class SegmentBlock(NamedTuple, Generic[T]):
    """Whatever a pass makes of a block, with the position after it and the size that it adds to a segment."""

    block: T
    stop: Position
    bytes: int
    rows: int = 0


class SegmentReader(Generic[T]):
    """Iterates over one segment's blocks. After that, `next` is the next segment's position, if any."""

    def __init__(self, start: Position, blocks: Iterator[SegmentBlock[T]]) -> None:
        self.start = start
        self.next: Position | None = None
        self._blocks = blocks

    def __iter__(self) -> Iterator[T]:
        size = rows = 0
        for item in self._blocks:
            yield item.block
            size += item.bytes
            rows += item.rows
            if size >= SEGMENT_BYTES or rows >= SEGMENT_ROWS:
                self.next = item.stop
                return


def start_of(shard: Shard) -> Position:
    """Return the position of the first segment of `shard`."""
    return [0, shard.spans[0].start]


def finished_segments(
    shard: Shard, entry_at: Callable[[Position], tuple[JsonObject, T] | None]
) -> tuple[list[tuple[JsonObject, T]], Position | None]:
    """Return the ledger entries of a shard's finished segments, and the position to resume at, if any."""
    entries = []
    position: Position | None = start_of(shard)
    while position is not None and (entry := entry_at(position)):
        entries.append(entry)
        position = entry[0].get("next")
    return entries, position


def read_segments(
    start: Position | None, read_from: Callable[[Position], Iterable[SegmentBlock[T]]]
) -> Iterator[SegmentReader[T]]:
    """Cut the blocks of `read_from(start)` into segments. Each must be read to its end before the next."""
    blocks = iter(() if start is None else read_from(start))
    while start is not None:
        segment = SegmentReader(start, blocks)
        yield segment
        start = segment.next


@dataclass(frozen=True)
class ShardWithLimits(ShardTask):
    """A shard to sample. The caller lowers the `limits` on keys as results come; a task gets the latest."""

    limits: Mapping[str, float]


def size_correction(files: Sequence[File], reader: Reader) -> float:
    """Return true over estimated unpacked size for the `files` that have heads, by trying a few."""
    spans = [Span(file) for file in files if shards.is_sequential(file) and has_heads(Span(file))]
    estimated = unpacked = 0.0
    for span in spans[:: math.ceil(len(spans) / _PROBED_FILES)]:
        bytes_read: list[int] = []
        with open_span(span, reader, bytes_read.append, verify=False) as cursor:
            unpacked += max((block.stop for block in cursor.sample([(0, _PROBE_BYTES)], True)), default=0)
        estimated += sum(bytes_read) * shards.estimated_bytes(span) / span.size
    return unpacked / estimated if estimated and unpacked else 1.0
