"""Reading a selection for `dsir compare`: a random sample of its text without leaks, and its counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.words import Words
from dsir.filters.copies import LEVELS, Sketches
from dsir.io.reading import JoinedRows, group_small, read_blocks
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sample_plan import ShardSample, plan_sample
from dsir.io.shards import Shard, estimated_total_bytes, plan_shards
from dsir.io.sources import Source
from dsir.pipeline import sample
from dsir.pipeline.heldout_leaks import HeldoutLeaks
from dsir.proxies.pieces import LONG_PIECE_BYTES, pieces_within
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, LedgerEntry
from dsir.sampling import Reservoir, RowSample

OVERLAP_HASHES = 1 << 16
_MIN_COMPARED = 100  # hashes, to estimate an overlap from
_COUNTS = ("documents", "bytes", "leaked_documents", "leaked_bytes")
_ROW_NUMBER_BITS = 36  # for a row's place in its item; the higher bits number the item
_POOL_MARGIN = 3  # so many times the sample is read of a large pool

Hashes = NDArray[np.uint64]


class LowestHashes:
    """The lowest distinct hashes of a set: a random sample that can be compared with another set's."""

    def __init__(self) -> None:
        self.hashes: Hashes = np.empty(0, np.uint64)

    @property
    def limit(self) -> np.uint64:
        """Every hash of the set up to this one is in the sample."""
        return self.hashes[-1] if len(self.hashes) == OVERLAP_HASHES else ~np.uint64(0)

    def add(self, hashes: Hashes) -> None:
        self.hashes = np.union1d(self.hashes, hashes[hashes <= self.limit])[:OVERLAP_HASHES]

    def share_in(self, other: "LowestHashes") -> float | None:
        """Return the share of this set that the `other` has, or None if the samples cannot tell."""
        compared = self.hashes[self.hashes <= other.limit]
        if not len(compared) or len(compared) < min(_MIN_COMPARED, len(self.hashes)):
            return None
        return float(np.isin(compared, other.hashes).mean())


@dataclass
class SelectionText:
    """What was read of a selection, or of some of its shards. Parts add up to the same in any order."""

    pieces: Reservoir  # without the leaks
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    # Of its documents' whole texts, and of their runs of words.
    hashes: dict[str, LowestHashes] = field(
        default_factory=lambda: {"documents": LowestHashes(), "text": LowestHashes()}
    )
    skipped: SkippedRecords = field(default_factory=SkippedRecords)

    def add_rows(self, rows: Batch, leaks: HeldoutLeaks, key_limit: float, item_number: int) -> None:
        """Add the next rows of an item. Each is sampled on its own, so that copies do not come together."""
        rows = rows.take(rows.sizes > 0)
        row_numbers = (item_number << _ROW_NUMBER_BITS) + self.counts["documents"] + np.arange(len(rows))
        words = Words.of(rows)
        sketches = Sketches.of(rows, words)
        is_leak = leaks.find_sketched(rows, words, sketches)
        amounts = len(rows), rows.sizes.sum(), is_leak.sum(), rows.sizes[is_leak].sum()
        for name, amount in zip(_COUNTS, amounts, strict=True):
            self.counts[name] += int(amount)
        self.hashes["documents"].add(digests(rows)[:, 0].astype(np.uint64))
        runs = sketches.hashes.view(np.uint64)
        self.hashes["text"].add(runs[runs >> np.uint64(65 - LEVELS) == 0])  # a sketch of any level has these
        limits = np.where(is_leak, 0, min(key_limit, self.pieces.limit))
        self.pieces.add(pieces_within(rows, limits, LONG_PIECE_BYTES, row_numbers)[0])

    def to_entry(self) -> LedgerEntry:
        arrays = {name: lowest.hashes for name, lowest in self.hashes.items()}
        metadata = {"counts": self.counts, "skipped": self.skipped.stored()}
        return metadata, arrays | self.pieces.rows().arrays("pieces.")

    def add_entry(self, metadata: JsonObject, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add a part that `to_entry` gave. The caller adds its skipped records, in order."""
        for name in _COUNTS:
            self.counts[name] += metadata["counts"][name]
        for name, lowest in self.hashes.items():
            lowest.add(arrays[name])
        self.pieces.add(RowSample.from_arrays("pieces.", arrays))
        self.pieces.rows()  # trims the sample, which lowers its key limit

    def overlap_with(self, other: "SelectionText") -> dict[str, float | None]:
        """Return the shares of this selection's distinct documents, and of its text, that the `other` has."""
        return {name: lowest.share_in(other.hashes[name]) for name, lowest in self.hashes.items()}


@dataclass(frozen=True)
class _ItemToRead:
    """A shard, or the sampled parts of one. The caller lowers the `limit` on keys as results come."""

    item: Shard | ShardSample
    number: int
    limit: Sequence[float]

    @property
    def size(self) -> int:
        return self.item.size

    @property
    def name(self) -> str:
        return self.item.name


@dataclass(frozen=True)
class SelectionReader:
    """Reads selections, and keeps a sample of `max_bytes` of each."""

    leaks: HeldoutLeaks
    max_bytes: int
    ledger: Ledger
    executor: Executor

    def read_whole(self, selection: Source) -> SelectionText:
        return self._read(selection, plan_shards(selection.files), "selection")

    def read_pool(self, pool: Source) -> SelectionText:
        """Read a small pool whole, and random parts of a large one."""
        shards = plan_shards(pool.files)
        wanted = max(_POOL_MARGIN * self.max_bytes, sample.SAMPLE_BYTES)
        if estimated_total_bytes(pool.files) <= max(sample.WHOLE_BYTES, wanted):
            return self._read(pool, shards, "pool")
        return self._read(pool, plan_sample(shards, wanted, from_heads=False), "pool")

    def _read(self, source: Source, items: Sequence[Shard | ShardSample], role: str) -> SelectionText:
        total = SelectionText(Reservoir(self.max_bytes))
        limit = [1.0]
        # An item keeps only the pieces within the limit, so its entry depends on all the source's files.
        key = cache_key("selection text", source, self.leaks, self.max_bytes, OVERLAP_HASHES)
        task = partial(_read_item, source.reader, self.leaks, self.max_bytes, self.ledger, key)
        skipped_by_item = []
        to_read = [_ItemToRead(item, number, limit) for number, item in enumerate(items)]
        for index, (metadata, arrays) in self.executor.map(task, to_read, f"Reading the {role}"):
            total.add_entry(metadata, arrays)
            limit[0] = float(total.pieces.limit)
            skipped = SkippedRecords(**metadata["skipped"])
            has_line_numbers = isinstance(items[index], Shard)
            skipped_by_item.append((index, skipped if has_line_numbers else SkippedRecords(skipped.count)))
        total.skipped = SkippedRecords.of(in_order(skipped_by_item))
        if not total.counts["bytes"]:
            raise source.empty_error(role, total.skipped)
        total.skipped.warn(f"the {role} {source.name}")
        total.skipped.lines.clear()  # a file may be in several selections
        return total


def _read_item(
    reader: Reader,
    leaks: HeldoutLeaks,
    max_bytes: int,
    ledger: Ledger,
    source_key: str,
    to_read: _ItemToRead,
    progress: Progress,
) -> LedgerEntry:
    key = cache_key(source_key, to_read.item)
    if entry := ledger.load(key):
        return entry[0], dict(entry[1])
    text = SelectionText(Reservoir(max_bytes))
    spans = read_blocks(to_read.item, reader, progress)
    blocks = ((span.file, block) for span, of_span in spans for block in of_span)
    for group in group_small(blocks, lambda pair: int(pair[1].sizes.sum())):
        for file, block in group:
            text.skipped.note(file, block)
        text.add_rows(
            JoinedRows.of([block for _, block in group]).batch, leaks, to_read.limit[0], to_read.number
        )
    metadata, arrays = text.to_entry()
    ledger.put(key, metadata, **arrays)
    return metadata, arrays
