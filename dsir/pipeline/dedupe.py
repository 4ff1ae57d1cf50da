"""--dedupe: among the rows above a cut-off, those that a better row with the same text displaces.

Three passes exchange records through the ledger, and the driver sees only their counts. The first sorts
each text's best rows into partitions by digest, the second finds the losers in each and sorts them by their
number, and the third makes those into a mask for each block of rows.

Sorting more records than fit in memory into partitions that do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.candidates import NOT_TAKEN, Draw, Scores
from dsir.pipeline.cutoff import Cutoff
from dsir.pipeline.score import ScoredPool, Segment
from dsir.runtime.atomic import scratch_file
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

BUFFER_BYTES = 32 << 20


class DiskPartitions:
    def __init__(self, folder: AnyPath, dtype: np.dtype[Any], partitions: int) -> None:
        self._folder, self._dtype, self._partitions = folder, dtype, partitions
        self._waiting: list[tuple[NDArray[Any], NDArray[np.int64]]] = []
        self._held = 0
        self._bounds: list[NDArray[np.int64]] = []  # for each flush, where each partition's records begin

    def __enter__(self) -> Self:
        self._file = scratch_file(self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, records: NDArray[Any], partitions: NDArray[np.int64]) -> None:
        self._waiting.append((records, partitions))
        self._held += records.nbytes
        if self._held >= BUFFER_BYTES:
            self._flush()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Each partition's records, once all have been added."""
        self._flush()
        for partition in range(self._partitions):
            data = bytearray()
            for bounds in self._bounds:
                self._file.seek(bounds[partition])
                data += self._file.read(bounds[partition + 1] - bounds[partition])
            yield np.frombuffer(data, self._dtype)

    def _flush(self) -> None:
        if self._waiting:
            records, partitions = map(np.concatenate, zip(*self._waiting, strict=True))
            sizes = np.bincount(partitions, minlength=self._partitions) * self._dtype.itemsize
            self._bounds.append(self._file.tell() + np.append(0, np.cumsum(sizes)))
            self._file.write(records[np.argsort(partitions, kind="stable")].tobytes())
            self._waiting, self._held = [], 0


BLOCK_ROWS = 1 << 19
PARTITION_ROWS = 1 << 21  # records that a worker holds at once
MOST_GROUPS = 4096  # each sends the driver a histogram
WIDTH = 256  # the most tasks on either side of an exchange, which has a file for each pair
_STORED_BYTES_PER_ROW = 16
_NUMBER = np.dtype("i8")
_RECORD = np.dtype([("high", "i8"), ("low", "i8"), ("key", "f8"), ("number", "i8"), ("size", "i8")])


@dataclass(frozen=True)
class Group:
    """Enough segments to be worth a task of their own."""

    segments: list[Segment]
    name: str

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_ROW * sum(segment.documents for segment in self.segments)


def groups_of(pool: ScoredPool) -> list[Group]:
    grouped: dict[int, Group] = {}
    rows = max(BLOCK_ROWS, pool.totals["documents"] // MOST_GROUPS + 1)
    for shard in pool.shards:
        for segment in shard.segments:
            if (number := segment.first // rows) not in grouped:
                grouped[number] = Group([], f"the scores from {shard.name} on")
            grouped[number].segments.append(segment)
    return list(grouped.values())


@dataclass(frozen=True)
class Copies:
    """Where the masks are, for each target so far."""

    ledger: Ledger
    keys: tuple[str, ...] = ()
    rows: int = field(default_factory=lambda: BLOCK_ROWS)  # of a block

    def scores(self, segment: Segment) -> Scores:
        block, skip = divmod(segment.first, self.rows)
        blocks = range(block, (segment.first + segment.documents - 1) // self.rows + 1)
        masks = []
        for key in self.keys:
            packed = [self.ledger.arrays(digest(key, block), "mask")[0] for block in blocks]
            bits = np.concatenate([np.unpackbits(part, count=self.rows) for part in packed])
            masks.append(bits[skip : skip + segment.documents].view(bool))
        return replace(segment.scores(), copies=masks)


class _Share(NamedTuple):
    """A task's part in an exchange."""

    number: int
    name: str
    size: int
    segments: Sequence[Segment] = ()
    senders: Sequence[int] = ()  # the tasks that have records for it


@dataclass(frozen=True)
class _Exchange:
    copies: Copies
    key: str
    width: int
    blocks: int

    def entry(self, kind: str, sender: int, receiver: int) -> str:
        return digest(self.key, kind, sender, receiver)

    def blocks_of(self, share: int) -> range:
        each = -(-self.blocks // self.width)
        return range(share * each, min((share + 1) * each, self.blocks))

    def outbox(self, dtype: np.dtype[Any]) -> DiskPartitions:
        return DiskPartitions(self.copies.ledger.folder, dtype, self.width)

    def add_losers(self, outbox: DiskPartitions, numbers: Integers) -> None:
        outbox.add(numbers, numbers // self.copies.rows // len(self.blocks_of(0)))

    def send(self, kind: str, sender: int, outbox: DiskPartitions) -> list[int]:
        """Returns how many records each receiver has been sent."""
        counts = []
        for receiver, records in enumerate(outbox):
            counts.append(len(records))
            if len(records):
                self.copies.ledger.put(self.entry(kind, sender, receiver), {}, records=records.view(np.uint8))
        return counts

    def received(
        self, kind: str, share: _Share, dtype: np.dtype[Any], progress: Progress
    ) -> Iterator[NDArray[Any]]:
        for sender in share.senders:
            yield self.copies.ledger.arrays(self.entry(kind, sender, share.number), "records")[0].view(dtype)
            progress(0)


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
    width = min(documents // PARTITION_ROWS + 1, WIDTH)
    exchange = _Exchange(copies, key, width, (documents - 1) // copies.rows + 1)
    run = partial(executor.map, label="Finding copies", brief=True, unit="row")
    if entry := ledger.get(key):
        shares = [_Share(k, "the masks of copies", 1) for k in range(width)]
        if all(in_order(run(partial(_has_masks, exchange), shares))):
            return int(entry[0]["left"])
    shares = []
    for k in range(width):
        its = groups[len(groups) * k // width : len(groups) * (k + 1) // width]
        own = [segment for group in its for segment in group.segments]
        shares.append(_Share(k, its[0].name if its else "", sum(segment.documents for segment in own), own))
    rivals, early = zip(*in_order(run(partial(_send_rivals, exchange, draw, cutoffs), shares)), strict=True)
    contests = _receivers(rivals)
    sizes, late = zip(*in_order(run(partial(_send_losers, exchange, PARTITION_ROWS), contests)), strict=True)
    maskers = _receivers([*early, *late])
    in_order(run(partial(_store_masks, exchange), maskers))
    ledger.put(key, {"left": sum(sizes)})
    for kind, receivers in (("rivals", contests), ("losers", maskers)):
        in_order(run(partial(_drop, exchange, kind), receivers))
    return int(sum(sizes))


def _receivers(counts: Sequence[Sequence[int]]) -> list[_Share]:
    return [
        _Share(k, f"partition {k} of the digests", int(its.sum()), senders=np.flatnonzero(its).tolist())
        for k, its in enumerate(np.array(counts).T)
    ]


def _send_rivals(
    exchange: _Exchange, draw: Draw, cutoffs: Sequence[Cutoff], share: _Share, progress: Progress
) -> tuple[list[int], list[int]]:
    """Copies within a segment are settled here, so that no text can fill a partition."""
    with exchange.outbox(_RECORD) as rivals, exchange.outbox(_NUMBER) as losers:
        for segment in share.segments:
            best, lost = _contest(_records(draw, exchange.copies, cutoffs, segment))
            rivals.add(best, best["low"] % exchange.width)
            exchange.add_losers(losers, lost)
            progress(segment.documents)
        return exchange.send("rivals", share.number, rivals), exchange.send("losers", share.number, losers)


def _send_losers(exchange: _Exchange, room: int, share: _Share, progress: Progress) -> tuple[int, list[int]]:
    partitions, left = share.size // room + 1, 0
    with (
        DiskPartitions(exchange.copies.ledger.folder, _RECORD, partitions) as rivals,
        exchange.outbox(_NUMBER) as losers,
    ):
        for records in exchange.received("rivals", share, _RECORD, progress):
            rivals.add(records, records["high"] % partitions)
        for best, lost in map(_contest, rivals):
            left += int(best["size"].sum())
            exchange.add_losers(losers, lost)
            progress(len(best) + len(lost))
        return left, exchange.send("losers", exchange.width + share.number, losers)


def _store_masks(exchange: _Exchange, share: _Share, progress: Progress) -> None:
    ledger, rows, blocks = exchange.copies.ledger, exchange.copies.rows, exchange.blocks_of(share.number)
    with DiskPartitions(ledger.folder, _NUMBER, len(blocks)) as losers:
        for lost in exchange.received("losers", share, _NUMBER, progress):
            losers.add(lost, lost // rows - blocks.start)
        for block, lost in zip(blocks, losers, strict=True):
            mask = np.zeros(rows, bool)
            mask[lost % rows] = True
            ledger.put(digest(exchange.key, block), {}, mask=np.packbits(mask))


def _has_masks(exchange: _Exchange, share: _Share, _: Progress) -> bool:
    return all(exchange.copies.ledger.load(digest(exchange.key, k)) for k in exchange.blocks_of(share.number))


def _drop(exchange: _Exchange, kind: str, share: _Share, _: Progress) -> None:
    for sender in share.senders:
        exchange.copies.ledger.drop(exchange.entry(kind, sender, share.number))


def _records(draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], segment: Segment) -> NDArray[Any]:
    """Of the rows that an earlier target took, or that the last cut-off would."""
    scores = copies.scores(segment)
    takers = draw.takers(scores, cutoffs[:-1])
    rows, keys = draw.candidates(scores, takers, len(cutoffs) - 1)
    records = np.zeros(segment.documents, _RECORD)
    records["high"], records["low"] = segment.digests().T
    records["number"], records["key"] = scores.numbers, np.inf  # what an earlier target took always wins
    records["key"][rows], records["size"][rows] = keys, scores.sizes(draw.unit)[rows]
    above = rows[cutoffs[-1].takes(keys, scores.numbers[rows])]
    return np.concatenate([records[takers != NOT_TAKEN], records[above]])


def _contest(records: NDArray[Any]) -> tuple[NDArray[Any], Integers]:
    """Each text's best record, and the numbers of the others."""
    records = records[np.lexsort((records["number"], -records["key"], records["low"], records["high"]))]
    again = np.zeros(len(records), bool)
    again[1:] = (records["high"][1:] == records["high"][:-1]) & (records["low"][1:] == records["low"][:-1])
    return records[~again], records["number"][again]
