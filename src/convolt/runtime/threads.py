"""The threads on which the CPU kernels run.

Numba's own pools are of no use here: one kills forked children, another takes one caller at a time.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

# Waking a thread takes about as long as this many vectorised multiply-adds.
_LEAST_WORK = 1 << 21


def threads_for(multiply_adds: int) -> int:
    """As many threads as the work pays for, and torch allows."""
    return max(1, min(torch.get_num_threads(), multiply_adds // _LEAST_WORK))


def share(work: Callable[[], None], threads: int) -> None:
    """Call `work` on this thread, and on up to `threads - 1` others.

    Each call must release the GIL and claim parts of the job until none is left. So the job is done
    even if other callers keep the whole pool busy.
    """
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
