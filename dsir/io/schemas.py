"""One Parquet schema for rows of JSON. Where a field has no one type, it becomes a string.

One Parquet schema for tables that may have several. Where a field has no one type, it becomes a string.
"""

import json
import logging
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from dsir.errors import DsirError, some_of
from dsir.io.records import is_missing, spelled, without_surrogates
from dsir.io.tables import as_json, values_of

log = logging.getLogger(__name__)


_STRINGS = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


def warn_of_strings(names: Sequence[str]) -> None:
    if names:
        log.warning(
            "No one Parquet type fits, so written as strings, with JSON for the rest: %s.", some_of(names)
        )


def common_schema(schemas: Sequence[pa.Schema]) -> tuple[pa.Schema, frozenset[str]]:
    """The tables' own, if they agree. Also gives the columns that have no one type."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas[0], frozenset()
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for schema in schemas for field in schema):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        types.setdefault(field.name, set()).add(kind)
    fields, mixed = {}, []
    for name, kinds in types.items():
        try:
            fields[name] = _common_type(sorted(kinds, key=str))
        except pa.ArrowException:
            fields[name] = pa.string()
            mixed.append(name)
    warn_of_strings(mixed)
    return pa.schema(fields), frozenset(mixed)


def _common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all `kinds`. Raises ArrowException if there is none."""
    each = [pa.schema({"column": kind}) for kind in kinds]
    return _lossless(pa.unify_schemas(each, promote_options="permissive").field(0).type, kinds)


def _lossless(common: pa.DataType, kinds: Sequence[pa.DataType]) -> pa.DataType:
    """Undo two of Arrow's promotions, at any depth: of strings to bytes, and of decimals to floats."""
    if pa.types.is_struct(common):
        fields = []
        for field in common:
            having = [kind for kind in kinds if pa.types.is_struct(kind) and field.name in kind.names]
            inner = [kind.field(field.name).type for kind in having]
            fields.append(field.with_type(_lossless(field.type, inner)))
        return pa.struct(fields)
    if pa.types.is_list(common) or pa.types.is_large_list(common):
        inner = [kind.value_type for kind in kinds if not pa.types.is_null(kind)]
        item = common.value_field.with_type(_lossless(common.value_type, inner))
        return pa.list_(item) if pa.types.is_list(common) else pa.large_list(item)
    if pa.types.is_floating(common) and any(map(pa.types.is_decimal, kinds)):
        raise pa.ArrowTypeError("a float would round a decimal")
    # Some writers, such as Impala, store strings without marking them as text.
    if any(kind in _STRINGS for kind in kinds):
        return {pa.binary(): pa.string(), pa.large_binary(): pa.large_string()}.get(common, common)
    return common


def conformed(batch: pa.RecordBatch, schema: pa.Schema, mixed: frozenset[str], source: str) -> pa.RecordBatch:
    if batch.schema.equals(schema):
        return batch

    def column(field: pa.Field) -> pa.Array:
        if field.name not in batch.schema.names:
            return pa.nulls(batch.num_rows, field.type)
        if field.type in _STRINGS and batch[field.name].type in _BYTES:
            return _decoded(batch[field.name], field)
        if field.name not in mixed:
            return batch[field.name].cast(field.type)
        values = values_of(batch[field.name])
        return pa.array([its if isinstance(its, str | None) else as_json(its) for its in values], field.type)

    try:
        if new := set(batch.schema.names).difference(schema.names):
            raise pa.ArrowInvalid(f"it gains the column {min(new)} midway")
        return pa.record_batch(list(map(column, schema)), schema)
    except (pa.ArrowException, KeyError) as error:
        raise DsirError(
            f"{source} does not fit one schema with the rest: {error}\n"
            "Add --format jsonl --overwrite, which scores nothing again."
        ) from error


def _decoded(column: pa.Array, field: pa.Field) -> pa.Array:
    """Bytes as strings. Those that are not UTF-8 are written in base64, as in JSON."""

    def as_string(value: bytes | None) -> str | None:
        try:
            return None if value is None else value.decode()
        except UnicodeDecodeError:
            return spelled(value)

    try:
        return column.cast(field.type)
    except pa.ArrowInvalid:
        log.warning("The column %s is text in other files; its bytes that are not are in base64.", field.name)
        return pa.array(map(as_string, column.to_pylist()), field.type)


# The type of some JSON values, itself JSON: null if none is known, a name, a list of the items' shape, or an
# object of the members'. Arrow's own inference would turn dates into times, and round long integers.
Shape = Any
_MIXED = "mixed"
_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}
_NAMES = {bool: "bool", float: "float", str: "string"}
_WIDER = {frozenset(["int", "long"]): "long", frozenset(["int", "float"]): "float"}
_DEEPEST, _MOST_MEMBERS = 24, 500  # more members are a map, such as of URLs, and no set of columns


def shape_of(value: Any, depth: int = 0) -> Shape:
    if is_missing(value):
        return None
    if type(value) in _NAMES:
        return _NAMES[type(value)]
    if isinstance(value, int):
        return "int" if abs(value) <= 1 << 53 else "long" if -1 << 63 <= value < 1 << 63 else _MIXED
    if depth == _DEEPEST:
        return _MIXED
    if isinstance(value, list):
        return [reduce(_merged, (shape_of(item, depth + 1) for item in value), None)]
    members = {without_surrogates(key): shape_of(item, depth + 1) for key, item in value.items()}
    return _MIXED if depth and len(members) > _MOST_MEMBERS else members


def merged(ours: dict[str, Shape], theirs: dict[str, Shape]) -> dict[str, Shape]:
    return ours if ours == theirs else {key: _merged(ours.get(key), theirs.get(key)) for key in ours | theirs}


def _merged(ours: Shape, theirs: Shape) -> Shape:
    if ours is None or theirs is None or ours == theirs:
        return theirs if ours is None else ours
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return members if len(members := merged(ours, theirs)) <= _MOST_MEMBERS else _MIXED
    if isinstance(ours, list) and isinstance(theirs, list):
        return [_merged(ours[0], theirs[0])]
    both_plain = isinstance(ours, str) and isinstance(theirs, str)
    return _WIDER.get(frozenset([ours, theirs]), _MIXED) if both_plain else _MIXED


def table_of(records: Sequence[dict[str, Any]], shape: dict[str, Shape]) -> pa.RecordBatch:
    kind = _type(shape or {"text": "string"})
    return pa.RecordBatch.from_struct_array(pa.array([_fitted(record, shape) for record in records], kind))


def warn_of_mixed(shape: dict[str, Shape]) -> None:
    def mixed(shape: Shape, path: str) -> list[str]:
        if isinstance(shape, dict):
            return [found for key, its in shape.items() for found in mixed(its, f"{path}.{key}")]
        return mixed(shape[0], path) if isinstance(shape, list) else [path[1:]] * (shape == _MIXED)

    warn_of_strings(mixed(shape, ""))


def _type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_type(shape[0]))
    if shape and isinstance(shape, dict):
        return pa.struct({key: _type(its) for key, its in shape.items()})
    # Parquet has no struct without fields.
    return pa.null() if shape is None else _TYPES.get(shape or _MIXED, pa.string())


def _fitted(value: Any, shape: Shape) -> Any:
    if value is None or isinstance(value, str):
        return value and without_surrogates(value)
    if is_missing(value) and shape != "float":
        return None
    if shape in (_MIXED, {}):
        return without_surrogates(json.dumps(value, ensure_ascii=False))
    if isinstance(value, list):
        return [_fitted(item, shape[0]) for item in value]
    if isinstance(value, dict):
        return {
            name: _fitted(item, shape[name])
            for key, item in value.items()
            for name in [without_surrogates(key)]
        }
    return value
