"""Which of many rows meet a condition. Arrow and NumPy decide on the usual values, `Condition` on others."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsir.io.columns import STRING_LISTS, FieldValues, Mask, as_mask
from dsir.io.conditions import ORDERS, Condition, Kind, WrongType
from dsir.io.values import as_float, exact_number_of

FAILS, MATCHES, WRONG_TYPE = range(3)

_EXACT_BELOW = 2.0**53  # from here on, several integers round to one float
_ARROW_ORDERS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


def outcomes(condition: Condition, values: FieldValues) -> NDArray[np.int8]:
    """Return FAILS, MATCHES or WRONG_TYPE for each row."""
    if values.array.type == STRING_LISTS:
        return _outcomes_of_lists(condition, values.array)
    condition = in_precision_of(condition, values.array.type)
    result = np.full(len(values), condition.matches_missing, np.int8)
    holds, decided = _compare_at_once(condition, values)
    result[decided] = holds[decided] != condition.is_negated
    for distinct, rows, indices in values.distinct(~decided):
        result[rows] = np.array([outcome(condition, value) for value in distinct])[indices]
    return result


def outcome(condition: Condition, value: Any) -> int:
    """Return FAILS, MATCHES or WRONG_TYPE for one value."""
    try:
        return MATCHES if condition.matches(value) else FAILS
    except WrongType:
        return WRONG_TYPE


def in_precision_of(condition: Condition, kind: pa.DataType) -> Condition:
    """Return the condition for a column of narrow floats, in which 0.1 is 0.10000000149 or the like."""
    if kind not in (pa.float16(), pa.float32()) or None in map(exact_number_of, condition.values):
        return condition
    values = []
    for value in condition.values:
        with np.errstate(over="ignore"):
            narrow = np.dtype(f"float{kind.bit_width}").type(float(value))
        is_its_spelling = float(str(narrow)) == float(value)
        values.append(repr(float(narrow)) if is_its_spelling else value)
    return replace(condition, values=tuple(values))


def _outcomes_of_lists(condition: Condition, lists: pa.Array) -> NDArray[np.int8]:
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(lists)), sizes)  # of each item
    items = FieldValues(lists.flatten(), {}, np.zeros(len(rows), bool))
    results = outcomes(replace(condition, has_null=False), items)
    kind: Kind = "number" if condition.kind == "number" else "text"  # only as a number is "nan" missing
    is_present = outcomes(Condition(condition.field, "!=", (), kind), items) == MATCHES

    def for_any_item(mask: Mask) -> Mask:
        return np.bincount(rows[mask], minlength=len(lists)) > 0

    if condition.is_negated:
        matches = ~for_any_item(is_present & (results == FAILS))
    else:
        matches = for_any_item(results == MATCHES)
    is_missing = as_mask(lists.is_null()) | ((sizes > 0) & ~for_any_item(is_present))
    result = np.where(is_missing, condition.matches_missing, matches).astype(np.int8)
    result[for_any_item(results == WRONG_TYPE)] = WRONG_TYPE
    return result


def _compare_at_once(condition: Condition, values: FieldValues) -> tuple[Mask, Mask]:
    """Return whether the operator, without its negation, holds for each row, and where that is certain."""
    array = values.array
    if condition.kind == "number":
        numbers = values.plain_floats()
        operands = list(map(as_float, condition.operands))
        may_be_rounded = (np.abs(numbers) >= _EXACT_BELOW) & np.isin(numbers, operands)
        return _holds(condition, numbers, operands), ~np.isnan(numbers) & ~may_be_rounded
    if condition.kind == "time" and (times := _as_times(array)) is not None:
        microseconds = times.cast(pa.int64()).fill_null(0).to_numpy()
        return _holds(condition, microseconds, list(condition.operands)), as_mask(times.is_valid())
    if condition.kind in ("text", "pattern") and array.type == pa.large_string():
        return _holds_for_strings(condition, array), as_mask(pc.binary_length(array).cast(pa.bool_()))
    if not condition.values:
        is_nan = np.isnan(values.plain_floats()) if pa.types.is_floating(array.type) else False
        return np.zeros(len(values), bool), as_mask(array.is_valid()) & ~np.array(is_nan)
    return np.zeros(len(values), bool), np.zeros(len(values), bool)


def _holds(condition: Condition, keys: NDArray[Any], operands: list[Any]) -> Mask:
    if condition.operator in ORDERS:
        return np.asarray(ORDERS[condition.operator](keys, *operands))
    return np.isin(keys, operands)


def _holds_for_strings(condition: Condition, strings: pa.Array) -> Mask:
    if condition.kind == "pattern":  # Arrow's expressions lack lookaheads, and its \w is ASCII
        search = condition.pattern.search
        return np.array([bool(text and search(text)) for text in strings.to_pylist()], bool)
    operands = pa.array(condition.values, pa.large_string())
    if condition.operator in ORDERS:
        return as_mask(pc.call_function(_ARROW_ORDERS[condition.operator], [strings, operands[0]]))
    return as_mask(pc.is_in(strings, operands))


def _as_times(array: pa.Array) -> pa.Array | None:
    """Return dates, times or their strings as timestamps, if Arrow can read all that are not empty."""
    if array.type == pa.large_string():
        array = pc.if_else(pc.binary_length(array).cast(pa.bool_()), array, None)
    elif not pa.types.is_temporal(array.type):
        return None
    for kind in (pa.timestamp("us", "UTC"), pa.timestamp("us")):  # strings with a zone, and without
        with suppress(pa.ArrowInvalid):
            array.drop_null()[:1].cast(kind)  # it is slow to fail on every row
            return array.cast(kind)
    return None
