"""SIMD vectors, each up to a few registers wide.

LLVM's vectoriser does not keep accumulators in registers across a loop over taps, so kernels spell
their vectors out. LLVM splits a wide one into whatever registers the CPU has.
"""

from collections.abc import Iterable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.device.cpu.casts import call_llvm, cast, element_type, item_type
from convolt.device.cpu.compiler import REGISTER_BYTES, Dtypes, held_as, operation


@held_as(lambda vector: _llvm_type(vector.element_dtype, vector.lanes))
class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.element_dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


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
    signature = like(like, item_type(like.element_dtype))
    return signature, lambda _, builder, __, values: broadcast(builder, values[1], like.lanes)


@operation(returns=types.int64)
def lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return ir.IntType(64)(vector.type.count)


@operation(returns="like")
def load(builder: ir.IRBuilder, pointer: ir.Value, like: ir.Value, *, dtypes: Dtypes) -> ir.Value:
    """Neighbouring elements, converted to a vector like the one given."""
    return cast(builder, read(builder, pointer, _llvm_type(dtypes[0], like.type.count)), *dtypes)


@operation()
def store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, *, dtypes: Dtypes) -> None:
    """Round to the pointer's dtype, and write."""
    write(builder, pointer, cast(builder, vector, dtypes[1], dtypes[0]))


@operation(returns="vector")
def reverse(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.shuffle_vector(vector, vector, int32_vector(reversed(range(vector.type.count))))


@operation(returns="left")
def add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fadd(left, right)


@operation(returns="left")
def subtract(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fsub(left, right)


@operation(returns="left")
def multiply(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fmul(left, right)


@operation(returns="acc")
def multiply_add(
    builder: ir.IRBuilder, vector: ir.Value, factor: ir.Value, acc: ir.Value
) -> ir.Value:
    """`vector * factor + acc`, for a scalar factor or a vector; fused, where the CPU can."""
    if not isinstance(factor.type, ir.VectorType):
        factor = broadcast(builder, factor, vector.type.count)
    return call_llvm(builder, "fmuladd", vector, factor, acc)


@operation()
def add_lanes(builder: ir.IRBuilder, place: ir.Value, vector: ir.Value, *, dtypes: Dtypes) -> None:
    """Add the sum of the lanes to an element, which may be wider. They are added as a tree."""
    while half := vector.type.count // 2:
        vector = builder.fadd(*split(builder, vector, half))
    total = builder.extract_element(cast(builder, vector, dtypes[1], dtypes[0]), ir.IntType(32)(0))
    builder.store(builder.fadd(builder.load(place), total), place)


# For the code of operations


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.VectorType) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def spaced(builder: ir.IRBuilder, pointer: ir.Value, gap: ir.Value, count: int) -> list[ir.Value]:
    """Pointers that lie `gap` elements apart."""
    return [builder.gep(pointer, [builder.mul(gap, gap.type(index))]) for index in range(count)]


def int32_vector(numbers: Iterable[int]) -> ir.Constant:
    numbers = list(numbers)
    return _llvm_type(torch.int32, len(numbers))(numbers)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    blank = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, int32_vector([0] * lanes))


def broadcast_int32(builder: ir.IRBuilder, integer: ir.Value, lanes: int) -> ir.Value:
    return broadcast(builder, builder.trunc(integer, ir.IntType(32)), lanes)


def split(builder: ir.IRBuilder, vector: ir.Value, lanes: int) -> list[ir.Value]:
    """Into vectors of so many lanes."""
    parts = [range(first, first + lanes) for first in range(0, vector.type.count, lanes)]
    return [builder.shuffle_vector(vector, vector, int32_vector(part)) for part in parts]


def _llvm_type(dtype: torch.dtype, lanes: int) -> ir.VectorType:
    return ir.VectorType(element_type(dtype), lanes)


def _negative_zeros(vector: Vector) -> ir.Constant:
    return _llvm_type(vector.element_dtype, vector.lanes)([-0.0] * vector.lanes)
