"""Parquet files with a line for each of some pool rows: a selection's index, or all the scores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from dsir.compiled.jit import Floats, Integers
from dsir.corpus.files import in_utf8
from dsir.corpus.writer import parquet_writer
from dsir.runtime.files import atomic
from dsir.stores.url import Place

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
def row_table(path: Place, sources: Sequence[str]) -> Iterator[AddRows]:
    """A table of `source`, `row` and further columns, to be filled in pieces."""
    options = {"compression": "zstd", "use_dictionary": ["source"], "store_schema": False}
    with (
        atomic(path) as file,
        parquet_writer(file, {"format_version": str(FORMAT_VERSION)}, **options) as write,
    ):

        def add(files: Integers, rows: Integers, columns: Mapping[str, Any]) -> None:
            used, which = np.unique(files, return_inverse=True)
            names = pa.array([in_utf8(sources[k]) for k in used.tolist()])
            write(
                pa.record_batch({"source": names.cast(pa.large_string()).take(which), "row": rows, **columns})
            )

        yield add
