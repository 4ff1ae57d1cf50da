"""Putting the chosen rows into parts, each with its index: in input order, or shuffled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

import numpy as np
import pyarrow as pa

from dsir.corpus import shapes
from dsir.corpus.shapes import Shape
from dsir.corpus.writer import Output
from dsir.jobs.passes import shuffling
from dsir.jobs.passes.copying import INDEX, Copying, Fetcher
from dsir.jobs.passes.layout import Stretch
from dsir.jobs.passes.shuffling import Batches, Part, Spills
from dsir.jobs.passes.tables import row_table
from dsir.reporting.evidence import Evidence
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.files import atomic
from dsir.runtime.ledger import digest
from dsir.selection.noise import uniform
from dsir.stores.url import Place


@dataclass(frozen=True)
class Writing:
    copying: Copying
    spills: Spills
    sources: Sequence[str]  # the paths of the pool's files
    shuffled_parts: int  # or 0

    def key(self, stretch: Stretch) -> str:
        segments = [segment.key for shard in stretch.shards for segment in shard.segments]
        names = [path.name for part in stretch.parts for path in part.paths]
        return digest("written", self.spills.run, self.copying.rates, self.shuffled_parts, segments, names)

    def spills_of(self, stretch: Stretch) -> list[Place]:
        return [self.spills.folder / self.key(Stretch((shard,))) for shard in stretch.shards]


@dataclass(frozen=True)
class _Trip:
    """One task's stretches. Each begins in the shard in which the last one ended."""

    stretches: list[Stretch]

    @property
    def size(self) -> int:
        return sum(stretch.size for stretch in self.stretches)

    @property
    def name(self) -> str:
        return self.stretches[0].name


def write_parts(writing: Writing, stretches: Sequence[Stretch], executor: Executor) -> Evidence:
    trips: list[_Trip] = []
    for stretch in stretches:
        for step in [stretch] if stretch.direct else [Stretch((shard,)) for shard in stretch.shards]:
            if not trips or trips[-1].stretches[-1].shards[-1].shard is not step.shards[0].shard:
                trips.append(_Trip([]))
            trips[-1].stretches.append(step)
    staged = [stretch for stretch in stretches if not stretch.direct]
    total, each = Evidence(writing.copying.rates[2]), []
    for index, (found, shape) in executor.map(partial(_travel, writing), trips, "Writing"):
        total.add(found)
        each.append((index, shape))
    output = replace(writing.copying.output, shape=reduce(shapes.merged, in_order(each), {}))
    shapes.warn_of_mixed(output.shape)
    if writing.shuffled_parts:
        write = partial(_write_part, output, writing.sources)
        shuffling.deal(
            writing.spills,
            writing.spills_of(staged[0]),
            staged[0].parts,
            writing.shuffled_parts,
            write,
            executor,
        )
    else:
        in_order(executor.map(partial(_join, writing, output), staged, "Joining", brief=True))
    return total


def _travel(writing: Writing, trip: _Trip, tick: Tick) -> tuple[Evidence, dict[str, Shape]]:
    with Fetcher(writing.copying, tick) as fetcher:
        total, shape = _copy(writing, trip.stretches[0], fetcher)
        for found, its_shape in (_copy(writing, stretch, fetcher) for stretch in trip.stretches[1:]):
            total.add(found)
            shape = shapes.merged(shape, its_shape)
    return total, shape


def _copy(writing: Writing, stretch: Stretch, fetcher: Fetcher) -> tuple[Evidence, dict[str, Shape]]:
    """Into the stretch's parts, or into its one shard's spill."""
    copying, ledger, key = writing.copying, writing.spills.ledger, writing.key(stretch)
    paths = _paths(stretch) if stretch.direct else writing.spills_of(stretch)
    if entry := ledger.load_written(key, paths):
        return Evidence.from_arrays(entry[1]), entry[0]["shape"]
    found = Evidence(copying.rates[2])
    shape: dict[str, Shape] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal shape
        for batch in (its for shard in stretch.shards for its in fetcher.chosen_rows(shard, found)):
            shape = shapes.merged(shape, copying.output.shape_of(batch["record"]))
            if parts := writing.shuffled_parts:
                places = parts * uniform(batch["number"].to_numpy(), "shuffle", copying.draw.seed)
                batch = batch.append_column("place", pa.array(np.minimum(places, np.nextafter(parts, 0))))
            yield batch

    if stretch.direct:
        _write_in_order(copying.output, writing.sources, stretch, batches())
    elif writing.shuffled_parts:
        shuffling.spill_shuffled(paths[0], batches(), writing.shuffled_parts)
    else:
        shuffling.spill(paths[0], batches())
    ledger.put_written(key, paths, {"shape": shape}, **found.arrays())
    return found, shape


def _join(writing: Writing, output: Output, stretch: Stretch, tick: Tick) -> None:
    ledger, key = writing.spills.ledger, digest("joined", writing.key(stretch))
    if not ledger.load_written(key, _paths(stretch)):
        _write_in_order(output, writing.sources, stretch, shuffling.spilled(writing.spills_of(stretch), tick))
        ledger.put_written(key, _paths(stretch), {})


def _paths(stretch: Stretch) -> list[Place]:
    return [path for part in stretch.parts for path in part.paths]


def _write_in_order(output: Output, sources: Sequence[str], stretch: Stretch, batches: Batches) -> None:
    for number, pieces in groupby(_cut(stretch, batches), lambda piece: piece[0]):
        _write_part(output, sources, stretch.parts[number], (batch for _, batch in pieces))


def _cut(stretch: Stretch, batches: Batches) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Into parts of equal bytes, as far as that leaves none of them empty."""
    count, documents, size, last = len(stretch.parts), 0, 0, -1
    for batch in batches:
        sizes, rows = batch["size"].to_numpy(), np.arange(batch.num_rows)
        even = np.minimum((size + np.cumsum(sizes) - sizes / 2) * count // stretch.bytes, count - 1)
        stepwise = np.minimum.accumulate(np.minimum(even - rows, last + 1)) + rows
        parts = np.maximum(stepwise, count - stretch.documents + documents + rows).astype(np.int64)
        documents, size, last = documents + len(rows), size + int(sizes.sum()), int(parts[-1])
        for number, first, length in zip(*np.unique(parts, True, return_counts=True), strict=True):
            yield int(number), batch.slice(first, length)


def _write_part(output: Output, sources: Sequence[str], part: Part, batches: Batches) -> None:
    data, index = part.paths
    with row_table(index, sources) as add, atomic(data) as file, output.writing(file) as write:
        for batch in filter(len, batches):
            write(batch["record"])
            # Copies, since a column of a spill would keep all of its batch in memory.
            columns = {name: np.array(batch[name]) for name in ("row", *INDEX) if name in batch.schema.names}
            add(batch["file"].to_numpy(), columns.pop("row"), columns)
