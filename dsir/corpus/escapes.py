"""Decoding a JSON string, for the scanner."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dsir.compiled import utf8
from dsir.compiled.emit import I1, I64, Array, instruction
from dsir.compiled.jit import Bytes, helper
from dsir.compiled.packing import store_chosen
from dsir.compiled.simd import (
    AHEAD,
    VECTOR,
    WIDTH,
    add,
    copy64,
    drop_lowest_bit,
    get,
    lowest_bit,
    matcher,
    prefetch,
    put,
    runs_from,
)

UNSURE = -1
_QUOTE, _BACKSLASH, _U = b'"\\u'

_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_NOT_HEX = 1 << 16
_HEX = np.full(256, _NOT_HEX, np.uint32)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]

_EVEN = 0x5555555555555555

_ends = matcher(b'"', b"\x00\x1f")
_backslashes = matcher(b"\\")
_common_letters = matcher(b'"', b"\\", b"/", b"n", b"r", b"t")


def _emit_unescaped(code: Any, data: Array, at: Any, escaped: Any, kept: Any, out: Array, to: Any) -> Any:
    vector = changed = data.load(at, VECTOR)
    if not data.targets("avx2"):  # `_packable` then leaves no escapes to decode here
        out.store(to, vector)
        return code.add(to, code.ctpop(kept))
    for letter, byte in zip(b"nrt", b"\n\r\t", strict=True):
        found = code.icmp_unsigned("==", vector, VECTOR([letter] * WIDTH))
        changed = code.select(found, VECTOR([byte] * WIDTH), changed)
    vector = code.select(code.bitcast(escaped, ir.VectorType(I1, WIDTH)), changed, vector)
    return store_chosen(code, vector, kept, out, to)


# Append the `kept` of 64 bytes, with the `escaped` ones, which must be common letters, decoded.
_append_unescaped: Callable[[Bytes, int, int, int, Bytes, int], int] = instruction(
    types.int64, _emit_unescaped
)

# The mask of where such escapes may begin: before the last byte, if the processor is quick at packing.
_packable: Callable[[Bytes], int] = instruction(
    types.int64, lambda _, data: I64((2 ** (WIDTH - 1) - 1) * data.targets("avx2"))
)


@helper
def _hex4(data: Bytes, at: int) -> int:
    """Four hexadecimal digits' value, or `_NOT_HEX` and above."""
    value = 0
    for k in range(4):
        value = value << 4 | get(_HEX, get(data, at + k))
    return value


@helper
def _unescape(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Decode the escape at `at`, and give the positions after it."""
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
def read_string(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Decode the string whose opening quote is at `at`, and give the positions after it."""
    at += 1
    while True:
        prefetch(data, at + AHEAD)
        prefetch(out, to + AHEAD)
        slashes = _backslashes(data, at)
        even = runs_from(slashes & ~(slashes << 1) & _EVEN, slashes)
        escapes = slashes & ~(even ^ _EVEN)  # the first backslash of a run, the third, and so on
        ends = _ends(data, at) & ~(escapes << 1)
        inside = add(ends, -1) & ~ends
        escapes &= inside
        if escapes & ~(_common_letters(data, at) >> 1 & _packable(data)):  # one at a time
            start = at
            while escapes:
                escape, escapes = start + lowest_bit(escapes), drop_lowest_bit(escapes)
                if escape >= at:  # or else it was the second of a surrogate pair
                    copy64(data, at, out, to)
                    at, to = _unescape(data, escape, out, to + escape - at)
                    if at == UNSURE:
                        return UNSURE, to
            continue
        to = _append_unescaped(data, at, escapes << 1, inside & ~escapes, out, to)
        if ends:
            at += lowest_bit(ends)
            return (at + 1 if get(data, at) == _QUOTE else UNSURE), to
        at += WIDTH
