"""The sketches of a selection's documents, against which --update checks the new ones.

A run that can be updated keeps them in the ledger. If they are not there, they are made from its parts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.copies import Ranking, Sketches
from dsir.io.files import File
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.shards import Shard, ShardTask, Span, group_by_size
from dsir.pipeline import sketch_blocks
from dsir.pipeline.candidates import NOT_SELECTED, Draw
from dsir.pipeline.cutoffs import Cutoff
from dsir.pipeline.scored import ScoredPool, Segment
from dsir.pipeline.sketch_blocks import SketchBlock, remove_entries, store_block
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order, run_on_idle_workers
from dsir.runtime.ledger import Ledger, digest
from dsir.sampling import RowSample
from dsir.simd.jit import Bytes, Integers
from dsir.stores.url import AnyPath

_BITS_PER_HASH = 32  # in the filter of the new hashes, so that one in 32 of the others passes by chance
_MAX_FILTER_BITS = 1 << 29
_UNUSED_HASH_BITS = 24


class StoredBlock(NamedTuple):
    """A ledger entry with the sketches and the origins of some selected documents."""

    key: str
    documents: int
    sources: list[str]  # the paths that its origins' files are indices into

    @property
    def size(self) -> int:
        return self.documents

    @property
    def name(self) -> str:
        return f"the selected rows of {self.sources[0]}"


@dataclass(frozen=True)
class EarlierSketches:
    """All blocks of the selection that an update adds to."""

    ledger: Ledger
    identity: str
    blocks: list[StoredBlock]
    first_file: int  # the number of new files, after which `sources` are numbered

    @property
    def documents(self) -> int:
        return sum(block.documents for block in self.blocks)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for block in self.blocks for source in block.sources))

    def blocks_like(
        self, new_blocks: Sequence[SketchBlock], ranking: Ranking, key: str, executor: Executor
    ) -> list[SketchBlock]:
        """Return blocks for the search for copies, with only those hashes that `new_blocks` may have too."""
        if not new_blocks:
            return []
        files = {source: self.first_file + k for k, source in enumerate(self.sources)}
        firsts = accumulate((block.documents for block in self.blocks), initial=ranking.first_earlier or 0)
        task = _NarrowingTask(
            ledger=replace(self.ledger, durable=False),
            key=key,
            ranking=ranking,
            new_hashes=_HashFilter.of(new_blocks, self.ledger),
            files=files,
            firsts={block.key: first for block, first in zip(self.blocks, firsts, strict=False)},
        )
        found = in_order(executor.map(task.run, self.blocks, "Reading sketches", brief=True, unit="row"))
        return [block for block in found if block]


def load_blocks(ledger: Ledger, key: str, executor: Executor) -> list[StoredBlock] | None:
    """Return the blocks that `save_blocks` listed under `key`, if the ledger still has them all."""
    entry = ledger.get(key)
    if entry is None:
        return None
    blocks = [StoredBlock(*block) for block in entry[0]["blocks"]]
    results = executor.map(partial(_is_stored, ledger), blocks, "Reading sketches", brief=True, unit="row")
    return blocks if all(in_order(results)) else None


def save_blocks(ledger: Ledger, key: str, blocks: Sequence[StoredBlock]) -> None:
    """List all blocks of a selection under `key`."""
    ledger.put(key, {"blocks": blocks})


def sketch_parts(
    parts: Sequence[tuple[AnyPath, AnyPath]], reader: Reader, ledger: Ledger, key: str, executor: Executor
) -> list[StoredBlock]:
    """Store the sketches of a selection's parts, given each one's data file and index file."""
    items = [_Part(Shard((Span(File.at(str(data))),)), index) for data, index in parts]
    task = partial(_sketch_part, reader, replace(ledger, durable=False), key)
    return [
        block for blocks in in_order(executor.map(task, items, "Reading the selection")) for block in blocks
    ]


def keep_selected(
    pool: ScoredPool,
    candidates: Mapping[str, Sequence[SketchBlock]],
    ranking: Ranking,
    draw: Draw,
    cutoffs: Sequence[Cutoff],
    sources: Sequence[str],
    ledger: Ledger,
    executor: Executor,
) -> list[StoredBlock] | None:
    """Store the sketches of the selected documents, from the blocks of each segment's `candidates`.

    Returns None if the ledger no longer has those blocks.
    """
    items = [
        _SegmentBlocks(segment, candidates[segment.ledger_key], {k: sources[k] for k in shard.files})
        for shard in pool.shards
        for segment in shard.segments
        if candidates.get(segment.ledger_key)
    ]
    task = partial(_keep_of_segment, ranking, draw, cutoffs, replace(ledger, durable=False))
    results = in_order(executor.map(task, items, "Keeping sketches", brief=True, unit="row"))
    remove_entries([block.key for item in items for block in item.blocks], ledger, executor)
    return None if None in results else [block for blocks in results for block in blocks or ()]


def _is_stored(ledger: Ledger, block: StoredBlock, _: Progress) -> bool:
    return ledger.has_all(block.key)


def _store(
    ledger: Ledger, key: str, sketches: Sketches, files: Integers, rows: Integers, sources: Mapping[int, str]
) -> StoredBlock:
    used, files = np.unique(files, return_inverse=True)
    ledger.put(key, {}, files=files.astype(np.int32), rows=rows, **sketches.arrays())
    return StoredBlock(key, len(rows), [sources[k] for k in used.tolist()])


class _SegmentBlocks(NamedTuple):
    segment: Segment
    blocks: Sequence[SketchBlock]
    sources: dict[int, str]  # by the index of a file in the pool

    @property
    def size(self) -> int:
        return self.segment.documents

    @property
    def name(self) -> str:
        return f"the candidates of {min(self.sources.values())}"


def _keep_of_segment(
    ranking: Ranking, draw: Draw, cutoffs: Sequence[Cutoff], ledger: Ledger, item: _SegmentBlocks, _: Progress
) -> list[StoredBlock] | None:
    is_selected = draw.selected_by(item.segment.scores(), cutoffs) != NOT_SELECTED
    stored = []
    for block in item.blocks:
        entry = ledger.get(block.key, "hashes", "counts", "ranks", "origins")
        if entry is None:
            return None
        hashes, counts, ranks, origins = entry[1]
        is_kept = is_selected[ranking.numbers(ranks) - item.segment.first]
        if is_kept.any():
            sketches = Sketches(hashes, ranking.levels(ranks), counts).take(is_kept)
            key = cache_key("selected", block.key, is_kept)
            stored.append(
                _store(ledger, key, sketches, origins[is_kept, 0], origins[is_kept, 1], item.sources)
            )
    return stored


@dataclass(frozen=True)
class _Part(ShardTask):
    index: AnyPath


def _sketch_part(
    reader: Reader, ledger: Ledger, key: str, part: _Part, progress: Progress
) -> list[StoredBlock]:
    with part.index.open("rb") as file:
        index = pq.read_table(file, columns=["source", "row"])
    encoded = index["source"].combine_chunks().dictionary_encode()
    sources = dict(enumerate(encoded.dictionary.to_pylist()))
    files = encoded.indices.to_numpy()
    rows = index["row"].to_numpy()
    batches = (block.batch for _, blocks in read_blocks(part.shard, reader, progress) for block in blocks)
    all_sketches = run_on_idle_workers(partial(_sketch, batch) for batch in batches if len(batch))
    stored = []
    first = 0
    for group in group_by_size(
        all_sketches, lambda sketches: len(sketches.hashes), sketch_blocks.BLOCK_HASHES
    ):
        sketches = Sketches.join(group)
        at = slice(first, first + len(sketches.levels))
        stored.append(
            _store(ledger, digest(key, part.index.name, first), sketches, files[at], rows[at], sources)
        )
        first = at.stop
    return stored


def _sketch(texts: Batch) -> Sketches:
    return Sketches.of(texts, Words.of(texts))


class _HashFilter(NamedTuple):
    """A set of hashes, which also holds a few others by chance."""

    bits: Bytes

    @classmethod
    def of(cls, blocks: Sequence[SketchBlock], ledger: Ledger) -> "_HashFilter":
        count = sum(block.hashes for block in blocks)
        if count > _MAX_FILTER_BITS // 2:  # nearly every hash would pass
            return cls(np.full(1, 0xFF, np.uint8))
        hash_filter = cls(
            np.zeros(min(1 << (_BITS_PER_HASH * count).bit_length(), _MAX_FILTER_BITS) // 8, np.uint8)
        )
        for block in blocks:
            np.bitwise_or.at(
                hash_filter.bits, *hash_filter._bytes_and_masks(ledger.arrays(block.key, "hashes")[0])
            )
        return hash_filter

    def holds(self, hashes: Integers) -> NDArray[np.bool_]:
        at, masks = self._bytes_and_masks(hashes)
        is_held: NDArray[np.bool_] = self.bits[at] & masks != 0
        return is_held

    def _bytes_and_masks(self, hashes: Integers) -> tuple[Integers, Bytes]:
        slots = hashes >> _UNUSED_HASH_BITS
        return (slots >> 3) & (len(self.bits) - 1), np.uint8(1) << (slots.astype(np.uint8) & np.uint8(7))


@dataclass(frozen=True, kw_only=True)
class _NarrowingTask:
    ledger: Ledger
    key: str
    ranking: Ranking
    new_hashes: _HashFilter
    files: Mapping[str, int]  # each source's number
    firsts: Mapping[str, int]  # by a block's key, the number of its first document

    def run(self, block: StoredBlock, _: Progress) -> SketchBlock | None:
        names = ("files", "rows", *Sketches._fields)
        arrays = dict(zip(names, self.ledger.arrays(block.key, *names), strict=True))
        sketches = Sketches.from_arrays(arrays)
        is_searched = self.new_hashes.holds(sketches.hashes)
        if not is_searched.any():
            return None
        documents = RowSample(
            number=self.firsts[block.key] + np.arange(block.documents),
            order=np.zeros(block.documents, np.uint64),
            file=np.array([self.files[source] for source in block.sources])[arrays["files"]],
            row=arrays["rows"],
        )
        return store_block(
            self.ledger, digest(self.key, block.key), self.ranking, sketches, documents, is_searched
        )
