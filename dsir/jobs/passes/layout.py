"""How the output is to be stored, and which rows of a selection share a part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.corpus import shards
from dsir.corpus.files import TABLES, File
from dsir.corpus.reader import Reader
from dsir.corpus.schemas import common_schema
from dsir.corpus.shards import Shard
from dsir.corpus.table import Table
from dsir.corpus.writer import COMPRESSIONS, FORMATS, Output
from dsir.jobs.inputs import Source, in_use
from dsir.jobs.passes import shuffling
from dsir.jobs.passes.choosing import Choice
from dsir.jobs.passes.reading import blocks_of
from dsir.jobs.passes.scored import ScoredPool, ScoredShard
from dsir.jobs.passes.shuffling import Part
from dsir.jobs.passes.tables import part_name
from dsir.options import one_of
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.ledger import Facts
from dsir.stores.url import Place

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


def output_of(pool: Source, format: str | None, compress: str | None) -> tuple[Output, Facts]:
    """Also as a run's settings."""
    output = Output.for_pool(pool.files, format, compress, pool.reader.fields[0])
    return output, {"compress": output.compression} | in_use(
        format=output.format != "jsonl" and output.format
    )


def with_schema(
    output: Output, files: Sequence[File], reader: Reader, chunked: bool, executor: Executor
) -> Output:
    """Tables that become Parquet keep their columns' types."""
    if output.format != "parquet" or not all(file.format in TABLES for file in files):
        return output
    plan = shards.plan(files, split=False)
    found = in_order(executor.map(partial(_schemas, reader, chunked), plan, "Reading schemas", brief=True))
    if not (schemas := [schema for each in found for schema in each]):
        return output
    schema, mixed = common_schema(schemas)
    return replace(output, schema=schema, mixed=mixed)


def _schemas(reader: Reader, chunked: bool, shard: Shard, tick: Tick) -> list[pa.Schema]:
    schemas: list[pa.Schema] = []
    none = np.empty(0, np.int64)
    for _, blocks in blocks_of(shard, reader, tick, None):
        records = next((rows.records(none) for rows in blocks if len(rows.batch)), None)
        if isinstance(records, Table):
            table = records.with_pieces(none, Batch.of([]), none, none) if chunked else records
            schema = table.to_write().schema
            schemas += [] if schema in schemas else [schema]
    return schemas


def stretches_of(
    pool: ScoredPool, choice: Choice, output: Output, shuffle: bool, out: Place, workers: int
) -> list[Stretch]:
    """The parts depend on the rows alone. Under `shuffle` there is one stretch."""
    little = _little(whole := sum(shard.size for shard in pool.shards))
    brief = _brief(whole, output, workers)
    pieces = [piece for shard in pool.shards for piece in _pieces(shard, little)]
    amounts = np.array([choice.given_by(piece) for piece in pieces])
    bounds, held, left = [0], 0, amounts[:, 1].sum()
    for k, size in enumerate(amounts[:, 1].tolist()):
        held, left = held + size, left - size
        if not shuffle and held >= 0.75 * shuffling.PART_BYTES and left >= 0.5 * shuffling.PART_BYTES:
            bounds.append(k + 1)
            held = 0
    sums = np.add.reduceat(amounts, bounds).tolist()
    counts = [
        min(
            max(round(size / shuffling.PART_BYTES), 1), documents // (_FEWEST_SHUFFLED if shuffle else 1) or 1
        )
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


def waits_on_disk(selected_bytes: float, stored_bytes: int, output: Output, workers: int) -> bool:
    """Whether the rows of a selection that is spread evenly over its pool may go through spills."""
    return selected_bytes / shuffling.PART_BYTES < stored_bytes / _brief(stored_bytes, output, workers)


def _little(pool_bytes: int) -> float:
    return min(_LITTLE_SHARE * pool_bytes, _LITTLE_BYTES)


def _brief(pool_bytes: int, output: Output, workers: int) -> float:
    """How much one worker may read for a part. Only JSON Lines is sure to have the same bytes by a spill."""
    return max(_little(pool_bytes), min(pool_bytes / workers, _LITTLE_BYTES) * (output.format == "jsonl"))
