"""What the search for copies keeps in the ledger for each block of documents: sketches, and findings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.filters.copies import Ranking, Sketches
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.sampling import RowSample
from dsir.simd.jit import Integers

BLOCK_HASHES = 1 << 18
_BLOCK_DOCUMENTS = 1 << 16


class SketchBlock(NamedTuple):
    """The sketches of consecutive documents, in the ledger."""

    key: str
    first: int  # the number of its first document
    hashes: int


class BlockCopies(NamedTuple):
    """What was found among the documents of one block. Each array of numbers is sorted."""

    numbers: Integers  # of the copies
    # For each copy, the origin of the better document that has most in common with it.
    original_files: Integers
    original_rows: Integers
    with_versions: Integers  # the numbers of the documents that have a near-copy with another order
    owners: Integers  # the numbers of the documents that own some of a copy's text

    @classmethod
    def load(cls, ledger: Ledger, key: str | None) -> "BlockCopies":
        """Read the entry `key`. Without one, nothing was found."""
        if key is None:
            return cls(*np.empty((len(cls._fields), 0), np.int64))
        return cls(*ledger.arrays(key, *cls._fields))


class SketchWriter:
    """Stores one task's sketches, under keys that follow from `key`."""

    def __init__(self, ledger: Ledger, key: str, ranking: Ranking) -> None:
        self._ledger = replace(ledger, durable=False)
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
        key = digest(self._key, len(self._blocks))
        self._blocks.append(store_block(self._ledger, key, self._ranking, sketches, documents))
        self._waiting = []


def store_block(
    ledger: Ledger,
    key: str,
    ranking: Ranking,
    sketches: Sketches,
    documents: RowSample,
    is_searched: NDArray[np.bool_] | None = None,
) -> SketchBlock:
    """Store a block, given the columns that `SketchWriter.add` takes.

    `is_searched` may leave out hashes that no other block has, which changes no result.
    """
    hashes = sketches.hashes
    sizes = sketches.counts[:, 0]
    if is_searched is not None:
        hashes = hashes[is_searched]
        sizes = np.add.reduceat(is_searched, np.cumsum(sizes) - sizes, dtype=np.int64)
    numbers = documents["number"]
    ledger.put(
        key,
        {},
        hashes=hashes,
        sizes=sizes.astype(np.int32),
        counts=sketches.counts.astype(np.int32),
        ranks=ranking.ranks(documents["order"], numbers, sketches.levels),
        origins=np.column_stack([documents["file"], documents["row"]]).astype(np.int64),
    )
    return SketchBlock(key, int(numbers[0]), len(hashes))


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
