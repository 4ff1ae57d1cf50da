"""The rows of a unit of work, whether it is a whole shard or a sample of one.

Going through a shard in legs, each with a ledger entry, so that a crash in a huge file costs one leg.

An entry is filed under the mark at which its leg starts, and names the mark of the next.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dsir.batch import Batch
from dsir.io import shards, stream
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.records import Reader
from dsir.io.rows import RowBlock
from dsir.io.shards import Shard, ShardSample, ShardTask, Span
from dsir.runtime.executor import Progress, read_ahead
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Integers

SEGMENT_BYTES = 256 << 20
SEGMENT_ROWS = 1 << 19  # bounds what a later pass holds of the scores

Position = list[int]  # a span of the shard, and a place in it
B = TypeVar("B")
E = TypeVar("E")


class SegmentBlock(NamedTuple, Generic[B]):
    block: B
    stop: Position
    bytes: int
    rows: int = 0


class SegmentReader(Generic[B]):
    """Its blocks. Once they have been gone through, `next` is the mark of the next leg, if there is one."""

    def __init__(self, start: Position, steps: Iterator[SegmentBlock[B]]) -> None:
        self.start, self._steps = start, steps
        self.next: Position | None = None

    def __iter__(self) -> Iterator[B]:
        size = rows = 0
        for step in self._steps:
            yield step.block
            size, rows = size + step.bytes, rows + step.rows
            if size >= SEGMENT_BYTES or rows >= SEGMENT_ROWS:
                self.next = step.stop
                return


def start_of(shard: Shard) -> Position:
    return [0, shard.spans[0].start]


def finished_segments(
    shard: Shard, entry_at: Callable[[Position], tuple[JsonObject, E] | None]
) -> tuple[list[tuple[JsonObject, E]], Position | None]:
    """The entries of the legs that are done, and where the first that is not begins."""
    entries: list[tuple[JsonObject, E]] = []
    mark: Position | None = start_of(shard)
    while mark is not None and (entry := entry_at(mark)):
        entries.append(entry)
        mark = entry[0].get("next")
    return entries, mark


def read_segments(
    start: Position | None, read_from: Callable[[Position], Iterable[SegmentBlock[B]]]
) -> Iterator[SegmentReader[B]]:
    steps = iter(() if start is None else read_from(start))
    while start is not None:
        yield (leg := SegmentReader(start, steps))
        start = leg.next


_PROBES, _PROBE_BYTES = 8, 8 << 20
_MOST_TOGETHER = 64

T = TypeVar("T")


@dataclass(frozen=True)
class ShardWithLimits(ShardTask):
    """A shard to sample. The caller lowers `limits` as results come, and a task gets the latest."""

    limits: Mapping[str, float]


class JoinedRows(NamedTuple):
    """The rows of several blocks."""

    batch: Batch
    starts: Integers
    sizes: Integers
    skipped: int

    @classmethod
    def of(cls, blocks: Sequence[RowBlock]) -> "JoinedRows":
        batch = blocks[0].batch if len(blocks) == 1 else Batch.join([rows.batch for rows in blocks])
        starts, sizes = (
            np.concatenate([getattr(rows, name) for rows in blocks]) for name in ("starts", "sizes")
        )
        return cls(batch, starts, sizes, sum(rows.skipped for rows in blocks))


def group_small(items: Iterable[T], size: Callable[[T], int], blocks: float = 1 / 16) -> Iterator[list[T]]:
    """Small items in groups of so many blocks, so that they do not each pay for every step of a pass."""
    group: list[T] = []
    held = 0
    for item in items:
        group.append(item)
        if (held := held + size(item)) >= blocks * stream.BLOCK_BYTES or len(group) == _MOST_TOGETHER:
            yield group
            group, held = [], 0
    if group:
        yield group


def read_blocks(
    item: Shard | ShardSample,
    reader: Reader,
    progress: Progress,
    keep: Sequence[str] | None = (),
    start: Position | None = None,
) -> Iterator[tuple[Span, Iterator[RowBlock]]]:
    """Each of the item's spans, with its rows; of a shard, from `start`. `keep` is as for `opened`."""
    if isinstance(item, ShardSample):
        for span, windows in item.stretches():
            head_only = item.is_guess(span) and item.rate < 1
            with open_span(span, reader, progress, keep, verify=not head_only) as cursor:
                yield span, cursor.sample(windows, item.small)
        return
    first, place = start or start_of(item)
    for index, span in enumerate(item.spans[first:], first):
        with open_span(span, reader, progress, keep) as cursor:
            blocks = cursor.rows(place if index == first else None)
            if span.size < shards.SMALL_BYTES:
                yield span, blocks
            else:
                with closing(read_ahead(blocks)) as blocks:
                    yield span, blocks


def size_correction(files: Sequence[File], reader: Reader) -> float:
    """How many times larger than guessed the files that are read from their heads are, by a few of them."""
    serial = [Span(file) for file in files if shards.is_serial(file) and file.size]
    guessed = unpacked = 0.0
    for span in serial[:: -(-len(serial) // _PROBES)]:
        stored: list[int] = []
        with open_span(span, reader, stored.append, verify=False) as cursor:
            unpacked += max((rows.stop for rows in cursor.sample([(0, _PROBE_BYTES)], 0)), default=0)
        guessed += sum(stored) * shards.estimated_bytes(span) / span.size
    return unpacked / guessed if guessed and unpacked else 1.0
