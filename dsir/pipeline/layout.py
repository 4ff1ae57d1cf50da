"""Planning the output: its format, and which selected rows share a part. A part is one file of data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.io import spills
from dsir.io.files import File
from dsir.io.reading import read_blocks
from dsir.io.records import Reader
from dsir.io.schemas import common_schema
from dsir.io.shards import Shard, plan_shards
from dsir.io.sources import Source
from dsir.io.spills import Part
from dsir.io.tables import TableRecords
from dsir.io.writer import COMPRESSIONS, OUTPUT_FORMATS, OutputFormat, part_name
from dsir.options import one_of, shard_size_of
from dsir.pipeline.scored import ScoredShard
from dsir.pipeline.threshold import Selection
from dsir.runtime.config import Options, setting
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.stores.url import AnyPath

# How much one worker may read alone, or read again after a crash: as a share of the pool, and in bytes.
_MAX_TASK_SHARE = 1 / 64
_MAX_TASK_BYTES = 8 << 30


@dataclass(frozen=True)
class OutputConfig:
    """--compress and --format, with their defaults filled in, and --shard-size."""

    compression: str = setting("compress")
    format: str = setting("format", omit="jsonl")
    shard_size: int | None = setting("shard_size", omit=None)

    @staticmethod
    def check(options: Options) -> None:
        """Refuse a wrong value. This needs no input, so it can come before the pool is listed."""
        for name, choices in (("format", OUTPUT_FORMATS), ("compress", COMPRESSIONS)):
            if options[name] is not None:
                one_of(f"--{name}", options[name], choices)
        shard_size_of(options["shard_size"])

    @classmethod
    def from_options(cls, options: Options, pool: Source) -> "OutputConfig":
        """The defaults are Parquet with Snappy if all of the pool is Parquet, and else plain JSON Lines."""
        all_parquet = all(file.format == "parquet" for file in pool.files)
        format = options["format"] or ("parquet" if all_parquet else "jsonl")
        compression = options["compress"] or ("snappy" if format == "parquet" else "none")
        return cls(compression, format, shard_size_of(options["shard_size"]))

    def for_reader(self, reader: Reader) -> OutputFormat:
        """Return the format to write in, before any schema is known."""
        return OutputFormat(
            self.format, self.compression, reader.fields[0], self.shard_size or spills.PART_BYTES
        )


def with_schema(
    output: OutputFormat, files: Sequence[File], reader: Reader, chunked: bool, executor: Executor
) -> OutputFormat:
    """Return `output` with the files' common schema if tables become Parquet, so that types are kept."""
    if output.format != "parquet" or not all(file.is_table for file in files):
        return output
    shards = plan_shards(files, split=False)
    results = in_order(
        executor.map(partial(_schemas, reader, chunked), shards, "Reading schemas", brief=True)
    )
    schemas = [schema for shard_schemas in results for schema in shard_schemas]
    if not schemas:
        return output
    schema, mixed = common_schema(schemas)
    return replace(output, schema=schema, mixed=mixed)


def _schemas(reader: Reader, chunked: bool, shard: Shard, progress: Progress) -> list[pa.Schema]:
    schemas = []
    no_rows = np.empty(0, np.int64)
    for _, blocks in read_blocks(shard, reader, progress, None):
        records = next((block.records(no_rows) for block in blocks if len(block.batch)), None)
        if isinstance(records, TableRecords):
            table = records.with_pieces(no_rows, Batch.of([]), no_rows, no_rows) if chunked else records
            schema = table.to_write().schema
            if schema not in schemas:
                schemas.append(schema)
    return schemas


@dataclass(frozen=True)
class PartGroup:
    """Consecutive shards, or segments of one, and the parts that their selected rows fill."""

    shards: tuple[ScoredShard, ...]
    parts: tuple[Part, ...] = ()
    documents: int = 0
    bytes: int = 0
    # Whether one worker writes the parts as it reads. If not, all workers read, each shard into a spill file.
    direct: bool = False

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def name(self) -> str:
        first, *others = self.shards
        if others and first.share == 1:
            return f"{first.name} or the {len(others):,} shards after it"
        return first.name

    @property
    def paths(self) -> list[AnyPath]:
        """The data and index files of its parts."""
        return [path for part in self.parts for path in part.paths]


def plan_parts(
    selection: Selection, output: OutputFormat, shuffle: bool, out: AnyPath, workers: int, first: int
) -> list[PartGroup]:
    """Divide a selection into parts in the folder `out`, whose files are numbered from `first`.

    Under `shuffle`, all parts are in one group. The parts depend on the rows alone. `workers` decides only
    whether a group is written directly.
    """
    pool = selection.pool
    pool_bytes = sum(shard.size for shard in pool.shards)
    shards = [piece for shard in pool.shards for piece in _split_if_huge(shard, pool_bytes)]
    amounts = np.array([selection.amounts_in(shard) for shard in shards])
    starts = [0] if shuffle else _group_starts(amounts[:, 1].tolist(), output.part_bytes)
    totals = np.add.reduceat(amounts, starts).tolist()
    counts = [_part_count(documents, size, shuffle, output.part_bytes) for documents, size in totals]
    part_total = first + sum(counts)
    groups = []
    planned = 0
    for start, stop, (documents, size), count in zip(
        starts, [*starts[1:], None], totals, counts, strict=True
    ):
        parts = []
        for number in range(planned, planned + count):
            name = part_name(first + number, part_total)
            paths = out / "data" / f"{name}{output.suffix}", out / "index" / f"{name}.parquet"
            parts.append(Part(number, paths, size // count, documents // count))
        planned += count
        group = PartGroup(tuple(shards[start:stop]), tuple(parts), documents, size)
        in_one_shard = group.shards[0].shard is group.shards[-1].shard
        whole_shards = all(shard.share == 1 for shard in group.shards)
        is_quick = in_one_shard or (whole_shards and group.size <= _max_direct_bytes(pool_bytes, workers))
        groups.append(replace(group, direct=is_quick and not (shuffle or output.infers_schema)))
    return groups


def may_spill(parts: float, pool_bytes: int, workers: int) -> bool:
    """Return whether so many `parts`, from rows spread evenly over a pool, may go through spill files."""
    return parts < pool_bytes / _max_direct_bytes(pool_bytes, workers)


def _split_if_huge(shard: ScoredShard, pool_bytes: int) -> list[ScoredShard]:
    """Split a file that is much of the pool by its segments, so that a crash does not cost all of it."""
    spans = shard.shard.spans
    if len(spans) > 1 or spans[0].file.can_seek or shard.size <= _max_task_bytes(pool_bytes):
        return [shard]
    return [replace(shard, segments=[segment], share=1 / len(shard.segments)) for segment in shard.segments]


def _group_starts(selected_bytes: list[int], part_bytes: int) -> list[int]:
    """Return the index of each group's first shard. A group holds most of a part or more."""
    starts = [0]
    in_group = 0
    left = sum(selected_bytes)
    for k, size in enumerate(selected_bytes):
        in_group += size
        left -= size
        if in_group >= 0.75 * part_bytes and left >= 0.5 * part_bytes:
            starts.append(k + 1)
            in_group = 0
    return starts


def _part_count(documents: int, size: int, shuffle: bool, part_bytes: int) -> int:
    if shuffle and documents:
        return spills.shuffled_part_count(documents, size, part_bytes)
    return min(max(math.ceil(size / part_bytes), 1), documents)


def _max_task_bytes(pool_bytes: int) -> float:
    return min(_MAX_TASK_SHARE * pool_bytes, _MAX_TASK_BYTES)


def _max_direct_bytes(pool_bytes: int, workers: int) -> float:
    """Return how much one worker may read to write a group directly."""
    return max(_max_task_bytes(pool_bytes), min(pool_bytes / workers, _MAX_TASK_BYTES))
