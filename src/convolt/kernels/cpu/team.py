"""Starting a kernel on OpenMP's threads, with no Python on any but the caller's.

Threads that entered through Python would queue for the GIL, both on the way in and on the way out.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, unbox

from convolt.kernels.cpu.pointers import Pointer, pointer_to

_ADDRESS, _INT32, _INT64 = cgutils.voidptr_t, ir.IntType(32), ir.IntType(64)
_MEMBER = ir.FunctionType(ir.VoidType(), [_ADDRESS])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_MEMBER.as_pointer(), _ADDRESS, _INT32, _INT32])


def enter(
    start_team: int,
    threads: int,
    kernel: int,
    counters: Any,
    pitch: int,
    job: Any,
    scratch: tuple[Pointer, ...],
    arguments: tuple[Any, ...],
) -> None:
    """Call the kernel at this address on a team, or on this thread alone if `start_team` is 0.

    The first counter is the kernel's. The second numbers the threads, whose scratch memories lie
    `pitch` bytes apart.
    """
    shared = pointer_to(counters.ctypes.data, counters.dtype)
    _run(start_team, threads, (kernel, shared, pitch, job, scratch, arguments))


@intrinsic
def _run(_: Any, start_team: Any, threads: Any, call: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        start, count, packed = values
        member = _member(builder.module, packed.type)
        place = builder.bitcast(cgutils.alloca_once_value(builder, packed), _ADDRESS)
        with builder.if_else(builder.icmp_unsigned("==", start, _INT64(0))) as (alone, together):
            with alone:
                builder.call(member, [place])
            with together:
                parallel = builder.inttoptr(start, _GOMP_PARALLEL.as_pointer())
                builder.call(parallel, [member, place, builder.trunc(count, _INT32), _INT32(0)])

    return types.void(types.int64, types.int64, call), emit


def _member(module: ir.Module, packed: ir.Type) -> ir.Function:
    """What each thread runs, given the address of the call that `enter` has packed."""
    function = ir.Function(module, _MEMBER, module.get_unique_name("team_member"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    call = builder.load(builder.bitcast(function.args[0], packed.as_pointer()))
    kernel, counters, pitch, job, scratch, arguments = cgutils.unpack_tuple(builder, call)
    number = builder.atomic_rmw("add", builder.gep(counters, [_INT64(1)]), _INT64(1), "monotonic")
    own = [
        cgutils.pointer_add(builder, first, builder.mul(number, pitch))
        for first in cgutils.unpack_tuple(builder, scratch)
    ]
    items = [job, counters, *own, *cgutils.unpack_tuple(builder, arguments)]
    signature = ir.FunctionType(ir.VoidType(), [item.type for item in items])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), items)
    builder.ret_void()
    return function


@unbox(Pointer)
def _from_address(pointer: Pointer, address: Any, unboxing: Any) -> Any:
    start = unboxing.pyapi.long_as_voidptr(address)
    return NativeValue(unboxing.builder.bitcast(start, unboxing.context.get_value_type(pointer)))
