"""Parquet files with a line for each of some pool rows: a selection's index, or all the scores.

Rows to files. The same rows always give the same bytes.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from dsir.io import schemas
from dsir.io.files import File, in_utf8
from dsir.io.rows import Records
from dsir.io.schemas import Shape
from dsir.io.tables import TableRecords, as_strings
from dsir.runtime.atomic import atomic_write
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

FORMATS = ("jsonl", "parquet")
COMPRESSIONS = {"none": "", "gzip": ".gz", "zstd": ".zst"}
SUFFIXES = (*(f".jsonl{suffix}" for suffix in COMPRESSIONS.values()), ".parquet")
ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class OutputFormat:
    """How rows are written. On the way they are one Arrow column: of lines, or of structs of a `schema`."""

    format: str
    compression: str
    first_field: str  # for a row that is a bare string
    schema: pa.Schema | None = None
    mixed: frozenset[str] = frozenset()
    shape: dict[str, Shape] = field(default_factory=dict)  # of lines that become Parquet

    @classmethod
    def for_pool(
        cls, files: Sequence[File], format: str | None, compression: str | None, field: str
    ) -> "OutputFormat":
        format = format or ("parquet" if all(file.format == "parquet" for file in files) else "jsonl")
        return cls(format, compression or ("snappy" if format == "parquet" else "none"), field)

    @property
    def suffix(self) -> str:
        return ".parquet" if self.format == "parquet" else f".jsonl{COMPRESSIONS[self.compression]}"

    @property
    def infers(self) -> bool:
        """Whether every row must be seen before the first is written."""
        return self.format == "parquet" and self.schema is None

    def column(self, records: Records) -> pa.Array:
        if self.schema is not None and isinstance(records, TableRecords):
            batch = schemas.conformed(records.to_write(), self.schema, self.mixed, records.source)
            return batch.to_struct_array()
        return as_strings(records.lines()).view(pa.large_binary())

    def shape_of(self, column: pa.Array) -> dict[str, Shape]:
        return reduce(schemas.merged, map(schemas.shape_of, self._parsed(column) if self.infers else ()), {})

    @contextmanager
    def writing(self, file: BinaryIO) -> Iterator[Callable[[pa.Array], object]]:
        if self.format == "jsonl":
            with compressing(file, self.compression) as data:
                yield lambda column: data.write(_end_to_end(column))
            return
        with parquet_writer(file, compression=self.compression, write_page_checksum=True) as add:
            yield lambda column: add(self._table(column))

    def _parsed(self, column: pa.Array) -> list[dict[str, Any]]:
        records = (json.loads(line.decode()) for line in column.to_pylist())
        return [{self.first_field: record} if isinstance(record, str) else record for record in records]

    def _table(self, column: pa.Array) -> pa.RecordBatch:
        if self.schema is None:
            return schemas.table_of(self._parsed(column), self.shape)
        return pa.record_batch(column.flatten(), self.schema)


@contextmanager
def parquet_writer(
    file: BinaryIO, metadata: dict[str, str] | None = None, **options: Any
) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Gathers batches into row groups of a useful size."""
    waiting: list[pa.RecordBatch] = []
    held, writer = 0, None
    with ExitStack() as stack:

        def flush() -> None:
            nonlocal held, writer
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(file, waiting[0].schema, **options))
                if metadata:
                    writer.add_key_value_metadata(metadata)
            writer.write_table(pa.Table.from_batches(waiting))
            waiting.clear()
            held = 0

        def add(batch: pa.RecordBatch) -> None:
            nonlocal held
            waiting.append(batch)
            if (held := held + batch.nbytes) >= ROW_GROUP_BYTES:
                flush()

        yield add
        if waiting:
            flush()


def compressing(file: BinaryIO, compression: str) -> AbstractContextManager[Any]:
    """A writer into `file`, which stays open."""
    if compression == "gzip":
        return xopen(file, "wb", threads=0, format="gz")
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    return nullcontext(file)


def _end_to_end(lines: pa.Array) -> pa.Buffer:
    _, offsets, data = lines.buffers()
    start = int(np.frombuffer(offsets, np.int64)[lines.offset])
    return data[start : start + lines.total_values_length]


FORMAT_VERSION = 1


class AddRows(Protocol):
    def __call__(self, files: Integers, rows: Integers, columns: Mapping[str, Any]) -> None: ...


def part_name(number: int, parts: int) -> str:
    """Names that sort in order, however many there are."""
    return f"part-{number:0{max(5, len(str(parts - 1)))}d}"


def weight_columns(log_weights: Floats, name: str = "log_weight") -> dict[str, Any]:
    """From targets × rows."""
    return {f"{name}_{k}" if len(log_weights) > 1 else name: its for k, its in enumerate(log_weights)}


@contextmanager
def row_table(path: AnyPath, sources: Sequence[str]) -> Iterator[AddRows]:
    """A table of `source`, `row` and further columns, to be filled in pieces."""
    options = {"compression": "zstd", "use_dictionary": ["source"], "store_schema": False}
    with (
        atomic_write(path) as file,
        parquet_writer(file, {"format_version": str(FORMAT_VERSION)}, **options) as write,
    ):

        def add(files: Integers, rows: Integers, columns: Mapping[str, Any]) -> None:
            used, which = np.unique(files, return_inverse=True)
            names = pa.array([in_utf8(sources[k]) for k in used.tolist()])
            write(
                pa.record_batch({"source": names.cast(pa.large_string()).take(which), "row": rows, **columns})
            )

        yield add
