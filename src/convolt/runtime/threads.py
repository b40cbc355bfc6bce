"""The threads on which the CPU kernels run.

Torch's OpenMP threads spin for milliseconds after each of its operators, and would halve the speed
of other threads on their cores. So a job for all cores runs on those very threads. Smaller jobs and
child processes use a pool: OpenMP ends the threads that a team leaves out, and hangs after a fork.
Numba's own pools are of no use here: one kills forked children, another takes one caller at a time.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from convolt.runtime import IMPORTING_PROCESS

# Waking a thread takes about as long as this many vectorised multiply-adds.
_LEAST_WORK = 1 << 21

_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Starter = ctypes.CFUNCTYPE(None, _Member, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def threads_for(multiply_adds: int) -> int:
    """As many threads as the work pays for, and torch allows."""
    return max(1, min(torch.get_num_threads(), multiply_adds // _LEAST_WORK))


def share(work: Callable[[], None], threads: int) -> None:
    """Call `work` on this thread, and on up to `threads - 1` others.

    Each call must release the GIL and claim parts of the job until none is left. So the job is done
    even if other callers keep the whole pool busy.
    """
    if start_team := team_starter(threads):
        _share_with_team(_Starter(start_team), work, threads)
    else:
        _share_with_pool(work, threads)


def team_starter(threads: int) -> int:
    """The address of `GOMP_parallel` if a job is to run on torch's threads, or else 0."""
    if not 1 < threads == torch.get_num_threads():
        return 0
    is_child = os.getpid() != IMPORTING_PROCESS or multiprocessing.parent_process() is not None
    return 0 if is_child else _openmp()


@functools.cache
def _openmp() -> int:
    """The entry to a parallel region, in the library that torch has linked. Windows has none."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


def _share_with_team(
    start_team: Callable[..., object], work: Callable[[], None], threads: int
) -> None:
    faults: list[BaseException] = []

    def member(_: object) -> None:
        try:
            work()
        except BaseException as fault:  # which cannot pass through C
            faults.append(fault)

    start_team(_Member(member), None, threads, 0)
    if faults:
        raise faults[0]


def _share_with_pool(work: Callable[[], None], threads: int) -> None:
    helpers: list[Future[None]] = []
    if threads > 1:
        with contextlib.suppress(RuntimeError):  # the pool is closed once the main thread ends
            helpers.extend(_pool().submit(work) for _ in range(threads - 1))
    try:
        work()
    finally:
        for started in [helper for helper in helpers if not helper.cancel()]:
            started.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="convolt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads
