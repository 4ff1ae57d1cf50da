"""Rows that a program holds, as an input: a `datasets.Dataset`, a DataFrame, an Arrow table, or texts.

Texts that a program holds, as batches: the same ones that they would make from a file.
"""

import hashlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from io import RawIOBase
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.io import stream
from dsir.io.files import HELD, File
from dsir.io.records import BETWEEN_FIELDS, BadRecord, Reader, text_in, without_surrogates
from dsir.io.tables import TableRecords, as_strings, column_of, workable


def encoded(text: str) -> bytes:
    """A lone surrogate becomes U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return without_surrogates(text).encode()


def batches_of(texts: Iterable[str]) -> Iterator[Batch]:
    held, size = [], 0
    for text in map(encoded, texts):
        held.append(text)
        if (size := size + len(text) + 1) >= stream.BLOCK_BYTES:
            yield Batch.of_bytes(held)
            held, size = [], 0
    if held:
        yield Batch.of_bytes(held)


def column(texts: Any) -> Iterator[Batch]:
    """From any iterable, or from whatever Arrow can view as a column."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise UsageError(f"Give a list or a column of texts, not one {type(texts).__name__}.")
    if hasattr(texts, "isna") and getattr(texts, "dtype", None) == np.dtype(object):
        # Arrow refuses a pandas column of mixed types.
        texts = np.where(texts.isna(), np.array(None), np.asarray(texts))
    if isinstance(texts, pa.Array) or hasattr(texts, "__arrow_c_stream__"):
        return _of_table(pa.table({"text": pa.chunked_array(texts)}), None)
    return batches_of(
        its if isinstance(its, str) else _text(k, {"text": _plain(its)}, None) for k, its in enumerate(texts)
    )


def fields(rows: Any, reader: Reader) -> Iterator[Batch]:
    """From a dictionary of columns, or from whatever Arrow can view as a table."""
    if isinstance(rows, str | list | np.ndarray):
        raise UsageError(
            "This function takes whole batches. Call map with batched=True and no input_columns."
        )
    if not isinstance(rows, Mapping):
        return _of_table(pa.table(rows), reader)
    wanted = [column_of(field, list(rows)) for field in reader.fields]
    names = [name for name in rows if name in wanted or not all(wanted)]  # the error lists what there is
    if any(isinstance(rows[name], str) or not isinstance(rows[name], Iterable) for name in names):
        raise UsageError("This function takes batches. Call map with batched=True.")
    records = (
        dict(zip(names, map(_plain, row), strict=True))
        for row in zip(*(rows[name] for name in names), strict=True)
    )
    return batches_of(_text(k, record, reader) for k, record in enumerate(records))


def _of_table(table: pa.Table, reader: Reader | None) -> Iterator[Batch]:
    done = 0
    for batch in table.to_batches(stream.BLOCK_BYTES * table.num_rows // (table.nbytes + 1) + 1):
        try:
            texts, bad = TableRecords(workable(batch), reader or Reader(), "").texts()
        except BadRecord as why:
            bad = [(0, why)]
        if bad:
            raise _refusal(done + bad[0][0], bad[0][1], reader)
        done += batch.num_rows
        yield texts


def _text(number: int, record: dict[str, Any], reader: Reader | None) -> str:
    its = reader or Reader()
    try:
        return BETWEEN_FIELDS.join(text_in(record, field, its.flag) for field in its.fields)
    except BadRecord as why:
        raise _refusal(number, why, reader) from None


def _plain(value: Any) -> Any:
    """NumPy and pandas hold a list as an array, and a null as NaN."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def _refusal(number: int, why: BadRecord, reader: Reader | None) -> DsirError:
    """Without a reader, the rows are bare texts."""
    if reader:
        return DsirError(f"Row {number} of the batch: {why.problem}\n{why.fix}.")
    problem = why.problem.replace('the field "text"', "it")
    return DsirError(f"Text {number}: {problem}\nGive strings, such as one column of a table.")


class Texts:
    """Strings to be read as rows of text, where a plain list of strings would be taken for paths.

    It serves wherever data is read, such as `target=dsir.Texts(questions)`, whatever the text's field.

    Args:
        texts: Any iterable of strings, or a column of Arrow, pandas, polars or `datasets`. Nulls, lists of
            paragraphs and chat messages are read as in a file.
    """

    def __init__(self, texts: Iterable[Any]) -> None:
        batches = [as_strings(batch) for batch in column(texts)]
        self._table = pa.table({"text": pa.chunked_array(batches, pa.large_string())})

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __repr__(self) -> str:
        return f"<dsir.Texts of {len(self):,} strings>"


class _Dataset(Protocol):
    """`datasets` has no types of its own."""

    @property
    def num_rows(self) -> int: ...

    @property
    def cache_files(self) -> list[Any]: ...


class _ArrowTable(Protocol):
    """Arrow's interface for tables, which the DataFrames of pandas and polars have too."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


InMemory = _Dataset | _ArrowTable | Texts
TEXTS = "texts"  # begins the name of a file that stands for Texts


def is_in_memory(given: object) -> bool:
    """Whether `given` is one input, and not a path or a list of inputs."""
    return isinstance(given, Texts) or _is_table(given) or _is(given, "Dataset", "IterableDataset", "Column")


def refuse_splits(given: Any) -> None:
    if _is(given, "DatasetDict", "IterableDatasetDict"):
        raise UsageError(
            f"Name one split of the {type(given).__name__}. It has: {', '.join(map(str, given))}."
        )


def as_file(given: Any) -> File:
    """A file that stands for rows in memory, which lie evenly over its `size`. Its name is their digest."""
    if isinstance(given, Texts):
        return _table_as_file(given._table, TEXTS)
    if _is_table(given):
        return _table_as_file(_as_arrow(given), "table")
    refuse_splits(given)
    if _is(given, "IterableDataset"):
        raise UsageError(
            "An IterableDataset cannot be read twice alike. Name it as hf:NAME, which streams too, or "
            "hold it with Dataset.from_list."
        )
    if not _is(given, "Dataset"):
        raise UsageError(
            "An input must be a path, a datasets.Dataset, a DataFrame, an Arrow table or a list of those, "
            f"not {type(given).__name__}.\nGive strings as dsir.Texts(strings), and collect a lazy table."
        )
    if given.format["type"] == "custom":
        raise UsageError("The Dataset has a transform, which dsir would not see. Apply it with map instead.")
    from datasets.fingerprint import Hasher

    # It is not read for this: it is known by its table, its order and its cache files' times.
    dataset = given.with_format("arrow")
    stored = [os.stat(its["filename"]) for its in dataset.cache_files]
    name = f"dataset:{Hasher.hash([dataset, [(its.st_size, its.st_mtime_ns) for its in stored]])}"
    width = dataset.data.nbytes // max(dataset.data.num_rows, 1) + 1
    return File(name, name, name, width * len(dataset), 0, HELD, copy=dataset)


def _is_table(given: object) -> bool:
    """A single column has Arrow's interface too, but neither of these attributes."""
    kind = type(given)
    return hasattr(kind, "__arrow_c_stream__") and (hasattr(kind, "columns") or hasattr(kind, "schema"))


def _as_arrow(given: Any) -> pa.Table:
    is_pandas = isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    try:
        if is_pandas:
            # An index without a name only numbers the rows.
            return pa.Table.from_pandas(given, preserve_index=any(given.index.names))
        return pa.table(given)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise UsageError(
            f"The {type(given).__name__} cannot be read as a table: {'; '.join(map(str, error.args))}\n"
            "Give each column one type, as with astype(str), or drop it."
        ) from None


def _table_as_file(table: pa.Table, kind: str) -> File:
    digest = _Digest()
    with pa.ipc.new_stream(digest, table.schema) as writer:
        writer.write_table(table)
    name = f"{kind}:{digest.sha256.hexdigest()[:16]}"
    width = table.nbytes // max(table.num_rows, 1) + 1
    return File(name, name, name, width * table.num_rows, 0, HELD, copy=table)


class _Digest(RawIOBase):
    """A file that keeps only the digest of what is written to it."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.sha256.update(data)
        return len(data)


def _is(given: object, *kinds: str) -> bool:
    """A program that has one has imported `datasets`, and no other should wait for that."""
    return any(isinstance(given, getattr(sys.modules.get("datasets"), kind, ())) for kind in kinds)
