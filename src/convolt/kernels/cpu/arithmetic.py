"""Arithmetic between two vectors, and narrower vectors for the ends of short rows."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.kernels.cpu.casts import call_llvm, cast, cell_type
from convolt.kernels.cpu.vectors import Vector, some_lanes


@intrinsic
def subtract(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, values: builder.fsub(*values)


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, values: builder.fmul(*values)


@intrinsic
def add_product(_: Any, left: Any, right: Any, total: Any) -> Any:
    """`left * right + total`, lane by lane; fused, where the processor can."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return call_llvm(builder, "fmuladd", *values)

    return total(left, right, total), emit


@intrinsic
def add_lanes(_: Any, place: Any, vector: Any) -> Any:
    """Add the sum of the lanes to a cell, which may be wider. Halves are added to each other."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        sums = values[1]
        while half := sums.type.count // 2:
            sums = builder.fadd(*(some_lanes(builder, sums, first, half) for first in (0, half)))
        wide = cast(builder, sums, vector.cell_dtype, place.cell_dtype)
        total = builder.extract_element(wide, ir.IntType(32)(0))
        builder.store(builder.fadd(builder.load(values[0]), total), values[0])

    return types.void(place, vector), emit


@intrinsic
def half_zeros(_: Any, like: Any) -> Any:
    """As `zeros`, with half the lanes of the vector given, or one."""
    lanes = max(like.lanes // 2, 1)
    value = ir.VectorType(cell_type(like.cell_dtype), lanes)([-0.0] * lanes)
    return Vector(like.cell_dtype, lanes)(like), lambda *_: value
