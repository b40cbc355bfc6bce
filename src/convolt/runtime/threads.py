"""What the CPU kernels ask of the system: threads, and huge pages.

Torch's OpenMP threads spin for milliseconds after each of its operators, and would halve the speed
of other threads on their cores. So a job for all cores runs on those very threads. Smaller jobs and
child processes use a pool: OpenMP ends the threads that a team leaves out, and hangs after a fork.
Numba's own pools are of no use here: one kills forked children, another takes one caller at a time.
"""

import contextlib
import ctypes
import functools
import mmap
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from convolt.compat import private
from convolt.runtime import IMPORTING_PROCESS

# Waking a thread takes about as long as this many vectorised MACs.
_LEAST_WORK = 1 << 21
_LEAST_BYTES = 4 << 20  # holds a whole huge page, wherever it starts

Result = TypeVar("Result")


def threads_for(macs: int) -> int:
    """As many threads as the work pays for, and torch allows."""
    return max(1, min(torch.get_num_threads(), macs // _LEAST_WORK))


def share(work: Callable[[], None], threads: int) -> None:
    """Call `work` on this thread, and on up to `threads - 1` of the pool's.

    Each call must release the GIL and claim parts of the job until none is left. So the job is done
    even if other callers keep the whole pool busy.
    """
    if threads <= 1:
        return work()
    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # the pool is closed once the main thread ends
            helpers.extend(_pool().submit(work) for _ in range(threads - 1))
        work()
    finally:
        for started in [helper for helper in helpers if not helper.cancel()]:
            started.result()


def apart_from_signals(function: Callable[..., Result], *args: object) -> Result:
    """Call a function off the main thread, where Python raises `KeyboardInterrupt`.

    For code that C calls back into, such as LLVM's: an exception cannot pass through it, and is
    dropped. An interrupt ends the wait at once, and leaves the function to finish.
    """
    pending = None
    if threading.current_thread() is threading.main_thread():
        with contextlib.suppress(RuntimeError):
            pending = _pool().submit(function, *args)
    return function(*args) if pending is None else pending.result()


def team_starter(threads: int) -> int:
    """The address of `GOMP_parallel` if a job is to run on torch's threads, or else 0.

    The team must run no Python, which would drop a `KeyboardInterrupt`; see `device.cpu.launch`.
    """
    if not 1 < threads == torch.get_num_threads():
        return 0
    is_child = os.getpid() != IMPORTING_PROCESS or multiprocessing.parent_process() is not None
    return 0 if is_child else _openmp()


@functools.cache
def _openmp() -> int:
    """The entry to a parallel region, in the library that torch has linked. Windows has none."""
    entry = getattr(ctypes.CDLL(private.core_library()), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="convolt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads


def prefer_huge_pages(tensor: Tensor, written_bytes: int) -> None:
    """Advise the system on the tensor's storage, if most of that is about to be written.

    Torch does not, and faulting it in 4 KiB at a time can outlast the kernel that fills it.
    """
    if written_bytes < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    storage = tensor.untyped_storage()
    if _LEAST_BYTES <= storage.nbytes() < 2 * written_bytes:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() + skipped, storage.nbytes() - skipped, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
