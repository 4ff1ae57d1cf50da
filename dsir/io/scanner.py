"""The kernel that extracts the text from JSON Lines. `scan`, at the end, is its entry point.

`json.loads` defines what a valid row is. The scanner checks a line just as strictly, but never
rejects one: at a line that is wrong or merely unusual it stops, and its caller asks `json.loads`.

No string, number or run of spaces can go past a newline, and the input ends in one. That is what
keeps every loop here inside the buffer without comparing an index.

Throughout, `at` is a position in the input `data`, and `to` is a position in the output `out`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dsir.io.records import BETWEEN_ITEMS, CONTENT_KEYS
from dsir.simd import utf8
from dsir.simd.jit import Bytes, Integers, helper, kernel
from dsir.simd.vectors import (
    AHEAD,
    I1,
    I64,
    VECTOR,
    WIDTH,
    Array,
    add,
    copy64,
    drop_lowest_bit,
    get,
    instruction,
    load8,
    lowest_bit,
    matcher,
    prefetch,
    put,
    runs_from,
    store_chosen,
)

UNSURE = -1  # in place of a position: Python's parser must read this line
_MAX_DEPTH = 62  # the open containers are the bits of one integer
_MAX_DIGITS = 600  # Python may be set to refuse integers of more than 640 digits

_QUOTE, _BACKSLASH, _U = b'"\\u'
_TAB, _NEWLINE, _RETURN, _SPACE, _COMMA, _COLON = b"\t\n\r ,:"
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E, _N = b"+-.09en"
# Short words, as the little-endian integers that `load8` gives.
_BOM, _NAN, _NULL, _TRUE, _FALSE, _INFINITY = (
    int.from_bytes(word, "little")
    for word in (b"\xef\xbb\xbf", b"NaN", b"null", b"true", b"false", b"Infinity")
)
_CONTENT, _VALUE, _TEXT = (int.from_bytes(key.encode(), "little") for key in CONTENT_KEYS)
_SEPARATOR_BYTES = len(BETWEEN_ITEMS)

_UNESCAPED = np.zeros(256, np.uint8)  # the byte that each escape's letter stands for
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_NOT_HEX = 1 << 16
_HEX = np.full(256, _NOT_HEX, np.uint32)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]

_EVEN_BITS = 0x5555555555555555

# Each gives a mask of the next 64 bytes, with a bit for each byte that matches.
_string_ends = matcher(b'"', b"\x00\x1f")
_backslashes = matcher(b"\\")
_common_escapes = matcher(b'"', b"\\", b"/", b"n", b"r", b"t")


def _emit_unescaped(code: Any, data: Array, at: Any, escaped: Any, kept: Any, out: Array, to: Any) -> Any:
    vector = changed = data.load(at, VECTOR)
    if not data.targets("avx2"):  # `_packable` then leaves no escapes to decode here
        out.store(to, vector)
        return code.add(to, code.ctpop(kept))
    for letter, byte in zip(b"nrt", b"\n\r\t", strict=True):
        is_letter = code.icmp_unsigned("==", vector, VECTOR([letter] * WIDTH))
        changed = code.select(is_letter, VECTOR([byte] * WIDTH), changed)
    vector = code.select(code.bitcast(escaped, ir.VectorType(I1, WIDTH)), changed, vector)
    return store_chosen(code, vector, kept, out, to)


# Of 64 bytes, append those in the mask `kept`, and decode those in `escaped`, which must be common escapes.
_append_unescaped: Callable[[Bytes, int, int, int, Bytes, int], int] = instruction(
    types.int64, _emit_unescaped
)

# The mask of where such escapes may begin: before the last byte with AVX2, and nowhere without it.
_packable: Callable[[Bytes], int] = instruction(
    types.int64, lambda _, data: I64(2 ** (WIDTH - 1) - 1 if data.targets("avx2") else 0)
)


@helper
def _hex4(data: Bytes, at: int) -> int:
    """Return the value of four hexadecimal digits, which is `_NOT_HEX` or more if they are not that."""
    value = 0
    for k in range(4):
        value = value << 4 | get(_HEX, get(data, at + k))
    return value


@helper
def unescape(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Decode the escape at `at`, and return `at` and `to` after it."""
    letter = get(data, at + 1)
    if letter != _U:
        byte = get(_UNESCAPED, letter)
        put(out, to, byte)
        return (at + 2 if byte else UNSURE), to + 1
    point = _hex4(data, at + 2)
    if point >= _NOT_HEX:
        return UNSURE, to
    if point >> 11 == 0xD800 >> 11:
        low = _hex4(data, at + 8)
        escaped = get(data, at + 6) == _BACKSLASH and get(data, at + 7) == _U
        if not (escaped and point < 0xDC00 and 0xDC00 <= low < 0xE000):
            return UNSURE, to
        point = 0x10000 + (point - 0xD800 << 10 | low - 0xDC00)
        at += 6
    return at + 6, to + utf8.encode(point, out, to)


@helper
def _read_string(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Decode the string whose opening quote is at `at`, and return `at` and `to` after it."""
    at += 1
    while True:
        prefetch(data, at + AHEAD)
        prefetch(out, to + AHEAD)
        slashes = _backslashes(data, at)
        even = runs_from(slashes & ~(slashes << 1) & _EVEN_BITS, slashes)
        escapes = slashes & ~(even ^ _EVEN_BITS)  # the first backslash of a run, the third, and so on
        ends = _string_ends(data, at) & ~(escapes << 1)
        inside = add(ends, -1) & ~ends
        escapes &= inside
        if escapes & ~(_common_escapes(data, at) >> 1 & _packable(data)):  # decode them one at a time
            start = at
            while escapes:
                escape = start + lowest_bit(escapes)
                escapes = drop_lowest_bit(escapes)
                if escape >= at:  # or else it was the second of a surrogate pair
                    copy64(data, at, out, to)
                    at, to = unescape(data, escape, out, to + escape - at)
                    if at == UNSURE:
                        return UNSURE, to
            continue
        to = _append_unescaped(data, at, escapes << 1, inside & ~escapes, out, to)
        if ends:
            at += lowest_bit(ends)
            return (at + 1 if get(data, at) == _QUOTE else UNSURE), to
        at += WIDTH


@helper
def skip_spaces(data: Bytes, at: int) -> int:
    while get(data, at) == _SPACE or get(data, at) == _RETURN or get(data, at) == _TAB:
        at += 1
    return at


@helper
def _skip_digits(data: Bytes, at: int) -> int:
    """Skip one digit or more."""
    start = at
    while _ZERO <= get(data, at) <= _NINE:
        at += 1
    return at if 0 < at - start <= _MAX_DIGITS else UNSURE


@helper
def _skip_scalar(data: Bytes, at: int) -> int:
    """Skip a number or a constant."""
    word = load8(data, at)
    if word & 0xFFFFFFFF == _NULL or word & 0xFFFFFFFF == _TRUE:
        return at + 4
    if word & 0xFFFFFFFFFF == _FALSE:
        return at + 5
    if word & 0xFFFFFF == _NAN:
        return at + 3
    at += get(data, at) == _MINUS
    if load8(data, at) == _INFINITY:
        return at + 8
    at = at + 1 if get(data, at) == _ZERO else _skip_digits(data, at)
    if at != UNSURE and get(data, at) == _POINT:
        at = _skip_digits(data, at + 1)
    if at != UNSURE and get(data, at) | 0x20 == _E:
        sign = get(data, at + 1)
        at = _skip_digits(data, at + 2 if sign == _PLUS or sign == _MINUS else at + 1)
    return at


@helper
def _is_path_key(out: Bytes, start: int, stop: int, keys: Bytes, key_offsets: Integers, level: int) -> bool:
    """Return whether `out[start:stop]` is the key at this level of the path to the text."""
    same = stop - start == get(key_offsets, level + 1) - get(key_offsets, level)
    k = 0
    while same and k < stop - start:
        same = get(out, start + k) == get(keys, key_offsets[level] + k)
        k += 1
    return same


@helper
def _is_content_key(out: Bytes, start: int, stop: int) -> bool:
    word = load8(out, start)
    size = stop - start
    return (
        (size == 7 and word & 0xFFFFFFFFFFFFFF == _CONTENT)
        or (size == 5 and word & 0xFFFFFFFFFF == _VALUE)
        or (size == 4 and word & 0xFFFFFFFF == _TEXT)
    )


@helper
def _read_list(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Join the strings or plain chat messages of the array at `at`. Return `at` and `to` after it."""
    in_message = key_next = wanted = has_content = False
    items = 0
    while True:
        at = skip_spaces(data, at + 1)
        byte = get(data, at)
        if byte == _QUOTE:
            is_text = not key_next and (wanted or not in_message)
            start = to + _SEPARATOR_BYTES if is_text and items > 0 else to
            put(out, to, _NEWLINE)
            put(out, to + 1, _NEWLINE)
            at, end = _read_string(data, at, out, start)
            if at != UNSURE and key_next:
                at = skip_spaces(data, at)
                wanted = _is_content_key(out, start, end)
                key_next = False
                if get(data, at) != _COLON or (wanted and has_content):
                    return UNSURE, to
                continue
            if is_text:
                to = end
                items += 1
                has_content = True
        elif byte == _OPEN_OBJECT and not in_message:
            in_message = key_next = True
            has_content = False
            continue
        elif in_message and not key_next and not wanted:
            at = _skip_scalar(data, at)
        else:
            return UNSURE, to
        if at == UNSURE:
            return UNSURE, to
        at = skip_spaces(data, at)
        if in_message and has_content and get(data, at) == _CLOSE_OBJECT:
            at = skip_spaces(data, at + 1)
            in_message = False
        if get(data, at) != _COMMA:
            return (at + 1 if get(data, at) == _CLOSE_ARRAY and not in_message else UNSURE), to
        key_next = in_message


@helper
def _read_row(
    data: Bytes, at: int, keys: Bytes, key_offsets: Integers, out: Bytes, to: int
) -> tuple[int, int]:
    """Check one line and decode its text to `out[to:]`. Return where its newline is and its text ends.

    Keys and other strings are decoded too, past the text, where the next string overwrites them.
    """
    levels = len(key_offsets) - 1
    depth = objects = 0  # bit 0 of `objects`: the innermost open container is an object
    on_path = 0  # how many of the open containers lead to the text
    wanted = True  # the next value is the text, or leads to it
    has_text = key_next = False
    while True:
        at = skip_spaces(data, at)
        byte = get(data, at)
        is_key = key_next
        key_next = False
        if byte == _QUOTE:
            at, end = _read_string(data, at, out, to)
            if at != UNSURE and is_key:
                wanted = on_path == depth and _is_path_key(out, to, end, keys, key_offsets, depth - 1)
                at = skip_spaces(data, at)
                if get(data, at) != _COLON or (wanted and has_text):  # a repeated key replaces the first
                    return UNSURE, to
                at += 1
                continue
            if wanted and depth == levels:
                to = end
                has_text = True
        elif is_key:
            return UNSURE, to
        elif byte == _OPEN_ARRAY and wanted and depth == levels:
            at, to = _read_list(data, at, out, to)
            has_text = True
        elif byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:
            at = skip_spaces(data, at + 1)
            if get(data, at) != (_CLOSE_OBJECT if byte == _OPEN_OBJECT else _CLOSE_ARRAY):
                if depth == _MAX_DEPTH:
                    return UNSURE, to
                key_next = byte == _OPEN_OBJECT
                on_path += key_next and wanted and depth < levels
                depth += 1
                objects = objects << 1 | key_next
                wanted = False
                continue
            at += 1
        else:
            has_text |= wanted and depth == levels and byte == _N  # null is empty text
            at = _skip_scalar(data, at)
        if at == UNSURE:
            return UNSURE, to
        while True:  # close containers, up to a comma or the line's end
            at = skip_spaces(data, at)
            byte = get(data, at)
            if depth == 0:
                return (at if has_text and byte == _NEWLINE else UNSURE), to
            at += 1
            if byte == _COMMA:
                break
            if byte != (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY):
                return UNSURE, to
            depth -= 1
            objects >>= 1
            on_path = min(on_path, depth)
        key_next = objects & 1 == 1
        wanted = False


@kernel
def scan(
    data: Bytes,
    at: int,
    stop: int,
    keys: Bytes,
    key_offsets: Integers,
    rows: int,
    text: Bytes,
    offsets: Integers,
    starts: Integers,
    ends: Integers,
) -> tuple[int, int, int]:
    """Read rows from `data[at:stop]`, which ends in a newline, until the arrays fill or a line is unusual.

    `keys` and `key_offsets` are the batch of keys that lead to the text, which may be an array. Each row,
    numbered on from `rows`, gets its text in `text` and `offsets`, and its line's bounds (less a byte-order
    mark, with the newline) in `starts` and `ends`. `text` must be as large as `data`.

    Returns the position reached, the new number of rows, and the number of lines passed.
    """
    lines = 0
    while at < stop and rows + 1 < len(offsets):
        start = at + 3 if load8(data, at) & 0xFFFFFF == _BOM else at
        newline = skip_spaces(data, start)
        if get(data, newline) != _NEWLINE:
            newline, end = _read_row(data, newline, keys, key_offsets, text, offsets[rows])
            if newline == UNSURE or not utf8.is_valid(data, start, newline + 1):
                break
            starts[rows] = start
            ends[rows] = newline + 1
            offsets[rows + 1] = end
            rows += 1
        at = newline + 1
        lines += 1
    return at, rows, lines
