"""Write output files: records as JSON Lines or Parquet, and the Parquet tables of a run's index or scores.

The same rows always give the same bytes.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from dsir.io import schemas
from dsir.io.columns import as_strings
from dsir.io.files import in_utf8
from dsir.io.rows import Records
from dsir.io.schemas import JsonShape
from dsir.io.tables import TableRecords, with_used_dictionaries
from dsir.runtime.atomic import atomic_write
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

OUTPUT_FORMATS = ("jsonl", "parquet")
COMPRESSIONS = {"none": "", "gzip": ".gz", "zstd": ".zst"}
SUFFIXES = (*(f".jsonl{suffix}" for suffix in COMPRESSIONS.values()), ".parquet")
ROW_GROUP_BYTES = 16 << 20
# nanochat gives each GPU whole row groups of a file, so a shuffled part has many small ones.
_SHUFFLED_GROUP_ROWS = 1024
_MIN_SHUFFLED_GROUPS = 16
FORMAT_VERSION = 1  # of the tables that `row_table` writes


@dataclass(frozen=True)
class OutputFormat:
    """How records are written. Until then they are an Arrow column of JSON lines or `schema` structs."""

    format: str
    compression: str
    text_field: str  # the column for a record that is a bare string
    part_bytes: int  # the size to aim for in each file, before compression
    schema: pa.Schema | None = None  # set when tables become Parquet
    mixed: frozenset[str] = frozenset()  # the columns of `schema` that are strings for want of one type
    shape: dict[str, JsonShape] = field(default_factory=dict)  # set when JSON lines become Parquet

    @property
    def suffix(self) -> str:
        return ".parquet" if self.format == "parquet" else f".jsonl{COMPRESSIONS[self.compression]}"

    @property
    def infers_schema(self) -> bool:
        """Whether the schema is inferred, so that every record must be seen before the first is written."""
        return self.format == "parquet" and self.schema is None

    def column(self, records: Records) -> pa.Array:
        """Return `records` as the Arrow column that `shape_of` and `writing` take."""
        if self.schema is not None and isinstance(records, TableRecords):
            batch = schemas.cast_to_schema(records.to_write(), self.schema, self.mixed, records.source)
            return batch.to_struct_array()
        return as_strings(records.lines()).view(pa.large_binary())

    def shape_of(self, column: pa.Array) -> dict[str, JsonShape]:
        """Return the JSON types of the fields in a column of records, or {} if no schema is inferred."""
        records = self._parse(column) if self.infers_schema else []
        return reduce(schemas.merge_shapes, map(schemas.shape_of, records), {})

    @contextmanager
    def writing(
        self, file: BinaryIO, shuffled_rows: int | None = None
    ) -> Iterator[Callable[[Sequence[pa.Array]], object]]:
        """Give a function that appends columns of records to `file`. How they are cut changes no byte.

        `shuffled_rows` is about how many rows there will be, if they are shuffled for training.
        """
        if self.format == "parquet":
            group_rows = None
            if shuffled_rows is not None:
                group_rows = min(max(shuffled_rows // _MIN_SHUFFLED_GROUPS, 1), _SHUFFLED_GROUP_ROWS)
            options = {"compression": self.compression, "write_page_checksum": True}
            with parquet_writer(file, None, group_rows, **options) as add:
                yield lambda columns: add(self._as_table(pa.concat_arrays(columns)))
        elif self.compression == "none":
            yield lambda columns: file.writelines(map(_joined_lines, columns))
        else:
            with compressing(file, self.compression) as data:
                yield lambda columns: data.write(b"".join(map(_joined_lines, columns)))

    def _parse(self, column: pa.Array) -> list[dict[str, Any]]:
        records = (json.loads(line.decode()) for line in column.to_pylist())
        return [{self.text_field: record} if isinstance(record, str) else record for record in records]

    def _as_table(self, column: pa.Array) -> pa.RecordBatch:
        if self.schema is None:
            return schemas.table_of(self._parse(column), self.shape)
        return with_used_dictionaries(pa.record_batch(column.flatten(), self.schema))


@contextmanager
def parquet_writer(
    file: BinaryIO, metadata: dict[str, str] | None = None, group_rows: int | None = None, **options: Any
) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Give a function that appends batches to `file`, in row groups of at most `group_rows`.

    `options` go to `pq.ParquetWriter`.
    """
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    writer = None
    with ExitStack() as stack:

        def flush() -> None:
            nonlocal pending_bytes, writer
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(file, pending[0].schema, **options))
                if metadata:
                    writer.add_key_value_metadata(metadata)
            writer.write_table(pa.Table.from_batches(pending), group_rows)
            pending.clear()
            pending_bytes = 0

        def add(batch: pa.RecordBatch) -> None:
            nonlocal pending_bytes
            pending.append(batch)
            pending_bytes += batch.nbytes
            if pending_bytes >= ROW_GROUP_BYTES:
                flush()

        yield add
        if pending:
            flush()


def compressing(file: BinaryIO, compression: str) -> AbstractContextManager[Any]:
    """Return a stream that compresses into `file`. Closing the stream leaves `file` open."""
    if compression == "gzip":
        return xopen(file, "wb", threads=0, format="gz")
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    return nullcontext(file)


def _joined_lines(lines: pa.Array) -> pa.Buffer:
    _, offsets, data = lines.buffers()
    start = int(np.frombuffer(offsets, np.int64)[lines.offset])
    return data[start : start + lines.total_values_length]


def part_name(number: int, parts: int) -> str:
    """Return the name of one of `parts` output files, with enough digits for the names to sort in order."""
    return f"part-{number:0{max(5, len(str(parts - 1)))}d}"


def weight_columns(log_weights: Floats, name: str = "log_weight") -> dict[str, Any]:
    """Turn an array of targets × rows into columns: `name` for one target, or `name_0` and so on for more."""
    if len(log_weights) == 1:
        return {name: log_weights[0]}
    return {f"{name}_{target}": column for target, column in enumerate(log_weights)}


@contextmanager
def row_table(
    path: AnyPath, sources: Sequence[str]
) -> Iterator[Callable[[Integers, Integers, Mapping[str, Any]], None]]:
    """Write a Parquet table with an entry for each of some pool rows: `source`, `row` and further columns.

    Gives a function that appends entries, from indices into the paths `sources`, row numbers, and columns.
    """
    metadata = {"format_version": str(FORMAT_VERSION)}
    options = {"compression": "zstd", "use_dictionary": ["source"], "store_schema": False}
    with atomic_write(path) as file, parquet_writer(file, metadata, None, **options) as write:

        def add(files: Integers, rows: Integers, columns: Mapping[str, Any]) -> None:
            used, inverse = np.unique(files, return_inverse=True)
            names = pa.array([in_utf8(sources[index]) for index in used.tolist()], pa.large_string())
            write(pa.record_batch({"source": names.take(inverse), "row": rows, **columns}))

        yield add
