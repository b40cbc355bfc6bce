"""Vectors of a fixed number of lanes, of which only some count, such as those within a row.

Few CPUs mask loads and stores well. So whole vectors are read and written wherever the memory
beyond a row's end is ours, and one lane at a time where it is not.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from convolt.device.cpu.casts import cast, element_type, item_type
from convolt.device.cpu.compiler import REGISTER_BYTES
from convolt.device.cpu.vectors import Vector, broadcast

LANES = REGISTER_BYTES // 4
_SHUFFLED_STEPS = (1, 2, 3, 4)  # for which one wide load and a shuffle beat a load for each lane
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Mask(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Mask")


@register_model(Mask)
class _MaskModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, mask: Mask) -> None:
        super().__init__(manager, mask, ir.VectorType(ir.IntType(1), LANES))


@intrinsic
def filled(_: Any, pointer: Any, number: Any) -> Any:
    """A vector of the pointer's dtype, with the number in every lane."""
    dtype = pointer.element_dtype

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return broadcast(builder, context.cast(builder, values[1], number, item_type(dtype)), LANES)

    return Vector(dtype, LANES)(pointer, number), emit


@intrinsic
def within(_: Any, first: Any, step: Any, size: Any) -> Any:
    """The lanes for which `0 <= first + lane * step < size`, all of which must fit in an int32."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        firsts, steps, sizes = (
            broadcast(builder, builder.trunc(each, _INT32), LANES) for each in values
        )
        places = builder.add(firsts, builder.mul(steps, _lane_numbers(1)))
        return builder.icmp_unsigned("<", places, sizes)

    return Mask()(types.int64, types.int64, types.int64), emit


@intrinsic
def select(_: Any, mask: Any, chosen: Any, others: Any) -> Any:
    return chosen(mask, chosen, others), lambda _, builder, __, values: builder.select(*values)


@intrinsic
def load_spaced(_: Any, pointer: Any, first: Any, step: Any, size: Any, like: Any) -> Any:
    """`pointer[first + lane * step]`, converted. Lanes outside `size` hold any one element."""
    element = element_type(pointer.element_dtype)

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        start, first, step, size = values[:4]
        found, spare = (cgutils.alloca_once(builder, ir.VectorType(element, LANES)) for _ in "ab")
        by_lane, done = (builder.append_basic_block() for _ in "ab")
        starts = builder.sub(size, builder.mul(step, _INT64(LANES)))
        starts = builder.select(builder.icmp_signed(">", starts, _INT64(0)), starts, _INT64(0))
        with builder.if_then(builder.icmp_unsigned("<", first, starts), likely=True):
            for known in _SHUFFLED_STEPS:
                with builder.if_then(builder.icmp_signed("==", step, _INT64(known))):
                    run = ir.VectorType(element, LANES * known).as_pointer()
                    whole = builder.load(builder.bitcast(builder.gep(start, [first]), run), align=1)
                    builder.store(builder.shuffle_vector(whole, whole, _lane_numbers(known)), found)
                    builder.branch(done)
        builder.branch(by_lane)

        builder.position_at_end(by_lane)
        lanes = builder.bitcast(spare, start.type)
        builder.call(_lane_loader(builder.module, element), [lanes, start, first, step, size])
        builder.store(builder.load(spare), found)
        builder.branch(done)

        builder.position_at_end(done)
        return cast(builder, builder.load(found), pointer.element_dtype, like.element_dtype)

    return like(pointer, types.int64, types.int64, types.int64, like), emit


@intrinsic
def store_up_to(_: Any, pointer: Any, vector: Any, room: Any) -> Any:
    """Round to the pointer's dtype, and write as many lanes as there is room for."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        start, room = values[0], values[2]
        stored = cast(builder, values[1], vector.element_dtype, pointer.element_dtype)
        fits = builder.icmp_signed(">=", room, _INT64(LANES))
        with builder.if_else(fits, likely=True) as (whole, part):
            with whole:
                builder.store(stored, builder.bitcast(start, stored.type.as_pointer()), align=1)
            with part:
                spare = builder.bitcast(cgutils.alloca_once_value(builder, stored), start.type)
                cgutils.raw_memcpy(builder, start, spare, room, pointer.element_dtype.itemsize)

    return types.void(pointer, vector, types.int64), emit


def _lane_loader(module: ir.Module, element: ir.Type) -> ir.Function:
    """Never inlined: LLVM would work out its addresses ahead of loops that seldom need them."""
    signature = ir.FunctionType(ir.VoidType(), [element.as_pointer()] * 2 + [_INT64] * 3)
    function = cgutils.get_or_insert_function(module, signature, f"load_lanes_{element}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("cold")
        builder = ir.IRBuilder(function.append_basic_block())
        lanes, start, first, step, size = function.args
        with cgutils.for_range(builder, _INT64(LANES)) as loop:
            place = builder.add(first, builder.mul(loop.index, step))
            place = builder.select(builder.icmp_unsigned("<", place, size), place, _INT64(0))
            item = builder.load(builder.gep(start, [place]))
            builder.store(item, builder.gep(lanes, [loop.index]))
        builder.ret_void()
    return function


def _lane_numbers(step: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT32, LANES), [lane * step for lane in range(LANES)])
