"""Arithmetic between two vectors, and narrower vectors for the ends of short rows."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from convolt.kernels.cpu.casts import call_llvm, cell_type
from convolt.kernels.cpu.vectors import Vector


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
def sum_lanes(_: Any, vector: Any) -> Any:
    """A vector of one lane. Halves are added to each other, so the order is fixed."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        sums = values[0]
        while half := sums.type.count // 2:
            numbers = ir.VectorType(ir.IntType(32), half)
            halves = (numbers(list(range(first, first + half))) for first in (0, half))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, each) for each in halves))
        return sums

    return Vector(vector.cell_dtype, 1)(vector), emit


@intrinsic
def half_zeros(_: Any, like: Any) -> Any:
    """As `zeros`, with half the lanes of the vector given, or one."""
    lanes = max(like.lanes // 2, 1)
    value = ir.VectorType(cell_type(like.cell_dtype), lanes)([-0.0] * lanes)
    return Vector(like.cell_dtype, lanes)(like), lambda *_: value
