"""Find one Parquet schema for all output records. A field that has no single type becomes a string.

For tables, `common_schema` unifies their schemas and `cast_to_schema` converts each batch. For JSON records,
`shape_of` and `merged` infer the types and `table_of` converts the records.
"""

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from dsir.errors import DsirError, some_of
from dsir.io.records import as_json_string, is_missing, without_surrogates
from dsir.io.tables import as_json, values_of
from dsir.logs import Log

log = Log(__name__)

_STRING_TYPES = (pa.string(), pa.large_string())
_STRING_OF_BINARY = {pa.binary(): pa.string(), pa.large_binary(): pa.large_string()}

# The type of some JSON values, itself JSON: null if unknown, a scalar's name, a list of the items' shape, or
# an object of the members' shapes. Arrow's inference would turn dates into times, and round long integers.
JsonShape = Any
_MIXED = "mixed"
_SCALAR_SHAPES = {bool: "bool", float: "float", str: "string"}
_ARROW_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}
_WIDER_SHAPE = {frozenset(["int", "long"]): "long", frozenset(["int", "float"]): "float"}
_MAX_DEPTH = 24
_MAX_MEMBERS = 500  # an object with more is a map, such as one keyed by URLs, and not a set of columns


def common_schema(schemas: Sequence[pa.Schema]) -> tuple[pa.Schema, frozenset[str]]:
    """Return a schema that holds tables of all `schemas`, and the columns that have no single type."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas[0], frozenset()
    column_types: dict[str, set[pa.DataType]] = {}
    for field in (field for schema in schemas for field in schema):
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        column_types.setdefault(field.name, set()).add(value_type)
    fields = {}
    mixed = []
    for name, types in column_types.items():
        one_column_schemas = [pa.schema({name: kind}) for kind in sorted(types, key=str)]
        try:
            unified = pa.unify_schemas(one_column_schemas, promote_options="permissive")
            fields[name] = _lossless(unified.field(0).type, list(types))
        except pa.ArrowException:
            fields[name] = pa.string()
            mixed.append(name)
    _warn_of_strings(mixed)
    return pa.schema(fields), frozenset(mixed)


def _lossless(common: pa.DataType, types: Sequence[pa.DataType]) -> pa.DataType:
    """Undo two of Arrow's promotions of `types`, at any depth: strings to bytes, and decimals to floats."""
    if pa.types.is_struct(common):
        structs = list(filter(pa.types.is_struct, types))
        fields = []
        for field in common:
            inner = [struct.field(field.name).type for struct in structs if field.name in struct.names]
            fields.append(field.with_type(_lossless(field.type, inner)))
        return pa.struct(fields)
    if pa.types.is_list(common) or pa.types.is_large_list(common):
        inner = [kind.value_type for kind in types if not pa.types.is_null(kind)]
        item = common.value_field.with_type(_lossless(common.value_type, inner))
        return pa.list_(item) if pa.types.is_list(common) else pa.large_list(item)
    if pa.types.is_floating(common) and any(map(pa.types.is_decimal, types)):
        raise pa.ArrowTypeError("a float would round a decimal")
    if any(kind in _STRING_TYPES for kind in types):  # some writers, such as Impala, store strings as bytes
        return _STRING_OF_BINARY.get(common, common)
    return common


def cast_to_schema(
    batch: pa.RecordBatch, schema: pa.Schema, mixed: frozenset[str], source: str
) -> pa.RecordBatch:
    """Convert a batch of the file `source` to the `schema` and `mixed` columns from `common_schema`."""
    if batch.schema.equals(schema):
        return batch

    def column(field: pa.Field) -> pa.Array:
        if field.name not in batch.schema.names:
            return pa.nulls(batch.num_rows, field.type)
        array = batch[field.name]
        if field.type in _STRING_TYPES and array.type in _STRING_OF_BINARY:
            return _decode_bytes(array, field)
        if field.name not in mixed:
            return array.cast(field.type)
        strings = [value if isinstance(value, str | None) else as_json(value) for value in values_of(array)]
        return pa.array(strings, field.type)

    try:
        if new_columns := set(batch.schema.names).difference(schema.names):
            raise pa.ArrowInvalid(f"it gains the column {min(new_columns)} midway")
        return pa.record_batch(list(map(column, schema)), schema)
    except (pa.ArrowException, KeyError) as error:
        raise DsirError(
            f"{source} does not fit one schema with the rest: {error}\n"
            "Add --format jsonl --overwrite, which scores nothing again."
        ) from error


def _decode_bytes(column: pa.Array, field: pa.Field) -> pa.Array:
    """Convert bytes to strings. A value that is not UTF-8 is written in base64, as it is in JSON output."""

    def as_string(value: bytes | None) -> str | None:
        try:
            return None if value is None else value.decode()
        except UnicodeDecodeError:
            return as_json_string(value)

    try:
        return column.cast(field.type)
    except pa.ArrowInvalid:
        log.warning("The column %s is text in other files; its bytes that are not are in base64.", field.name)
        return pa.array(map(as_string, column.to_pylist()), field.type)


def shape_of(value: Any, depth: int = 0) -> JsonShape:
    """Return the shape of a JSON value. An integer is a "long" if a float would round it."""
    if is_missing(value):
        return None
    if type(value) in _SCALAR_SHAPES:
        return _SCALAR_SHAPES[type(value)]
    if isinstance(value, int):
        if abs(value) <= 1 << 53:
            return "int"
        return "long" if -1 << 63 <= value < 1 << 63 else _MIXED
    if depth == _MAX_DEPTH:
        return _MIXED
    if isinstance(value, list):
        return [reduce(_merge_values, (shape_of(item, depth + 1) for item in value), None)]
    members = {without_surrogates(key): shape_of(item, depth + 1) for key, item in value.items()}
    return _MIXED if depth and len(members) > _MAX_MEMBERS else members


def merge_shapes(left: dict[str, JsonShape], right: dict[str, JsonShape]) -> dict[str, JsonShape]:
    """Return the shape that fits records of both shapes."""
    if left == right:
        return left
    return {key: _merge_values(left.get(key), right.get(key)) for key in left | right}


def _merge_values(left: JsonShape, right: JsonShape) -> JsonShape:
    if left is None or right is None or left == right:
        return right if left is None else left
    if isinstance(left, dict) and isinstance(right, dict):
        members = merge_shapes(left, right)
        return members if len(members) <= _MAX_MEMBERS else _MIXED
    if isinstance(left, list) and isinstance(right, list):
        return [_merge_values(left[0], right[0])]
    both_scalars = isinstance(left, str) and isinstance(right, str)
    return _WIDER_SHAPE.get(frozenset([left, right]), _MIXED) if both_scalars else _MIXED


def table_of(records: Sequence[dict[str, Any]], shape: dict[str, JsonShape]) -> pa.RecordBatch:
    """Convert JSON `records` to a table with the columns of `shape`, which must fit them all."""
    struct = _arrow_type(shape or {"text": "string"})
    return pa.RecordBatch.from_struct_array(pa.array([_coerce(record, shape) for record in records], struct))


def _arrow_type(shape: JsonShape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        fields = {key: _arrow_type(member) for key, member in shape.items()}
        return pa.struct(fields) if fields else pa.string()  # Parquet has no struct without fields
    return pa.null() if shape is None else _ARROW_TYPES.get(shape, pa.string())


def shape_of_type(kind: pa.DataType) -> JsonShape:
    """Return a shape for which `table_of` gives this type, or else strings."""
    if pa.types.is_list(kind):
        return [shape_of_type(kind.value_type)]
    if pa.types.is_struct(kind):
        return {member.name: shape_of_type(member.type) for member in kind}
    if pa.types.is_null(kind):
        return None
    return next((shape for shape, arrow_type in _ARROW_TYPES.items() if arrow_type == kind), "string")


def _coerce(value: Any, shape: JsonShape) -> Any:
    """Return a JSON value as Arrow accepts it for `_arrow_type(shape)`."""
    if value is None or isinstance(value, str):
        return value and without_surrogates(value)
    if is_missing(value) and shape != "float":
        return None
    if shape in (_MIXED, {}):
        return without_surrogates(json.dumps(value, ensure_ascii=False))
    if isinstance(value, list):
        return [_coerce(item, shape[0]) for item in value]
    if isinstance(value, dict):
        members = zip(map(without_surrogates, value), value.values(), strict=True)
        return {key: _coerce(item, shape[key]) for key, item in members}
    return value


def warn_of_mixed(shape: dict[str, JsonShape]) -> None:
    """Warn of the fields of `shape`, at any depth, that have no single type."""
    _warn_of_strings([path.removeprefix(".") for path in _mixed_paths(shape, "")])


def _mixed_paths(shape: JsonShape, path: str) -> Iterator[str]:
    if isinstance(shape, dict):
        for key, member in shape.items():
            yield from _mixed_paths(member, f"{path}.{key}")
    elif isinstance(shape, list):
        yield from _mixed_paths(shape[0], path)
    elif shape == _MIXED:
        yield path


def _warn_of_strings(names: Sequence[str]) -> None:
    if names:
        log.warning(
            "No one Parquet type fits, so written as strings, with JSON for the rest: %s.", some_of(names)
        )
