"""Rows that are an Arrow table. Arrow's kernels read the usual types, and `records` any other."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.io import stream
from dsir.io.files import Partition
from dsir.io.json_lines import LineRecords
from dsir.io.records import BETWEEN_FIELDS, BETWEEN_ITEMS, SAID, BadRecord, Reader, not_utf8, spelled, text_in
from dsir.simd.jit import Integers

_STRINGS = (pa.string(), pa.large_string(), pa.null())
_BYTES = (pa.binary(), pa.large_binary())
_FOR_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class _Unusual(Exception):
    pass


@dataclass(frozen=True)
class TableRecords:
    batch: pa.RecordBatch
    reader: Reader
    source: str  # for messages
    unread: int = 0  # bytes of each row, in the columns that were left in the file

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def take(self, rows: Integers) -> Self:
        return replace(self, batch=self.batch.take(rows))

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        """Raises BadRecord if a column is missing, which makes every row bad."""
        with suppress(_Unusual):
            batches = [_as_batch(_text(*self._column(field))) for field in self.reader.fields]
            texts = Batch.side_by_side(batches, BETWEEN_FIELDS)
            if not len(long := np.flatnonzero(texts.sizes > stream.LONGEST_ROW)):
                return texts, []
            return texts.take(texts.sizes <= stream.LONGEST_ROW), [
                (k, stream.TooLong()) for k in long.tolist()
            ]
        found, bad = [], []
        for row in range(len(self)):
            try:
                found.append(self._text_at(row))
            except BadRecord as why:
                if not all(column_of(field, self.batch.schema.names) for field in self.reader.fields):
                    raise
                bad.append((row, why))
                if not self.reader.skips:
                    break
        return Batch.of(found), bad

    def labels(self, field: str) -> Batch:
        with suppress(_Unusual):
            array, keys = self._column(field)
            while keys and pa.types.is_struct(array.type):
                array, keys = _child(array, keys[0]), keys[1:]
            kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not keys and kind in _BYTES:
                return _as_batch(_text(array, []))
            if not keys and (kind in _STRINGS or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
                return _as_batch(array.cast(pa.large_string()))
        if not (name := column_of(field, self.batch.schema.names)):
            return Batch.of([""] * len(self))
        return LineRecords(replace(self, batch=self.batch.select([name])).lines(), self.reader).labels(field)

    def sizes(self, texts: Batch) -> Integers:
        others = max(int(self.batch.nbytes) - len(texts.joined), 0) // max(len(self), 1)
        return texts.sizes + others + self.unread + 1

    def lines(self) -> Batch:
        try:
            batch = self.to_write()
            return Batch.of_bytes([as_json(row) + b"\n" for row in _rows(batch)])
        except (ValueError, OverflowError, TypeError, pa.ArrowException) as error:
            raise DsirError(
                f"{self.source} has a value that JSON cannot hold: {error}\n"
                "Mend it, or keep the rows in Parquet with --format parquet."
            ) from error

    def to_write(self) -> pa.RecordBatch:
        """The rows, with their text as strings even if the file stored it as bytes."""
        rows = pa.struct(self.batch.schema)
        for field in self.reader.fields:
            rows = _with_strings(rows, [field] if field in self.batch.schema.names else field.split("."))
        schema = pa.schema(rows, self.batch.schema.metadata)
        return self.batch if schema == self.batch.schema else self.batch.cast(schema)

    def with_columns(self, partition: Partition) -> Self:
        batch = self.batch
        for name, value in partition:
            if name not in batch.schema.names:
                batch = batch.append_column(name, pa.repeat(value, len(self)))
        return replace(self, batch=batch)

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        # The text goes first, or a long row would be copied whole for each of its pieces.
        batch = self._with_text([pa.nulls(len(self), pa.string())] * len(self.reader.fields)).take(rows)
        others = [pa.repeat("", len(rows))] * (len(self.reader.fields) - 1)
        return batch._with_text([as_strings(pieces), *others])

    def _with_text(self, texts: Sequence[pa.Array]) -> Self:
        rows = self.batch.to_struct_array()
        for field, text in reversed(list(zip(self.reader.fields, texts, strict=True))):
            rows = _with_leaf(rows, [field] if field in self.batch.schema.names else field.split("."), text)
        batch = pa.RecordBatch.from_struct_array(rows)
        same = batch.schema.equals(self.batch.schema)
        return replace(
            self, batch=batch.replace_schema_metadata(self.batch.schema.metadata) if same else batch
        )

    def _column(self, field: str) -> tuple[pa.Array, list[str]]:
        names = self.batch.schema.names
        if not (name := column_of(field, names)):
            raise _Unusual
        last = len(names) - 1 - names[::-1].index(name)  # as of two equal keys in JSON
        return self.batch.column(last), [] if name == field else field.split(".")[1:]

    def _text_at(self, row: int) -> str:
        names = [column_of(field, self.batch.schema.names) for field in self.reader.fields]
        batch = self.batch.select(list(dict.fromkeys(names))) if all(names) else self.batch
        try:
            (record,) = _rows(batch.slice(row, 1))
        except UnicodeDecodeError as error:
            raise BadRecord(not_utf8(error).problem, "Write the file again from text in UTF-8") from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadRecord(f"a value cannot be read ({error}).", "Mend it") from None
        return BETWEEN_FIELDS.join(text_in(record, field, self.reader.flag) for field in self.reader.fields)


def column_of(field: str, names: Sequence[str]) -> str | None:
    """The column that has a field in it."""
    return next((name for name in (field, field.partition(".")[0]) if name in names), None)


def workable(batch: pa.RecordBatch) -> pa.RecordBatch:
    """In types whose rows can be taken and joined. Raises for a garbled name.

    Arrow takes no rows from string views, and the 8-bit codes of pandas' categories overflow when joined.
    """
    schema = pa.schema(_widened(pa.struct(batch.schema)), batch.schema.metadata)
    return batch if schema == batch.schema else batch.cast(schema)


def as_strings(batch: Batch) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(batch.offsets)), pa.py_buffer(batch.data)]
    return pa.Array.from_buffers(pa.large_string(), len(batch), buffers)


def as_json(value: Any) -> bytes:
    return orjson.dumps(value, spelled, orjson.OPT_NON_STR_KEYS)


def values_of(array: pa.Array) -> list[Any]:
    values: list[Any] = array.to_pylist(maps_as_pydicts="lossy")
    return [_decoded(value, array.type) for value in values] if "arrow.json" in str(array.type) else values


def _widened(kind: pa.DataType) -> pa.DataType:
    inner = [
        pa.field(its.name, _widened(its.type), its.nullable, its.metadata)
        for its in map(kind.field, range(kind.num_fields))
    ]
    if pa.types.is_struct(kind):
        return pa.struct(inner)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(*inner)
    if pa.types.is_dictionary(kind):
        codes = kind.index_type if kind.index_type.bit_width >= 32 else pa.int32()
        return pa.dictionary(codes, _widened(kind.value_type), kind.ordered)
    return next((plain for view, plain in _FOR_VIEWS.items() if kind == view), kind)


def _with_strings(kind: pa.DataType, keys: Sequence[str]) -> pa.DataType:
    """A type with strings for bytes, wherever `_text` would find text by following `keys`."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _with_strings(kind.value_type, keys), kind.ordered)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_with_strings(kind.value_type, keys))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_struct(kind):
        followed = keys[:1] or SAID
        return pa.struct(
            [
                its.with_type(_with_strings(its.type, keys[1:])) if its.name in followed else its
                for its in kind
            ]
        )
    if kind in _BYTES and not keys:
        return pa.string() if kind == pa.binary() else pa.large_string()
    return kind


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    return (dict(zip(names, row, strict=True)) for row in zip(*map(values_of, batch.columns), strict=True))


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """With its JSON strings parsed: `datasets` stores so what has no one type."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return value


def _child(array: pa.Array, key: str) -> pa.Array:
    if array.type.get_field_index(key) < 0:
        raise _Unusual
    return pc.struct_field(array, [array.type.get_field_index(key)])


def _text(array: pa.Array, keys: Sequence[str], listed: bool = False) -> pa.Array:
    """The twin of `records.text_in`."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _text(array.dictionary_decode(), keys, listed)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        bounds = array.offsets.to_numpy()
        items = _text(array.values[bounds[0] : bounds[-1]], keys, True)
        kept = np.append(0, np.cumsum(items.is_valid().to_numpy(zero_copy_only=False)))[bounds - bounds[0]]
        lists = pa.LargeListArray.from_arrays(kept, items.drop_null(), mask=array.is_null())
        return pc.binary_join(lists, pa.scalar(BETWEEN_ITEMS, pa.large_string()))
    if pa.types.is_struct(kind) and keys:
        return _text(_child(array, keys[0]), keys[1:], listed and len(keys) == 1)
    if pa.types.is_struct(kind) and listed and (said := [key for key in SAID if key in kind.names]):
        for kind in (array.type.field(key).type for key in said):
            item = getattr(kind, "value_type", kind)
            if pa.types.is_struct(item) and "text" not in item.names:  # a tool's data, and no list of parts
                raise _Unusual
        return pc.coalesce(*(_text(_child(array, key), []) for key in said))
    if kind in _BYTES and not keys:
        return array.cast(pa.large_binary()).view(pa.large_string())
    if kind == pa.null() or (kind in _STRINGS and not keys):
        return array.cast(pa.large_string())
    raise _Unusual


def _as_batch(strings: pa.Array) -> Batch:
    try:
        strings.validate(full=True)  # Parquet's reader does not check that strings are UTF-8
    except pa.ArrowInvalid:
        raise _Unusual from None
    if strings.null_count:
        strings = strings.fill_null("")
    if not len(strings):
        return Batch.of([])
    _, bounds, data = strings.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(strings) + 1, 8 * strings.offset)
    return Batch.from_sizes(
        [np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]], np.diff(offsets)
    )


def _with_leaf(array: pa.Array, keys: Sequence[str], text: pa.Array) -> pa.Array:
    """As in a line of JSON, a list on the way gives way to the string."""
    if not (keys and pa.types.is_struct(array.type)):
        return text.cast(array.type if array.type in _STRINGS[:2] else pa.string())
    fields, children = list(array.type), array.flatten()
    at = array.type.get_all_field_indices(keys[0])[-1]
    children[at] = _with_leaf(children[at], keys[1:], text)
    fields[at] = fields[at].with_type(children[at].type)
    return pa.StructArray.from_arrays(children, fields=fields)
