"""The kernel that finds one field, of any type, in lines of JSON that `scanner.py` has already checked.

It passes over the other values without decoding them. As there, `at` is a position in the input `data`, and
`to` is one in the output `out`. No loop goes past `stop`, the end of the line, even if the line is invalid.
"""

from dsir.io.scanner import UNSURE, skip_spaces, unescape
from dsir.simd.jit import Bytes, Integers, helper, kernel
from dsir.simd.vectors import AHEAD, WIDTH, get, lowest_bit, matcher, prefetch, put

# The kinds of value. A string is given decoded, a missing value is empty, and any other is given as JSON.
ABSENT, NULL, STRING, INTEGER, FLOAT, BOOLEAN, OTHER = range(7)
UNREAD = 7  # Python's parser must read the line: a list lies on the way, or a string has a lone surrogate

_NOT_FOUND = -2
_LONGEST_INTEGER = 18  # characters, so that it fits in 64 bits
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _MINUS, _ZERO, _NINE = b'"\\, -09'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_SMALL_N, _CAPITAL_N, _T, _F, _CAPITAL_I = b"nNtfI"

_quotes = matcher(b'"')


@helper
def _skip_string(data: Bytes, at: int, stop: int) -> int:
    """Return the position after the string whose opening quote is at `at`."""
    at += 1
    while at < stop:
        prefetch(data, at + AHEAD)
        quotes = _quotes(data, at)
        if not quotes:
            at += WIDTH
            continue
        at += lowest_bit(quotes) + 1
        backslashes = 0
        while get(data, at - 2 - backslashes) == _BACKSLASH:
            backslashes += 1
        if backslashes & 1 == 0:
            break
    return min(at, stop)


@helper
def _skip_value(data: Bytes, at: int, stop: int) -> int:
    """Return the position after the value at `at`."""
    depth = 0
    while at < stop:
        byte = get(data, at)
        closes = byte == _CLOSE_OBJECT or byte == _CLOSE_ARRAY
        if depth == 0 and (closes or byte == _COMMA or byte <= _SPACE):
            break
        if byte == _QUOTE:
            at = _skip_string(data, at, stop)
        else:
            depth += (byte == _OPEN_OBJECT or byte == _OPEN_ARRAY) - closes
            at += 1
    return at


@helper
def _decode(data: Bytes, at: int, stop: int, out: Bytes, to: int) -> int:
    """Decode the inside of a string, `data[at:stop]`. Return `to` after it, or UNSURE."""
    while at < stop:
        if get(data, at) == _BACKSLASH:
            at, to = unescape(data, at, out, to)
            if at == UNSURE:
                return UNSURE
        else:
            put(out, to, get(data, at))
            at += 1
            to += 1
    return to


@helper
def _find_member(data: Bytes, at: int, stop: int, key: Bytes, out: Bytes, to: int) -> int:
    """Return where the last value of `key` begins in the object at `at`. `out[to:]` is scratch space."""
    found = _NOT_FOUND
    while at < stop and get(data, at) != _CLOSE_OBJECT:
        at = skip_spaces(data, at + 1)
        if get(data, at) != _QUOTE:
            break
        after_key = _skip_string(data, at, stop)
        same = _decode(data, at + 1, after_key - 1, out, to) == to + len(key)
        for k in range(len(key) * same):
            same &= get(out, to + k) == get(key, k)
        at = skip_spaces(data, min(skip_spaces(data, after_key) + 1, stop))
        if same:
            found = at
        at = skip_spaces(data, _skip_value(data, at, stop))
    return found


@helper
def _kind_of(data: Bytes, at: int, stop: int) -> int:
    """Return the kind of the value in `data[at:stop]`."""
    first = get(data, at)
    if first == _QUOTE:
        return STRING
    if first == _SMALL_N or first == _CAPITAL_N:
        return NULL
    if first == _T or first == _F:
        return BOOLEAN
    digits = at + (first == _MINUS)
    if first == _OPEN_OBJECT or first == _OPEN_ARRAY or get(data, digits) == _CAPITAL_I:
        return OTHER
    for position in range(digits, stop):
        if not _ZERO <= get(data, position) <= _NINE:
            return FLOAT
    is_minus_zero = first == _MINUS and get(data, digits) == _ZERO
    return OTHER if stop - at > _LONGEST_INTEGER or is_minus_zero else INTEGER


@kernel
def scan_field(
    data: Bytes,
    starts: Integers,
    sizes: Integers,
    keys: Bytes,
    key_offsets: Integers,
    kinds: Bytes,
    out: Bytes,
    offsets: Integers,
) -> None:
    """Fill `kinds`, and the batch `out` and `offsets`, with a field of the lines at `starts`.

    `keys` and `key_offsets` are a batch of the keys that lead to the field, and then its whole dotted name,
    which counts if the path leads nowhere. `sizes` include the newlines, and `out` must hold their sum.
    """
    levels = len(key_offsets) - 2
    to = offsets[0] = 0
    for row in range(len(starts)):
        stop = starts[row] + sizes[row] - 1
        record = at = skip_spaces(data, starts[row])
        for level in range(levels + 1):
            if level == levels:
                if at != _NOT_FOUND or levels == 1:
                    break
                at = record
            if at < 0:
                continue
            if get(data, at) == _OPEN_OBJECT:
                at = _find_member(data, at, stop, keys[key_offsets[level] : key_offsets[level + 1]], out, to)
            else:
                at = UNSURE if get(data, at) == _OPEN_ARRAY else _NOT_FOUND
        kind = ABSENT if at == _NOT_FOUND else UNREAD
        if at >= 0:
            end = _skip_value(data, at, stop)
            kind = _kind_of(data, at, end)
            if kind == STRING:
                decoded = _decode(data, at + 1, end - 1, out, to)
                kind = UNREAD if decoded == UNSURE else STRING
                to = max(to, decoded)
            elif kind != NULL:
                for position in range(at, end):
                    put(out, to, get(data, position))
                    to += 1
        kinds[row] = kind
        offsets[row + 1] = to
