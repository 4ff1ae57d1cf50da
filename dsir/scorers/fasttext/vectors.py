"""The vector instructions of the fastText kernel, in the form that `simd/vectors.py` describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers, UInt32s
from dsir.simd.vectors import I32, I64, I128, LANES, WORDS, Array, instruction, shuffled, splat

FNV_PRIME = 16777619


def _all(value: int) -> Any:
    return WORDS([value] * LANES)


def _emit_fnv(code: Any, states: Any, packed: Any, byte_order: range) -> Any:
    """Emit a step of fastText's hash in each lane, for each of these bytes of `packed` that is not zero."""
    for position in byte_order:
        signed_bytes = code.ashr(code.shl(packed, _all(24 - 8 * position)), _all(24))
        hashed = code.mul(code.xor(states, signed_bytes), _all(FNV_PRIME))
        states = code.select(code.icmp_signed("!=", signed_bytes, _all(0)), hashed, states)
    return states


def _emit_hash_tails(code: Any, tails: Array, states: Array, at: Any) -> None:
    first = code.shl(at, I64(1))
    halves = [tails.load(code.add(first, I64(k)), ir.VectorType(I64, LANES)) for k in (0, LANES)]
    words = [code.bitcast(half, ir.VectorType(I32, 2 * LANES)) for half in halves]
    hashes = states.load(at, WORDS)
    for word in range(4):
        hashes = _emit_fnv(
            code, hashes, shuffled(code, words[0], words[1], range(word, 4 * LANES, 4)), range(4)
        )
    states.store(at, hashes)


def _emit_hash_characters(code: Any, characters: Array, offset: Any, states: Array, at: Any) -> None:
    packed = characters.load(code.add(at, offset), WORDS)
    states.store(at, _emit_fnv(code, states.load(at, WORDS), packed, range(3, -1, -1)))


def _emit_below(code: Any, values: Array, at: Any, limit: Any) -> Any:
    is_below = code.icmp_unsigned("<", values.load(at, WORDS), splat(code, limit, WORDS))
    return code.zext(code.bitcast(is_below, ir.IntType(LANES)), I64)


def _emit_multiply_high(code: Any, left: Any, right: Any) -> Any:
    product = code.mul(code.zext(left, I128), code.zext(right, I128))
    return code.trunc(code.lshr(product, I128(64)), I64)


def _column_sum(
    lanes: int,
) -> Callable[[NDArray[np.float32], int, int, UInt32s, int, int, Floats, int], None]:
    """Make an instruction that sums `lanes` columns over `rows[first:stop]`, and stores them at `out[to]`.

    A row's columns begin at `weights[base + row * columns]`. Each is summed in float64 and in the rows'
    order, so every processor rounds alike.
    """
    doubles = ir.VectorType(ir.DoubleType(), lanes)

    def emit(
        code: Any,
        weights: Array,
        base: Any,
        columns: Any,
        rows: Array,
        first: Any,
        stop: Any,
        out: Array,
        to: Any,
    ) -> None:
        total = cgutils.alloca_once_value(code, doubles([0.0] * lanes))
        with cgutils.for_range(code, stop, first) as loop:
            row = code.zext(rows.load(loop.index, I32), I64)
            bits = weights.load(code.add(base, code.mul(row, columns)), ir.VectorType(I32, lanes))
            values = code.fpext(code.bitcast(bits, ir.VectorType(ir.FloatType(), lanes)), doubles)
            code.store(code.fadd(code.load(total), values), total)
        out.store(to, code.bitcast(code.load(total), ir.VectorType(I64, lanes)))

    made: Callable[..., None] = instruction(types.none, emit)
    return made


# Go on with the 16 hashes at an index, each through its token's 16 bytes of `tails`.
hash_tails: Callable[[Integers, UInt32s, int], None] = instruction(types.none, _emit_hash_tails)
# The same, each through the character that is an offset further on. Its first byte is its highest.
hash_characters: Callable[[UInt32s, int, UInt32s, int], None] = instruction(types.none, _emit_hash_characters)
# The mask of those of the 16 words at an index that are below a limit.
below: Callable[[UInt32s, int, int], int] = instruction(types.int64, _emit_below)
# Both read their arguments as unsigned. The first gives the high half of the 128-bit product.
multiply_high: Callable[[int, int], int] = instruction(types.int64, _emit_multiply_high)
divide: Callable[[int, int], int] = instruction(types.int64, lambda code, a, b: code.udiv(a, b))
sum_1_column = _column_sum(1)
sum_4_columns = _column_sum(4)
sum_8_columns = _column_sum(8)
