"""Vector and bit instructions for kernels, written in LLVM's portable form, and the means to write more.

A mask is a signed 64-bit integer whose bit k describes byte k of a 64-byte vector. Numba lets LLVM
assume that signed arithmetic never overflows, so all that may overflow is done here instead.
Every memory access obeys NUMBA_BOUNDSCHECK, over its whole width. Bytes are little-endian.

A function whose first argument is `code`, an llvmlite builder, runs at compile time and emits LLVM code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, typeof, types
from numba.core import cgutils

from dsir.simd.jit import Bytes, UInt32s, helper

I1, I8, I32, I64, I128 = (ir.IntType(bits) for bits in (1, 8, 32, 64, 128))
WIDTH = 64  # bytes in a vector
LANES = 16  # 32-bit words in a vector
VECTOR = ir.VectorType(I8, WIDTH)
WORDS = ir.VectorType(I32, LANES)
AHEAD = 2048  # how far to prefetch text: a block is larger than the near caches

_GROUP = 8  # lanes that AVX2 can reorder with one look-up in _ORDERS
# For each mask of a group, the indices of its set bits and then of the others.
_ORDERS = np.array(
    [sorted(range(_GROUP), key=lambda bit: not mask >> bit & 1) for mask in range(1 << _GROUP)], np.uint8
).ravel()
_intrinsic: Any = extending.intrinsic


def instruction(result: Any, emit: Callable[..., Any]) -> Any:
    """Make `emit(code, *arguments)` callable in kernels. Integer arguments arrive as int64."""

    def typer(_: Any, *given: Any) -> Any:
        kinds = [types.int64 if isinstance(kind, types.Integer) else kind for kind in given]

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(kinds, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        return result(types.StarArgTuple.from_types(kinds)), generate

    return _intrinsic(typer)


class Array:
    """A contiguous one-dimensional array, as the code generator sees it."""

    def __init__(self, context: Any, code: Any, kind: Any, value: Any) -> None:
        if kind.ndim != 1 or kind.layout != "C":
            raise TypeError(f"expected a flat contiguous array, not {kind}")
        self.context = context
        self.code = code
        self.struct = context.make_array(kind)(context, code, value)
        self.item = ir.IntType(kind.dtype.bitwidth)

    def address(self, index: Any, kind: Any) -> Any:
        if self.context.enable_boundscheck:
            bits = kind.count * kind.element.width if isinstance(kind, ir.VectorType) else kind.width
            for at in (index, self.code.add(index, I64(bits // self.item.width - 1))):
                cgutils.do_boundscheck(self.context, self.code, at, self.struct.nitems)
        return self.code.bitcast(self.code.gep(self.struct.data, [index]), kind.as_pointer())

    def load(self, index: Any, kind: Any) -> Any:
        return self.code.load(self.address(index, kind), typ=kind, align=1)

    def store(self, index: Any, value: Any) -> None:
        self.code.store(value, self.address(index, value.type), align=1)

    def constant(self, values: Any) -> "Array":
        """Compile a NumPy array into the code."""
        kind = typeof(values)
        return Array(self.context, self.code, kind, self.context.make_constant_array(self.code, kind, values))

    def targets(self, feature: str) -> bool:
        """Whether the code is for a processor with this feature. Numba's cache tells processors apart."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")


def splat(code: Any, value: Any, kind: Any) -> Any:
    """Emit a vector of type `kind` with an int64 in every lane, cut to fit."""
    first = code.insert_element(kind(ir.Undefined), code.trunc(value, kind.element), I32(0))
    return code.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None))


def shuffled(code: Any, first: Any, second: Any, lanes: range) -> Any:
    """Emit a vector of some lanes of two vectors, counted on from the first into the second."""
    return code.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _call(code: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, kind, name), arguments)


def _all_bytes(byte: int) -> Any:
    return ir.Constant(VECTOR, [byte] * WIDTH)


def _within(code: Any, vector: Any, low: int, high: int) -> Any:
    return code.icmp_unsigned("<=", code.sub(vector, _all_bytes(low)), _all_bytes(high - low))


def matcher(*ranges: bytes) -> Callable[[Bytes, int], int]:
    """Make an instruction that returns the mask of the 64 bytes at an index that lie in one of `ranges`.

    A range is written as its first and last byte, or as a single byte.
    """

    def emit(code: Any, data: Array, at: Any) -> Any:
        vector = data.load(at, VECTOR)
        matches, *others = (_within(code, vector, bounds[0], bounds[-1]) for bounds in ranges)
        for other in others:
            matches = code.or_(matches, other)
        return code.bitcast(matches, I64)

    match: Callable[[Bytes, int], int] = instruction(types.int64, emit)
    return match


def _copy_lower(code: Any, source: Array, at: Any, out: Array, to: Any) -> None:
    vector = source.load(at, VECTOR)
    is_upper = _within(code, vector, ord("A"), ord("Z"))
    out.store(to, code.select(is_upper, code.or_(vector, _all_bytes(32)), vector))


def _fold_multiply(code: Any, left: Any, right: Any) -> Any:
    product = code.mul(code.zext(left, I128), code.zext(right, I128))
    return code.xor(code.trunc(product, I64), code.trunc(code.lshr(product, I128(64)), I64))


def _prefetch(code: Any, data: Array, at: Any) -> None:
    how = I32(0), I32(3), I32(1)  # to read, in every level, as data
    address = code.gep(data.struct.data, [at])  # a hint cannot fault, so this may be past the end
    _call(code, "llvm.prefetch.p0", ir.VoidType(), address, *how)


def _get(code: Any, data: Array, at: Any) -> Any:
    return code.zext(data.load(at, data.item), I64)


# Indexing that spares the test for a negative index. `get` reads items as unsigned.
get: Callable[[Any, int], int] = instruction(types.int64, _get)
put: Callable[[Any, int, int], None] = instruction(
    types.none, lambda code, out, to, value: out.store(to, code.trunc(value, out.item))
)
prefetch: Callable[[Any, int], None] = instruction(types.none, _prefetch)
load8: Callable[[Bytes, int], int] = instruction(types.int64, lambda _, data, at: data.load(at, I64))
copy64: Callable[[Bytes, int, Bytes, int], None] = instruction(
    types.none, lambda _, source, at, out, to: out.store(to, source.load(at, VECTOR))
)
copy64_lower: Callable[[Bytes, int, Bytes, int], None] = instruction(types.none, _copy_lower)
# The two halves of the unsigned 128-bit product, XORed.
fold_multiply: Callable[[int, int], int] = instruction(types.int64, _fold_multiply)
add: Callable[[int, int], int] = instruction(types.int64, lambda code, a, b: code.add(a, b))
multiply: Callable[[int, int], int] = instruction(types.int64, lambda code, a, b: code.mul(a, b))
swap_bytes: Callable[[int], int] = instruction(types.int64, lambda code, value: code.bswap(value))
count_bits: Callable[[int], int] = instruction(types.int64, lambda code, mask: code.ctpop(mask))
lowest_bit: Callable[[int], int] = instruction(
    types.int64, lambda code, mask: code.cttz(mask, cgutils.false_bit)
)
drop_lowest_bit: Callable[[int], int] = instruction(
    types.int64, lambda code, mask: code.and_(mask, code.sub(mask, I64(1)))
)
# The mask of the first `count` bytes, for 1 <= count <= 64.
first_bits: Callable[[int], int] = instruction(
    types.int64, lambda code, count: code.lshr(I64(-1), code.sub(I64(WIDTH), count))
)


@helper
def runs_from(firsts: int, mask: int) -> int:
    """Return the runs of set bits in `mask` that begin at one of `firsts`. Adding carries through each."""
    return mask & ~add(mask, firsts & mask)


def store_chosen(code: Any, vector: Any, mask: Any, out: Array, to: Any) -> Any:
    """Emit a store of the lanes that `mask` chooses, of 64 bytes or 16 words. Returns the index after them.

    No lane takes a branch. AVX-512 has an instruction for this, under AVX2 a table orders eight lanes at a
    time, and elsewhere every lane is stored. Whole vectors are written, so `out` needs 64 spare items.
    """
    if out.targets("avx512vbmi2"):
        out.store(to, _compressed(code, vector, mask))
        return code.add(to, code.ctpop(mask))
    if not out.targets("avx2"):
        for lane in range(vector.type.count):
            out.store(to, code.extract_element(vector, I32(lane)))
            to = code.add(to, code.and_(code.lshr(mask, I64(lane)), I64(1)))
        return to
    name = "ssse3.pshuf.b.128" if vector.type == VECTOR else "avx2.permd"
    lanes = LANES if vector.type == VECTOR else _GROUP
    for first in range(0, vector.type.count, _GROUP):
        order, count = _order(code, out, mask, first, lanes)
        group = shuffled(code, vector, vector, range(first, first + lanes))
        packed = _call(code, f"llvm.x86.{name}", group.type, group, order)
        out.store(to, shuffled(code, packed, packed, range(_GROUP)))
        to = code.add(to, count)
    return to


def _compressed(code: Any, vector: Any, mask: Any) -> Any:
    kind = vector.type
    chosen = code.bitcast(code.trunc(mask, ir.IntType(kind.count)), ir.VectorType(I1, kind.count))
    name = f"llvm.x86.avx512.mask.compress.v{kind.count}i{kind.element.width}"
    return _call(code, name, kind, vector, vector, chosen)


def _order(code: Any, out: Array, mask: Any, first: int, lanes: int) -> tuple[Any, Any]:
    """Emit the order that puts the chosen lanes first in the group at lane `first`, and their number."""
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
    packed = _compressed(code, VECTOR(list(range(WIDTH))), mask)
    count = code.ctpop(mask)

    def store(*firsts: int) -> None:
        for first in firsts:
            positions = code.zext(shuffled(code, packed, packed, range(first, first + LANES)), WORDS)
            out.store(code.add(to, I64(first)), code.add(positions, splat(code, base, WORDS)))

    store(0, LANES)
    with code.if_then(code.icmp_signed(">", count, I64(2 * LANES)), likely=False):
        store(2 * LANES, 3 * LANES)
    return code.add(to, count)


def _append_words(code: Any, source: Array, at: Any, mask: Any, out: Array, to: Any) -> Any:
    return store_chosen(code, source.load(at, WORDS), mask, out, to)


# Append `base + k` for each set bit k of a mask, and return the new count. `out` needs 64 spare items.
append_positions: Callable[[int, int, UInt32s, int], int] = instruction(types.int64, _append_positions)
# The same for those of the 16 words at an index that a mask chooses.
append_words: Callable[[UInt32s, int, int, UInt32s, int], int] = instruction(types.int64, _append_words)
