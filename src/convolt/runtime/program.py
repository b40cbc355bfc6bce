"""A sequence of launches and the scratch memory that they share."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convolt.compat import private
from convolt.problems.device import Device
from convolt.problems.integers import round_up
from convolt.runtime import driver
from convolt.runtime.arguments import Const
from convolt.runtime.compiler import KernelBuild, Resources, compile_together
from convolt.runtime.failures import KernelError, attempting
from convolt.runtime.launch import Launch, LoadedLaunch, interpret
from convolt.runtime.view import View

_SCRATCH_SLOT = -1
_SCRATCH_ALIGNMENT = 512  # as torch's allocator, so that each piece starts on a cache line

_thread = threading.local()


class Alarm(NamedTuple):
    """Scratch in which kernels report a non-finite accumulator, for a last launch to repair."""

    words: View
    doubts_finite: bool  # whether a finite result may be wrong then, and not only a NaN


class Program:
    """Recorded once from views, then run on any tensors that fit them.

    Recording needs no GPU, so workspace and kernel variants are known before anything runs.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.scratch_bytes = self._scratch_in_use = 0
        self.launches: list[Launch] = []
        self.alarm: Alarm | None = None
        self._first_of_chain, self._has_released = 0, False
        self._loaded: list[LoadedLaunch] | None = None
        self._failure: tuple[str, str] | None = None

    @property
    def builds(self) -> tuple[KernelBuild, ...]:
        """What a run would compile."""
        return () if self.device.interpreted else tuple(launch.build for launch in self.launches)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        """A contiguous piece of uninitialised memory that lasts for one run."""
        if self._has_released:  # the next launch must not start while this is still being read
            self._first_of_chain, self._has_released = len(self.launches), False
        offset = round_up(self._scratch_in_use, _SCRATCH_ALIGNMENT)
        self._scratch_in_use = offset + math.prod(shape) * dtype.itemsize
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(_SCRATCH_SLOT, dtype, tuple(shape), strides, offset)

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """Launches that are recorded later may reuse the scratch that the block takes."""
        in_use = self._scratch_in_use
        yield
        self._scratch_in_use, self._has_released = in_use, True

    @staticmethod
    def is_scratch(view: View) -> bool:
        return view.slot == _SCRATCH_SLOT

    def uses(self, slot: int) -> bool:
        """Whether some launch gets a pointer into that tensor."""
        arguments = (argument for launch in self.launches for argument in launch.arguments)
        return any(isinstance(argument, View) and argument.slot == slot for argument in arguments)

    def launch(
        self, kernel: Any, programs: int, resources: Resources, /, early: bool = False, **named: Any
    ) -> None:
        """Record a launch. Arguments named in capitals, and None, are compile-time constants.

        From Hopper on, CHAINED is set, and an `early` kernel may start before the previous launch
        has ended. That suits copies. It costs a GEMM up to 30%, since its programs then land on
        whichever processors come free, and neighbours no longer run side by side.
        """
        chained = self.device.capability >= 90 and not self.device.interpreted
        named["CHAINED"] = chained
        arguments = tuple(
            Const(named[name]) if name.isupper() or named[name] is None else named[name]
            for name in kernel.arg_names
        )
        build = KernelBuild.of(kernel, arguments, resources, self.device)
        starts_early = early and chained and len(self.launches) > self._first_of_chain
        self.launches.append(Launch(build, programs, arguments, starts_early))

    def run(self, *tensors: torch.Tensor | None, programs: int | None = None) -> None:
        """Queue the launches on the device's current stream; tensor `i` fills slot `i`.

        `programs` replaces the recorded grid, for a kernel that reads its sizes from memory.
        """
        device = self.device.torch_device
        scratch = None
        if self.scratch_bytes:
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=device)
        if self.device.interpreted:
            for launch in self.launches:
                interpret(launch, (*tensors, scratch), programs)
        elif private.current_device() == device.index:
            self._queue((*tensors, scratch), device.index, programs)
        else:
            with torch.cuda.device(device):
                self._queue((*tensors, scratch), device.index, programs)

    def _queue(
        self, tensors: Sequence[torch.Tensor | None], device_index: int, programs: int | None
    ) -> None:
        if not hasattr(_thread, "has_context"):
            # A new thread, such as autograd's, has no CUDA context, which the driver's calls need.
            torch.cuda.set_device(device_index)
            _thread.has_context = True
        if self._loaded is None:
            self._loaded = self._load(device_index)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = private.current_stream(device_index)
        for launch in self._loaded:
            launch(addresses, stream, programs)

    def _load(self, device_index: int) -> list[LoadedLaunch]:
        """All kernels or none, so that a failure leaves the results untouched."""
        if self._failure is not None:
            raise KernelError(*self._failure)
        try:
            with attempting("load its kernels"):
                driver.library()  # before any compile, on a platform that has none
                compile_together(self.builds)
                return [LoadedLaunch(launch, device_index) for launch in self.launches]
        except KernelError as failure:
            self._failure = failure.args
            raise
