"""Recording a program of GPU launches, and the scratch memory that they share."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convolt.compat import private
from convolt.core.algorithm import Launches, P, Place, Problem, Program, allocating
from convolt.core.devices import Device
from convolt.core.failures import KernelError, attempting
from convolt.core.geometry import Shape, round_up
from convolt.core.views import BLOCK_BYTES, View
from convolt.runtime import driver
from convolt.runtime.arguments import Const
from convolt.runtime.compiler import KernelBuild, Resources, compile_together
from convolt.runtime.launch import InterpretedLaunches, Launch, LoadedLaunches, Placed

_SCRATCH = "scratch"

_thread = threading.local()
_ROWS: weakref.WeakValueDictionary[object, Launches] = weakref.WeakValueDictionary()


class Alarm(NamedTuple):
    """Scratch in which kernels report a non-finite accumulator, for a last launch to repair."""

    words: View
    doubts_finite: bool = False  # whether a finite result may be wrong then, and not only a NaN
    is_likely: bool = False  # whether finite operands of a forward pass may raise it


class Recorder:
    """Recorded once from views, then run on any tensors that fit them.

    Recording needs no GPU, so workspace and kernel variants are known before anything runs.
    """

    def __init__(self, device: Device, operands: Iterable[str] = ()) -> None:
        """`operands` names the tensors that a run brings, in their order."""
        self.device, self._index = device, device.torch_device.index
        # Counted from the end for the scratch, so that a run may leave absent operands away.
        self._places = {name: place for place, name in enumerate(operands)} | {_SCRATCH: -1}
        self.scratch_bytes = self._scratch_in_use = 0
        self.launches: list[Launch] = []
        self.alarm: Alarm | None = None
        self._first_of_chain, self._has_released = 0, False
        self.empty = _empty_on_cpu if device.interpreted else private.empty_cuda
        self._loaded: Launches | None = None
        self._failure: tuple[str, str] | None = None

    @property
    def builds(self) -> tuple[KernelBuild, ...]:
        """What a run would compile."""
        return () if self.device.interpreted else tuple(launch.build for launch in self.launches)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        """A contiguous piece of uninitialised memory that lasts for one run."""
        if self._has_released:  # the next launch must not start while this is still being read
            self._first_of_chain, self._has_released = len(self.launches), False
        offset = round_up(self._scratch_in_use, BLOCK_BYTES)
        self._scratch_in_use = offset + math.prod(shape) * dtype.itemsize
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use, 1)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(_SCRATCH, dtype, tuple(shape), strides, offset)

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """Launches that are recorded later may reuse the scratch that the block takes."""
        in_use = self._scratch_in_use
        yield
        self._scratch_in_use, self._has_released = in_use, True

    @staticmethod
    def is_scratch(view: View) -> bool:
        return view.tensor == _SCRATCH

    def uses(self, tensor: str) -> bool:
        """Whether some launch gets a pointer into that tensor."""
        arguments = (argument for launch in self.launches for argument in launch.arguments)
        return any(isinstance(each, View) and each.tensor == tensor for each in arguments)

    def launch(
        self, kernel: Any, ctas: int, resources: Resources, /, early: bool = False, **named: Any
    ) -> None:
        """Record a launch. Arguments named in capitals, and None, are compile-time constants.

        From Hopper on, CHAINED is set, and an `early` kernel may start before the previous launch
        has ended. That suits copies. It costs a GEMM up to 30%, since its CTAs then land on
        whichever SMs come free, and neighbours no longer run side by side.
        """
        chained = self.device.capability >= 90 and not self.device.interpreted
        named["CHAINED"] = chained
        arguments = tuple(
            Const(named[name]) if name.isupper() or named[name] is None else named[name]
            for name in kernel.arg_names
        )
        build = KernelBuild.of(kernel, arguments, resources, self.device)
        starts_early = early and chained and len(self.launches) > self._first_of_chain
        self.launches.append(Launch(build, ctas, arguments, starts_early))

    def program(self, problem: Problem) -> Program:
        run = allocating(problem, self.queue)
        return Program(run, self.scratch_bytes, self.builds, len(self.launches), self)

    def queue(self, *tensors: torch.Tensor | None, ctas: int | None = None) -> None:
        """Queue the launches on the device's current stream.

        `ctas` replaces the recorded grid, for a kernel that reads its sizes from memory.
        """
        self.submit(tensors, ctas)

    def submit(self, tensors: Sequence[torch.Tensor | None], ctas: int | None) -> None:
        """A dry run replaces this method, which unlike `queue` no program holds."""
        stream = 0
        if not self.device.interpreted:
            if private.current_device() != self._index:
                with torch.cuda.device(self._index):
                    return self.submit(tensors, ctas)
            if not hasattr(_thread, "has_context"):
                # A new thread, such as autograd's, lacks the CUDA context that the driver needs.
                torch.cuda.set_device(self._index)
                _thread.has_context = True
            stream = private.current_stream(self._index)
        launches = self._loaded or self.loaded()
        scratch = (
            self.empty((self.scratch_bytes,), (1,), torch.uint8) if self.scratch_bytes else None
        )
        launches.launch(stream, ctas, *launches.pointed((*tensors, scratch)))

    def usual_stream(self) -> int | None:
        if Recorder.submit is not _SUBMIT:
            return None
        if self.device.interpreted:
            return 0
        is_ready = private.current_device() == self._index and hasattr(_thread, "has_context")
        return private.current_stream(self._index) if is_ready else None

    def loaded(self) -> Launches:
        """All kernels or none, so that a failure leaves the results untouched."""
        if self._failure is not None:
            raise KernelError(*self._failure)
        if self._loaded is None and self.device.interpreted:
            self._loaded = InterpretedLaunches(self._placed())
        elif self._loaded is None:
            try:
                with attempting("load its kernels"):
                    driver.library()  # before any compile, on a platform that has none
                    compile_together(self.builds)
                    self._loaded = LoadedLaunches(self._placed(), self._index)
            except KernelError as failure:
                self._failure = failure.args
                raise
        return self._loaded

    def loaded_row(self, parts: "tuple[tuple[Recorder, tuple[Place, ...]], ...]") -> Launches:
        if (row := _ROWS.get(parts)) is None:
            placed = [each for recorder, places in parts for each in recorder._placed(places)]
            row = _ROWS[parts] = (
                InterpretedLaunches(placed)
                if self.device.interpreted
                else LoadedLaunches(placed, self._index)
            )
        return row

    def _placed(self, places: Sequence[Place] = ()) -> list[Placed]:
        """By default each operand is a tensor of its own."""
        named = {name: places[at] if places else (at, 0) for name, at in self._places.items()}
        return [(launch, named) for launch in self.launches]


_SUBMIT = Recorder.submit


def _empty_on_cpu(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def views_of(problem: Problem) -> dict[str, View]:
    """Of the operands that are present."""
    return {name: View.of(name, each) for name, each in problem.operands.items() if each}


def record(problem: P, lower: Callable[[Recorder, P], None]) -> Program:
    """The program of the launches that `lower` records."""
    recorder = Recorder(problem.device, problem.operands)
    lower(recorder, problem)
    return recorder.program(problem)
