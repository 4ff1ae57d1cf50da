"""Writing an instruction for kernels in LLVM's own language.

Every memory access obeys NUMBA_BOUNDSCHECK, over its whole width. Bytes are little-endian.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, typeof, types
from numba.core import cgutils

I1, I8, I32, I64, I128 = (ir.IntType(bits) for bits in (1, 8, 32, 64, 128))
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
        self.context, self.code = context, code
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
        """Another array, which is compiled into the code."""
        kind = typeof(values)
        return Array(self.context, self.code, kind, self.context.make_constant_array(self.code, kind, values))

    def targets(self, feature: str) -> bool:
        """Whether the code is for a processor with this feature. Numba's cache tells processors apart."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")


def splat(code: Any, value: Any, kind: Any) -> Any:
    """A vector with an int64 in every lane, cut to fit."""
    first = code.insert_element(kind(ir.Undefined), code.trunc(value, kind.element), I32(0))
    return code.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None))


def shuffled(code: Any, first: Any, second: Any, lanes: range) -> Any:
    """Some lanes of two vectors, counted on from the first into the second."""
    return code.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def call(code: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, kind, name), arguments)
