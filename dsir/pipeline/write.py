"""Putting the chosen rows into parts, each with its index: in input order, or shuffled.

How the output is to be stored, and which rows of a selection share a part.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.io import schemas, shards, spills
from dsir.io.files import TABLES, File
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.schemas import Shape, common_schema
from dsir.io.shards import Shard
from dsir.io.sources import Source, in_use
from dsir.io.spills import Batches, Part, SpillFolder
from dsir.io.tables import TableRecords
from dsir.io.writer import COMPRESSIONS, FORMATS, OutputFormat, part_name, row_table
from dsir.options import one_of
from dsir.pipeline.fetch import INDEX, Copying, Fetcher
from dsir.pipeline.score import ScoredPool, ScoredShard
from dsir.pipeline.threshold import Choice
from dsir.reporting.samples import ReportSamples
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, digest
from dsir.sampling import uniform
from dsir.stores.url import AnyPath

# What one worker may do alone, or do again after a crash: of the pool, and in bytes.
_LITTLE_SHARE, _LITTLE_BYTES = 1 / 64, 8 << 30
_FEWEST_SHUFFLED = 32  # rows for each part on average, so that chance leaves none empty


@dataclass(frozen=True)
class Stretch:
    """Consecutive shards or segments of one, and the parts that their chosen rows fill."""

    shards: tuple[ScoredShard, ...]
    parts: tuple[Part, ...] = ()
    documents: int = 0
    bytes: int = 0
    direct: bool = False  # or else through a spill for each shard, which lets all the workers read

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def name(self) -> str:
        first, *others = self.shards
        return first.name + (
            f" or the {len(others):,} shards after it" if others and first.share == 1 else ""
        )


def check_output(format: str | None, compress: str | None) -> None:
    if format is not None:
        one_of("--format", format, FORMATS)
    if compress is not None:
        one_of("--compress", compress, COMPRESSIONS)


def output_of(pool: Source, format: str | None, compress: str | None) -> tuple[OutputFormat, JsonObject]:
    """Also as a run's settings."""
    output = OutputFormat.for_pool(pool.files, format, compress, pool.reader.fields[0])
    return output, {"compress": output.compression} | in_use(
        format=output.format != "jsonl" and output.format
    )


def with_schema(
    output: OutputFormat, files: Sequence[File], reader: Reader, chunked: bool, executor: Executor
) -> OutputFormat:
    """Tables that become Parquet keep their columns' types."""
    if output.format != "parquet" or not all(file.format in TABLES for file in files):
        return output
    plan = shards.plan_shards(files, split=False)
    found = in_order(executor.map(partial(_schemas, reader, chunked), plan, "Reading schemas", brief=True))
    if not (schemas := [schema for each in found for schema in each]):
        return output
    schema, mixed = common_schema(schemas)
    return replace(output, schema=schema, mixed=mixed)


def _schemas(reader: Reader, chunked: bool, shard: Shard, progress: Progress) -> list[pa.Schema]:
    schemas: list[pa.Schema] = []
    none = np.empty(0, np.int64)
    for _, blocks in read_blocks(shard, reader, progress, None):
        records = next((rows.records(none) for rows in blocks if len(rows.batch)), None)
        if isinstance(records, TableRecords):
            table = records.with_pieces(none, Batch.of([]), none, none) if chunked else records
            schema = table.to_write().schema
            schemas += [] if schema in schemas else [schema]
    return schemas


def stretches_of(
    pool: ScoredPool, choice: Choice, output: OutputFormat, shuffle: bool, out: AnyPath, workers: int
) -> list[Stretch]:
    """The parts depend on the rows alone. Under `shuffle` there is one stretch."""
    little = _little(whole := sum(shard.size for shard in pool.shards))
    brief = _brief(whole, output, workers)
    pieces = [piece for shard in pool.shards for piece in _pieces(shard, little)]
    amounts = np.array([choice.given_by(piece) for piece in pieces])
    bounds, held, left = [0], 0, amounts[:, 1].sum()
    for k, size in enumerate(amounts[:, 1].tolist()):
        held, left = held + size, left - size
        if not shuffle and held >= 0.75 * spills.PART_BYTES and left >= 0.5 * spills.PART_BYTES:
            bounds.append(k + 1)
            held = 0
    sums = np.add.reduceat(amounts, bounds).tolist()
    counts = [
        min(max(round(size / spills.PART_BYTES), 1), documents // (_FEWEST_SHUFFLED if shuffle else 1) or 1)
        * bool(documents)
        for documents, size in sums
    ]
    names, first, stretches = partial(part_name, parts=sum(counts)), 0, []
    for start, stop, (documents, size), count in zip(bounds, [*bounds[1:], None], sums, counts, strict=True):
        parts = tuple(
            Part(
                k,
                (out / "data" / f"{names(k)}{output.suffix}", out / "index" / f"{names(k)}.parquet"),
                size // count,
            )
            for k in range(first, first + count)
        )
        first += count
        stretch = Stretch(tuple(pieces[start:stop]), parts, documents, size)
        uncut = all(piece.share == 1 for piece in stretch.shards)
        quick = stretch.shards[0].shard is stretch.shards[-1].shard or (uncut and stretch.size <= brief)
        direct = quick and not (shuffle or output.infers)
        stretches.append(replace(stretch, direct=direct))
    return stretches


def _pieces(shard: ScoredShard, little: float) -> list[ScoredShard]:
    """A file that is much of the pool is written by segments, so that a crash does not cost all of it."""
    first, *others = shard.shard.spans
    return [shard] if others or first.file.divisible or shard.size <= little else shard.by_segment()


def waits_on_disk(selected_bytes: float, stored_bytes: int, output: OutputFormat, workers: int) -> bool:
    """Whether the rows of a selection that is spread evenly over its pool may go through spills."""
    return selected_bytes / spills.PART_BYTES < stored_bytes / _brief(stored_bytes, output, workers)


def _little(pool_bytes: int) -> float:
    return min(_LITTLE_SHARE * pool_bytes, _LITTLE_BYTES)


def _brief(pool_bytes: int, output: OutputFormat, workers: int) -> float:
    """How much one worker may read for a part. Only JSON Lines is sure to have the same bytes by a spill."""
    return max(_little(pool_bytes), min(pool_bytes / workers, _LITTLE_BYTES) * (output.format == "jsonl"))


@dataclass(frozen=True)
class Writing:
    copying: Copying
    spills: SpillFolder
    sources: Sequence[str]  # the paths of the pool's files
    shuffled_parts: int  # or 0

    def key(self, stretch: Stretch) -> str:
        segments = [segment.key for shard in stretch.shards for segment in shard.segments]
        names = [path.name for part in stretch.parts for path in part.paths]
        return digest("written", self.spills.run, self.copying.rates, self.shuffled_parts, segments, names)

    def spills_of(self, stretch: Stretch) -> list[AnyPath]:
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


def write_parts(writing: Writing, stretches: Sequence[Stretch], executor: Executor) -> ReportSamples:
    trips: list[_Trip] = []
    for stretch in stretches:
        for step in [stretch] if stretch.direct else [Stretch((shard,)) for shard in stretch.shards]:
            if not trips or trips[-1].stretches[-1].shards[-1].shard is not step.shards[0].shard:
                trips.append(_Trip([]))
            trips[-1].stretches.append(step)
    staged = [stretch for stretch in stretches if not stretch.direct]
    total, each = ReportSamples(writing.copying.rates[2]), []
    for index, (found, shape) in executor.map(partial(_travel, writing), trips, "Writing"):
        total.add(found)
        each.append((index, shape))
    output = replace(writing.copying.output, shape=reduce(schemas.merged, in_order(each), {}))
    schemas.warn_of_mixed(output.shape)
    if writing.shuffled_parts:
        write = partial(_write_part, output, writing.sources)
        spills.write_shuffled_parts(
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


def _travel(writing: Writing, trip: _Trip, progress: Progress) -> tuple[ReportSamples, dict[str, Shape]]:
    with Fetcher(writing.copying, progress) as fetcher:
        total, shape = _copy(writing, trip.stretches[0], fetcher)
        for found, its_shape in (_copy(writing, stretch, fetcher) for stretch in trip.stretches[1:]):
            total.add(found)
            shape = schemas.merged(shape, its_shape)
    return total, shape


def _copy(writing: Writing, stretch: Stretch, fetcher: Fetcher) -> tuple[ReportSamples, dict[str, Shape]]:
    """Into the stretch's parts, or into its one shard's spill."""
    copying, ledger, key = writing.copying, writing.spills.ledger, writing.key(stretch)
    paths = _paths(stretch) if stretch.direct else writing.spills_of(stretch)
    if entry := ledger.load_written(key, paths):
        return ReportSamples.from_arrays(entry[1]), entry[0]["shape"]
    found = ReportSamples(copying.rates[2])
    shape: dict[str, Shape] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal shape
        for batch in (its for shard in stretch.shards for its in fetcher.chosen_rows(shard, found)):
            shape = schemas.merged(shape, copying.output.shape_of(batch["record"]))
            if parts := writing.shuffled_parts:
                places = parts * uniform(batch["number"].to_numpy(), "shuffle", copying.draw.seed)
                batch = batch.append_column(
                    "shuffle_key", pa.array(np.minimum(places, np.nextafter(parts, 0)))
                )
            yield batch

    if stretch.direct:
        _write_in_order(copying.output, writing.sources, stretch, batches())
    elif writing.shuffled_parts:
        spills.write_shuffled_spill(paths[0], batches(), writing.shuffled_parts)
    else:
        spills.write_spill(paths[0], batches())
    ledger.put_written(key, paths, {"shape": shape}, **found.arrays())
    return found, shape


def _join(writing: Writing, output: OutputFormat, stretch: Stretch, progress: Progress) -> None:
    ledger, key = writing.spills.ledger, digest("joined", writing.key(stretch))
    if not ledger.load_written(key, _paths(stretch)):
        _write_in_order(
            output, writing.sources, stretch, spills.read_spills(writing.spills_of(stretch), progress)
        )
        ledger.put_written(key, _paths(stretch), {})


def _paths(stretch: Stretch) -> list[AnyPath]:
    return [path for part in stretch.parts for path in part.paths]


def _write_in_order(output: OutputFormat, sources: Sequence[str], stretch: Stretch, batches: Batches) -> None:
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


def _write_part(output: OutputFormat, sources: Sequence[str], part: Part, batches: Batches) -> None:
    data, index = part.paths
    with row_table(index, sources) as add, atomic_write(data) as file, output.writing(file) as write:
        for batch in filter(len, batches):
            write(batch["record"])
            # Copies, since a column of a spill would keep all of its batch in memory.
            columns = {name: np.array(batch[name]) for name in ("row", *INDEX) if name in batch.schema.names}
            add(batch["file"].to_numpy(), columns.pop("row"), columns)
