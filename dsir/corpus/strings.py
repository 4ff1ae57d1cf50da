"""Texts that a program holds, as batches: the same ones that they would make from a file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.corpus import stream
from dsir.corpus.reader import Reader
from dsir.corpus.records import BETWEEN_FIELDS, BadRecord, text_in, without_surrogates
from dsir.corpus.table import Table, column_of, workable
from dsir.errors import DsirError, UsageError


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
            texts, bad = Table(workable(batch), reader or Reader(), "").texts()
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
