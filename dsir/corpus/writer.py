"""Rows to files. The same rows always give the same bytes."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from dsir.corpus import schemas, shapes
from dsir.corpus.files import File
from dsir.corpus.rows import Records
from dsir.corpus.shapes import Shape
from dsir.corpus.table import Table, as_strings

FORMATS = ("jsonl", "parquet")
COMPRESSIONS = {"none": "", "gzip": ".gz", "zstd": ".zst"}
SUFFIXES = (*(f".jsonl{suffix}" for suffix in COMPRESSIONS.values()), ".parquet")
ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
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
    ) -> "Output":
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
        if self.schema is not None and isinstance(records, Table):
            batch = schemas.conformed(records.to_write(), self.schema, self.mixed, records.source)
            return batch.to_struct_array()
        return as_strings(records.lines()).view(pa.large_binary())

    def shape_of(self, column: pa.Array) -> dict[str, Shape]:
        return reduce(shapes.merged, map(shapes.shape_of, self._parsed(column) if self.infers else ()), {})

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
            return shapes.table_of(self._parsed(column), self.shape)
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
