"""Moving the lanes that a mask chooses to the front, without a branch for each.

AVX-512 has an instruction for it. Under AVX2 a table gives the order of eight lanes at a time, and elsewhere
each lane is stored. Whole vectors are written, so an output needs room for 64 more items.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dsir.compiled.emit import I1, I8, I32, I64, Array, call, instruction, shuffled, splat
from dsir.compiled.jit import Words
from dsir.compiled.simd import VECTOR, WIDTH

LANES = 16
WORDS = ir.VectorType(I32, LANES)

_GROUP = 8
# For each mask of a group, the numbers of its set bits.
_ORDERS = np.array(
    [sorted(range(_GROUP), key=lambda bit: not mask >> bit & 1) for mask in range(1 << _GROUP)], np.uint8
).ravel()


def store_chosen(code: Any, vector: Any, mask: Any, out: Array, to: Any) -> Any:
    """Emit the store of the chosen lanes of 64 bytes or 16 words. Gives the index after them."""
    if out.targets("avx512vbmi2"):
        out.store(to, _compressed(code, vector, mask))
        return code.add(to, code.ctpop(mask))
    if not out.targets("avx2"):
        for lane in range(vector.type.count):
            out.store(to, code.extract_element(vector, I32(lane)))
            to = code.add(to, code.and_(code.lshr(mask, I64(lane)), I64(1)))
        return to
    name, lanes = ("ssse3.pshuf.b.128", LANES) if vector.type == VECTOR else ("avx2.permd", _GROUP)
    for first in range(0, vector.type.count, _GROUP):
        order, count = _order(code, out, mask, first, lanes)
        group = shuffled(code, vector, vector, range(first, first + lanes))
        packed = call(code, f"llvm.x86.{name}", group.type, group, order)
        out.store(to, shuffled(code, packed, packed, range(_GROUP)))
        to = code.add(to, count)
    return to


def _compressed(code: Any, vector: Any, mask: Any) -> Any:
    kind = vector.type
    chosen = code.bitcast(code.trunc(mask, ir.IntType(kind.count)), ir.VectorType(I1, kind.count))
    name = f"llvm.x86.avx512.mask.compress.v{kind.count}i{kind.element.width}"
    return call(code, name, kind, vector, vector, chosen)


def _order(code: Any, out: Array, mask: Any, first: int, lanes: int) -> tuple[Any, Any]:
    """Of the group that begins at a lane: its chosen lanes first, and how many they are."""
    bits = code.and_(code.lshr(mask, I64(first)), I64((1 << _GROUP) - 1))
    order = out.constant(_ORDERS).load(code.mul(bits, I64(_GROUP)), ir.VectorType(I8, _GROUP))
    if lanes > _GROUP:
        return shuffled(code, order, order.type(None), range(lanes)), code.ctpop(bits)
    return code.zext(order, ir.VectorType(I32, _GROUP)), code.ctpop(bits)


def _append_positions(code: Any, mask: Any, base: Any, out: Array, to: Any) -> Any:
    if not out.targets("avx512vbmi2"):
        for first in range(0, WIDTH, _GROUP):
            order, count = _order(code, out, mask, first, _GROUP)
            out.store(to, code.add(order, splat(code, code.add(base, I64(first)), order.type)))
            to = code.add(to, count)
        return to
    packed, count = _compressed(code, VECTOR(list(range(WIDTH))), mask), code.ctpop(mask)

    def store(*firsts: int) -> None:
        for first in firsts:
            some = code.zext(shuffled(code, packed, packed, range(first, first + LANES)), WORDS)
            out.store(code.add(to, I64(first)), code.add(some, splat(code, base, WORDS)))

    store(0, LANES)
    with code.if_then(code.icmp_signed(">", count, I64(2 * LANES)), likely=False):
        store(2 * LANES, 3 * LANES)
    return code.add(to, count)


def _append_words(code: Any, source: Array, at: Any, mask: Any, out: Array, to: Any) -> Any:
    return store_chosen(code, source.load(at, WORDS), mask, out, to)


# Each gives the new count. `base + k` for each set bit k of a mask; and those of 16 words that it chooses.
append_positions: Callable[[int, int, Words, int], int] = instruction(types.int64, _append_positions)
append_words: Callable[[Words, int, int, Words, int], int] = instruction(types.int64, _append_words)
