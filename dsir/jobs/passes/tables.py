"""Parquet files with a line for each of some pool rows: a selection's index, or all the scores."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dsir.compiled.jit import Integers
from dsir.corpus.shards import Shard
from dsir.runtime.files import atomic

FORMAT_VERSION = 1


class AddRows(Protocol):
    def __call__(self, spans: Integers, rows: Integers, columns: Mapping[str, NDArray[Any]]) -> None: ...


def part_name(number: int, parts: int) -> str:
    """Names that sort in order, however many there are."""
    return f"part-{number:0{max(5, len(str(parts - 1)))}d}"


@contextmanager
def row_table(path: Path, shard: Shard) -> Iterator[AddRows]:
    """A table of `source`, `row` and further columns, to be filled in pieces."""
    # Parquet strings are UTF-8, which a file's name need not be.
    sources = pa.array(
        [os.fsencode(span.file.path).decode(errors="backslashreplace") for span in shard.spans]
    )
    with ExitStack() as stack:
        file = stack.enter_context(atomic(path))
        writer = None

        def add(spans: Integers, rows: Integers, columns: Mapping[str, NDArray[Any]]) -> None:
            nonlocal writer
            source = pa.DictionaryArray.from_arrays(spans.astype(np.int32), sources)
            table = pa.table({"source": source, "row": rows, **columns})
            if writer is None:
                # With no Arrow schema stored, `source` reads back as plain strings.
                options = {"compression": "zstd", "use_dictionary": ["source"], "store_schema": False}
                writer = stack.enter_context(pq.ParquetWriter(file, table.schema, **options))
                writer.add_key_value_metadata({"format_version": str(FORMAT_VERSION)})
            writer.write_table(table)

        yield add
