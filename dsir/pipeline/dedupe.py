"""Finding the copies among more documents than fit in memory, by the rules of `filters/copies.py`.

A pass over the text stores the documents' sketches in blocks, with `SketchWriter`. Five passes then exchange
rows through the ledger. The result depends neither on the blocks nor on the number of tasks.

1. Each hash goes, with its document's rank, to the task for that hash.
2. That task finds each hash's owner, and sends a link to the task of each other document that has the hash.
3. That task counts a document's links by owner, and sends the pairs that matter to the owner's task.
4. That task knows the owner's sketch and origin. It decides, and tells the document's task.
5. That task stores the results of each block.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.errors import DsirError
from dsir.filters import copies
from dsir.filters.copies import OWNER, RANK, Owners, Ranking, Sketches
from dsir.runtime.exchange import DiskPartitions, Exchange, Inbox, Sent
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.sampling import RowSample
from dsir.simd.jit import Integers

BLOCK_HASHES = 1 << 18
PARTITION_HASHES = 1 << 15  # in one table of owners, which then stays in the processor's cache
_BLOCK_DOCUMENTS = 1 << 16
_TASK_HASHES = 1 << 23
_SMALL_TASKS = 16  # up to this many may be smaller, to keep some workers busy
_MAX_TASKS = 256  # there is a file for each pair of a sender and a receiver
_HAS_VERSIONS = -1  # in a result, in place of the original's file


class SketchBlock(NamedTuple):
    """The sketches of consecutive documents, in the ledger."""

    key: str
    first: int  # the number of its first document
    hashes: int


class BlockCopies(NamedTuple):
    """What was found among the documents of one block. Each array of numbers is sorted."""

    numbers: Integers  # of the copies
    original_files: (
        Integers  # for each copy, the origin of the better document that has most in common with it
    )
    original_rows: Integers
    with_versions: Integers  # the numbers of the documents that have a near-copy with another order

    @classmethod
    def load(cls, ledger: Ledger, key: str) -> "BlockCopies":
        return cls(*ledger.arrays(key, *cls._fields))


class SketchWriter:
    """Stores one task's sketches, under keys that follow from `key`."""

    def __init__(self, ledger: Ledger, key: str, ranking: Ranking) -> None:
        self._ledger = ledger
        self._key = key
        self._ranking = ranking
        self._blocks: list[SketchBlock] = []
        self._waiting: list[tuple[Sketches, RowSample]] = []

    def add(self, sketches: Sketches, documents: RowSample) -> None:
        """Add documents with their rising `number`, `file`, `row`, and `order` (uint64, lowest is best)."""
        if len(documents):
            self._waiting.append((sketches, documents))
        hash_count = sum(len(waiting.hashes) for waiting, _ in self._waiting)
        if (
            hash_count >= BLOCK_HASHES
            or sum(len(waiting) for _, waiting in self._waiting) >= _BLOCK_DOCUMENTS
        ):
            self._store()

    def finish(self) -> list[SketchBlock]:
        """Store what is left, and return all blocks."""
        if self._waiting:
            self._store()
        return self._blocks

    def _store(self) -> None:
        sketches = Sketches.join([waiting for waiting, _ in self._waiting])
        documents = RowSample.join(waiting for _, waiting in self._waiting)
        numbers = documents["number"]
        block = SketchBlock(digest(self._key, len(self._blocks)), int(numbers[0]), len(sketches.hashes))
        self._ledger.put(
            block.key,
            {},
            hashes=sketches.hashes,
            counts=sketches.counts.astype(np.int32),
            ranks=self._ranking.ranks(documents["order"], numbers, sketches.levels),
            origins=np.column_stack([documents["file"], documents["row"]]).astype(np.int64),
        )
        self._blocks.append(block)
        self._waiting = []


class _Task(NamedTuple):
    """One task's input in any pass: its share of the blocks, and the rows that it was sent."""

    number: int
    blocks: Sequence[SketchBlock]
    inbox: Inbox

    @property
    def size(self) -> int:
        return self.inbox.rows

    @property
    def name(self) -> str:
        return f"part {self.number} of the search for copies"


def find_duplicates(
    blocks: Sequence[SketchBlock], ranking: Ranking, ledger: Ledger, key: str, executor: Executor
) -> dict[str, str]:
    """Find the copies among `blocks`, which are in the order of their numbers.

    Returns the ledger key of a `BlockCopies` for the key of each block in which anything was found. `key`
    must stand for all that the blocks depend on.
    """
    if not blocks:
        return {}
    hashes = sum(block.hashes for block in blocks)
    wanted_tasks = max(hashes // _TASK_HASHES, min(hashes // (4 * BLOCK_HASHES), _SMALL_TASKS), 1)
    count = min(wanted_tasks, _MAX_TASKS, len(blocks))
    shares = [blocks[len(blocks) * k // count : len(blocks) * (k + 1) // count] for k in range(count)]
    exchanges = [
        Exchange(ledger, digest(key, count, k), count, columns) for k, columns in enumerate((2, 2, 4, 3))
    ]
    task_firsts = np.array([share[0].first for share in shares])
    passes = _Passes(ledger, key, ranking, task_firsts, PARTITION_HASHES, *exchanges)
    tasks = [
        _Task(k, share, Inbox(sum(block.hashes for block in share), [])) for k, share in enumerate(shares)
    ]
    # A resumed search skips the tasks that have a receipt. So those must go if what they stand for is gone.
    receipts = [exchange.receipt_key(k) for exchange in exchanges for k in range(count)]
    try:
        tasks, results = _run_passes(passes, tasks, executor)
    except DsirError:
        remove_entries(receipts, ledger, executor)
        raise
    remove_entries(receipts, ledger, executor)
    _remove_inboxes(tasks, ledger, executor)
    return results


def _run_passes(
    passes: "_Passes", tasks: list[_Task], executor: Executor
) -> tuple[list[_Task], dict[str, str]]:
    """Return the tasks of the last pass, and the result of `find_duplicates`."""
    run = partial(executor.map, label="Finding copies", brief=True, unit="row")
    for exchange, send in (
        (passes.hashes, passes.send_hashes),
        (passes.links, passes.send_links),
        (passes.pairs, passes.send_pairs),
        (passes.results, passes.send_results),
    ):
        inboxes = exchange.inboxes(in_order(run(partial(_send_once, exchange, send), tasks)))
        _remove_inboxes(tasks, passes.ledger, executor)
        tasks = [task._replace(inbox=inbox) for task, inbox in zip(tasks, inboxes, strict=True)]
        if not any(inbox.rows for inbox in inboxes):
            return tasks, {}
    results = in_order(run(passes.store_results, tasks))
    return tasks, {block_key: key for result in results for block_key, key in result.items()}


def _send_once(
    exchange: Exchange, send: Callable[[_Task, Progress], Sent], task: _Task, progress: Progress
) -> Sent:
    return exchange.sent_before(task.number) or send(task, progress)


def _remove_inboxes(tasks: Sequence[_Task], ledger: Ledger, executor: Executor) -> None:
    remove_entries([key for task in tasks for key in task.inbox.keys], ledger, executor)


def remove_entries(keys: Sequence[str], ledger: Ledger, executor: Executor) -> None:
    """Remove entries of the ledger, such as sketch blocks whose copies have been found."""
    groups = [_Keys(keys[k :: executor.workers]) for k in range(min(executor.workers, len(keys)))]
    in_order(executor.map(partial(_remove, ledger), groups, "Clearing up", brief=True, unit="file"))


class _Keys(NamedTuple):
    keys: Sequence[str]
    name: str = "the work files"

    @property
    def size(self) -> int:
        return len(self.keys)


def _remove(ledger: Ledger, group: _Keys, progress: Progress) -> None:
    for key in group.keys:
        ledger.drop(key)
        progress(1)


@dataclass(frozen=True)
class _Passes:
    """The five passes. Each method that takes a task runs on a worker."""

    ledger: Ledger
    key: str
    ranking: Ranking
    task_firsts: Integers  # the number of each task's first document
    partition_hashes: int
    hashes: Exchange  # of records, as `copies.records_of` gives them
    links: Exchange
    pairs: Exchange
    results: Exchange  # of a document's rank, and its original's file and row

    def send_hashes(self, task: _Task, progress: Progress) -> Sent:
        with self.hashes.outbox() as outbox:
            for block in task.blocks:
                hashes, counts, ranks = self.ledger.arrays(block.key, "hashes", "counts", "ranks")
                outbox.add(
                    copies.records_of(hashes, counts, ranks), _spread(hashes, 0, len(self.task_firsts))
                )
                progress(block.hashes)
            return self.hashes.send(task.number, outbox)

    def send_links(self, task: _Task, progress: Progress) -> Sent:
        count = task.size // self.partition_hashes + 1
        with self.hashes.partitions(count) as by_hash, self.links.outbox() as outbox:
            for records in self.hashes.receive(task.inbox, progress):
                by_hash.add(records, _spread(records[:, 0], 16, count))
            for k, size in enumerate(by_hash.sizes.tolist()):
                # One text with many copies can make a partition large, but adds few distinct hashes to it.
                owners = Owners(min(size, self.partition_hashes))
                for records in by_hash.chunks(k):
                    owners.add(records)
                for records in by_hash.chunks(k):
                    links = owners.links(records)
                    outbox.add(links, self._tasks_of(links[:, 0]))
                progress(0)
            return self.links.send(task.number, outbox)

    def send_pairs(self, task: _Task, progress: Progress) -> Sent:
        with self._by_block(self.links, 0, task, progress) as by_block, self.pairs.outbox() as outbox:
            for k, block in _blocks_with_rows(task, by_block, progress):
                counts, ranks = self.ledger.arrays(block.key, "counts", "ranks")
                links = by_block.rows(k)
                pairs = copies.pairs_of(links, self._indices(links[:, 0], ranks), counts)
                outbox.add(pairs, self._tasks_of(pairs[:, OWNER]))
            return self.pairs.send(task.number, outbox)

    def send_results(self, task: _Task, progress: Progress) -> Sent:
        with self._by_block(self.pairs, OWNER, task, progress) as by_block, self.results.outbox() as outbox:
            for k, block in _blocks_with_rows(task, by_block, progress):
                counts, ranks, origins = self.ledger.arrays(block.key, "counts", "ranks", "origins")
                holders = np.zeros(len(ranks), np.int64)
                for pairs in by_block.chunks(k):
                    owners = self._indices(pairs[:, OWNER], ranks)
                    holders += np.bincount(
                        owners[copies.are_holders(pairs, counts[owners])], minlength=len(ranks)
                    )
                has_versions = np.zeros(len(ranks), bool)
                for pairs in by_block.chunks(k):
                    owners = self._indices(pairs[:, OWNER], ranks)
                    is_copy = copies.are_copies(pairs, counts[owners], holders[owners])
                    results = np.column_stack([pairs[is_copy, RANK], origins[owners[is_copy]]])
                    outbox.add(results, self._tasks_of(results[:, 0]))
                    is_version = is_copy & copies.are_same_text(pairs, counts[owners])
                    is_version &= ~self.ranking.have_equal_orders(pairs[:, RANK], pairs[:, OWNER])
                    has_versions[owners[is_version]] = True
                flags = np.full((has_versions.sum(), 3), _HAS_VERSIONS)
                flags[:, 0] = ranks[has_versions]
                outbox.add(flags, np.full(len(flags), task.number))
            return self.results.send(task.number, outbox)

    def store_results(self, task: _Task, progress: Progress) -> dict[str, str]:
        keys = {}
        with self._by_block(self.results, 0, task, progress) as by_block:
            for k, block in _blocks_with_rows(task, by_block, progress):
                keys[block.key] = digest("copies", self.key, block.key)
                if self.ledger.load(keys[block.key]):
                    continue
                ranks, files, rows = by_block.rows(k).T
                numbers = self.ranking.numbers(ranks)
                is_flag = files == _HAS_VERSIONS
                # Of a document's several originals, the earliest is named.
                order = np.lexsort((rows, files))
                order = order[~is_flag[order]]
                firsts = order[np.unique(numbers[order], return_index=True)[1]]
                result = BlockCopies(numbers[firsts], files[firsts], rows[firsts], np.sort(numbers[is_flag]))
                self.ledger.put(keys[block.key], {}, **result._asdict())
        return keys

    def _by_block(self, exchange: Exchange, column: int, task: _Task, progress: Progress) -> DiskPartitions:
        """Receive a task's rows, and sort them by the block of the document whose rank is in `column`."""
        firsts = np.array([block.first for block in task.blocks])
        by_block = exchange.partitions(len(firsts))
        with ExitStack() as on_error:
            on_error.enter_context(by_block)
            for rows in exchange.receive(task.inbox, progress):
                by_block.add(
                    rows, np.searchsorted(firsts, self.ranking.numbers(rows[:, column]), "right") - 1
                )
            on_error.pop_all()
        return by_block

    def _tasks_of(self, ranks: Integers) -> Integers:
        return np.searchsorted(self.task_firsts, self.ranking.numbers(ranks), "right") - 1

    def _indices(self, ranks: Integers, block_ranks: Integers) -> Integers:
        return np.searchsorted(self.ranking.numbers(block_ranks), self.ranking.numbers(ranks))


def _blocks_with_rows(
    task: _Task, by_block: DiskPartitions, progress: Progress
) -> Iterator[tuple[int, SketchBlock]]:
    for k in np.flatnonzero(by_block.sizes).tolist():
        yield k, task.blocks[k]
        progress(0)


def _spread(hashes: Integers, lowest_bit: int, count: int) -> Integers:
    """Return a number under `count` for each hash, from 16 of its bits."""
    return (hashes >> lowest_bit & 0xFFFF) * count >> 16
