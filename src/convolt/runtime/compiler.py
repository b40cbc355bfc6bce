"""Compiling kernels. This needs no GPU."""

import concurrent.futures  # its pools load late, and cannot once the main thread has ended
import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Thread
from typing import Any, NamedTuple

from convolt.compat.int8_products import MARK, fp8_products_as_int8
from convolt.core.devices import Device
from convolt.core.failures import KernelError, attempting
from convolt.runtime.arguments import Const, Path, divisibility, map_leaves, type_name

_REGISTERS = 2**16  # of an SM, on every GPU from Ampere on
_RESERVED_SHARED_BYTES = 1024  # that CUDA keeps beside each CTA's own
_BARRIER_BYTES = 256

_attempted: set["KernelBuild"] = set()
_failures: dict["KernelBuild", tuple[str, str]] = {}  # which would take as long to meet again


class Resources(NamedTuple):
    warps: int = 4
    stages: int = 1  # of a loop's pipeline of loads; fewer if shared memory runs out
    blocks_per_sm: int = 1  # CTAs that must fit an SM together

    @property
    def settings(self) -> dict[str, int]:
        """For `config_name`."""
        return {"warps": self.warps, "stages": self.stages, "blocks_per_sm": self.blocks_per_sm}

    @property
    def registers(self) -> int | None:
        """The most that a thread may use, where that is less than the hardware's own limit."""
        most = _REGISTERS // (32 * self.warps * self.blocks_per_sm) // 8 * 8
        return most if most < 256 else None

    def shared_bytes(self, device: Device) -> int:
        """The most shared memory that a CTA may use."""
        reserved = _RESERVED_SHARED_BYTES
        return (device.shared_bytes + reserved) // self.blocks_per_sm - reserved

    def fitted(self, device: Device, stage_bytes: int, other_bytes: int = 0) -> "Resources":
        """With no more stages than shared memory holds."""
        room = self.shared_bytes(device) - other_bytes - _BARRIER_BYTES
        return self._replace(stages=min(self.stages, room // stage_bytes))


@dataclass(frozen=True)
class KernelBuild:
    """One variant of a kernel for one GPU. It names the kernel, so other processes can take it."""

    module: str
    name: str
    signature: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    multiples: tuple[tuple[Path, int], ...]
    resources: Resources
    capability: int
    shared_bytes: int

    @classmethod
    def of(
        cls, kernel: Any, arguments: tuple[Any, ...], resources: Resources, device: Device
    ) -> "KernelBuild":
        constants: list[tuple[Path, Any]] = []
        multiples: list[tuple[Path, int]] = []

        def describe(argument: Any, path: Path) -> str:
            if isinstance(argument, Const):
                constants.append((path, argument.value))
            elif (multiple := divisibility(argument)) > 1:
                multiples.append((path, multiple))
            return type_name(argument)

        signature = map_leaves(describe, arguments)
        # Triton 3.6 retypes a tuple as each of its own constants is set, from what its inner tuples
        # hold by then. So inner constants go first, and a tuple around some needs one of its own.
        constants.sort(key=lambda constant: -len(constant[0]))
        return cls(
            kernel.fn.__module__,
            kernel.fn.__name__,
            signature,
            tuple(constants),
            tuple(multiples),
            resources,
            device.capability,
            resources.shared_bytes(device),
        )

    @property
    def kernel(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    @property
    def poses_as_fp8(self) -> bool:
        """Whether the kernel's fp8 operands are really int8; see `int8_products`."""
        names = self.kernel.arg_names
        return "POSES_AS_FP8" in names and dict(self.constants)[names.index("POSES_AS_FP8"),]


@functools.cache
def compile_kernel(build: KernelBuild) -> Any:
    """Triton's compiled kernel, from its cache on disk if it is there."""
    if build in _failures:
        raise KernelError(*_failures[build])
    try:
        with attempting(f"compile its kernel {build.name} for sm_{build.capability}"):
            return _compiled(build)
    except KernelError as failure:
        _failures[build] = failure.args
        raise


def _compiled(build: KernelBuild) -> Any:
    from convolt.compat import triton

    source = triton.source_of(build.kernel, build.signature, build.constants, build.multiples)
    options = {
        "num_warps": build.resources.warps,
        "maxnreg": build.resources.registers,
        "enable_fp_fusion": True,  # no longer the default from Triton 3.10 on
        "sanitize_overflow": False,  # checks that slow the compile, and run only in debug mode
    }
    # Only the compiler knows how much shared memory it takes to turn a tile for storing.
    for stages in range(build.resources.stages, 0, -1):
        with fp8_products_as_int8() if build.poses_as_fp8 else contextlib.nullcontext():
            compiled = triton.compile_source(
                source, build.capability, options | {"num_stages": stages}
            )
        if compiled.metadata.shared <= build.shared_bytes:
            break
    if build.poses_as_fp8 and not getattr(compiled.metadata, MARK, 0):
        raise RuntimeError(f"Triton gave {build.name} no fp8 MMA to turn into an int8 one.")
    return compiled


def compile_in_parallel(
    builds: Iterable[KernelBuild], on_progress: Callable[[int, int], None] | None = None
) -> None:
    """Fill Triton's cache on all cores; `on_progress(done, total)` is called as builds finish.

    A build that fails is left for its first launch to report, where the caller knows the layer.
    """
    distinct = list(dict.fromkeys(builds))
    if not distinct:
        return
    workers = min(len(distinct), usable_cores())
    # Forking a process that has started CUDA or Triton's compiler threads is not safe.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        pending = [pool.submit(_attempt, build) for build in distinct]
        for done, _ in enumerate(concurrent.futures.as_completed(pending), 1):
            if on_progress:
                on_progress(done, len(distinct))


def compile_for(seconds: float, builds: Iterable[KernelBuild]) -> set[KernelBuild]:
    """Compile in order, starting none after `seconds`. Returns those that ended, if in failure.

    These are threads, since a new process would run a user's script again from its top.
    """
    distinct = dict.fromkeys(builds)
    if not distinct:
        return set()
    pool = concurrent.futures.ThreadPoolExecutor(usable_cores(), "convolt-compiler")
    try:
        futures = {build: pool.submit(_attempt, build) for build in distinct}
        concurrent.futures.wait(futures.values(), seconds)
    finally:
        pool.shutdown(cancel_futures=True)  # those under way end first, or they would skew timings
    return {build for build, future in futures.items() if not future.cancelled()}


def compile_together(builds: Iterable[KernelBuild]) -> None:
    """Shorten a first call by compiling its kernels side by side. A launch reports any failure."""
    # Not a pool, which takes no work once the main thread has ended.
    threads = [Thread(target=_attempt, args=(build,)) for build in set(builds) - _attempted]
    with contextlib.suppress(RuntimeError):  # Python is shutting down; the launch will compile
        for thread in threads:
            thread.start()
    for thread in filter(Thread.is_alive, threads):
        thread.join()


def _attempt(build: KernelBuild) -> None:
    with contextlib.suppress(KernelError):
        compile_kernel(build)
    _attempted.add(build)


def usable_cores() -> int:
    """Only Linux says which of them this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
