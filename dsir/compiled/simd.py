"""Vector and bit instructions for kernels, in LLVM's portable form.

A mask is a signed 64-bit integer whose bit k describes byte k of a 64-byte vector. Numba lets LLVM
assume that signed arithmetic never overflows, so all that may overflow is done here instead.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dsir.compiled.emit import I8, I32, I64, I128, Array, call, instruction
from dsir.compiled.jit import Bytes, helper

WIDTH = 64
AHEAD = 2048  # how far to prefetch text: a block is larger than the near caches
VECTOR = ir.VectorType(I8, WIDTH)


def _splat(byte: int) -> Any:
    return ir.Constant(VECTOR, [byte] * WIDTH)


def _within(code: Any, vector: Any, low: int, high: int) -> Any:
    return code.icmp_unsigned("<=", code.sub(vector, _splat(low)), _splat(high - low))


def matcher(*ranges: bytes) -> Callable[[Bytes, int], int]:
    """An instruction that gives the mask of the 64 bytes at an index that lie in one of `ranges`.

    A range is written as its first and last byte, or as a single byte.
    """

    def emit(code: Any, data: Array, at: Any) -> Any:
        vector = data.load(at, VECTOR)
        found, *others = (_within(code, vector, span[0], span[-1]) for span in ranges)
        for other in others:
            found = code.or_(found, other)
        return code.bitcast(found, I64)

    match: Callable[[Bytes, int], int] = instruction(types.int64, emit)
    return match


def _copy_lower(code: Any, source: Array, at: Any, out: Array, to: Any) -> None:
    vector = source.load(at, VECTOR)
    out.store(to, code.select(_within(code, vector, 65, 90), code.or_(vector, _splat(32)), vector))


def _fold_multiply(code: Any, left: Any, right: Any) -> Any:
    product = code.mul(code.zext(left, I128), code.zext(right, I128))
    return code.xor(code.trunc(product, I64), code.trunc(code.lshr(product, I128(64)), I64))


def _prefetch(code: Any, data: Array, at: Any) -> None:
    how = I32(0), I32(3), I32(1)  # to read, in every level, as data
    place = code.gep(data.struct.data, [at])  # a hint cannot fault, so this may be past the end
    call(code, "llvm.prefetch.p0", ir.VoidType(), place, *how)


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
    """The runs of set bits in `mask` that begin at one of `firsts`: adding carries through each."""
    return mask & ~add(mask, firsts & mask)
