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
from numba.extending import NativeValue, intrinsic, unbox
from torch import Tensor

from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import round_up
from convolt.device.cpu.compiler import callback, entry
from convolt.device.cpu.pointers import Pointer, pointer_to
from convolt.runtime.threads import share, team_starter

_ADDRESS, _INT32, _INT64 = cgutils.voidptr_t, ir.IntType(32), ir.IntType(64)
_MEMBER = ir.FunctionType(ir.VoidType(), [_ADDRESS])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_MEMBER.as_pointer(), _ADDRESS, _INT32, _INT32])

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

    `unclaimed` is an int64 that starts at zero. `scratch` gives the sizes and dtypes of a thread's
    own memory. Kernels clear that themselves: torch would wake its threads, which spin beside ours.
    Only the dtypes may differ between calls of a function; other types are read at the first.
    `owner` holds any memory that the job knows only by its address.
    """
    dtypes = [each.dtype for each in arguments if isinstance(each, Tensor)]
    key = function, *dtypes, *[dtype for _, dtype in scratch]
    if key not in _compiled:
        _compiled[key] = _compile(function, job, arguments, scratch)
    member, enter = _compiled[key]

    pitch, offsets = 0, []
    for size, dtype in scratch:
        offsets.append(pitch)
        pitch += round_up(size * dtype.itemsize, CPU_LINE_BYTES)
    memory = torch.empty(threads * pitch, dtype=torch.uint8, device="cpu")
    counters = np.zeros(2, np.int64)

    def work(start_team: int = 0, _owner: object = owner) -> None:
        """Holds the tensors, which thus stay alive if the caller is interrupted."""
        own = tuple([memory.data_ptr() + offset for offset in offsets])
        passed = tuple([a.data_ptr() if isinstance(a, Tensor) else a for a in arguments])
        enter(start_team, threads, member.address, counters, pitch, job, own, passed)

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
    items = [job, counters, *own, *cgutils.unpack_tuple(builder, arguments)]
    signature = ir.FunctionType(ir.VoidType(), [item.type for item in items])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), items)
    builder.ret_void()
    return function


@unbox(Pointer)
def _from_address(pointer: Pointer, address: Any, unboxing: Any) -> Any:
    start = unboxing.pyapi.long_as_voidptr(address)
    return NativeValue(unboxing.builder.bitcast(start, unboxing.context.get_value_type(pointer)))
