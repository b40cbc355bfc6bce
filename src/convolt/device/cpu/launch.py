"""Running a kernel on tensors, with several threads.

Threads that entered through Python would queue for the GIL, both on the way in and on the way out.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import NativeValue, lower_builtin, unbox
from torch import Tensor

from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import ceil_div, round_up
from convolt.device.cpu.compiler import callback, entry, held_as, operation
from convolt.device.cpu.pointers import Pointer, call_address, pointer_to
from convolt.runtime.threads import share, team_starter

_ADDRESS, _INT32, _INT64 = cgutils.voidptr_t, ir.IntType(32), ir.IntType(64)
_MEMBER = ir.FunctionType(ir.VoidType(), [_ADDRESS])

_CPU = torch.device("cpu")
_CLAIM_BYTES = 2 << 20  # a huge page, which two threads would wait for together
_CLAIMS_PER_THREAD = 8  # so that threads end together

# For a function and its dtypes: the kernel, and the way into it from Python
_compiled: dict[Hashable, tuple[Any, Callable[..., None]]] = {}


def launch(
    function: Callable[..., None],
    threads: int,
    job: object,
    *arguments: object,
    scratch: Sequence[tuple[int, torch.dtype]] = (),
    owner: object = None,
) -> None:
    """Each thread calls `function(job, unclaimed, *scratch, *arguments)`; tensors become pointers.

    `unclaimed` is the counter that `claims` takes. `scratch` gives the sizes and dtypes of a
    thread's own memory. Kernels clear that themselves: torch would wake its threads, which spin
    beside ours. Only the dtypes may differ between calls of a function; other types are read at the
    first. `owner` holds any memory that the job knows only by its address.
    """
    key: list[Hashable] = [function]
    pitch, offsets, passed = 0, [], [*arguments]
    for place, each in enumerate(arguments):
        if isinstance(each, Tensor):
            key.append(each.dtype)
            passed[place] = each.data_ptr()
    for size, dtype in scratch:
        key.append(dtype)
        offsets.append(pitch)
        pitch += round_up(size * dtype.itemsize, CPU_LINE_BYTES)
    if (compiled := _compiled.get(tuple(key))) is None:
        compiled = _compiled[tuple(key)] = _compile(function, job, arguments, scratch)
    member, enter = compiled
    memory = torch.empty(threads * pitch, dtype=torch.uint8, device=_CPU)
    own = tuple(map(memory.data_ptr().__add__, offsets))
    call = threads, member.address, np.zeros(2, np.int64), pitch, job, own, tuple(passed)

    def work(start_team: int = 0, _held: object = (owner, arguments, memory)) -> None:
        """Holds the tensors, which thus stay alive if the caller is interrupted."""
        enter(start_team, *call)

    if start_team := team_starter(threads):
        work(start_team)
    else:
        share(work, threads)


def _compile(
    function: Callable[..., None],
    job: object,
    arguments: Sequence[object],
    scratch: Sequence[tuple[int, torch.dtype]],
) -> tuple[Any, Callable[..., None]]:
    """Numba's dispatcher is left out, since it would find each argument's type at each call."""
    own = [Pointer(dtype) for _, dtype in scratch]
    passed = [Pointer(a.dtype) if isinstance(a, Tensor) else numba.typeof(a) for a in arguments]
    job_type, integer = numba.typeof(job), numba.int64
    member = callback(function, job_type, Pointer(torch.int64), *own, *passed)
    tuples = numba.types.Tuple(own), numba.types.Tuple(passed)
    signature = integer, integer, integer, integer[::1], integer, job_type, *tuples
    return member, entry(enter_team, *signature)


def enter_team(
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


@operation()
def _run(builder: ir.IRBuilder, start_team: ir.Value, threads: ir.Value, call: ir.Value) -> None:
    member = _member(builder.module, call.type)
    place = builder.bitcast(cgutils.alloca_once_value(builder, call), _ADDRESS)
    with builder.if_else(builder.icmp_unsigned("==", start_team, _INT64(0))) as (alone, together):
        with alone:
            builder.call(member, [place])
        with together:  # `GOMP_parallel`, with no flags
            count = builder.trunc(threads, _INT32)
            call_address(builder, start_team, [member, place, count, _INT32(0)])


def _member(module: ir.Module, packed: ir.Type) -> ir.Function:
    """What each thread runs, given the address of the call that `enter_team` has packed."""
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
    call_address(builder, kernel, [job, counters, *own, *cgutils.unpack_tuple(builder, arguments)])
    builder.ret_void()
    return function


@unbox(Pointer)
def _from_address(pointer: Pointer, address: Any, unboxing: Any) -> Any:
    start = unboxing.pyapi.long_as_voidptr(address)
    return NativeValue(unboxing.builder.bitcast(start, unboxing.context.get_value_type(pointer)))


def tiles_per_claim(tiles: int, tile_bytes: int, threads: int) -> int:
    """For tiles that follow each other in the memory that they fill."""
    return min(_CLAIM_BYTES // tile_bytes, ceil_div(tiles, threads * _CLAIMS_PER_THREAD))


@held_as(lambda _: ir.LiteralStructType([_INT64.as_pointer(), _INT64, _INT64, _INT64.as_pointer()]))
class _Claims(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@operation(returns=_Claims())
def claims(
    builder: ir.IRBuilder, unclaimed: ir.Value, tasks: ir.Value, at_once: ir.Value
) -> ir.Value:
    """Iterates over this thread's part of `range(tasks)`, which it claims so many `at_once`."""
    following = cgutils.alloca_once_value(builder, _INT64(0))
    return cgutils.make_anonymous_struct(builder, [unclaimed, tasks, at_once, following])


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next_task(_: Any, builder: ir.IRBuilder, __: Any, values: Any, result: Any) -> None:
    unclaimed, tasks, at_once, following = cgutils.unpack_tuple(builder, values[0])
    with builder.if_then(cgutils.is_null(builder, builder.urem(builder.load(following), at_once))):
        builder.store(builder.atomic_rmw("add", unclaimed, at_once, "monotonic"), following)
    task = builder.load(following)
    builder.store(builder.add(task, _INT64(1)), following)
    result.set_valid(builder.icmp_signed("<", task, tasks))
    result.yield_(task)
