"""One Parquet schema for tables that may have several. Where a field has no one type, it becomes a string."""

import logging
from collections.abc import Sequence

import pyarrow as pa

from dsir.corpus.records import spelled
from dsir.corpus.table import as_json, values_of
from dsir.errors import DsirError, some_of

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
