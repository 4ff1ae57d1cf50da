"""One search for copies among more documents than fit in memory, by the rules of `filters/copies.py`.

Five passes exchange rows through the ledger. The result depends neither on the blocks nor on the number of
tasks.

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

from dsir.filters import copies
from dsir.filters.copies import OWNER, RANK, Owners, Ranking, Repeats
from dsir.pipeline import sketch_blocks
from dsir.pipeline.sketch_blocks import BlockCopies, SketchBlock, remove_entries
from dsir.runtime.exchange import DiskPartitions, Exchange, Inbox, Sent, spread
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.simd.jit import Integers

PARTITION_HASHES = 1 << 15  # in one table of owners, which then stays in the processor's cache
_TASK_HASHES = 1 << 23
_SMALL_TASKS = 16  # up to this many may be smaller, to keep some workers busy
_MAX_TASKS = 256  # there is a file for each pair of a sender and a receiver
# In a result, in place of the original's file.
_HAS_VERSIONS = -1
_IS_OWNER = -2


class SearchedBlock(NamedTuple):
    """A block, with the ledger keys of what earlier searches found in it."""

    block: SketchBlock
    first_found: str | None = None  # if given, only that search's copies and their owners take part
    last_found: str | None = None  # that search's copies own nothing


class SearchResult(NamedTuple):
    found: dict[str, str]  # by a block's key, the key of its `BlockCopies`, if anything was found in it
    copies_own: bool  # whether a copy owns some of another copy's text


class _Task(NamedTuple):
    """One task's input in any pass: its share of the blocks, and the rows that it was sent."""

    number: int
    searched: Sequence[SearchedBlock]
    inbox: Inbox

    @property
    def blocks(self) -> list[SketchBlock]:
        return [searched.block for searched in self.searched]

    @property
    def size(self) -> int:
        return self.inbox.rows

    @property
    def name(self) -> str:
        return f"part {self.number} of the search for copies"


class CopySearch:
    """A search among blocks that are in the order of their numbers. `key` stands for all its inputs.

    A search that is run again skips the tasks that have left a receipt, until `clear` removes those.
    """

    def __init__(
        self, blocks: Sequence[SearchedBlock], ranking: Ranking, ledger: Ledger, key: str, executor: Executor
    ) -> None:
        self._executor = executor
        hashes = sum(searched.block.hashes for searched in blocks)
        small_tasks = min(hashes // (4 * sketch_blocks.BLOCK_HASHES), _SMALL_TASKS)
        count = min(max(hashes // _TASK_HASHES, small_tasks, 1), _MAX_TASKS, len(blocks))
        self._tasks = []
        for k in range(count):
            share = blocks[len(blocks) * k // count : len(blocks) * (k + 1) // count]
            self._tasks.append(_Task(k, share, Inbox(sum(searched.block.hashes for searched in share), [])))
        self._exchanges = [
            Exchange(ledger, digest(key, count, k), count, columns) for k, columns in enumerate((2, 2, 4, 3))
        ]
        task_firsts = np.array([task.blocks[0].first for task in self._tasks])
        self._passes = _Passes(ledger, key, ranking, task_firsts, PARTITION_HASHES, *self._exchanges)

    def run(self) -> SearchResult:
        passes = self._passes
        run = partial(self._executor.map, label="Finding copies", brief=True, unit="row")
        senders = passes.send_hashes, passes.send_links, passes.send_pairs, passes.send_results
        for exchange, send in zip(self._exchanges, senders, strict=True):
            inboxes = exchange.inboxes(in_order(run(partial(_send_once, exchange, send), self._tasks)))
            self._remove_inboxes()
            self._tasks = [
                task._replace(inbox=inbox) for task, inbox in zip(self._tasks, inboxes, strict=True)
            ]
            if not any(inbox.rows for inbox in inboxes):
                return SearchResult({}, False)
        results = in_order(run(passes.store_results, self._tasks))
        found = {block_key: key for result in results for block_key, key in result.found.items()}
        return SearchResult(found, any(result.copies_own for result in results))

    def clear(self) -> None:
        """Remove the receipts, and then the rows that they stand for. The results stay."""
        receipts = [exchange.receipt_key(task.number) for exchange in self._exchanges for task in self._tasks]
        remove_entries(receipts, self._passes.ledger, self._executor)
        self._remove_inboxes()

    def _remove_inboxes(self) -> None:
        remove_entries(
            [key for task in self._tasks for key in task.inbox.keys], self._passes.ledger, self._executor
        )


def _send_once(
    exchange: Exchange, send: Callable[[_Task, Progress], Sent], task: _Task, progress: Progress
) -> Sent:
    return exchange.sent_before(task.number) or send(task, progress)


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
            for block, first_found, last_found in task.searched:
                hashes, sizes, ranks = self.ledger.arrays(block.key, "hashes", "sizes", "ranks")
                numbers = self.ranking.numbers(ranks)
                was_copy = np.isin(numbers, BlockCopies.load(self.ledger, last_found).numbers)
                if first_found:
                    found = BlockCopies.load(self.ledger, first_found)
                    takes_part = np.isin(numbers, found.numbers) | np.isin(numbers, found.owners)
                    hashes = hashes[np.repeat(takes_part, sizes)]
                    sizes = sizes * takes_part
                records = copies.records_of(hashes, sizes, np.where(was_copy, ~ranks, ranks))
                outbox.add(records, spread(records[:, 0], 0, len(self.task_firsts)))
                progress(block.hashes)
            return self.hashes.send(task.number, outbox)

    def send_links(self, task: _Task, progress: Progress) -> Sent:
        repeats = Repeats(task.size)
        for records in self.hashes.receive(task.inbox, progress):
            repeats.add(records)
        count = task.size // self.partition_hashes + 1
        with self.hashes.partitions(count) as by_hash, self.links.outbox() as outbox:
            for records in map(repeats.among, self.hashes.receive(task.inbox, progress)):
                by_hash.add(records, spread(records[:, 0], 16, count))
            for k, size in enumerate(by_hash.sizes.tolist()):
                # One text with many copies can make a partition large, but adds few distinct hashes to it.
                owners = Owners(min(size, self.partition_hashes))
                for records in by_hash.chunks(k):
                    owners.add(records)
                for records in by_hash.chunks(k):
                    links = self.ranking.of_possible_copies(owners.links(records))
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
                is_owner = np.zeros(len(ranks), bool)
                for pairs in by_block.chunks(k):
                    owners = self._indices(pairs[:, OWNER], ranks)
                    is_copy = copies.are_copies(pairs, counts[owners], holders[owners])
                    results = np.column_stack([pairs[is_copy, RANK], origins[owners[is_copy]]])
                    outbox.add(results, self._tasks_of(results[:, 0]))
                    is_owner[owners[is_copy | copies.are_covered(pairs)]] = True
                    is_version = is_copy & copies.are_same_text(pairs, counts[owners])
                    is_version &= ~self.ranking.have_equal_orders(pairs[:, RANK], pairs[:, OWNER])
                    has_versions[owners[is_version]] = True
                for flag, is_flagged in ((_HAS_VERSIONS, has_versions), (_IS_OWNER, is_owner)):
                    flags = np.full((is_flagged.sum(), 3), flag)
                    flags[:, 0] = ranks[is_flagged]
                    outbox.add(flags, np.full(len(flags), task.number))
            return self.results.send(task.number, outbox)

    def store_results(self, task: _Task, progress: Progress) -> SearchResult:
        keys = {}
        copies_own = False
        with self._by_block(self.results, 0, task, progress) as by_block:
            for k, block in _blocks_with_rows(task, by_block, progress):
                ranks, files, rows = by_block.rows(k).T
                numbers = self.ranking.numbers(ranks)
                # Of a document's several originals, the earliest is named.
                order = np.lexsort((rows, files))
                order = order[files[order] >= 0]
                firsts = order[np.unique(numbers[order], return_index=True)[1]]
                flagged = (np.sort(numbers[files == flag]) for flag in (_HAS_VERSIONS, _IS_OWNER))
                result = BlockCopies(numbers[firsts], files[firsts], rows[firsts], *flagged)
                copies_own |= bool(np.isin(result.owners, result.numbers).any())
                keys[block.key] = digest("copies", self.key, block.key)
                if not self.ledger.load(keys[block.key]):
                    self.ledger.put(keys[block.key], {}, **result._asdict())
        return SearchResult(keys, copies_own)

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
        yield k, task.searched[k].block
        progress(0)
