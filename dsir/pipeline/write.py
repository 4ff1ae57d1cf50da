"""Writing the selected rows into parts, each with its index, in input order or shuffled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

import numpy as np
import pyarrow as pa

from dsir.io import schemas, spills, stream
from dsir.io.schemas import JsonShape
from dsir.io.spills import Batches, Part, SpillFolder
from dsir.io.writer import OutputFormat, row_table
from dsir.logs import Log, recording_warnings
from dsir.pipeline.fetch import INDEX_COLUMNS, FetchJob, RowFetcher, selected_rows
from dsir.pipeline.layout import PartGroup
from dsir.reporting.samples import ReportSamples
from dsir.runtime.atomic import atomic_write, release_cache
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import digest
from dsir.sampling import uniform
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

log = Log(__name__)


@dataclass(frozen=True)
class _GroupsToFetch:
    """One task's groups. Each begins in the shard in which the last one ended, so the file is opened once."""

    groups: list[PartGroup]

    @property
    def size(self) -> int:
        return sum(group.size for group in self.groups)

    @property
    def name(self) -> str:
        return self.groups[0].name


@dataclass(frozen=True)
class PartWriter:
    """Writes a selection's parts."""

    job: FetchJob
    spill_folder: SpillFolder
    sources: Sequence[str]  # the paths of the pool's files
    shuffled_parts: int  # the number of parts under --shuffle, or 0

    def write(self, groups: Sequence[PartGroup], executor: Executor) -> ReportSamples:
        """Write the groups' parts. Returns the samples for the report."""
        samples = ReportSamples()
        shapes = []
        for index, (task_samples, shape) in executor.map(self._fetch_groups, _plan_tasks(groups), "Writing"):
            samples.add(task_samples)
            shapes.append((index, shape))
        output = replace(
            self.job.output, shape=reduce(schemas.merge_shapes, in_order(shapes), self.job.output.shape)
        )
        log.repeat(sorted(samples.warnings))
        schemas.warn_of_mixed(output.shape)
        spilled = [group for group in groups if not group.direct]
        if self.shuffled_parts:
            (group,) = spilled
            write_part = partial(self._write_part, output)
            paths = self._spill_paths(group)
            spills.write_shuffled_parts(
                self.spill_folder, paths, group.parts, self.shuffled_parts, write_part, executor
            )
        else:
            in_order(executor.map(partial(self._join_spills, output), spilled, "Joining", brief=True))
        return samples

    def _fetch_groups(
        self, task: _GroupsToFetch, progress: Progress
    ) -> tuple[ReportSamples, dict[str, JsonShape]]:
        """Returns the report's samples, and the shape of the rows, from which JSON gets a Parquet schema."""
        with RowFetcher(self.job.reader, self.job.chunk, self.job.spool, progress) as fetcher:
            samples, shape = self._fetch_group(task.groups[0], fetcher)
            for group in task.groups[1:]:
                group_samples, group_shape = self._fetch_group(group, fetcher)
                samples.add(group_samples)
                shape = schemas.merge_shapes(shape, group_shape)
        return samples, shape

    def _fetch_group(
        self, group: PartGroup, fetcher: RowFetcher
    ) -> tuple[ReportSamples, dict[str, JsonShape]]:
        """Copy a group's selected rows into its parts, or into the spill file of its one shard."""
        ledger = self.spill_folder.ledger
        key = self._key(group)
        paths = group.paths if group.direct else self._spill_paths(group)
        if entry := ledger.load_written(key, paths):
            return ReportSamples.from_arrays(entry[1]), entry[0]["shape"]
        samples = ReportSamples()
        shape: dict[str, JsonShape] = {}

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal shape
            for shard in group.shards:
                for batch in selected_rows(self.job, fetcher, shard, samples):
                    shape = schemas.merge_shapes(shape, self.job.output.shape_of(batch["record"]))
                    yield batch

        with recording_warnings(silent=True) as warnings:
            if group.direct:
                self._write_in_order(self.job.output, group, batches())
            elif self.shuffled_parts:
                spills.write_shuffled_spill(
                    paths[0], map(self._with_shuffle_keys, batches()), self.shuffled_parts
                )
            else:
                spills.write_spill(paths[0], batches())
        samples.warnings.update(warnings)
        ledger.put_written(key, paths, {"shape": shape}, **samples.arrays())
        self.job.spool.remove([segment.ledger_key for shard in group.shards for segment in shard.segments])
        return samples, shape

    def _with_shuffle_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = self.shuffled_parts * uniform(batch["number"].to_numpy(), "shuffle", self.job.draw.seed)
        return batch.append_column(
            "shuffle_key", pa.array(np.minimum(keys, np.nextafter(self.shuffled_parts, 0)))
        )

    def _join_spills(self, output: OutputFormat, group: PartGroup, progress: Progress) -> None:
        ledger = self.spill_folder.ledger
        key = digest("joined", self._key(group))
        if not ledger.load_written(key, group.paths):
            self._write_in_order(output, group, spills.read_spills(self._spill_paths(group), progress))
            ledger.put_written(key, group.paths, {})

    def _write_in_order(self, output: OutputFormat, group: PartGroup, batches: Batches) -> None:
        for index, pieces in groupby(split_evenly(group, batches), lambda piece: piece[0]):
            self._write_part(output, group.parts[index], (batch for _, batch in pieces))

    def _write_part(self, output: OutputFormat, part: Part, batches: Batches) -> None:
        data_path, index_path = part.paths
        with (
            row_table(index_path, self.sources) as add_to_index,
            atomic_write(data_path) as file,
            output.writing(file, part.rows if self.shuffled_parts else None) as write,
        ):
            for pieces in _regrouped(batches):
                write([piece["record"] for piece in pieces])
                # The columns are copied, since a view of a spill's column would keep its whole batch in
                # memory.
                names = [name for name in ("file", "row", *INDEX_COLUMNS) if name in pieces[0].schema.names]
                columns = {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
                add_to_index(columns.pop("file"), columns.pop("row"), columns)
        release_cache(data_path)

    def _key(self, group: PartGroup) -> str:
        """Return a group's ledger key. The run's digest stands for all its settings."""
        segments = [segment.ledger_key for shard in group.shards for segment in shard.segments]
        names = [path.name for path in group.paths]
        return digest(
            "fetched", self.spill_folder.run, self.job.sampling.rates, self.shuffled_parts, segments, names
        )

    def _spill_paths(self, group: PartGroup) -> list[AnyPath]:
        return [self.spill_folder.folder / self._key(PartGroup((shard,))) for shard in group.shards]


def _regrouped(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    """Yield the rows in groups that depend on their sizes alone.

    A compressor's output depends on how its input is cut, and that on whether the rows come from the spool.
    """

    def pieces() -> Iterator[tuple[int, pa.RecordBatch]]:
        bytes_before = 0
        for batch in filter(len, batches):
            ends = bytes_before + np.cumsum(batch["size"].to_numpy())
            bytes_before = int(ends[-1])
            yield from _cut_by(batch, ends // stream.BLOCK_BYTES)

    for _, group in groupby(pieces(), lambda piece: piece[0]):
        yield [batch for _, batch in group]


def _cut_by(batch: pa.RecordBatch, labels: Integers) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each of the rising `labels` with the rows that have it."""
    for label, first, length in zip(*np.unique(labels, return_index=True, return_counts=True), strict=True):
        yield int(label), batch.slice(first, length)


def _plan_tasks(groups: Sequence[PartGroup]) -> list[_GroupsToFetch]:
    """Give each direct group, and each shard of the other groups, to a task. No two tasks share a shard."""
    tasks: list[_GroupsToFetch] = []
    last_shard = None
    for group in groups:
        for unit in [group] if group.direct else [PartGroup((shard,)) for shard in group.shards]:
            if unit.shards[0].shard is not last_shard:
                tasks.append(_GroupsToFetch([]))
            tasks[-1].groups.append(unit)
            last_shard = unit.shards[-1].shard
    return tasks


def split_evenly(group: PartGroup, batches: Batches) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield a group's rows with the index of their part. Parts get equal bytes, but none is empty."""
    count = len(group.parts)
    documents_before = bytes_before = 0
    last_part = -1
    for batch in batches:
        sizes = batch["size"].to_numpy()
        rows = np.arange(batch.num_rows)
        by_bytes = np.minimum((bytes_before + np.cumsum(sizes) - sizes / 2) * count // group.bytes, count - 1)
        # No part is skipped after a huge row, and enough rows are left for the last parts.
        without_gaps = np.minimum.accumulate(np.minimum(by_bytes - rows, last_part + 1)) + rows
        parts = np.maximum(without_gaps, count - group.documents + documents_before + rows).astype(np.int64)
        documents_before += len(rows)
        bytes_before += int(sizes.sum())
        last_part = int(parts[-1])
        yield from _cut_by(batch, parts)
