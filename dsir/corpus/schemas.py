"""One Parquet schema for tables that may have several. Where a field has no one type, it becomes a string."""

import logging
from collections.abc import Sequence

import pyarrow as pa

from dsir.corpus.table import as_json, values_of
from dsir.errors import DsirError, some_of

log = logging.getLogger(__name__)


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
            each = [pa.schema({name: kind}) for kind in sorted(kinds, key=str)]
            fields[name] = pa.unify_schemas(each, promote_options="permissive").field(0).type
        except pa.ArrowException:
            fields[name] = pa.string()
            mixed.append(name)
    warn_of_strings(mixed)
    return pa.schema(fields), frozenset(mixed)


def conformed(batch: pa.RecordBatch, schema: pa.Schema, mixed: frozenset[str], source: str) -> pa.RecordBatch:
    if batch.schema.equals(schema):
        return batch

    def column(field: pa.Field) -> pa.Array:
        if field.name not in batch.schema.names:
            return pa.nulls(batch.num_rows, field.type)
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
