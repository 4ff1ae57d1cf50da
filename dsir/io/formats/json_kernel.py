"""The kernel that puts each record of a JSON file on one line. `convert_values` is its entry point.

It follows only strings and brackets, and leaves the syntax for the scanner to check. So that a line is valid
only if its record was, it never joins two tokens into one.

Throughout, `at` is a position in the input `data`, and `to` is a position in the output `out`.
"""

import numpy as np

from dsir.simd.jit import Bytes, Integers, helper, kernel
from dsir.simd.vectors import WIDTH, copy64, get, lowest_bit, matcher, put

_UNSURE = -1  # in place of a position: Python must read this record
_SPARE = 2 * WIDTH  # of the output, as a batch needs it
_MAX_DEPTH = 62  # the scanner goes no deeper
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _NEWLINE, _RETURN, _OPEN_OBJECT = b'"\\, \n\r{'

_OPENS, _CLOSES, _SEPARATES, _BLANK = range(1, 5)
_KIND = np.zeros(256, np.uint8)  # of a byte outside strings; 0 for a part of any other token
_KIND[list(b"{[")] = _OPENS
_KIND[list(b"}]")] = _CLOSES
_KIND[list(b",:")] = _SEPARATES
_KIND[list(b" \t\r\n")] = _BLANK

_quotes = matcher(b'"')


@helper
def _kind_at(data: Bytes, at: int) -> int:
    return get(_KIND, get(data, at))


@helper
def _skip_string(data: Bytes, at: int, stop: int) -> int:
    """Return the position after the string whose opening quote is at `at`, or `stop` if that cuts it."""
    at += 1
    while at < stop:
        quotes = _quotes(data, at)
        if not quotes:
            at += WIDTH
            continue
        at += lowest_bit(quotes) + 1
        backslashes = 0
        while get(data, at - 2 - backslashes) == _BACKSLASH:
            backslashes += 1
        if backslashes % 2 == 0:
            return at
    return stop


@helper
def _skip_blanks(data: Bytes, at: int) -> tuple[int, int, bool]:
    """Return the position after the white space at `at`, its number of LFs, and whether it has LF or CR."""
    newlines = 0
    has_return = False
    while _kind_at(data, at) == _BLANK:
        newlines += get(data, at) == _NEWLINE
        has_return |= get(data, at) == _RETURN
        at += 1
    return at, newlines, has_return or newlines > 0


@helper
def _append(data: Bytes, start: int, stop: int, out: Bytes, to: int) -> int:
    """Copy `data[start:stop]` with room for one more byte, and return `to` after it."""
    if to + stop - start + _SPARE >= len(out):
        return _UNSURE
    for done in range(0, stop - start, WIDTH):
        copy64(data, start + done, out, to + done)
    return to + stop - start


@helper
def _write_value(data: Bytes, at: int, stop: int, out: Bytes, to: int) -> tuple[int, int, int]:
    """Write the value at `at` as a line. Return `at` and `to` after it, and how many LFs it had.

    White space that has a line end is dropped, or after a comma becomes one space.
    """
    copied = at
    depth = 0
    lines = 0
    while at < stop and depth <= _MAX_DEPTH:
        kind = _kind_at(data, at)
        if get(data, at) == _QUOTE:
            at = _skip_string(data, at, stop)
        elif kind == _BLANK:
            start = at
            at, newlines, has_line_end = _skip_blanks(data, at)
            if has_line_end:
                to = _append(data, copied, start, out, to)
                if to == _UNSURE or not (_kind_at(data, start - 1) or _kind_at(data, at)):
                    break
                put(out, to, _SPACE)
                to += get(data, start - 1) == _COMMA
                copied = at
                lines += newlines
        else:
            depth += (kind == _OPENS) - (kind == _CLOSES)
            at += 1
        if depth == 0 and at < stop:
            to = _append(data, copied, at, out, to)
            if to == _UNSURE:
                break
            put(out, to, _NEWLINE)
            return at, to + 1, lines
    return at, _UNSURE, lines


@kernel
def convert_values(
    in_array: bool,
    data: Bytes,
    stop: int,
    out: Bytes,
    offsets: Integers,
    starts: Integers,
    line_numbers: Integers,
) -> tuple[int, bool]:
    """Convert objects until the arrays fill or something else comes. Given `in_array`, this is a `Kernel`.

    In an array it takes strings too, and each item with its comma. Zeros must follow `data[:stop]`.
    """
    for row in range(len(offsets) - 1):
        at, newlines, _ = _skip_blanks(data, starts[row])
        starts[row] = at
        line_numbers[row] += newlines
        if not (get(data, at) == _OPEN_OBJECT or (in_array and get(data, at) == _QUOTE)):
            return row, at >= stop
        at, to, lines = _write_value(data, at, stop, out, offsets[row])
        if to == _UNSURE:
            return row, at >= stop
        if in_array:
            at, newlines, _ = _skip_blanks(data, at)
            if get(data, at) != _COMMA:
                return row, at >= stop
            at += 1
            lines += newlines
        offsets[row + 1] = to
        starts[row + 1] = at
        line_numbers[row + 1] = line_numbers[row] + lines
    return len(offsets) - 1, False
