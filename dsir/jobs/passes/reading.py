"""The rows of a unit of work, whether it is a whole shard or a sample of one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus import sample, shards, stream
from dsir.corpus.files import File
from dsir.corpus.formats import opened
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import OnShard, Shard, Span
from dsir.jobs.passes.legs import Mark, head_of
from dsir.runtime.crew import ahead
from dsir.runtime.executor import Tick

_PROBES, _PROBE_BYTES = 8, 8 << 20
_MOST_TOGETHER = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Bounded(OnShard):
    """A shard to sample. The caller lowers `limits` as results come, and a task gets the latest."""

    limits: Mapping[str, float]


class Joined(NamedTuple):
    """The rows of several blocks."""

    batch: Batch
    starts: Integers
    sizes: Integers
    skipped: int

    @classmethod
    def of(cls, blocks: Sequence[Rows]) -> "Joined":
        batch = blocks[0].batch if len(blocks) == 1 else Batch.join([rows.batch for rows in blocks])
        starts, sizes = (
            np.concatenate([getattr(rows, name) for rows in blocks]) for name in ("starts", "sizes")
        )
        return cls(batch, starts, sizes, sum(rows.skipped for rows in blocks))


def together(items: Iterable[T], size: Callable[[T], int], blocks: float = 1 / 16) -> Iterator[list[T]]:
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


def blocks_of(
    item: Shard | Sample,
    reader: Reader,
    tick: Tick,
    keep: Sequence[str] | None = (),
    start: Mark | None = None,
) -> Iterator[tuple[Span, Iterator[Rows]]]:
    """Each of the item's spans, with its rows; of a shard, from `start`. `keep` is as for `opened`."""
    if isinstance(item, Sample):
        for span, windows in item.stretches():
            head_only = item.is_guess(span) and item.rate < 1
            with opened(span, reader, tick, keep, verify=not head_only) as cursor:
                yield span, cursor.sample(windows, item.small)
        return
    first, place = start or head_of(item)
    for index, span in enumerate(item.spans[first:], first):
        with opened(span, reader, tick, keep) as cursor:
            blocks = cursor.rows(place if index == first else None)
            if span.size < shards.SMALL_BYTES:
                yield span, blocks
            else:
                with closing(ahead(blocks)) as blocks:
                    yield span, blocks


def correction(files: Sequence[File], reader: Reader) -> float:
    """How many times larger than guessed the files that are read from their heads are, by a few of them."""
    serial = [Span(file) for file in files if sample.is_serial(file) and file.size]
    guessed = unpacked = 0.0
    for span in serial[:: -(-len(serial) // _PROBES)]:
        stored: list[int] = []
        with opened(span, reader, stored.append, verify=False) as cursor:
            unpacked += max((rows.stop for rows in cursor.sample([(0, _PROBE_BYTES)], 0)), default=0)
        guessed += sum(stored) * sample.likely_bytes(span) / span.size
    return unpacked / guessed if guessed and unpacked else 1.0
