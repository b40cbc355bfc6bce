"""Vectors of a fixed number of lanes, of which only some count, such as those within a row.

Few CPUs mask loads and stores well. So whole vectors are read and written wherever the memory
beyond a row's end is ours, and one lane at a time where it is not.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convolt.device.cpu.casts import cast, element_type, item_type
from convolt.device.cpu.compiler import REGISTER_BYTES, Dtypes, held_as, operation
from convolt.device.cpu.vectors import Vector, broadcast, broadcast_int32, int32_vector, read, write

LANES = REGISTER_BYTES // 4
_SHUFFLED_STEPS = (1, 2, 3, 4)  # for which one wide load and a shuffle beat a load for each lane
_INT64 = ir.IntType(64)


@held_as(lambda _: ir.VectorType(ir.IntType(1), LANES))
class Mask(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Mask")


@intrinsic
def filled(_: Any, pointer: Any, number: Any) -> Any:
    """A vector of the pointer's dtype, with the number in every lane."""
    signature = Vector(pointer.element_dtype, LANES)(pointer, item_type(pointer.element_dtype))
    return signature, lambda _, builder, __, values: broadcast(builder, values[1], LANES)


@operation(returns=Mask())
def within(builder: ir.IRBuilder, first: ir.Value, step: ir.Value, size: ir.Value) -> ir.Value:
    """The lanes for which `0 <= first + lane * step < size`, all of which must fit in an int32."""
    firsts, steps, sizes = (broadcast_int32(builder, each, LANES) for each in (first, step, size))
    places = builder.add(firsts, builder.mul(steps, int32_vector(range(LANES))))
    return builder.icmp_unsigned("<", places, sizes)


@operation(returns="chosen")
def select(builder: ir.IRBuilder, mask: ir.Value, chosen: ir.Value, others: ir.Value) -> ir.Value:
    return builder.select(mask, chosen, others)


@operation(returns="like")
def load_spaced(
    builder: ir.IRBuilder,
    start: ir.Value,
    first: ir.Value,
    step: ir.Value,
    size: ir.Value,
    like: ir.Value,
    *,
    dtypes: Dtypes,
) -> ir.Value:
    """`start[first + lane * step]`, converted. Lanes outside `size` hold any one element."""
    element = element_type(dtypes[0])
    found, spare = (cgutils.alloca_once(builder, ir.VectorType(element, LANES)) for _ in "ab")
    by_lane, done = (builder.append_basic_block() for _ in "ab")
    starts = builder.sub(size, builder.mul(step, _INT64(LANES)))
    starts = builder.select(builder.icmp_signed(">", starts, _INT64(0)), starts, _INT64(0))
    with builder.if_then(builder.icmp_unsigned("<", first, starts), likely=True):
        for known in _SHUFFLED_STEPS:
            with builder.if_then(builder.icmp_signed("==", step, _INT64(known))):
                run = ir.VectorType(element, LANES * known)
                whole = read(builder, builder.gep(start, [first]), run)
                chosen = int32_vector(range(0, run.count, known))
                builder.store(builder.shuffle_vector(whole, whole, chosen), found)
                builder.branch(done)
    builder.branch(by_lane)

    builder.position_at_end(by_lane)
    lanes = builder.bitcast(spare, start.type)
    builder.call(_lane_loader(builder.module, element), [lanes, start, first, step, size])
    builder.store(builder.load(spare), found)
    builder.branch(done)

    builder.position_at_end(done)
    return cast(builder, builder.load(found), *dtypes)


@operation()
def store_up_to(
    builder: ir.IRBuilder, start: ir.Value, vector: ir.Value, room: ir.Value, *, dtypes: Dtypes
) -> None:
    """Round to the pointer's dtype, and write as many lanes as there is room for."""
    stored = cast(builder, vector, dtypes[1], dtypes[0])
    fits = builder.icmp_signed(">=", room, _INT64(LANES))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            write(builder, start, stored)
        with part:
            spare = builder.bitcast(cgutils.alloca_once_value(builder, stored), start.type)
            cgutils.raw_memcpy(builder, start, spare, room, dtypes[0].itemsize)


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
