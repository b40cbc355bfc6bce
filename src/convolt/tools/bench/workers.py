"""Processes that prepare side by side, and take turns on the GPU."""

import collections
import contextlib
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout

from convolt.runtime.compiler import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

_SLOTS = 8
_SLOT_SHARE = 0.09  # of the GPU's memory; the rest is for the weights of those that wait
_POLL_SECONDS = 0.01
_EXIT_SECONDS = 5
# Processes take the GPU in slices of about 2 ms.
_PROMPT_SECONDS, _IDLE_SECONDS, _MOST_DRAIN_SECONDS = 0.0005, 0.03, 20
_SHORT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC|unable to find an engine|status -9")


@dataclass(frozen=True)
class Ended:
    """A job's last message."""

    status: int | None  # of its process


class Quiet:
    """A job's request that the others pause until its next message.

    Busy neighbours halve a core's speed, and so change how long a model waits for the host.
    """


def worker_count(device: torch.device) -> int:
    """On a CPU there is one, since the models would take too much memory."""
    return usable_cores() if device.type == "cuda" else 1


def lacked_memory(failure: object) -> bool:
    """cuBLAS, cuDNN and Inductor each have an error of their own for that."""
    return bool(_SHORT_OF_MEMORY.search(f"{type(failure).__name__} {failure}"))


def in_processes(
    work: Callable[[Job], Iterable[Result | Quiet]], waiting: collections.deque[Job], at_once: int
) -> Iterator[tuple[Job, Result | Ended]]:
    """What each job yields, as it comes. The caller may add to those that are waiting.

    Not a pool, where one crash would end every job.
    """
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    # Not the models' packages: importing some starts CUDA, which a fork cannot inherit.
    context.set_forkserver_preload(["torch", "sympy"])
    running: dict[Any, tuple[Job, Any]] = {}
    quiet_for = None
    try:
        while waiting or running:
            while waiting and len(running) < at_once and quiet_for is None:
                job = waiting.popleft()
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, job, writer), daemon=True)
                with writer:
                    process.start()
                running[reader] = job, process
            ready: list[Any] = wait(list(running))
            for reader in ready:
                job, process = running[reader]
                try:
                    message = reader.recv()
                except (EOFError, OSError):
                    if quiet_for is not None:  # it may have been paused on its way out
                        _signal([process], signal.SIGCONT)
                    del running[reader]
                    reader.close()
                    process.join(_EXIT_SECONDS)
                    message = Ended(process.exitcode)
                if quiet_for is not None and (reader is quiet_for or isinstance(message, Quiet)):
                    _signal([each for _, each in running.values()], signal.SIGCONT)
                    quiet_for = None
                if not isinstance(message, Quiet):
                    yield job, message
                elif len(running) > 1:
                    quiet_for = reader
                    _signal([p for _, p in running.values() if p is not process], signal.SIGSTOP)
    finally:
        for _, process in running.values():
            process.kill()


def _signal(processes: Iterable[Any], number: int) -> None:
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)


def _serve(work: Callable[[Job], Iterable[object]], job: Job, pipe: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):  # the parent reports it
        for result in work(job):
            pipe.send(result)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def await_idle(device: torch.device) -> None:
    """Until the GPU has done what paused processes had queued, which delays even a tiny kernel."""
    if device.type != "cuda":
        return
    cell = torch.empty(1, device=device)
    began = idle_since = now = time.perf_counter()
    while now - idle_since < _IDLE_SECONDS and now - began < _MOST_DRAIN_SECONDS:
        cell.zero_()
        torch.cuda.synchronize()
        last, now = now, time.perf_counter()
        if now - last > _PROMPT_SECONDS:
            idle_since = now


class Turns:
    """One process's access to the GPU: beside a few others, or alone.

    The locks are files in a common folder, so that a process that crashes frees them.
    """

    def __init__(self, folder: Path, device: torch.device, gigabytes: float) -> None:
        """`gigabytes` is about the most memory that a turn takes."""
        self._device = device
        self._clock, self._queue, self._door, *self._slots = (
            FileLock(folder / f"{name}.lock", thread_local=False)  # autograd has its own thread
            for name in ("clock", "queue", "door", *range(_SLOTS))
        )
        self._share = 1
        if device.type == "cuda":
            slot_bytes = torch.cuda.get_device_properties(device).total_memory * _SLOT_SHARE
            self._share = min(math.ceil(gigabytes * 1e9 / slot_bytes), _SLOTS)
        self._held: list[FileLock] = []

    @contextlib.contextmanager
    def taken(self, *, alone: bool) -> Iterator[None]:
        self.take(alone=alone)
        try:
            yield
        finally:
            self.give_up()

    @contextlib.contextmanager
    def timing(self, *, alone: bool) -> Iterator[None]:
        """A turn of the one process that may ask for quiet."""
        with self._clock.acquire(poll_interval=_POLL_SECONDS), self.taken(alone=alone):
            yield

    def shared(self, work: Callable[[], Result]) -> Result:
        """Do the work beside others, or alone if they leave it too little memory."""
        try:
            with self.taken(alone=False):
                return work()
        except Exception as fault:
            if not lacked_memory(fault):
                raise
        self.give_up()  # the memory that the error's traceback held
        with self.taken(alone=True):
            return work()

    @property
    def is_alone(self) -> bool:
        return self._door.is_locked

    @property
    def may_leave(self) -> bool:
        """Not while it times: a paused process may be standing in the door."""
        return bool(self._held) and not self._clock.is_locked

    def take(self, *, alone: bool, resumes: bool = False) -> None:
        """Who `resumes` a turn skips the queue, since a broken graph does so dozens of times."""
        # Only one of those who want it alone waits at the door, so the others enter in groups.
        entrance = [self._queue, self._door] if alone and not resumes else [self._door]
        for lock in entrance:
            lock.acquire(poll_interval=_POLL_SECONDS)
        while True:
            for slot in self._slots:
                if not slot.is_locked and (alone or len(self._held) < self._share):
                    with contextlib.suppress(Timeout):
                        slot.acquire(blocking=False)
                        self._held.append(slot)
            if len(self._held) == (_SLOTS if alone else self._share):
                break
            time.sleep(_POLL_SECONDS)
        if alone:
            self._held += reversed(entrance)
        else:
            self._door.release()

    def give_up(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        finally:
            while self._held:
                self._held.pop(0).release()
