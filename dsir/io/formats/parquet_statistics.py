"""Whether a Parquet file's footer shows that no row of a row group meets a condition.

A minimum and a maximum are taken only as bounds, since writers may truncate them. Where a row might have a
value of the wrong type, the row group is read, so that the error is the same as in any other format.
"""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsir.io.columns import is_number, plain
from dsir.io.conditions import ORDERS, Condition
from dsir.io.files import Partition
from dsir.io.matching import FAILS, in_precision_of, outcome
from dsir.io.tables import column_of
from dsir.io.values import DAY, exact_number_of, time_of

_NANOSECONDS = {"milliseconds": 1_000_000, "microseconds": 1_000, "nanoseconds": 1}
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_DATE_CHARACTERS = len("2024-01-31")


def ruled_out(
    file: pq.ParquetFile, partition: Partition, condition: Condition, groups: list[int]
) -> list[int]:
    """Return those of the row `groups` in which no row can meet the condition."""
    schema = file.schema_arrow
    field = condition.field
    if not column_of(field, schema.names):
        return groups if outcome(condition, plain(dict(partition).get(field))) == FAILS else []
    kind = _type_of(schema, field)
    leaves = [k for k in range(len(file.schema)) if file.schema.column(k).path == field]
    if kind is None or len(leaves) != 1 or file.schema.column(leaves[0]).max_repetition_level:
        return []
    condition = in_precision_of(condition, kind)
    chunks = (file.metadata.row_group(group).column(leaves[0]) for group in groups)
    return [
        group for group, chunk in zip(groups, chunks, strict=True) if not _may_match(condition, chunk, kind)
    ]


def _type_of(schema: pa.Schema, field: str) -> pa.DataType | None:
    """Return the type of a field that only structs lead to."""
    kind = pa.struct(schema)
    for key in [field] if field in schema.names else field.split("."):
        if not pa.types.is_struct(kind) or kind.get_field_index(key) < 0:
            return None
        kind = kind.field(key).type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return None if isinstance(kind, pa.BaseExtensionType) else kind


def _may_match(condition: Condition, chunk: pq.ColumnChunkMetaData, kind: pa.DataType) -> bool:
    statistics = chunk.statistics
    if statistics is None:
        return True
    nulls = statistics.null_count if statistics.has_null_count else None
    if nulls == chunk.num_values:
        return condition.matches_missing
    if condition.matches_missing:
        # NaN and the empty string are missing too, and are not counted as nulls.
        may_be_empty = kind in _STRINGS and not (statistics.has_min_max and statistics.min_raw)
        is_counted = kind in _STRINGS or pa.types.is_integer(kind) or pa.types.is_temporal(kind)
        if nulls != 0 or may_be_empty or not is_counted:
            return True
    if not condition.values:
        return condition.is_negated
    bounds = _bounds(condition, statistics, kind) if statistics.has_min_max else None
    if bounds is None:
        return True
    low, high = bounds
    operands = [value.encode() if isinstance(value, str) else value for value in condition.operands]
    if condition.operator in ORDERS:
        return any(ORDERS[condition.operator](bound, *operands) for bound in bounds)
    if condition.is_negated:
        return not (low == high and low in operands)
    return any(low <= operand <= high for operand in operands)


def _bounds(condition: Condition, statistics: pq.Statistics, kind: pa.DataType) -> tuple[Any, Any] | None:
    """Return bounds on a column's values, in the type of the condition's operands, if there are any."""
    low = statistics.min_raw
    high = statistics.max_raw
    if condition.kind == "text" and kind in _STRINGS:
        return low, high  # bytes, since truncating may have cut a character
    if condition.kind == "boolean" and kind == pa.bool_():
        return low, high
    if condition.kind == "number" and (is_number(kind) or pa.types.is_decimal(kind)):
        low = exact_number_of(statistics.min)
        high = exact_number_of(statistics.max)
        return (low, high) if low is not None and high is not None and low <= high else None  # not with NaN
    if condition.kind != "time":
        return None
    logical_type = json.loads(statistics.logical_type.to_json())
    if logical_type["Type"] == "Date":
        return low * DAY, high * DAY
    if logical_type["Type"] == "Timestamp":
        unit = _NANOSECONDS[logical_type["timeUnit"]]
        return low * unit // 1000, -(-high * unit // 1000)
    if kind in _STRINGS:
        first, last = (time_of(bound[:_DATE_CHARACTERS].decode(errors="replace")) for bound in (low, high))
        if first is not None and last is not None:
            return first - DAY, last + 2 * DAY  # a time's zone may move it by up to a day
    return None
