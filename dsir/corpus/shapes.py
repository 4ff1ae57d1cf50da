"""One Parquet schema for rows of JSON. Where a field has no one type, it becomes a string."""

import json
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from dsir.corpus.records import is_missing, without_surrogates
from dsir.corpus.schemas import warn_of_strings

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
