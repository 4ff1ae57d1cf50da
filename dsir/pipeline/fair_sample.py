"""The passes of `dsir sample`, which draw distinct texts with equal chances and write their records.

A text's key is a random number that follows from its digest and the seed, and the sample is the texts with
the lowest keys. One pass reads the pool, and spills each record whose key is among the lowest so far. Those
that are still among the lowest at the end are then sorted by key into parts. Only keys stay in memory.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsir.features.hashing import digests
from dsir.io import schemas, spills
from dsir.io.columns import as_mask, as_strings
from dsir.io.reading import ShardWithLimits, read_blocks
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.schemas import JsonShape
from dsir.io.shards import Shard, ShardTask
from dsir.io.spills import Batches, Part, SpillFolder
from dsir.io.writer import OutputFormat, part_name
from dsir.runtime.atomic import atomic_write
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import LedgerEntry
from dsir.sampling import RowSample, is_among, uniform
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

_LIMIT = "sample"  # the name of the one limit that a task gets
_ROWS_PER_WRITE = 1024  # a compressor's output depends on how its input is cut


class _LowestKeys:
    """Keeps the rows with the `count` lowest values of the column `key`.

    Rows with equal keys are copies, of which the first by `shard` and `position` is kept.
    """

    def __init__(self, count: int) -> None:
        self.limit = 1.0  # no row with a higher key can be kept
        self._count = count
        no_numbers = np.empty(0, np.int64)
        self._kept = RowSample(key=np.empty(0), shard=no_numbers, position=no_numbers, size=no_numbers)
        self._added: list[RowSample] = []
        self._added_rows = 0

    def new_rows(self, keys: Floats) -> Integers:
        """Return the indices of those `keys` that could be kept, given that they come after all others."""
        distinct, firsts = np.unique(keys, return_index=True)
        kept = self._kept["key"]
        is_new = ~is_among(distinct, kept)
        lowest = firsts[is_new & (distinct <= self.limit)][: self._count]
        return np.sort(lowest)

    def add(self, rows: RowSample) -> None:
        self._added.append(rows)
        self._added_rows += len(rows)
        if 4 * self._added_rows >= self._count:
            self.rows()

    def rows(self) -> RowSample:
        """Return the kept rows, in the order of their keys."""
        rows = RowSample.join([self._kept, *self._added])
        order = np.lexsort([rows["position"], rows["shard"], rows["key"]])
        firsts = np.unique(rows["key"][order], return_index=True)[1]
        self._kept = rows.take(order[firsts[: self._count]])
        self._added = []
        self._added_rows = 0
        if len(self._kept) == self._count:
            self.limit = float(self._kept["key"][-1])
        return self._kept


class DrawnSample(NamedTuple):
    """What the pass over the pool found."""

    rows: RowSample  # by rising `key`: each row's `shard`, its `position` in that shard's spill, and `size`
    counts: Counter[str]  # how many rows were `read`, and how many were left out as `empty` or by `where`
    skipped: SkippedRecords


@dataclass(frozen=True)
class _ChosenRows(ShardTask):
    """The rows of the sample that are in one shard's spill."""

    positions: Integers  # rising
    shuffle_keys: Floats  # the number of a row's part, and a fraction that orders it there


@dataclass(frozen=True)
class FairSampleJob:
    """What the tasks of `dsir sample` need."""

    reader: Reader
    documents: int
    seed: int
    output: OutputFormat
    spill_folder: SpillFolder

    def draw(self, shards: Sequence[Shard], executor: Executor) -> DrawnSample:
        """Read the pool once, and return which of the spilled rows are the sample."""
        lowest = _LowestKeys(self.documents)
        limits = {_LIMIT: lowest.limit}
        tasks = [ShardWithLimits(shard, limits) for shard in shards]
        counts: Counter[str] = Counter()
        skipped = []
        for index, (metadata, arrays) in executor.map(self._draw_from, tasks, "Sampling"):
            lowest.add(RowSample(**arrays, shard=np.full(len(arrays["key"]), index)))
            limits[_LIMIT] = lowest.limit
            counts.update(metadata["counts"])
            skipped.append((index, SkippedRecords(**metadata["skipped"])))
        return DrawnSample(lowest.rows(), counts, SkippedRecords.of(in_order(skipped)))

    def part_paths(self, rows: RowSample) -> list[str]:
        """Return the relative paths of the files for these rows, of which each gets equally many."""
        count = min(math.ceil(rows["size"].sum() / self.output.part_bytes), len(rows))
        return [f"data/{part_name(number, count)}{self.output.suffix}" for number in range(count)]

    def write(
        self, shards: Sequence[Shard], rows: RowSample, paths: Sequence[AnyPath], executor: Executor
    ) -> None:
        """Write the records of the drawn `rows` to `paths`, in the order of their keys."""
        shuffle_keys = (np.arange(len(rows)) + 0.5) * len(paths) / len(rows)
        order = np.lexsort([rows["position"], rows["shard"]])
        indices, firsts = np.unique(rows["shard"][order], return_index=True)
        tasks = [
            _ChosenRows(shards[index], rows["position"][chosen], shuffle_keys[chosen])
            for index, chosen in zip(indices.tolist(), np.split(order, firsts[1:]), strict=True)
        ]
        shapes = in_order(executor.map(partial(self._sort_chosen, len(paths)), tasks, "Sorting", brief=True))
        shape: dict[str, JsonShape] = reduce(schemas.merge_shapes, shapes, {})
        schemas.warn_of_mixed(shape)
        part_bytes = int(rows["size"].sum()) // len(paths)
        spills.write_shuffled_parts(
            self.spill_folder,
            [self._spill_path("chosen", task.shard) for task in tasks],
            [Part(number, (path,), part_bytes) for number, path in enumerate(paths)],
            len(paths),
            partial(_write_part, replace(self.output, shape=shape)),
            executor,
        )

    def _draw_from(self, task: ShardWithLimits, progress: Progress) -> LedgerEntry:
        """Spill the records of a shard that may be in the sample. Return its counts, and its lowest keys."""
        path = self._spill_path("drawn", task.shard)
        ledger = self.spill_folder.ledger
        if entry := ledger.load_written(path.name, [path]):
            return entry
        lowest = _LowestKeys(self.documents)
        counts: Counter[str] = Counter()
        skipped = SkippedRecords()

        def batches() -> Iterator[pa.RecordBatch]:
            spilled = 0
            for span, blocks in read_blocks(task.shard, self.reader, progress, keep=None):
                for block in blocks:
                    skipped.note(span.file, block)
                    rows = _eligible_rows(block, counts)
                    keys = uniform(digests(block.batch)[rows, 0], "fair sample", self.seed)
                    at = np.flatnonzero(keys <= min(lowest.limit, task.limits[_LIMIT]))
                    at = at[lowest.new_rows(keys[at])]
                    if not len(at):
                        continue
                    positions = spilled + np.arange(len(at))
                    sizes = block.sizes[rows[at]]
                    lowest.add(RowSample(key=keys[at], shard=0 * at, position=positions, size=sizes))
                    spilled += len(at)
                    yield pa.record_batch({"record": self.output.column(block.records(rows[at]))})

        spills.write_spill(path, batches())
        kept = lowest.rows()
        arrays = {name: kept[name] for name in ("key", "position", "size")}
        metadata = {"counts": counts, "skipped": skipped.stored()}
        ledger.put_written(path.name, [path], metadata, **arrays)
        return metadata, arrays

    def _sort_chosen(self, parts: int, task: _ChosenRows, progress: Progress) -> dict[str, JsonShape]:
        """Copy a shard's rows of the sample to a shuffled spill. Return their shape, for Parquet."""
        shape: dict[str, JsonShape] = {}

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal shape
            first = 0
            for batch in spills.read_spills([self._spill_path("drawn", task.shard)], progress):
                chosen = slice(*np.searchsorted(task.positions, [first, first + len(batch)]))
                if chosen.start < chosen.stop:
                    records = batch["record"].take(task.positions[chosen] - first)
                    shape = schemas.merge_shapes(shape, self.output.shape_of(records))
                    yield pa.record_batch({"record": records, "shuffle_key": task.shuffle_keys[chosen]})
                first += len(batch)

        spills.write_shuffled_spill(self._spill_path("chosen", task.shard), batches(), parts)
        return shape

    def _spill_path(self, stage: str, shard: Shard) -> AnyPath:
        return self.spill_folder.folder / cache_key(stage, self.spill_folder.run, shard)


def _eligible_rows(block: RowBlock, counts: Counter[str]) -> Integers:
    """Return the rows that meet the conditions and have more than white space. Add the rest to `counts`."""
    has_text = (block.batch.sizes > 0) & ~as_mask(pc.utf8_is_space(as_strings(block.batch)))
    unmatched = 0 if block.matches is None else int((~block.matches).sum())
    counts.update(read=len(has_text), where=unmatched, empty=int((~has_text).sum()) - unmatched)
    return np.flatnonzero(has_text)


def _write_part(output: OutputFormat, part: Part, batches: Batches) -> None:
    records = pa.chunked_array([batch["record"] for batch in batches])
    with atomic_write(part.paths[0]) as file, output.writing(file) as write:
        for first in range(0, len(records), _ROWS_PER_WRITE):
            write([chunk for chunk in records.slice(first, _ROWS_PER_WRITE).chunks if len(chunk)])
