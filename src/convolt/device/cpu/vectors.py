"""SIMD vectors, each up to a few registers wide.

LLVM's vectoriser does not keep accumulators in registers across a loop over taps, so kernels spell
their vectors out. LLVM splits a wide one into whatever registers the CPU has.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from convolt.device.cpu.casts import call_llvm, cast, element_type, item_type
from convolt.device.cpu.compiler import REGISTER_BYTES


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.element_dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _llvm_type(vector.element_dtype, vector.lanes))


@intrinsic(prefer_literal=True)
def zeros(_: Any, pointer: Any, registers: Any) -> Any:
    """An accumulator of the pointer's dtype, a constant number of registers wide; 0 for one lane.

    It holds negative zeros, so that even a sum of one negative zero keeps its sign.
    """
    dtype = pointer.element_dtype
    vector = Vector(dtype, registers.literal_value * REGISTER_BYTES // dtype.itemsize or 1)
    return vector(pointer, registers), lambda *_: _negative_zeros(vector)


@intrinsic
def half_zeros(_: Any, like: Any) -> Any:
    """As `zeros`, with half the lanes of the vector given, or one."""
    vector = Vector(like.element_dtype, max(like.lanes // 2, 1))
    return vector(like), lambda *_: _negative_zeros(vector)


@intrinsic
def splat(_: Any, like: Any, number: Any) -> Any:
    """A vector like the one given, with the number in every lane."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        element = context.cast(builder, values[1], number, item_type(like.element_dtype))
        return broadcast(builder, element, like.lanes)

    return like(like, number), emit


@intrinsic
def lanes(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.lanes)


@intrinsic
def load(_: Any, pointer: Any, like: Any) -> Any:
    """Neighbouring elements, converted to a vector like the one given."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        stored = _llvm_type(pointer.element_dtype, like.lanes)
        elements = builder.load(builder.bitcast(values[0], stored.as_pointer()), align=1)
        return cast(builder, elements, pointer.element_dtype, like.element_dtype)

    return like(pointer, like), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    """Round to the pointer's dtype, and write."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        elements = cast(builder, values[1], vector.element_dtype, pointer.element_dtype)
        builder.store(elements, builder.bitcast(values[0], elements.type.as_pointer()), align=1)

    return types.void(pointer, vector), emit


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, values: builder.fadd(*values)


@intrinsic
def subtract(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, values: builder.fsub(*values)


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, values: builder.fmul(*values)


@intrinsic
def multiply_add(_: Any, vector: Any, factor: Any, total: Any) -> Any:
    """`vector * factor + total` for a scalar factor; fused, where the CPU can."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        factors = broadcast(builder, values[1], vector.lanes)
        return call_llvm(builder, "fmuladd", values[0], factors, values[2])

    return total(vector, factor, total), emit


@intrinsic
def add_product(_: Any, left: Any, right: Any, total: Any) -> Any:
    """As `multiply_add`, with a factor for each lane."""
    signature = total(left, right, total)
    return signature, lambda _, builder, __, values: call_llvm(builder, "fmuladd", *values)


@intrinsic
def add_lanes(_: Any, place: Any, vector: Any) -> Any:
    """Add the sum of the lanes to an element, which may be wider. They are added as a tree."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        partial = values[1]
        while half := partial.type.count // 2:
            partial = builder.fadd(*(some_lanes(builder, partial, at, half) for at in (0, half)))
        wide = cast(builder, partial, vector.element_dtype, place.element_dtype)
        total = builder.extract_element(wide, ir.IntType(32)(0))
        builder.store(builder.fadd(builder.load(values[0]), total), values[0])

    return types.void(place, vector), emit


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    """For the code of intrinsics: a vector with the scalar in every lane."""
    blank = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, _llvm_type(torch.int32, lanes)(None))


def some_lanes(builder: ir.IRBuilder, vector: ir.Value, first: int, count: int) -> ir.Value:
    """For the code of intrinsics: `vector[first : first + count]`."""
    chosen = _llvm_type(torch.int32, count)(list(range(first, first + count)))
    return builder.shuffle_vector(vector, vector, chosen)


def _llvm_type(dtype: torch.dtype, lanes: int) -> ir.VectorType:
    return ir.VectorType(element_type(dtype), lanes)


def _negative_zeros(vector: Vector) -> ir.Constant:
    return _llvm_type(vector.element_dtype, vector.lanes)([-0.0] * vector.lanes)
