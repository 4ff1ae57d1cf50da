"""The kernel that converts rows of CSV to lines of JSON. `convert_rows`, at the end, is its entry point.

`csv.py` defines the result, with Python's `csv` and orjson. The kernel stops at a row that may need any of
its rules for blank rows, repeated headers, a wrong number of cells or wrong quotes. Arrow's reader cannot do
this job: it accepts wrong quotes, and gives no line numbers.

Throughout, `at` is a position in the input `data`, and `to` is a position in the output `out`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from numba import types

from dsir.batch import Batch
from dsir.simd import utf8
from dsir.simd.jit import Bytes, Integers, helper, kernel
from dsir.simd.vectors import (
    I64,
    VECTOR,
    WIDTH,
    Array,
    copy64,
    count_bits,
    first_bits,
    get,
    instruction,
    lowest_bit,
    matcher,
    put,
    splat,
)

_UNSURE = -1  # in place of a position: Python must read this row
_SPARE = 2 * WIDTH  # of the output: for one vector, and for an escape or a row's end after it
_NEVER_IN_UTF8 = 0xFF
_MAY_FOLD_TO_ASCII = (
    b"\xc3\xc4\xc5\xc7\xe1\xe2\xef"  # the first bytes of characters such as ß, which folds to ss
)
_QUOTE, _SPACE, _TAB, _NEWLINE, _RETURN, _CLOSE_OBJECT = b'" \t\n\r}'

_IS_SPACE = np.array([chr(point).isspace() for point in range(ord("\u3000") + 1)], np.uint8)
# How each byte up to the backslash is written in a string. CR is a line end, and those become LF.
_WRITTEN = [orjson.dumps(chr(byte).replace("\r", "\n"))[1:-1] for byte in range(ord("\\") + 1)]
_ESCAPES = np.array(list(b"".join(_WRITTEN) + bytes(WIDTH)), np.uint8)
_ESCAPE_OFFSETS = np.cumsum([0, *map(len, _WRITTEN)])

# Each gives a mask of the next 64 bytes, with a bit for each byte that matches.
_quotes = matcher(b'"')
_tabs = matcher(b"\t")
_newlines = matcher(b"\n")
_returns = matcher(b"\r")
_to_escape = matcher(b'"', b"\\", b"\x00\x1f")
_bom_1, _bom_2, _bom_3 = (matcher(bytes([byte])) for byte in b"\xef\xbb\xbf")


def _emit_equal(code: Any, data: Array, at: Any, byte: Any) -> Any:
    return code.bitcast(code.icmp_unsigned("==", data.load(at, VECTOR), splat(code, byte, VECTOR)), I64)


_equal_to: Callable[[Bytes, int, int], int] = instruction(types.int64, _emit_equal)


class CsvColumns(NamedTuple):
    """A table's header, as the kernel takes it."""

    separator: int
    spaced: bool  # whether spaces before a cell are skipped
    total: int  # how many columns there are, with those at the end that have no name
    after_text: int  # the column after the last that has text
    keys: Bytes  # for each named column, the JSON between the cell before it and its own
    key_offsets: Integers
    is_text: Bytes  # for each named column; the others are trimmed
    begins_name: Bytes  # for each byte, whether a repeat of a column's name may begin with it
    longest_name: int  # the most bytes that such a repeat may have

    @classmethod
    def of(
        cls, names: Sequence[str], keys: Sequence[str], fields: Sequence[str], separator: str, spaced: bool
    ) -> "CsvColumns":
        """Describe a table whose first columns have these distinct `keys`, with its text in `fields`.

        `names` are as in the header, for all columns. A separator that is not ASCII stands for none.
        """
        before_cells = Batch.of_bytes(
            [(b'",' if k else b"{") + orjson.dumps(key) + b':"' for k, key in enumerate(keys)]
        )
        folded = [name.casefold() for name in names]
        initials = "".join(name[:1] for name in folded)
        begins_name = np.zeros(256, np.uint8)
        begins_name[list((initials + initials.upper()).encode() + _MAY_FOLD_TO_ASCII)] = True
        if not initials.isascii():
            begins_name[0x80:] = True
        return cls(
            separator=ord(separator) if separator.isascii() else _NEVER_IN_UTF8,
            spaced=spaced,
            total=len(names),
            after_text=1 + max((k for k, key in enumerate(keys) if key in fields), default=0),
            keys=before_cells.data,
            key_offsets=before_cells.offsets,
            is_text=np.array([key in fields for key in keys], np.uint8),
            begins_name=begins_name,
            longest_name=4 * max(map(len, folded)) if len(keys) > 1 else 0,
        )


@helper
def _find_cell(data: Bytes, at: int, stop: int, separator: int) -> int:
    """Return the position after the cell at `at`, with its quotes. It is `stop` or more if that cuts it."""
    if get(data, at) != _QUOTE:
        while at < stop:
            ends = _equal_to(data, at, separator) | _newlines(data, at) | _returns(data, at)
            if ends:
                return at + lowest_bit(ends)
            at += WIDTH
        return stop
    at += 1
    while at < stop:
        quotes = _quotes(data, at)
        if not quotes:
            at += WIDTH
            continue
        at += lowest_bit(quotes) + 1
        if get(data, at) != _QUOTE:
            return at
        at += 1
    return stop


@helper
def _is_space(point: int) -> bool:
    return point < len(_IS_SPACE) and get(_IS_SPACE, point) == 1


@helper
def _trim(data: Bytes, start: int, stop: int) -> tuple[int, int]:
    """Return the bounds of what `str.strip` leaves of `data[start:stop]`."""
    while start < stop:
        point, width = utf8.decode(data, start)
        if not _is_space(point):
            break
        start += width
    while start < stop:
        last = stop - 1
        while last > start and get(data, last) & 0xC0 == 0x80:
            last -= 1
        if not _is_space(utf8.decode(data, last)[0]):
            break
        stop = last
    return start, stop


@helper
def _write_key(columns: CsvColumns, column: int, out: Bytes, to: int) -> int:
    """Write what comes before a cell of this column, and return `to` after it."""
    start = get(columns.key_offsets, column)
    size = get(columns.key_offsets, column + 1) - start
    if to + size + _SPARE > len(out):
        return _UNSURE
    for done in range(0, size, WIDTH):
        copy64(columns.keys, start + done, out, to + done)
    return to + size


@helper
def _write_cell(data: Bytes, at: int, stop: int, is_quoted: bool, out: Bytes, to: int) -> int:
    """Write `data[at:stop]` as the inside of a JSON string, and return `to` after it."""
    while at < stop:
        if to + _SPARE + WIDTH > len(out):
            return _UNSURE
        copy64(data, at, out, to)
        special = _to_escape(data, at)
        if not special and at + WIDTH <= stop:
            at += WIDTH
            to += WIDTH
            continue
        plain = lowest_bit(special)
        if at + plain >= stop:
            return to + stop - at
        at += plain
        to += plain
        byte = get(data, at)
        escape = get(_ESCAPE_OFFSETS, byte)
        copy64(_ESCAPES, escape, out, to)
        to += get(_ESCAPE_OFFSETS, byte + 1) - escape
        is_pair = (is_quoted and byte == _QUOTE) or (byte == _RETURN and get(data, at + 1) == _NEWLINE)
        at += 1 + is_pair
    return to


@helper
def _skip_line_end(data: Bytes, at: int) -> int:
    """Skip LF, CRLF or CR, if one is at `at`."""
    at += get(data, at) == _RETURN
    return at + (get(data, at) == _NEWLINE)


@helper
def _shows_data(data: Bytes, start: int, stop: int, columns: CsvColumns) -> bool:
    """Return whether a trimmed cell shows that its row is neither blank nor the header again."""
    size = stop - start
    return size > columns.longest_name or (size > 0 and not get(columns.begins_name, get(data, start)))


@helper
def _write_row(
    data: Bytes, at: int, stop: int, columns: CsvColumns, out: Bytes, to: int
) -> tuple[int, int, int]:
    """Convert the row at `at`. Return `at` and `to` after it, and its number of cells.

    If `to` is unsure, `at` is how far the row was read.
    """
    cells = 0
    has_data = False
    looks_cut = False
    for column in range(len(columns.is_text)):
        to = _write_key(columns, column, out, to)
        if to == _UNSURE:
            return at, _UNSURE, cells
        if column:
            if get(data, at) != columns.separator:  # a missing cell is empty
                continue
            at += 1
        cells += 1
        while columns.spaced and get(data, at) == _SPACE:
            at += 1
        is_quoted = get(data, at) == _QUOTE
        start = at + is_quoted
        at = _find_cell(data, at, stop, columns.separator)
        if at >= stop:
            return at, _UNSURE, cells
        end = at - is_quoted
        looks_cut |= column == columns.after_text and get(data, start) == _SPACE
        first, last = _trim(data, start, end)
        has_data |= _shows_data(data, first, last, columns)
        if not get(columns.is_text, column):
            start = first
            end = last
        to = _write_cell(data, start, end, is_quoted, out, to)
        if to == _UNSURE:
            return at, _UNSURE, cells
    while get(data, at) == columns.separator:
        at += 1
        cells += 1
    after = _skip_line_end(data, at)
    if after == at or not has_data or (looks_cut and cells > columns.total):
        return at, _UNSURE, cells
    put(out, to, _QUOTE)
    put(out, to + 1, _CLOSE_OBJECT)
    put(out, to + 2, _NEWLINE)
    return after, to + 3, cells


@helper
def _count_lines(data: Bytes, start: int, stop: int, columns: CsvColumns) -> int:
    """Return the number of lines of the row in `data[start:stop]`, unless its bytes leave room for doubt."""
    lines = 0
    tabs = 0
    for at in range(start, stop, WIDTH):
        inside = first_bits(min(stop - at, WIDTH))
        lines += count_bits(inside & (_newlines(data, at) | _returns(data, at) & ~_newlines(data, at + 1)))
        tabs += count_bits(inside & _tabs(data, at))
        marks = inside & _bom_1(data, at) & _bom_2(data, at + 1) & _bom_3(data, at + 2)
        # A byte-order mark that begins a line is dropped.
        if marks and marks & ((_newlines(data, at) | _returns(data, at)) << 1 | 1):
            return _UNSURE
    may_be_rows = columns.separator == _TAB and lines > 1 and tabs == lines * (columns.total - 1)
    return _UNSURE if may_be_rows or not utf8.is_valid(data, start, stop) else lines


@kernel
def convert_rows(
    columns: CsvColumns,
    all_padded: Bytes,
    data: Bytes,
    stop: int,
    out: Bytes,
    offsets: Integers,
    starts: Integers,
    line_numbers: Integers,
) -> tuple[int, bool]:
    """Convert rows until the arrays fill or a row is unusual. Given two arguments, this is a `Kernel`.

    `all_padded` is the row checker's flag, which the kernel keeps current. Zeros must follow `data[:stop]`.
    """
    for row in range(len(offsets) - 1):
        start = starts[row]
        after = _skip_line_end(data, start)
        while start < after < stop:  # empty lines
            start = after
            starts[row] = start
            line_numbers[row] += 1
            after = _skip_line_end(data, start)
        if after >= stop:
            return row, True
        at, to, cells = _write_row(data, start, stop, columns, out, offsets[row])
        if to == _UNSURE or at >= stop:  # a CR at the very end may be half of a CRLF
            return row, at >= stop
        lines = _count_lines(data, start, at, columns)
        is_full = cells == columns.total or cells == len(columns.is_text)
        is_short = columns.after_text < cells < columns.total
        is_padded = cells > columns.total and (columns.after_text == columns.total or all_padded[0] == 1)
        if lines == _UNSURE or not (is_full or is_short or is_padded):
            return row, False
        if is_full:
            all_padded[0] = False
        offsets[row + 1] = to
        starts[row + 1] = at
        line_numbers[row + 1] = line_numbers[row] + lines
    return len(offsets) - 1, False
