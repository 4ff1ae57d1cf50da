"""Any field of valid lines of JSON, read where the lines lie. `field_scanner.py` has the kernel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from dsir.batch import PAD, Batch, padded
from dsir.io.columns import STRING_LISTS, FieldValues, as_strings, plain
from dsir.io.field_scanner import ABSENT, BOOLEAN, FLOAT, INTEGER, NULL, OTHER, STRING, UNREAD, scan_field
from dsir.io.records import as_label, find_field, record_of
from dsir.io.values import list_in_cell
from dsir.simd.jit import Bytes, Integers

_LONGEST_EXACT_INTEGER = 15  # characters, so that a float holds it


@dataclass(frozen=True)
class JsonFields:
    """The `RowFields` of the lines at `starts` of a padded buffer."""

    data: Bytes
    starts: Integers
    sizes: Integers  # with the newlines
    header: Sequence[str] = ()  # if the lines are from CSV: the column names, whose case does not count

    def values(self, field: str) -> FieldValues:
        field = next(iter(columns_named(field, self.header)), field)
        kinds, texts = self._scan(field)
        if (lists := self._as_lists(kinds, texts)) is not None:
            return FieldValues(lists, {}, kinds == ABSENT)
        counts = np.bincount(kinds, minlength=UNREAD + 1)
        if counts[STRING] >= counts[INTEGER] + counts[FLOAT] + counts[BOOLEAN]:
            array_type = pa.large_string()
            usual = kinds == STRING
            if self.header:  # such a cell may spell a list
                usual &= (texts.sizes == 0) | (texts.data[texts.offsets[:-1]] != ord("["))
        elif counts[FLOAT]:
            array_type = pa.float64()
            usual = (kinds == FLOAT) | ((kinds == INTEGER) & (texts.sizes <= _LONGEST_EXACT_INTEGER))
        elif counts[INTEGER]:
            array_type = pa.int64()
            usual = kinds == INTEGER
        else:
            array_type = pa.bool_()
            usual = kinds == BOOLEAN
        absent = kinds == ABSENT
        unusual = {}
        for row in np.flatnonzero(~usual & ~absent & (kinds != NULL)).tolist():
            if kinds[row] == UNREAD:
                keys, value = self._parse_line(row, field)
                absent[row] = not keys
            elif kinds[row] == STRING:
                items = list_in_cell(texts[row]) if self.header else None
                value = texts[row] if items is None else items
            else:
                value = json.loads(texts[row])
            unusual[row] = plain(value)
        return FieldValues(as_strings(texts, usual).cast(array_type), unusual, absent)

    def labels(self, field: str) -> Batch:
        field = next(iter(columns_named(field, self.header)), field)
        kinds, texts = self._scan(field)
        respelled = np.flatnonzero((kinds == FLOAT) | (kinds == OTHER))  # so that 1.50 is 1.5
        unread = np.flatnonzero(kinds == UNREAD)
        if not len(respelled) + len(unread):
            return texts
        encoded = as_strings(texts.take(respelled)).dictionary_encode()
        values = [self._parse_line(row, field)[1] for row in unread.tolist()]
        values += map(json.loads, encoded.dictionary.to_pylist())
        sources = np.arange(len(texts))
        sources[unread] = len(texts) + np.arange(len(unread))
        sources[respelled] = len(texts) + len(unread) + encoded.indices.to_numpy()
        return Batch.join([texts, Batch.of(map(as_label, values))]).take(sources)

    def _as_lists(self, kinds: Bytes, texts: Batch) -> pa.Array | None:
        """Return the values as an array if all that are not missing are lists of strings, or else None."""
        present = texts.sizes > 0
        if not present.any() or (texts.data[texts.offsets[:-1][present]] != ord("[")).any():
            return None
        is_read = (kinds == OTHER) | (kinds == NULL) | (kinds == ABSENT)
        if not (self.header or is_read.all()):
            return None
        encoded = as_strings(texts, present).dictionary_encode()
        try:
            lists = list(map(list_in_cell if self.header else orjson.loads, encoded.dictionary.to_pylist()))
            return None if None in lists else pa.array(lists, STRING_LISTS).take(encoded.indices)
        except (ValueError, TypeError):
            return None

    def _scan(self, field: str) -> tuple[Bytes, Batch]:
        """Return the kind of each line's value, and its text."""
        starts = np.ascontiguousarray(self.starts)
        ends = starts + self.sizes
        if len(ends) and (ends.max() + PAD > len(self.data) or (self.data[ends - 1] != ord("\n")).any()):
            raise ValueError("the scanner needs a newline after each line, and padding after the last")
        keys = _keys(field)
        kinds = np.empty(len(starts), np.uint8)
        out = padded(int(self.sizes.sum()))
        offsets = np.empty(len(starts) + 1, np.int64)
        scan_field(self.data, starts, ends - starts, keys.data, keys.offsets, kinds, out, offsets)
        return kinds, Batch(out[: offsets[-1] + PAD].copy(), offsets)

    def _parse_line(self, row: int, field: str) -> tuple[list[str], Any]:
        start = self.starts[row]
        return find_field(record_of(self.data[start : start + self.sizes[row]].tobytes()), field)


def columns_named(field: str, header: Sequence[str]) -> list[str]:
    """Return the names in `header` that equal `field`; failing that, those that differ only in case."""
    exact = [name for name in header if name == field]
    return exact or [name for name in header if name.casefold() == field.casefold()]


@cache
def _keys(field: str) -> Batch:
    return Batch.of([*field.split("."), field])
