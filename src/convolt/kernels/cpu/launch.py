"""Running a kernel on tensors, with several threads."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from convolt.kernels.cpu import team
from convolt.kernels.cpu.compiler import callback, entry
from convolt.kernels.cpu.pointers import Pointer
from convolt.problems.device import CPU_LINE_BYTES
from convolt.problems.integers import round_up
from convolt.runtime.threads import share, team_starter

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

    `unclaimed` is an int64 that starts at zero. `scratch` gives the cells and dtypes of a thread's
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
    for cells, dtype in scratch:
        offsets.append(pitch)
        pitch += round_up(cells * dtype.itemsize, CPU_LINE_BYTES)
    memory = torch.empty(threads * pitch, dtype=torch.uint8, device="cpu")
    counters = np.zeros(2, np.int64)

    def work(start_team: int = 0, _owner: object = owner) -> None:
        """Holds the tensors, which thus stay alive if the caller is interrupted."""
        own = tuple([memory.data_ptr() + offset for offset in offsets])
        passed = tuple(
            [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
        )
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
    return member, entry(team.enter, *signature)
