"""Moving rows of integers between the tasks of two passes, through the ledger, in bounded memory.

The main process sees only how many rows went where.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dsir.runtime.atomic import scratch_file
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

BUFFER_BYTES = 8 << 20


def spread(hashes: Integers, lowest_bit: int, count: int) -> Integers:
    """Return a number under `count` for each hash, from 16 of its bits."""
    return (hashes >> lowest_bit & 0xFFFF) * count >> 16


class DiskPartitions:
    """Sorts rows of `columns` integers into `count` partitions, in a temporary file in `folder`."""

    def __init__(self, folder: AnyPath, columns: int, count: int) -> None:
        self.sizes = np.zeros(count, np.int64)  # the rows of each partition
        self._file = scratch_file(folder)
        self._columns = columns
        self._buffer: list[tuple[Integers, Integers]] = []
        self._buffer_bytes = 0
        self._offsets: list[Integers] = []  # for each flush, where each partition's rows begin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, rows: Integers, partitions: Integers) -> None:
        """Add each row to the partition of the given number."""
        self._buffer.append((rows, partitions))
        self._buffer_bytes += rows.nbytes
        self.sizes += np.bincount(partitions, minlength=len(self.sizes))
        if self._buffer_bytes >= BUFFER_BYTES:
            self._flush()

    def chunks(self, partition: int) -> Iterator[Integers]:
        """Yield a partition's rows, about BUFFER_BYTES at a time. No row may be added after this."""
        self._flush()
        pieces: list[bytes] = []
        size = 0
        for offsets in self._offsets:
            start, stop = offsets[partition : partition + 2].tolist()
            if start < stop:
                self._file.seek(start)
                pieces.append(self._file.read(stop - start))
                size += stop - start
            if size >= BUFFER_BYTES or (size and offsets is self._offsets[-1]):
                yield np.frombuffer(b"".join(pieces), np.int64).reshape(-1, self._columns)
                pieces = []
                size = 0

    def rows(self, partition: int) -> Integers:
        """Return all of a partition's rows."""
        return np.concatenate([np.empty((0, self._columns), np.int64), *self.chunks(partition)])

    def _flush(self) -> None:
        if not self._buffer:
            return
        rows, partitions = map(np.concatenate, zip(*self._buffer, strict=True))
        sizes = np.bincount(partitions, minlength=len(self.sizes)) * rows.itemsize * self._columns
        self._offsets.append(self._file.tell() + np.append(0, np.cumsum(sizes)))
        if len(self.sizes) > 1:
            # NumPy sorts narrow integers in linear time.
            order = np.argsort(partitions.astype(np.min_scalar_type(len(self.sizes))), kind="stable")
            rows = rows.take(order, axis=0)
        self._file.write(np.ascontiguousarray(rows).reshape(-1).data)
        self._buffer = []
        self._buffer_bytes = 0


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
        chunks = [0] * self.task_count
        for receiver in range(self.task_count):
            for rows in outbox.chunks(receiver):
                self.ledger.put(digest(self.key, sender, receiver, chunks[receiver]), {}, rows=rows)
                chunks[receiver] += 1
        sent = Sent(outbox.sizes.tolist(), chunks)
        self.ledger.put(self.receipt_key(sender), sent._asdict())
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
