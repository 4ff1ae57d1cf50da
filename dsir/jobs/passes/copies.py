"""--dedupe: among the rows above a cut-off, those that a better row with the same text displaces.

Digests are partitioned on disk, so that each text's rows meet. The losers are then partitioned by
their number, into a mask for each block of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Integers
from dsir.jobs.passes.scoring import SEGMENT_ROWS, ScoredPool, Segment
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.ledger import Ledger, digest
from dsir.runtime.spill import Spill
from dsir.selection.cutoff import Cutoff
from dsir.selection.draw import NOT_TAKEN, Draw, Scores

PARTITION_ROWS = 1 << 21
_STORED_BYTES_PER_ROW = 16
_RECORD = np.dtype([("high", "i8"), ("low", "i8"), ("key", "f8"), ("number", "i8"), ("size", "i8")])


@dataclass(frozen=True)
class Group:
    """Enough segments to be worth a task of their own."""

    segments: list[Segment]

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_ROW * sum(segment.documents for segment in self.segments)


def groups_of(pool: ScoredPool) -> list[Group]:
    grouped: dict[int, Group] = {}
    for shard in pool.shards:
        for segment in shard.segments:
            grouped.setdefault(segment.first // SEGMENT_ROWS, Group([])).segments.append(segment)
    return list(grouped.values())


@dataclass(frozen=True)
class Copies:
    """Where the masks are, for each target so far."""

    ledger: Ledger
    keys: tuple[str, ...] = ()

    def scores(self, segment: Segment) -> Scores:
        block, skip = divmod(segment.first, SEGMENT_ROWS)
        blocks = range(block, (segment.first + segment.documents - 1) // SEGMENT_ROWS + 1)
        masks = []
        for key in self.keys:
            packed = [self.ledger.arrays(digest(key, block), "mask")[0] for block in blocks]
            bits = np.concatenate([np.unpackbits(part, count=SEGMENT_ROWS) for part in packed])
            masks.append(bits[skip : skip + segment.documents].view(bool))
        return replace(segment.scores(), copies=masks)


def find_copies(
    groups: Sequence[Group],
    draw: Draw,
    copies: Copies,
    cutoffs: Sequence[Cutoff],
    key: str,
    executor: Executor,
) -> int:
    """Store the last target's masks under `key`, and return the size of what its cut-off takes besides."""
    ledger, last = copies.ledger, groups[-1].segments[-1]
    documents = last.first + last.documents
    partitions, blocks = documents // PARTITION_ROWS + 1, (documents - 1) // SEGMENT_ROWS + 1
    left = 0
    with (
        Spill(ledger.folder, _RECORD, partitions) as rivals,
        Spill(ledger.folder, np.dtype("i8"), blocks) as losers,
    ):
        task = partial(_rivals, draw, copies, cutoffs)
        for _, (best, lost) in executor.map(task, groups, "Finding copies", brief=True):
            rivals.add(best, best["low"] % partitions)
            losers.add(lost, lost // SEGMENT_ROWS)
        for best, lost in map(_contest, rivals):
            left += int(best["size"].sum())
            losers.add(lost, lost // SEGMENT_ROWS)
        for block, lost in enumerate(losers):
            mask = np.zeros(SEGMENT_ROWS, bool)
            mask[lost % SEGMENT_ROWS] = True
            ledger.put(digest(key, block), {}, mask=np.packbits(mask))
    return left


def _rivals(
    draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], group: Group, _: Tick
) -> tuple[NDArray[Any], Integers]:
    parts = []
    for segment in group.segments:
        scores = copies.scores(segment)
        takers = draw.takers(scores, cutoffs[:-1])
        rows, keys = draw.candidates(scores, takers, len(cutoffs) - 1)
        records = np.zeros(segment.documents, _RECORD)
        records["high"], records["low"] = segment.digests().T
        records["number"], records["key"] = scores.numbers, np.inf  # what an earlier target took always wins
        records["key"][rows], records["size"][rows] = keys, scores.sizes(draw.unit)[rows]
        parts += [records[takers != NOT_TAKEN], records[rows[cutoffs[-1].takes(keys, scores.numbers[rows])]]]
    return _contest(np.concatenate(parts))


def _contest(records: NDArray[Any]) -> tuple[NDArray[Any], Integers]:
    """Each text's best record, and the numbers of the others."""
    records = records[np.lexsort((records["number"], -records["key"], records["low"], records["high"]))]
    again = np.zeros(len(records), bool)
    again[1:] = (records["high"][1:] == records["high"][:-1]) & (records["low"][1:] == records["low"][:-1])
    return records[~again], records["number"][again]
