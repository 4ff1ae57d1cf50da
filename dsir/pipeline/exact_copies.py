"""Numbering the exact copies of each text, so that under --no-dedupe each copy can have noise of its own.

Three passes exchange rows through the ledger, and read no text.

1. Each document's digest goes, with its number, to the task for that digest.
2. That task counts each text's copies. It tells the task of each copy its index among them, and their count.
3. That task stores the results of each segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.pipeline.scored import ScoredPool, Segment
from dsir.pipeline.sketch_blocks import remove_entries
from dsir.runtime.config import cache_key
from dsir.runtime.exchange import DiskPartitions, Exchange, Inbox, Sent, spread
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers

TASK_DOCUMENTS = 1 << 22
PARTITION_DOCUMENTS = 1 << 18
_MAX_TASKS = 256  # there is a file for each pair of a sender and a receiver


class _NumberingTask(NamedTuple):
    """One task's input in any pass: its share of the segments, and the rows that it was sent."""

    number: int
    segments: Sequence[Segment]
    inbox: Inbox
    name: str = "the search for exact copies"

    @property
    def size(self) -> int:
        return self.inbox.rows


def number_copies(pool: ScoredPool, ledger: Ledger, executor: Executor) -> ScoredPool:
    """Return the pool with `Segment.exact_copies` set, for each segment that has a copy of any document."""
    key = cache_key("exact copies", pool.segment_keys)
    entry = ledger.get(key)
    found = entry[0]["segments"] if entry else None
    if found is None or not all(ledger.load(digest(key, segment_key), ()) for segment_key in found):
        found = _search(pool, ledger, key, executor)
        ledger.put(key, {"segments": found})
    with_copies = set(found)

    def numbered(segment: Segment) -> Segment:
        if segment.ledger_key not in with_copies:
            return segment
        return replace(segment, exact_copies=(ledger, digest(key, segment.ledger_key)))

    return pool.with_segments(numbered)


def _search(pool: ScoredPool, ledger: Ledger, key: str, executor: Executor) -> list[str]:
    """Store an entry for each segment that has copies, and return those segments' ledger keys."""
    segments = pool.segments
    count = min(pool.totals["documents"] // TASK_DOCUMENTS + 1, _MAX_TASKS, len(segments))
    tasks = []
    for k in range(count):
        share = segments[len(segments) * k // count : len(segments) * (k + 1) // count]
        tasks.append(_NumberingTask(k, share, Inbox(sum(segment.documents for segment in share), [])))
    digests = Exchange(ledger, digest(key, "digests"), count, 2)
    copies = Exchange(ledger, digest(key, "copies"), count, 3)
    passes = _NumberingPasses(
        ledger, key, np.array([task.segments[0].first for task in tasks]), digests, copies
    )
    run = partial(executor.map, label="Numbering copies", brief=True, unit="row")
    used_keys = []
    for exchange, send in ((digests, passes.send_digests), (copies, passes.send_copies)):
        inboxes = exchange.inboxes(in_order(run(send, tasks)))
        tasks = [task._replace(inbox=inbox) for task, inbox in zip(tasks, inboxes, strict=True)]
        used_keys += [
            name for task in tasks for name in (exchange.receipt_key(task.number), *task.inbox.keys)
        ]
    found = [segment_key for keys in in_order(run(passes.store_copies, tasks)) for segment_key in keys]
    remove_entries(used_keys, ledger, executor)
    return found


@dataclass(frozen=True)
class _NumberingPasses:
    """The three passes. Each method runs on a worker."""

    ledger: Ledger
    key: str
    task_firsts: Integers  # the number of each task's first document
    digests: Exchange  # of a digest, and its document's number
    copies: Exchange  # of a document's number, its index among its text's copies, and their count

    def send_digests(self, task: _NumberingTask, progress: Progress) -> Sent:
        with self.digests.outbox() as outbox:
            for segment in task.segments:
                scores = segment.scores()
                receivers = spread(scores.digests, 0, len(self.task_firsts))
                outbox.add(np.column_stack([scores.digests, scores.numbers]), receivers)
                progress(segment.documents)
            return self.digests.send(task.number, outbox)

    def send_copies(self, task: _NumberingTask, progress: Progress) -> Sent:
        count = task.size // PARTITION_DOCUMENTS + 1
        with self.digests.partitions(count) as by_digest, self.copies.outbox() as outbox:
            for rows in self.digests.receive(task.inbox, progress):
                by_digest.add(rows, spread(rows[:, 0], 16, count))
            for k in range(count):
                self._number_partition(by_digest, k, outbox)
                progress(0)
            return self.copies.send(task.number, outbox)

    def store_copies(self, task: _NumberingTask, progress: Progress) -> list[str]:
        firsts = np.array([segment.first for segment in task.segments])
        with self.copies.partitions(len(firsts)) as by_segment:
            for rows in self.copies.receive(task.inbox, progress):
                by_segment.add(rows, np.searchsorted(firsts, rows[:, 0], "right") - 1)
            keys = []
            for k in np.flatnonzero(by_segment.sizes).tolist():
                keys.append(task.segments[k].ledger_key)
                self.ledger.put(digest(self.key, keys[-1]), {}, copies=by_segment.rows(k))
                progress(0)
        return keys

    def _number_partition(self, by_digest: DiskPartitions, partition: int, outbox: DiskPartitions) -> None:
        """Go through a partition twice, in chunks, since one text may have more copies than fit in memory."""
        texts = counts = np.empty(0, np.int64)
        for rows in by_digest.chunks(partition):
            texts, inverse = np.unique(np.append(texts, rows[:, 0]), return_inverse=True)
            counts = np.bincount(inverse, np.append(counts, np.ones(len(rows)))).astype(np.int64)
        texts = texts[counts > 1]
        counts = counts[counts > 1]
        seen = np.zeros(len(texts), np.int64)
        for rows in by_digest.chunks(partition) if len(texts) else ():
            rows = rows[np.isin(rows[:, 0], texts)]
            rows = rows[np.argsort(rows[:, 0], kind="stable")]  # each text's rows stay in the pool's order
            text = np.searchsorted(texts, rows[:, 0])
            indices = seen[text] + np.arange(len(rows)) - np.searchsorted(text, text)
            seen += np.bincount(text, minlength=len(texts))
            receivers = np.searchsorted(self.task_firsts, rows[:, 1], "right") - 1
            outbox.add(np.column_stack([rows[:, 1], indices, counts[text]]), receivers)
