"""Vector and bit instructions for kernels, in LLVM's portable form.

A mask is a signed 64-bit integer whose bit k describes byte k of a 64-byte vector. Numba lets LLVM
assume that signed arithmetic never overflows, so all that may overflow is done here instead.

Every memory access obeys NUMBA_BOUNDSCHECK, over its whole width. Bytes are little-endian.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from dsir.compiled.jit import Bytes, Words, helper

WIDTH = 64

_I8, _I32, _I64, _I128 = (ir.IntType(bits) for bits in (8, 32, 64, 128))
_VECTOR = ir.VectorType(_I8, WIDTH)
_intrinsic: Any = extending.intrinsic


def _instruction(result: Any, emit: Callable[..., Any]) -> Any:
    """Make `emit(code, *arguments)` callable in kernels. Integer arguments arrive as int64."""

    def typer(_: Any, *given: Any) -> Any:
        kinds = [types.int64 if isinstance(kind, types.Integer) else kind for kind in given]

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                _Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(kinds, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        return result(types.StarArgTuple.from_types(kinds)), generate

    return _intrinsic(typer)


class _Array:
    """A contiguous one-dimensional array, as the code generator sees it."""

    def __init__(self, context: Any, code: Any, kind: Any, value: Any) -> None:
        if kind.ndim != 1 or kind.layout != "C":
            raise TypeError(f"expected a flat contiguous array, not {kind}")
        self.context, self.code = context, code
        self.struct = context.make_array(kind)(context, code, value)
        self.item = ir.IntType(kind.dtype.bitwidth)

    def address(self, index: Any, kind: Any) -> Any:
        if self.context.enable_boundscheck:
            bits = kind.count * kind.element.width if isinstance(kind, ir.VectorType) else kind.width
            for at in (index, self.code.add(index, _I64(bits // self.item.width - 1))):
                cgutils.do_boundscheck(self.context, self.code, at, self.struct.nitems)
        return self.code.bitcast(self.code.gep(self.struct.data, [index]), kind.as_pointer())

    def load(self, index: Any, kind: Any) -> Any:
        return self.code.load(self.address(index, kind), typ=kind, align=1)

    def store(self, index: Any, value: Any) -> None:
        self.code.store(value, self.address(index, value.type), align=1)


def _splat(byte: int) -> Any:
    return ir.Constant(_VECTOR, [byte] * WIDTH)


def _within(code: Any, vector: Any, low: int, high: int) -> Any:
    return code.icmp_unsigned("<=", code.sub(vector, _splat(low)), _splat(high - low))


def matcher(*ranges: bytes) -> Callable[[Bytes, int], int]:
    """An instruction that gives the mask of the 64 bytes at an index that lie in one of `ranges`.

    A range is written as its first and last byte, or as a single byte.
    """

    def emit(code: Any, data: _Array, at: Any) -> Any:
        vector = data.load(at, _VECTOR)
        found, *others = (_within(code, vector, span[0], span[-1]) for span in ranges)
        for other in others:
            found = code.or_(found, other)
        return code.bitcast(found, _I64)

    instruction: Callable[[Bytes, int], int] = _instruction(types.int64, emit)
    return instruction


def _copy_lower(code: Any, source: _Array, at: Any, out: _Array, to: Any) -> None:
    vector = source.load(at, _VECTOR)
    out.store(to, code.select(_within(code, vector, 65, 90), code.or_(vector, _splat(32)), vector))


def _fold_multiply(code: Any, left: Any, right: Any) -> Any:
    product = code.mul(code.zext(left, _I128), code.zext(right, _I128))
    return code.xor(code.trunc(product, _I64), code.trunc(code.lshr(product, _I128(64)), _I64))


def _store_offsets(code: Any, packed: Any, base: Any, out: _Array, to: Any) -> None:
    lanes = ir.VectorType(_I32, 8)
    first = code.insert_element(lanes(ir.Undefined), code.trunc(base, _I32), _I32(0))
    offsets = code.zext(code.bitcast(packed, ir.VectorType(_I8, 8)), lanes)
    out.store(to, code.add(offsets, code.shuffle_vector(first, first, lanes(None))))


def _prefetch(code: Any, data: _Array, at: Any) -> None:
    address = data.address(at, data.item)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
    code.call(function, [address, _I32(0), _I32(3), _I32(1)])  # to read, in every level, as data


def _get(code: Any, data: _Array, at: Any) -> Any:
    return code.zext(data.load(at, data.item), _I64)


# Indexing that spares the test for a negative index. `get` reads items as unsigned.
get: Callable[[Any, int], int] = _instruction(types.int64, _get)
put: Callable[[Any, int, int], None] = _instruction(
    types.none, lambda code, out, to, value: out.store(to, code.trunc(value, out.item))
)
prefetch: Callable[[Any, int], None] = _instruction(types.none, _prefetch)
load8: Callable[[Bytes, int], int] = _instruction(types.int64, lambda _, data, at: data.load(at, _I64))
copy64: Callable[[Bytes, int, Bytes, int], None] = _instruction(
    types.none, lambda _, source, at, out, to: out.store(to, source.load(at, _VECTOR))
)
copy64_lower: Callable[[Bytes, int, Bytes, int], None] = _instruction(types.none, _copy_lower)
# The two halves of the unsigned 128-bit product, XORed.
fold_multiply: Callable[[int, int], int] = _instruction(types.int64, _fold_multiply)
multiply: Callable[[int, int], int] = _instruction(types.int64, lambda code, a, b: code.mul(a, b))
swap_bytes: Callable[[int], int] = _instruction(types.int64, lambda code, value: code.bswap(value))
count_bits: Callable[[int], int] = _instruction(types.int64, lambda code, mask: code.ctpop(mask))
lowest_bit: Callable[[int], int] = _instruction(
    types.int64, lambda code, mask: code.cttz(mask, cgutils.false_bit)
)
drop_lowest_bit: Callable[[int], int] = _instruction(
    types.int64, lambda code, mask: code.and_(mask, code.sub(mask, _I64(1)))
)
# The mask of the first `count` bytes, for 1 <= count <= 64.
first_bits: Callable[[int], int] = _instruction(
    types.int64, lambda code, count: code.lshr(_I64(-1), code.sub(_I64(WIDTH), count))
)
_put_offsets: Callable[[int, int, Words, int], None] = _instruction(types.none, _store_offsets)

_BIT_OFFSETS = np.array(
    [int.from_bytes(bytes(bit for bit in range(8) if byte >> bit & 1), "little") for byte in range(256)],
    np.int64,
)


@helper
def append_positions(mask: int, base: int, out: Words, count: int) -> int:
    """Append `base + k` for each set bit k, without a branch. Needs 8 spare items; returns the new count."""
    for shift in range(0, WIDTH, 8):
        byte = mask >> shift & 0xFF
        _put_offsets(get(_BIT_OFFSETS, byte), base + shift, out, count)
        count += count_bits(byte)
    return count
