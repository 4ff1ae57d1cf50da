"""--dedupe: finding, among the documents above a cut-off, those that have a better copy with the same text.

Three passes exchange records through the ledger, and the main process sees only their counts:

1. Each task sends the best copy of each text in its segments to the task for that text's digest.
2. Each task finds the duplicates among the copies that it got, and sends their numbers on, by mask.
3. Each task turns the numbers that it received into masks, each for a fixed range of documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dsir.pipeline.candidates import NOT_SELECTED, Cutoff, DocumentScores, Draw
from dsir.pipeline.score import ScoredPool, Segment
from dsir.runtime.atomic import scratch_file
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

MASK_DOCUMENTS = 1 << 19
PARTITION_ROWS = 1 << 21  # records that a worker holds at once
BUFFER_BYTES = 32 << 20
_MAX_GROUPS = 4096  # each sends the main process a histogram
_MAX_TASKS = 256  # in each pass; there is a file for each pair of a sender and a receiver
_STORED_BYTES_PER_DOCUMENT = 16
# The two kinds of record: a copy of a text, and the number of a duplicate.
_COPY = np.dtype([("high", "i8"), ("low", "i8"), ("key", "f8"), ("number", "i8"), ("size", "i8")])
_NUMBER = np.dtype("i8")


@dataclass(frozen=True)
class SegmentGroup:
    """Enough segments to be worth a task of their own."""

    segments: list[Segment]
    name: str

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_DOCUMENT * sum(segment.documents for segment in self.segments)


def group_segments(pool: ScoredPool) -> list[SegmentGroup]:
    """Split a pool's segments into consecutive groups, for the passes over its scores."""
    groups: dict[int, SegmentGroup] = {}
    group_documents = max(MASK_DOCUMENTS, pool.totals["documents"] // _MAX_GROUPS + 1)
    for shard in pool.shards:
        for segment in shard.segments:
            number = segment.first // group_documents
            if number not in groups:
                groups[number] = SegmentGroup([], f"the scores from {shard.name} on")
            groups[number].segments.append(segment)
    return list(groups.values())


@dataclass(frozen=True)
class DuplicateMasks:
    """Where the ledger has the masks of duplicates, with a ledger key for each target so far."""

    ledger: Ledger
    ledger_keys: tuple[str, ...] = ()
    mask_documents: int = field(default_factory=lambda: MASK_DOCUMENTS)

    def scores(self, segment: Segment) -> DocumentScores:
        """Return a segment's scores, with its part of each mask."""
        first_mask, skip = divmod(segment.first, self.mask_documents)
        last_mask = (segment.first + segment.documents - 1) // self.mask_documents
        masks = []
        for key in self.ledger_keys:
            packed = [self.ledger.arrays(digest(key, k), "mask")[0] for k in range(first_mask, last_mask + 1)]
            bits = np.concatenate([np.unpackbits(mask, count=self.mask_documents) for mask in packed])
            masks.append(bits[skip : skip + segment.documents].view(bool))
        return replace(segment.scores(), duplicates=masks)


def find_duplicates(
    groups: Sequence[SegmentGroup],
    draw: Draw,
    earlier: DuplicateMasks,
    cutoffs: Sequence[Cutoff],
    ledger_key: str,
    executor: Executor,
) -> int:
    """Store the last target's masks under `ledger_key`. Returns the size that it takes, less duplicates."""
    last = groups[-1].segments[-1]
    documents = last.first + last.documents
    task_count = min(documents // PARTITION_ROWS + 1, _MAX_TASKS)
    mask_count = (documents - 1) // earlier.mask_documents + 1
    exchange = _Exchange(earlier, earlier.ledger, ledger_key, task_count, mask_count, PARTITION_ROWS)
    run = partial(executor.map, label="Finding copies", brief=True, unit="row")
    if entry := earlier.ledger.get(ledger_key):
        checks = [_DedupeTask(k, "the masks of copies", 1) for k in range(task_count)]
        if all(in_order(run(exchange.has_masks, checks))):
            return int(entry[0]["size"])
    senders = []
    for k in range(task_count):
        own_groups = groups[len(groups) * k // task_count : len(groups) * (k + 1) // task_count]
        segments = [segment for group in own_groups for segment in group.segments]
        name = own_groups[0].name if own_groups else ""
        senders.append(_DedupeTask(k, name, sum(segment.documents for segment in segments), segments))
    results = in_order(run(partial(exchange.send_best_copies, draw, cutoffs), senders))
    copies_sent, first_numbers_sent = zip(*results, strict=True)
    comparers = _receivers(copies_sent)
    sizes, second_numbers_sent = zip(*in_order(run(exchange.send_duplicates, comparers)), strict=True)
    maskers = _receivers([*first_numbers_sent, *second_numbers_sent])
    in_order(run(exchange.store_masks, maskers))
    earlier.ledger.put(ledger_key, {"size": sum(sizes)})
    in_order(run(partial(exchange.remove, "copies"), comparers))
    in_order(run(partial(exchange.remove, "numbers"), maskers))
    return int(sum(sizes))


class _DedupeTask(NamedTuple):
    """One task's input in one of the passes."""

    number: int
    name: str
    size: int
    segments: Sequence[Segment] = ()
    senders: Sequence[int] = ()  # the tasks that have sent it records


def _receivers(sent: Sequence[Sequence[int]]) -> list[_DedupeTask]:
    """Return the tasks of the next pass, from how many records each sender has sent to each."""
    return [
        _DedupeTask(
            k, f"partition {k} of the digests", int(counts.sum()), senders=np.flatnonzero(counts).tolist()
        )
        for k, counts in enumerate(np.array(sent).T)
    ]


@dataclass(frozen=True)
class _Exchange:
    """The three passes. Each method that takes a task runs on a worker."""

    earlier: DuplicateMasks
    ledger: Ledger
    ledger_key: str
    task_count: int
    mask_count: int
    partition_rows: int

    def send_best_copies(
        self, draw: Draw, cutoffs: Sequence[Cutoff], task: _DedupeTask, progress: Progress
    ) -> tuple[list[int], list[int]]:
        """Pass 1. Duplicates within a segment are settled here, so that no one text can fill a partition."""
        with self._partitions(_COPY) as copies, self._partitions(_NUMBER) as numbers:
            for segment in task.segments:
                best, duplicates = _best_copies(self._copies_in(segment, draw, cutoffs))
                copies.add(best, best["low"] % self.task_count)
                numbers.add(duplicates, self._mask_tasks(duplicates))
                progress(segment.documents)
            return self._send("copies", task.number, copies), self._send("numbers", task.number, numbers)

    def send_duplicates(self, task: _DedupeTask, progress: Progress) -> tuple[int, list[int]]:
        """Pass 2. Returns the size of the best copies, and how many numbers were sent to each task."""
        partition_count = task.size // self.partition_rows + 1
        size = 0
        with self._partitions(_COPY, partition_count) as copies, self._partitions(_NUMBER) as numbers:
            for records in self._receive("copies", task, _COPY, progress):
                copies.add(records, records["high"] % partition_count)
            for best, duplicates in map(_best_copies, copies):
                size += int(best["size"].sum())
                numbers.add(duplicates, self._mask_tasks(duplicates))
                progress(len(best) + len(duplicates))
            return size, self._send("numbers", self.task_count + task.number, numbers)

    def store_masks(self, task: _DedupeTask, progress: Progress) -> None:
        """Pass 3."""
        mask_documents = self.earlier.mask_documents
        masks = self._masks_of(task.number)
        with self._partitions(_NUMBER, len(masks)) as by_mask:
            for numbers in self._receive("numbers", task, _NUMBER, progress):
                by_mask.add(numbers, numbers // mask_documents - masks.start)
            for index, numbers in zip(masks, by_mask, strict=True):
                mask = np.zeros(mask_documents, bool)
                mask[numbers % mask_documents] = True
                self.ledger.put(digest(self.ledger_key, index), {}, mask=np.packbits(mask))

    def has_masks(self, task: _DedupeTask, _: Progress) -> bool:
        return all(self.ledger.load(digest(self.ledger_key, mask)) for mask in self._masks_of(task.number))

    def remove(self, kind: str, task: _DedupeTask, _: Progress) -> None:
        """Remove the records that a task received."""
        for sender in task.senders:
            self.ledger.drop(digest(self.ledger_key, kind, sender, task.number))

    def _copies_in(self, segment: Segment, draw: Draw, cutoffs: Sequence[Cutoff]) -> NDArray[Any]:
        """Return a record for each document that an earlier target selected, or the last cut-off would."""
        scores = self.earlier.scores(segment)
        selected_by = draw.selected_by(scores, cutoffs[:-1])
        indices, keys = draw.candidates(scores, selected_by, len(cutoffs) - 1)
        records = np.zeros(segment.documents, _COPY)
        records["high"], records["low"] = segment.digests().T
        records["number"] = scores.numbers
        records["key"] = np.inf  # the copy that an earlier target selected is always the best
        records["key"][indices] = keys
        records["size"][indices] = scores.sizes(draw.unit)[indices]
        above = indices[cutoffs[-1].takes(keys, scores.numbers[indices])]
        return np.concatenate([records[selected_by != NOT_SELECTED], records[above]])

    def _masks_of(self, task: int) -> range:
        per_task = -(-self.mask_count // self.task_count)
        return range(task * per_task, min((task + 1) * per_task, self.mask_count))

    def _mask_tasks(self, numbers: Integers) -> Integers:
        return numbers // self.earlier.mask_documents // len(self._masks_of(0))

    def _partitions(self, dtype: np.dtype[Any], count: int | None = None) -> "DiskPartitions":
        return DiskPartitions(self.ledger.folder, dtype, self.task_count if count is None else count)

    def _send(self, kind: str, sender: int, partitions: "DiskPartitions") -> list[int]:
        """Store each partition for its receiver. Returns how many records each one is sent."""
        counts = []
        for receiver, records in enumerate(partitions):
            counts.append(len(records))
            if len(records):
                self.ledger.put(
                    digest(self.ledger_key, kind, sender, receiver), {}, records=records.view(np.uint8)
                )
        return counts

    def _receive(
        self, kind: str, task: _DedupeTask, dtype: np.dtype[Any], progress: Progress
    ) -> Iterator[NDArray[Any]]:
        for sender in task.senders:
            (records,) = self.ledger.arrays(digest(self.ledger_key, kind, sender, task.number), "records")
            yield records.view(dtype)
            progress(0)


def _best_copies(records: NDArray[Any]) -> tuple[NDArray[Any], Integers]:
    """Return each text's best record, and the numbers of the other records."""
    records = records[np.lexsort((records["number"], -records["key"], records["low"], records["high"]))]
    repeats = np.zeros(len(records), bool)
    repeats[1:] = (records["high"][1:] == records["high"][:-1]) & (records["low"][1:] == records["low"][:-1])
    return records[~repeats], records["number"][repeats]


class DiskPartitions:
    """Sorts more records than fit in memory into partitions that do, in a temporary file."""

    def __init__(self, folder: AnyPath, dtype: np.dtype[Any], count: int) -> None:
        self._file = scratch_file(folder)
        self._dtype = dtype
        self._count = count
        self._buffer: list[tuple[NDArray[Any], Integers]] = []
        self._buffer_bytes = 0
        self._offsets: list[Integers] = []  # for each flush, where each partition's records begin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, records: NDArray[Any], partitions: Integers) -> None:
        self._buffer.append((records, partitions))
        self._buffer_bytes += records.nbytes
        if self._buffer_bytes >= BUFFER_BYTES:
            self._flush()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Yield each partition's records, once all have been added."""
        self._flush()
        for partition in range(self._count):
            data = bytearray()
            for offsets in self._offsets:
                self._file.seek(offsets[partition])
                data += self._file.read(offsets[partition + 1] - offsets[partition])
            yield np.frombuffer(data, self._dtype)

    def _flush(self) -> None:
        if self._buffer:
            records, partitions = map(np.concatenate, zip(*self._buffer, strict=True))
            sizes = np.bincount(partitions, minlength=self._count) * self._dtype.itemsize
            self._offsets.append(self._file.tell() + np.append(0, np.cumsum(sizes)))
            self._file.write(records[np.argsort(partitions, kind="stable")].tobytes())
            self._buffer = []
            self._buffer_bytes = 0
