"""Launching kernels: on the GPU with little host time, or in Triton's interpreter."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import add, call
from typing import Any, NamedTuple

import torch

from convolt.core.algorithm import Place
from convolt.core.views import View
from convolt.core.warm import picking
from convolt.runtime import driver
from convolt.runtime.arguments import Const, Descriptor, Int, Path, map_leaves
from convolt.runtime.compiler import KernelBuild, compile_kernel

_SCRATCH_POINTERS = 2  # that Triton appends to every kernel's parameters; ours use neither
_address = torch.Tensor.data_ptr


@dataclass(frozen=True)
class Launch:
    build: KernelBuild
    ctas: int  # every grid has one axis, since the others stop at 65535
    arguments: tuple[Any, ...]
    starts_early: bool  # by programmatic dependent launch; the kernel itself waits for its inputs

    @functools.cached_property
    def parameters(self) -> list[int | View | Descriptor]:
        """The arguments as the compiled kernel takes them."""
        found: list[int | View | Descriptor] = []

        def flatten(argument: Any, _: Path) -> None:
            if isinstance(argument, Descriptor):
                found.extend((argument, *argument.view.shape, *argument.view.strides))
            elif not isinstance(argument, Const):
                found.append(argument.value if isinstance(argument, Int) else argument)

        map_leaves(flatten, self.arguments)
        return found + [0] * _SCRATCH_POINTERS


Placed = tuple[Launch, Mapping[str, Place]]  # with where each tensor that it names lies in a run


def _pointer(view: View, places: Mapping[str, Place]) -> Place:
    index, offset = places[view.tensor]
    return index, offset + view.offset


class _Kernel(NamedTuple):
    launch: Callable[[], int]
    config: driver.LaunchConfig
    ctas: int
    numbers: object  # the memory of its integer parameters


class LoadedLaunches:
    """Kernels on the current GPU, with parameters that lack only addresses.

    The driver takes each parameter by reference, so all launches share one table of addresses.
    """

    def __init__(self, launches: Sequence[Placed], device_index: int) -> None:
        pointers = dict.fromkeys(
            _pointer(each.view if isinstance(each, Descriptor) else each, places)
            for launch, places in launches
            for each in launch.parameters
            if isinstance(each, (View, Descriptor))
        )
        self._entries = {pointer: entry for entry, pointer in enumerate(pointers)}
        self.pointed = picking([index for index, _ in pointers])
        self._offsets = [offset for _, offset in pointers]
        self._table = (ctypes.c_int64 * len(pointers))()
        self._store = struct.Struct(f"{len(pointers)}q").pack_into
        self._maps = driver.TensorMaps()
        self._kernels = [self._loaded(*each, device_index) for each in launches]
        self._has_maps = bool(self._maps)
        self._lock = threading.Lock()
        # What the last run had, which mostly repeats.
        self._mapped: bytes | None = None  # the table for which the maps were written
        self._stream: int | None = None
        self._ctas: int | None = None
        self._launchers: list[Callable[[], int]] = []

    def launch(self, stream: int, ctas: int | None, *tensors: Any) -> None:
        with self._lock:
            self._store(self._table, 0, *map(add, map(_address, tensors), self._offsets))
            if self._has_maps and (table := bytes(self._table)) != self._mapped:
                self._mapped, is_first = None, self._mapped is None  # until all is done
                self._maps.update(anew=is_first)
                self._mapped = table
            if stream != self._stream or ctas != self._ctas:
                self._configure(stream, ctas)
            for status in filter(None, map(call, self._launchers)):
                raise driver.error("cuLaunchKernelEx", status)

    def _configure(self, stream: int, ctas: int | None) -> None:
        self._stream = None  # until all is done
        for kernel in self._kernels:
            kernel.config.stream, kernel.config.grid[0] = stream, ctas or kernel.ctas
        self._launchers = [kernel.launch for kernel in self._kernels if ctas or kernel.ctas]
        self._ctas, self._stream = ctas, stream

    def _address_of(self, view: View, places: Mapping[str, Place]) -> ctypes.c_void_p:
        """Its entry in the table."""
        return ctypes.c_void_p.from_buffer(self._table, 8 * self._entries[_pointer(view, places)])

    def _loaded(self, launch: Launch, places: Mapping[str, Place], device_index: int) -> _Kernel:
        parameters = launch.parameters
        metadata = compile_kernel(launch.build).metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise RuntimeError(
                f"Triton compiled {launch.build.name} to use scratch memory of its own, which "
                "convolt does not supply; turn off Triton's instrumentation."
            )
        numbers = (ctypes.c_int64 * len(parameters))()  # a 32-bit one is the low half of its word
        locations, first_map = (ctypes.c_void_p * len(parameters))(), len(self._maps)
        for index, parameter in enumerate(parameters):
            if isinstance(parameter, Descriptor):
                layout = metadata.tensordesc_meta[len(self._maps) - first_map]
                # The last axis stays as compiled: Triton cuts it to the swizzle's width.
                box = (*parameter.box[:-1], layout["block_size"][-1])
                address = self._address_of(parameter.view, places)
                locations[index] = self._maps.add(parameter, box, layout["swizzle"], address)
            elif isinstance(parameter, View):
                locations[index] = ctypes.addressof(self._address_of(parameter, places))
            else:
                numbers[index], locations[index] = parameter, ctypes.addressof(numbers) + 8 * index
        config = driver.LaunchConfig.of(
            32 * metadata.num_warps, metadata.shared, starts_early=launch.starts_early
        )
        function = _load(launch.build, device_index)
        return _Kernel(driver.launcher(config, function, locations), config, launch.ctas, numbers)


@functools.cache
def _load(build: KernelBuild, device_index: int) -> ctypes.c_void_p:
    """Onto the current device, whose index keeps each device's handles apart."""
    compiled = compile_kernel(build)
    return driver.load(compiled.kernel, compiled.name, compiled.metadata.shared)


class InterpretedLaunches:
    """Kernels in Triton's interpreter, on CPU tensors."""

    def __init__(self, launches: Sequence[Placed]) -> None:
        self._launches = launches
        self.pointed: Callable[[Sequence[Any]], Sequence[Any]] = tuple

    def launch(self, stream: int, ctas: int | None, *tensors: Any) -> None:
        for launch, places in self._launches:
            _interpret(launch, places, tensors, ctas)


def _interpret(
    launch: Launch,
    places: Mapping[str, Place],
    tensors: Sequence[torch.Tensor | None],
    ctas: int | None,
) -> None:
    import triton.language as tl

    from convolt.compat.triton import interpreted_descriptor, interpreted_int64

    def pointer(view: View) -> torch.Tensor:
        index, offset = _pointer(view, places)
        tensor = tensors[index]
        assert tensor is not None
        if tensor.numel() == 0:  # its address is 0, as on a GPU, even if it is a view
            return torch.empty(0, dtype=view.dtype)
        start = (tensor.storage_offset() * tensor.itemsize + offset) // view.dtype.itemsize
        return torch.empty(0, dtype=view.dtype).set_(tensor.untyped_storage(), start, (1,), (1,))

    def convert(argument: Any, path: Path) -> Any:
        if isinstance(argument, View):
            return pointer(argument)
        if isinstance(argument, Descriptor):
            view = argument.view
            return interpreted_descriptor(pointer(view), view.shape, view.strides, argument.box)
        if isinstance(argument, Const):
            return argument.value if len(path) == 1 else tl.constexpr(argument.value)
        if isinstance(argument, Int):
            # The interpreter ignores promises, and a broken one faults only on a GPU.
            assert argument.value % argument.multiple == 0, f"{argument} breaks its promise"
            return interpreted_int64(argument.value) if argument.wide else argument.value
        return argument

    launch.build.kernel[(ctas or launch.ctas,)](*map_leaves(convert, launch.arguments))
