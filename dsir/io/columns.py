"""One field of many rows as an Arrow array, so that no Python object is made for a usual value."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from typing import Any, Protocol
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.io.records import without_surrogates
from dsir.io.values import NUMBER, number_of
from dsir.simd.jit import Floats, Integers

Mask = NDArray[np.bool_]

STRING_LISTS = pa.large_list(pa.large_string())
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


@dataclass(frozen=True)
class FieldValues:
    """A field's value in each of some rows."""

    array: pa.Array  # of a simple type or STRING_LISTS, and null where the value is missing or unusual
    unusual: Mapping[int, Any]  # by row: the values that are not of the array's type
    absent: Mask  # whether a row lacks the field, rather than having null in it
    absent_from_file: bool = False  # whether a table's schema shows that none of its rows has the field

    @classmethod
    def of_objects(cls, found: Sequence[tuple[list[str], Any]]) -> "FieldValues":
        """Return the values that `records.find_field` found in each row."""
        unusual = {row: plain(value) for row, (_, value) in enumerate(found) if value is not None}
        return cls(pa.nulls(len(found)), unusual, np.array([not keys for keys, _ in found], bool))

    @classmethod
    def of_array(cls, array: pa.Array) -> "FieldValues | None":
        """Return the values of a table's column, or None if its type is not a simple one."""
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        kind = array.type
        if kind in _STRINGS:
            array = array.cast(pa.large_binary())
            try:
                array = array.cast(pa.large_string())
            except pa.ArrowInvalid:  # Parquet's reader does not check that strings are UTF-8
                return cls.of_objects([([""], value) for value in array.to_pylist()])
        elif (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and kind.value_type in _STRINGS:
            try:
                array = array.cast(pa.large_list(pa.large_binary())).cast(STRING_LISTS)
            except pa.ArrowInvalid:
                return None
        elif pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            array = array if pa.types.is_date32(kind) else array.cast(pa.timestamp("us"), safe=False)
        elif not (is_number(kind) or pa.types.is_decimal(kind) or kind in (pa.bool_(), pa.null())):
            return None
        return cls(array, {}, np.zeros(len(array), bool))

    @classmethod
    def of_no_column(cls, rows: int) -> "FieldValues":
        """Return the values of a field that a table's schema lacks."""
        return cls(pa.nulls(rows), {}, np.ones(rows, bool), absent_from_file=True)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int) -> Any:
        return self.unusual[row] if row in self.unusual else _as_objects(self.array.slice(row, 1))[0]

    def distinct(self, rows: Mask) -> Iterator[tuple[list[Any], Integers, Integers]]:
        """Yield groups of the values of these `rows`, other than null, as Python objects.

        Each group has its values, its rows, and for each row the index of its value.
        """
        if not rows.any():
            return
        usual = np.flatnonzero(rows & as_mask(self.array.is_valid()))
        if self.array.type == STRING_LISTS:
            yield self.array.take(usual).to_pylist(), usual, np.arange(len(usual))
        elif len(usual):
            array = self.array.take(usual)
            if pa.types.is_float16(array.type):
                array = array.cast(pa.float64())
            encoded = array.dictionary_encode()
            yield _as_objects(encoded.dictionary), usual, encoded.indices.to_numpy()
        if unusual := [row for row in self.unusual if rows[row]]:
            yield [self.unusual[row] for row in unusual], np.array(unusual), np.arange(len(unusual))

    def plain_floats(self) -> Floats:
        """Return the values that Arrow can read as numbers, and NaN for all the others."""
        array = self.array
        if pa.types.is_decimal(array.type):  # a direct cast does not give the nearest float
            array = array.cast(pa.large_string())
        if array.type == pa.large_string():
            with suppress(pa.ArrowInvalid):
                return np.array(array.cast(pa.float64()).to_numpy(zero_copy_only=False))
            array = pc.if_else(pc.match_substring_regex(array, f"^{NUMBER}$"), array, None)
        elif not is_number(array.type):
            return np.full(len(self), np.nan)
        return np.array(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def numbers(self) -> Floats:
        """Return `values.number_of` each value."""
        numbers = self.plain_floats()
        for values, rows, indices in self.distinct(np.isnan(numbers)):
            numbers[rows] = np.array(list(map(number_of, values)))[indices]
        return numbers


class RowFields(Protocol):
    """Gives any field of some rows. `field` is a dotted path."""

    def values(self, field: str) -> FieldValues:
        """Return each row's `field`."""

    def labels(self, field: str) -> Batch:
        """Return each row's `field`, of any type, as a string. A missing value is empty."""


def plain(value: Any) -> Any:
    """Return a Python object with valid strings in place of its bytes, times and UUIDs, also within lists."""
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str | UUID):
        return without_surrogates(str(value))
    return value.isoformat() if isinstance(value, date | time) else value


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def as_mask(booleans: pa.Array) -> Mask:
    """Return Arrow's booleans as NumPy's, with False for null."""
    if booleans.null_count:
        booleans = booleans.fill_null(False)
    return np.array(booleans.to_numpy(zero_copy_only=False), bool)


def as_strings(batch: Batch, valid: Mask | None = None) -> pa.Array:
    """Return a batch as an Arrow array of strings, null where not `valid`, without copying the text."""
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(np.ascontiguousarray(batch.offsets)), pa.py_buffer(batch.data)]
    return pa.Array.from_buffers(pa.large_string(), len(batch), buffers)


def _as_objects(array: pa.Array) -> list[Any]:
    """Times become strings, as in JSON. Python's own times end in the year 9999."""
    if pa.types.is_temporal(array.type):
        array = array.cast(pa.large_string())
    return list(array.to_pylist())
