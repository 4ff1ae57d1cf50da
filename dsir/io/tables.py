"""Records that are an Arrow table. Arrow's kernels read the usual types, and `records.py` reads any other."""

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
from dsir.io.all_strings import blank_rows, text_or_strings
from dsir.io.columns import FieldValues, as_strings
from dsir.io.files import Partition
from dsir.io.json_lines import LineRecords
from dsir.io.records import (
    BETWEEN_ITEMS,
    CONTENT_KEYS,
    BadRecord,
    Reader,
    as_json_string,
    find_field,
    not_utf8,
    text_in,
)
from dsir.simd import utf8
from dsir.simd.jit import Bytes, Integers, kernel

_STRINGS = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())
_PLAIN_FOR_VIEW = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class _NeedsPython(Exception):
    """Arrow's kernels cannot read this column, so its rows must be read one at a time."""


@dataclass(frozen=True)
class TableRecords:
    """`Records` that are the rows of an Arrow batch."""

    batch: pa.RecordBatch
    reader: Reader
    source: str  # the file's name, for messages
    unread_bytes: int = 0  # a row's mean size in the columns that were left in the file
    is_partial: bool = False  # whether there are such columns

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def take(self, rows: Integers) -> Self:
        return replace(self, batch=self.batch.take(rows))

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        """Raises BadRecord if a column is missing, which makes every row bad."""
        with suppress(_NeedsPython):
            batches = [_as_batch(_text(*self._column(field))) for field in self.reader.fields]
            texts = Batch.side_by_side(batches, self.reader.between_fields)
            if self.reader.all_strings and blank_rows(texts):
                raise _NeedsPython
            too_long = texts.sizes > stream.LONGEST_ROW
            if not too_long.any():
                return texts, []
            return texts.take(~too_long), [
                (row, stream.TooLong()) for row in np.flatnonzero(too_long).tolist()
            ]
        if self.reader.all_strings:
            with suppress(
                BadRecord, ValueError, OverflowError, RecursionError
            ):  # the loop below finds the row
                records = _as_dicts(self._columns_with_text())
                return Batch.of([text_or_strings(record, self.reader.fields) for record in records]), []
        good = []
        bad = []
        for row in range(len(self)):
            try:
                good.append(self._text_at(row))
            except BadRecord as why:
                if not (self.reader.all_strings or all(self._field_columns())):
                    raise
                bad.append((row, why))
                if not self.reader.skips:
                    break
        return Batch.of(good), bad

    def labels(self, field: str) -> Batch:
        name = column_of(field, self.batch.schema.names)
        if not name:
            return Batch.of([""] * len(self))
        with suppress(_NeedsPython):
            array, keys = self._column(field)
            while keys and pa.types.is_struct(array.type):
                array = _child(array, keys.pop(0))
            kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not keys and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
                return _as_batch(array.cast(pa.large_string()))
            if not keys and kind in (*_STRINGS, *_BYTES, pa.null()):
                return _as_batch(_text(array, []))
            if not keys and array.type in (pa.float32(), pa.float64(), pa.date32()):
                encoded = array.dictionary_encode(null_encoding="encode")
                distinct = replace(self, batch=pa.record_batch({field: encoded.dictionary}))
                return distinct._labels_by_json(field).take(encoded.indices.to_numpy())
        return replace(self, batch=self.batch.select([name]))._labels_by_json(field)

    def values(self, field: str) -> FieldValues:
        if not column_of(field, self.batch.schema.names):
            return FieldValues.of_no_column(len(self))
        array, keys = self._column(field)
        while keys and pa.types.is_struct(array.type):
            indices = array.type.get_all_field_indices(keys[0])
            if not indices:
                return FieldValues.of_no_column(len(self))
            array = pc.struct_field(array, indices[-1:])
            keys = keys[1:]
        if (values := FieldValues.of_array(array)) is not None:
            return FieldValues.of_no_column(len(self)) if keys else values
        path = ".".join(["column", *keys])
        try:
            return FieldValues.of_objects([find_field({"column": value}, path) for value in values_of(array)])
        except (ValueError, OverflowError) as error:
            raise DsirError(
                f'{self.source} has a value in "{field}" that cannot be read: {error}\nMend it.'
            ) from error

    def _labels_by_json(self, field: str) -> Batch:
        return LineRecords(self.lines(), self.reader).labels(field)

    def sizes(self, texts: Batch) -> Integers:
        other_bytes = max(int(self.batch.nbytes) - len(texts.joined), 0) // max(len(self), 1)
        return texts.sizes + other_bytes + self.unread_bytes + 1

    def lines(self) -> Batch:
        try:
            return Batch.of_bytes([as_json(row) + b"\n" for row in _as_dicts(self.to_write())])
        except (ValueError, OverflowError, TypeError, pa.ArrowException) as error:
            raise DsirError(
                f"{self.source} has a value that JSON cannot hold: {error}\n"
                "Mend it, or keep the rows in Parquet with --format parquet."
            ) from error

    def to_write(self) -> pa.RecordBatch:
        """Return the rows with their text as strings, even if the file stored it as bytes."""
        row_type = pa.struct(self.batch.schema)
        for field in self.reader.fields:
            row_type = _with_strings(row_type, self._keys(field))
        return _cast_rows(self.batch, row_type)

    def with_columns(self, partition: Partition) -> Self:
        batch = self.batch
        for name, value in partition:
            if name not in batch.schema.names:
                batch = batch.append_column(name, pa.repeat(value, len(self)))
        return replace(self, batch=batch)

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        # The text is removed first, or a long row would be copied whole for each of its chunks.
        textless = self._with_text([pa.nulls(len(self), pa.string())] * len(self.reader.fields))
        empty_fields = [pa.repeat("", len(rows))] * (len(self.reader.fields) - 1)
        return textless.take(rows)._with_text([as_strings(pieces), *empty_fields])

    def _with_text(self, texts: Sequence[pa.Array]) -> Self:
        """Replace each of the reader's fields with its array in `texts`."""
        rows = self.batch.to_struct_array()
        for field, text in reversed(list(zip(self.reader.fields, texts, strict=True))):
            rows = _with_leaf(rows, self._keys(field), text)
        batch = pa.RecordBatch.from_struct_array(rows)
        if batch.schema.equals(self.batch.schema):
            batch = batch.replace_schema_metadata(self.batch.schema.metadata)
        return replace(self, batch=batch)

    def _keys(self, field: str) -> list[str]:
        """Split a dotted path, unless a column has that very name."""
        return [field] if field in self.batch.schema.names else field.split(".")

    def _column(self, field: str) -> tuple[pa.Array, list[str]]:
        """Return the column that holds a field, and the keys that lead to the field inside it."""
        name, *keys = self._keys(field)
        indices = self.batch.schema.get_all_field_indices(name)
        if not (name and indices):
            raise _NeedsPython
        return self.batch.column(max(indices)), keys  # of two equal names the last counts, as in JSON

    def _field_columns(self) -> list[str | None]:
        """Return the name of the column that holds each of the reader's fields, or None."""
        return [column_of(field, self.batch.schema.names) for field in self.reader.fields]

    def _columns_with_text(self) -> pa.RecordBatch:
        """Return the columns that the reader looks at. If one is missing, all, for the error to list."""
        if self.reader.all_strings:
            # Python cannot hold every time that Arrow can, and no number or time is text.
            kinds = self.batch.schema.types
            wanted = [k for k, kind in enumerate(kinds) if not pa.types.is_primitive(kind)]
            return self.batch.select(wanted) if wanted else pa.record_batch({"": pa.nulls(len(self))})
        names = self._field_columns()
        return self.batch.select(list(dict.fromkeys(names))) if all(names) else self.batch

    def _text_at(self, row: int) -> str:
        try:
            (record,) = _as_dicts(self._columns_with_text().slice(row, 1))
        except UnicodeDecodeError as error:
            raise BadRecord(not_utf8(error).problem, "Write the file again from text in UTF-8") from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadRecord(f"a value cannot be read ({error}).", "Mend it") from None
        if self.reader.all_strings:
            return text_or_strings(record, self.reader.fields)
        return self.reader.between_fields.join(
            text_in(record, field, self.reader.flag) for field in self.reader.fields
        )


def column_of(field: str, names: Sequence[str]) -> str | None:
    """Return the one of the column `names` that holds the dotted path `field`, if any."""
    return next((name for name in (field, field.partition(".")[0]) if name in names), None)


class OptionalField(str):
    """A field to keep that a table need not have. If any other is missing, every column is read."""


def fields_to_read(fields: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `fields` without the optional ones that none of the column `names` holds."""
    return [field for field in fields if not isinstance(field, OptionalField) or column_of(field, names)]


def with_plain_types(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast a batch to types whose rows can be taken and joined. Raises an error for a garbled column name.

    Arrow takes no rows from string views, and the 8-bit codes of pandas' categories overflow when joined.
    """
    return _cast_rows(batch, _widened(pa.struct(batch.schema)))


def with_used_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the rows with only the values that they use in their dictionaries, in the order of first use.

    Rows that are taken from a table keep all of its dictionary. An ordered dictionary stays as it is.
    """
    if "dictionary" not in str(pa.struct(batch.schema)):
        return batch
    return pa.record_batch([_with_used_values(column) for column in batch.columns], batch.schema)


def _with_used_values(array: pa.Array) -> pa.Array:
    kind = array.type
    if "dictionary" not in str(kind):
        return array
    if pa.types.is_dictionary(kind) and not kind.ordered and kind.value_type in (*_STRINGS, *_BYTES):
        encoded = array.dictionary_decode().dictionary_encode()
        return pa.DictionaryArray.from_arrays(encoded.indices.cast(kind.index_type), encoded.dictionary)
    if pa.types.is_struct(kind):
        children = [_with_used_values(array.field(k)) for k in range(kind.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        bounds = array.offsets.to_numpy()
        items = _with_used_values(array.values[bounds[0] : bounds[-1]])
        return type(array).from_arrays(pa.array(bounds - bounds[0]), items, kind, mask=array.is_null())
    return array


def as_json(value: Any) -> bytes:
    """Return a value as JSON, with strings for the types that JSON lacks."""
    return orjson.dumps(value, as_json_string, orjson.OPT_NON_STR_KEYS)


def values_of(array: pa.Array) -> list[Any]:
    """Return an array's values as Python objects, with maps as dicts and JSON strings parsed."""
    values: list[Any] = array.to_pylist(maps_as_pydicts="lossy")
    return [_parse_json(value, array.type) for value in values] if "arrow.json" in str(array.type) else values


def _text(array: pa.Array, keys: Sequence[str], in_list: bool = False) -> pa.Array:
    """Return the text that `keys` lead to in each value. It is what `records.text_in` would give."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _text(array.dictionary_decode(), keys, in_list)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        bounds = array.offsets.to_numpy()
        items = _text(array.values[bounds[0] : bounds[-1]], keys, in_list=True)
        valid_before = np.append(0, np.cumsum(items.is_valid().to_numpy(zero_copy_only=False)))
        offsets = valid_before[bounds - bounds[0]]
        lists = pa.LargeListArray.from_arrays(offsets, items.drop_null(), mask=array.is_null())
        return pc.binary_join(lists, pa.scalar(BETWEEN_ITEMS, pa.large_string()))
    if pa.types.is_struct(kind) and keys:
        return _text(_child(array, keys[0]), keys[1:], in_list and len(keys) == 1)
    if pa.types.is_struct(kind) and in_list and any(key in kind.names for key in CONTENT_KEYS):
        contents = [_child(array, key) for key in CONTENT_KEYS if key in kind.names]
        for content in contents:
            part = getattr(content.type, "value_type", content.type)
            if pa.types.is_struct(part) and "text" not in part.names:  # a tool's data, not a message's parts
                raise _NeedsPython
        return pc.coalesce(*(_text(content, []) for content in contents))
    if kind in _BYTES and not keys:
        return array.cast(pa.large_binary()).view(pa.large_string())
    if kind == pa.null() or (kind in _STRINGS and not keys):
        return array.cast(pa.large_string())
    raise _NeedsPython


def _child(array: pa.Array, key: str) -> pa.Array:
    if array.type.get_field_index(key) < 0:
        raise _NeedsPython
    return pc.struct_field(array, [array.type.get_field_index(key)])


def _as_batch(strings: pa.Array) -> Batch:
    if strings.null_count:
        strings = strings.fill_null("")
    if not len(strings):
        return Batch.of([])
    _, bounds, data = strings.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(strings) + 1, 8 * strings.offset)
    text = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    batch = Batch.from_sizes([text], np.diff(offsets))
    if not _is_utf8(batch.data, batch.offsets):  # Parquet's reader does not check that
        raise _NeedsPython
    return batch


@kernel
def _is_utf8(data: Bytes, offsets: Integers) -> bool:
    """Return whether every text is valid. The byte after the last must be ASCII."""
    splits_a_character = False
    for offset in offsets:
        splits_a_character |= data[offset] >> 6 == 0b10
    return not splits_a_character and utf8.is_valid(data, 0, offsets[-1] + 1)


def _as_dicts(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    return (dict(zip(names, row, strict=True)) for row in zip(*map(values_of, batch.columns), strict=True))


def _parse_json(value: Any, kind: pa.DataType) -> Any:
    """Parse the JSON strings inside a value. That is how `datasets` stores a field of no single type."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_parse_json(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _parse_json(item, kind.field(key).type) for key, item in value.items()}
    return value


def _cast_rows(batch: pa.RecordBatch, row_type: pa.DataType) -> pa.RecordBatch:
    schema = pa.schema(row_type, batch.schema.metadata)
    return batch if schema == batch.schema else batch.cast(schema)


def _widened(kind: pa.DataType) -> pa.DataType:
    """Return the type that `workable` casts to."""
    children = [
        pa.field(child.name, _widened(child.type), child.nullable, child.metadata)
        for child in map(kind.field, range(kind.num_fields))
    ]
    if pa.types.is_struct(kind):
        return pa.struct(children)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(*children) if pa.types.is_list(kind) else pa.large_list(*children)
    if pa.types.is_dictionary(kind):
        codes = kind.index_type if kind.index_type.bit_width >= 32 else pa.int32()
        return pa.dictionary(codes, _widened(kind.value_type), kind.ordered)
    return next((plain for view, plain in _PLAIN_FOR_VIEW.items() if kind == view), kind)


def _with_strings(kind: pa.DataType, keys: Sequence[str]) -> pa.DataType:
    """Return the type with strings in place of bytes, wherever `_text` would find text by `keys`."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _with_strings(kind.value_type, keys), kind.ordered)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_with_strings(kind.value_type, keys))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_struct(kind):
        followed = keys[:1] or CONTENT_KEYS
        children = [
            child.with_type(_with_strings(child.type, keys[1:])) if child.name in followed else child
            for child in kind
        ]
        return pa.struct(children)
    if kind in _BYTES and not keys:
        return pa.string() if kind == pa.binary() else pa.large_string()
    return kind


def _with_leaf(array: pa.Array, keys: Sequence[str], text: pa.Array) -> pa.Array:
    """Replace what `keys` lead to with `text`. As in a line of JSON, a list on the way is replaced whole."""
    if not (keys and pa.types.is_struct(array.type)):
        return text.cast(array.type if array.type in _STRINGS else pa.string())
    fields = list(array.type)
    children = array.flatten()
    index = array.type.get_all_field_indices(keys[0])[-1]
    children[index] = _with_leaf(children[index], keys[1:], text)
    fields[index] = fields[index].with_type(children[index].type)
    return pa.StructArray.from_arrays(children, fields=fields)
