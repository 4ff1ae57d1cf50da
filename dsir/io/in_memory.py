"""Data that a Python program passes in place of paths: a Dataset, a DataFrame, an Arrow table, or texts.

`as_file` wraps such data as an input of a command. `column` and `fields` turn it into batches for a model
to score, with the same texts that reading it from a file would give.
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
from dsir.io.columns import as_strings
from dsir.io.files import IN_MEMORY, File
from dsir.io.records import BadRecord, Reader, text_in, without_surrogates
from dsir.io.shards import group_by_size
from dsir.io.tables import TableRecords, column_of, with_plain_types

TEXTS = "texts"  # begins the name of a file that stands for Texts


class Texts:
    """Strings to be read as rows of text, where a plain list of strings would be taken for paths.

    Pass one wherever data is read, as in `target=dsir.Texts(questions)`. The text field is ignored for it.

    Args:
        texts: Any iterable of strings, or a column of Arrow, pandas, polars or `datasets`. Nulls, lists of
            paragraphs and chat messages are read as in a file.
    """

    def __init__(self, texts: Iterable[Any]) -> None:
        batches = [as_strings(batch) for batch in column_batches(texts)]
        self._table = pa.table({"text": pa.chunked_array(batches, pa.large_string())})

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __repr__(self) -> str:
        return f"<dsir.Texts of {len(self):,} strings>"


class _HuggingFaceDataset(Protocol):
    """Stands for `datasets.Dataset`, which has no type annotations."""

    @property
    def num_rows(self) -> int: ...

    @property
    def cache_files(self) -> list[Any]: ...


class _ArrowTable(Protocol):
    """Arrow's interface for tables, which the DataFrames of pandas and polars have too."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


InMemory = _HuggingFaceDataset | _ArrowTable | Texts


def is_in_memory(given: object) -> bool:
    """Return whether `given` is one in-memory input, and not a path or a list of inputs."""
    is_dataset = _is_instance(given, "datasets", "Dataset", "IterableDataset", "Column")
    return isinstance(given, Texts) or _is_table(given) or is_dataset


def refuse_dataset_dict(given: Any) -> None:
    """Raise if `given` is a dictionary of splits, of which the user must choose one."""
    if _is_instance(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UsageError(
            f"Name one split of the {type(given).__name__}. It has: {', '.join(map(str, given))}."
        )


def as_file(given: Any) -> File:
    """Wrap in-memory rows as a File that is named by their digest. Each row has an equal part of its size."""
    if isinstance(given, Texts):
        return _table_as_file(given._table, TEXTS)
    if _is_table(given):
        return _table_as_file(_as_arrow(given), "table")
    refuse_dataset_dict(given)
    if _is_instance(given, "datasets", "IterableDataset"):
        raise UsageError(
            "An IterableDataset cannot be read twice with the same rows. Name it as hf:NAME, which streams "
            "too, or hold it with Dataset.from_list."
        )
    if not _is_instance(given, "datasets", "Dataset"):
        raise UsageError(
            "An input must be a path, a datasets.Dataset, a DataFrame, an Arrow table or a list of those, "
            f"not {type(given).__name__}.\nGive strings as dsir.Texts(strings), and collect a lazy table."
        )
    if given.format["type"] == "custom":
        raise UsageError("The Dataset has a transform, which dsir would not see. Apply it with map instead.")
    from datasets.fingerprint import Hasher

    # The rows are not read for the digest, which covers the table, the order and the cache files' times.
    dataset = given.with_format("arrow")
    stats = [os.stat(file["filename"]) for file in dataset.cache_files]
    digest = Hasher.hash([dataset, [(stat.st_size, stat.st_mtime_ns) for stat in stats]])
    return _file_of_rows(f"dataset:{digest}", dataset, dataset.data)


def _table_as_file(table: pa.Table, prefix: str) -> File:
    sink = _HashingSink()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return _file_of_rows(f"{prefix}:{sink.sha256.hexdigest()[:16]}", table, table)


def _file_of_rows(name: str, rows: Any, storage: pa.Table) -> File:
    row_bytes = storage.nbytes // max(storage.num_rows, 1) + 1
    return File(name, name, name, row_bytes * len(rows), 0, IN_MEMORY, copy=rows)


class _HashingSink(RawIOBase):
    """A file that keeps only the digest of what is written to it."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.sha256.update(data)
        return len(data)


def _is_table(given: object) -> bool:
    """A single column has Arrow's interface too, but neither `columns` nor `schema`."""
    kind = type(given)
    return hasattr(kind, "__arrow_c_stream__") and (hasattr(kind, "columns") or hasattr(kind, "schema"))


def _is_instance(given: object, module: str, *class_names: str) -> bool:
    """`isinstance` without a slow import: a program that has such an object has imported the module."""
    return any(isinstance(given, getattr(sys.modules.get(module), name, ())) for name in class_names)


def _as_arrow(given: Any) -> pa.Table:
    try:
        if _is_instance(given, "pandas", "DataFrame"):  # an index without a name only numbers the rows
            return pa.Table.from_pandas(given, preserve_index=any(given.index.names))
        return pa.table(given)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise UsageError(
            f"The {type(given).__name__} cannot be read as a table: {'; '.join(map(str, error.args))}\n"
            "Give each column one type, as with astype(str), or drop it."
        ) from None


def column_batches(texts: Any) -> Iterator[Batch]:
    """Return batches of `texts`, which is any iterable, or whatever Arrow can view as a column."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise UsageError(f"Give a list or a column of texts, not one {type(texts).__name__}.")
    if hasattr(texts, "isna") and getattr(texts, "dtype", None) == np.dtype(object):
        # Arrow refuses a pandas column of mixed types.
        texts = np.where(texts.isna(), np.array(None), np.asarray(texts))
    if isinstance(texts, pa.Array) or hasattr(texts, "__arrow_c_stream__"):
        return _table_batches(pa.table({"text": pa.chunked_array(texts)}), None)
    return batches_of(
        value if isinstance(value, str) else _record_text(index, {"text": _as_python(value)}, None)
        for index, value in enumerate(texts)
    )


def field_batches(rows: Any, reader: Reader) -> Iterator[Batch]:
    """Return batches of the text fields of `rows`: a dict of columns, or what Arrow can view as a table."""
    if isinstance(rows, str | list | np.ndarray):
        raise UsageError(
            "This function takes whole batches. Call map with batched=True and no input_columns."
        )
    if not isinstance(rows, Mapping):
        return _table_batches(pa.table(rows), reader)
    wanted = [column_of(field, list(rows)) for field in reader.fields]
    # If a field is missing, all columns are kept, so that the error can list them.
    names = [name for name in rows if name in wanted or not all(wanted)]
    columns = [rows[name] for name in names]
    if any(isinstance(values, str) or not isinstance(values, Iterable) for values in columns):
        raise UsageError("This function takes batches. Call map with batched=True.")
    records = (dict(zip(names, map(_as_python, row), strict=True)) for row in zip(*columns, strict=True))
    return batches_of(_record_text(index, record, reader) for index, record in enumerate(records))


def batches_of(texts: Iterable[str]) -> Iterator[Batch]:
    """Encode strings, in batches as large as the blocks in which a file is read."""
    groups = group_by_size(map(encode_text, texts), lambda text: len(text) + 1, stream.BLOCK_BYTES)
    return map(Batch.of_bytes, groups)


def encode_text(text: str) -> bytes:
    """Return `text` in UTF-8. A lone surrogate becomes U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return without_surrogates(text).encode()


def _table_batches(table: pa.Table, reader: Reader | None) -> Iterator[Batch]:
    first_row = 0
    for batch in table.to_batches(stream.BLOCK_BYTES * table.num_rows // (table.nbytes + 1) + 1):
        try:
            texts, bad_rows = TableRecords(with_plain_types(batch), reader or Reader(), "").texts()
        except BadRecord as error:
            bad_rows = [(0, error)]
        if bad_rows:
            index, bad = bad_rows[0]
            raise _bad_row_error(first_row + index, bad, reader)
        first_row += batch.num_rows
        yield texts


def _record_text(index: int, record: dict[str, Any], reader: Reader | None) -> str:
    settings = reader or Reader()
    try:
        return settings.between_fields.join(
            text_in(record, field, settings.flag) for field in settings.fields
        )
    except BadRecord as bad:
        raise _bad_row_error(index, bad, reader) from None


def _as_python(value: Any) -> Any:
    """NumPy and pandas hold a list as an array, and a null as NaN."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def _bad_row_error(index: int, bad: BadRecord, reader: Reader | None) -> DsirError:
    """Without a reader the rows are bare texts, so the message names no field."""
    if reader:
        return DsirError(f"Row {index} of the batch: {bad.problem}\n{bad.fix}.")
    problem = bad.problem.replace('the field "text"', "it")
    return DsirError(f"Text {index}: {problem}\nGive strings, such as one column of a table.")
