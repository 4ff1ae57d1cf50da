"""Moving rows of integers between the tasks of two passes, through the ledger, in bounded memory.

The main process sees only how many rows went where.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from dsir.runtime.atomic import scratch_file
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers, kernel
from dsir.stores.url import AnyPath

BUFFER_BYTES = 8 << 20


def spread(hashes: Integers, lowest_bit: int, count: int) -> Integers:
    """Return a number under `count` for each hash, from 16 of its bits."""
    return (hashes >> lowest_bit & 0xFFFF) * count >> 16


class DiskPartitions:
    """Sorts rows of `columns` integers into `count` partitions, which overflow to a file in `folder`."""

    def __init__(self, folder: AnyPath, columns: int, count: int) -> None:
        self.sizes = np.zeros(count, np.int64)  # the rows of each partition
        self._folder = folder
        self._file: BinaryIO | None = None
        self._columns = columns
        self._buffer: list[tuple[Integers, Integers]] = []
        self._buffer_bytes = 0
        self._offsets: list[Integers] = []  # for each flush, where each partition's rows begin
        self._last: list[Integers] = []  # each partition's rows that were never flushed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, rows: Integers, partitions: Integers) -> None:
        """Add each row to the partition of the given number."""
        if rows.shape != (len(partitions), self._columns):
            raise ValueError(f"expected a partition for each row of {self._columns} columns")
        self._buffer.append((np.ascontiguousarray(rows), np.ascontiguousarray(partitions, np.int64)))
        self._buffer_bytes += rows.nbytes
        self.sizes += np.bincount(partitions, minlength=len(self.sizes))
        if self._buffer_bytes >= BUFFER_BYTES:
            self._flush()

    def chunks(self, partition: int) -> Iterator[Integers]:
        """Yield a partition's rows, about BUFFER_BYTES at a time. No row may be added after this."""
        if self._buffer:
            rows, bounds = self._sorted_buffer()
            self._last = np.split(rows, bounds[1:-1])
        pieces = (self._read(offsets, partition) for offsets in self._offsets)
        group: list[Integers] = []
        for piece in chain(pieces, self._last[partition : partition + 1]):
            if len(piece):
                group.append(piece)
            if sum(rows.nbytes for rows in group) >= BUFFER_BYTES:
                yield np.concatenate(group)
                group = []
        if group:
            yield np.concatenate(group) if len(group) > 1 else group[0]

    def rows(self, partition: int) -> Integers:
        """Return all of a partition's rows."""
        return np.concatenate([np.empty((0, self._columns), np.int64), *self.chunks(partition)])

    def _flush(self) -> None:
        rows, bounds = self._sorted_buffer()
        self._file = self._file or scratch_file(self._folder)
        self._offsets.append(self._file.tell() + bounds * rows.itemsize * self._columns)
        self._file.write(rows.reshape(-1).data)

    def _sorted_buffer(self) -> tuple[Integers, Integers]:
        """Empty the buffer. Returns its rows in order of partition, and the bounds of the partitions."""
        sizes = sum(np.bincount(partitions, minlength=len(self.sizes)) for _, partitions in self._buffer)
        bounds = np.append(0, np.cumsum(sizes))
        result = np.empty((bounds[-1], self._columns), np.int64)
        positions = bounds[:-1].copy()
        for rows, partitions in self._buffer:
            _scatter(rows, partitions, positions, result)
        self._buffer = []
        self._buffer_bytes = 0
        return result, bounds

    def _read(self, offsets: Integers, partition: int) -> Integers:
        start, stop = offsets[partition : partition + 2].tolist()
        data = b""
        if self._file and start < stop:
            self._file.seek(start)
            data = self._file.read(stop - start)
        return np.frombuffer(data, np.int64).reshape(-1, self._columns)


@kernel
def _scatter(rows: Integers, partitions: Integers, positions: Integers, out: Integers) -> None:
    """Copy each row to its partition's next position in `out`."""
    for k in range(len(rows)):
        to = positions[partitions[k]]
        positions[partitions[k]] = to + 1
        for column in range(rows.shape[1]):
            out[to, column] = rows[k, column]


class Sent(NamedTuple):
    """What one task sent to each task of the next pass."""

    rows: list[int]
    chunks: list[int]  # each is a ledger entry


class Inbox(NamedTuple):
    """What one task was sent."""

    rows: int
    keys: list[str]  # of the ledger entries that hold them


@dataclass(frozen=True)
class Exchange:
    """The rows that the tasks of one pass send to those of the next. Both have `task_count` tasks."""

    ledger: Ledger
    key: str
    task_count: int
    columns: int

    def outbox(self) -> DiskPartitions:
        """Return the place where a task gathers its rows, by the number of their receiver."""
        return self.partitions(self.task_count)

    def partitions(self, count: int) -> DiskPartitions:
        """Return a place where a task can sort the rows that it receives."""
        return DiskPartitions(self.ledger.folder, self.columns, count)

    def send(self, sender: int, outbox: DiskPartitions) -> Sent:
        """Store the rows that a task has gathered, and then a receipt."""
        ledger = replace(self.ledger, durable=False)
        chunks = [0] * self.task_count
        for receiver in range(self.task_count):
            for rows in outbox.chunks(receiver):
                ledger.put(digest(self.key, sender, receiver, chunks[receiver]), {}, rows=rows)
                chunks[receiver] += 1
        sent = Sent(outbox.sizes.tolist(), chunks)
        ledger.put(self.receipt_key(sender), sent._asdict())
        return sent

    def sent_before(self, sender: int) -> Sent | None:
        """Return the result of a task's `send`, if that has ended and its receipt is still there."""
        entry = self.ledger.get(self.receipt_key(sender))
        return Sent(**entry[0]) if entry else None

    def receipt_key(self, sender: int) -> str:
        return digest(self.key, sender)

    def inboxes(self, sent: Sequence[Sent]) -> list[Inbox]:
        """Return each receiver's inbox, from the results of `send` in the order of the senders."""
        inboxes = []
        for receiver in range(self.task_count):
            keys = [
                digest(self.key, sender, receiver, chunk)
                for sender, (_, chunks) in enumerate(sent)
                for chunk in range(chunks[receiver])
            ]
            inboxes.append(Inbox(sum(rows[receiver] for rows, _ in sent), keys))
        return inboxes

    def receive(self, inbox: Inbox, progress: Progress) -> Iterator[Integers]:
        """Yield the rows of an inbox, a chunk at a time."""
        for key in inbox.keys:
            (rows,) = self.ledger.arrays(key, "rows")
            yield rows
            progress(len(rows))
