"""Launching one kernel: on the GPU with little host time, or in Triton's interpreter."""

import ctypes
import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from convolt.core.views import View
from convolt.runtime import driver
from convolt.runtime.arguments import Const, Descriptor, Int, Path, map_leaves
from convolt.runtime.compiler import KernelBuild, compile_kernel

_SCRATCH_POINTERS = 2  # that Triton appends to every kernel's parameters; ours use neither


@dataclass(frozen=True)
class Launch:
    build: KernelBuild
    ctas: int  # every grid has one axis, since the others stop at 65535
    arguments: tuple[Any, ...]
    starts_early: bool  # by programmatic dependent launch; the kernel itself waits for its inputs

    @property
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


class LoadedLaunch:
    """A launch whose kernel is on the current GPU and whose parameters lack only addresses."""

    def __init__(self, launch: Launch, places: Mapping[str, int], device_index: int) -> None:
        """`places` says where each tensor's address lies among those of a run."""
        metadata, parameters = compile_kernel(launch.build).metadata, launch.parameters
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise RuntimeError(
                f"Triton compiled {launch.build.name} to use scratch memory of its own, which "
                "convolt does not supply; turn off Triton's instrumentation."
            )
        self._function, self._ctas = _load(launch.build, device_index), launch.ctas
        self._config = driver.LaunchConfig.of(
            32 * metadata.num_warps, metadata.shared, starts_early=launch.starts_early
        )
        self._grid = self._config.grid
        # A 32-bit parameter is the low half of its word.
        self._words = (ctypes.c_int64 * len(parameters))()
        self._locations = (ctypes.c_void_p * len(parameters))()
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[driver.TensorMap, int, int]] = []
        self._lock = threading.Lock()
        for index, parameter in enumerate(parameters):
            self._locations[index] = ctypes.addressof(self._words) + 8 * index
            if isinstance(parameter, Descriptor):
                layout = metadata.tensordesc_meta[len(self._maps)]
                # The last axis stays as compiled: Triton cuts it to the swizzle's width.
                box = (*parameter.box[:-1], layout["block_size"][-1])
                tensor_map = driver.TensorMap(parameter, box, layout["swizzle"])
                self._locations[index] = tensor_map.location
                self._maps.append(
                    (tensor_map, places[parameter.view.tensor], parameter.view.offset)
                )
            elif isinstance(parameter, View):
                self._pointers.append((index, places[parameter.tensor], parameter.offset))
            else:
                self._words[index] = parameter

    def __call__(self, addresses: Sequence[int], stream: int, ctas: int | None) -> None:
        with self._lock:
            for index, place, offset in self._pointers:
                self._words[index] = addresses[place] + offset
            for tensor_map, place, offset in self._maps:
                tensor_map.point_at(addresses[place] + offset)
            self._grid[0] = count = ctas or self._ctas
            self._config.stream = stream
            if count:
                driver.launch(self._config, self._function, self._locations)


@functools.cache
def _load(build: KernelBuild, device_index: int) -> ctypes.c_void_p:
    """Onto the current device, whose index keeps each device's handles apart."""
    compiled = compile_kernel(build)
    return driver.load(compiled.kernel, compiled.name, compiled.metadata.shared)


def interpret(
    launch: Launch,
    places: Mapping[str, int],
    tensors: Sequence[torch.Tensor | None],
    ctas: int | None,
) -> None:
    """Run a launch on CPU tensors."""
    import triton.language as tl

    from convolt.compat.triton import interpreted_descriptor, interpreted_int64

    def pointer(view: View) -> torch.Tensor:
        tensor = tensors[places[view.tensor]]
        assert tensor is not None
        if tensor.numel() == 0:  # its address is 0, as on a GPU, even if it is a view
            return torch.empty(0, dtype=view.dtype)
        start = (tensor.storage_offset() * tensor.itemsize + view.offset) // view.dtype.itemsize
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
