"""Launching one kernel: on the GPU with little host time, or in Triton's interpreter."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from convolt.runtime.arguments import Const, Descriptor, Int, Path, map_leaves
from convolt.runtime.compiler import KernelBuild, compile_kernel
from convolt.runtime.view import View

_TMA_TYPE_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: rounds where the tensor cores truncate


@dataclass(frozen=True)
class Launch:
    build: KernelBuild
    programs: int  # every grid has one axis, since the others stop at 65535
    arguments: tuple[Any, ...]
    starts_early: bool  # by programmatic dependent launch; the kernel itself waits for its inputs


class LoadedLaunch:
    """A launch whose kernel is on the current GPU and whose arguments lack only addresses."""

    def __init__(self, launch: Launch, device_index: int) -> None:
        descriptors = [a for a in launch.arguments if isinstance(a, Descriptor)]
        boxes = tuple((d.box, d.round_to_tf32) for d in descriptors)
        kernel = _load(launch.build, device_index)
        self._launcher = _launcher(launch.build, boxes, launch.starts_early)
        self._programs = launch.programs
        self._handles = (kernel.function, kernel.packed_metadata, None, None, None)  # no hooks
        self._arguments = list(map_leaves(_plain_value, launch.arguments))
        self._pointers = [(i, a) for i, a in enumerate(launch.arguments) if isinstance(a, View)]
        self._descriptors = [
            (i, a.view) for i, a in enumerate(launch.arguments) if isinstance(a, Descriptor)
        ]

    def __call__(self, addresses: Sequence[int], stream: int, programs: int | None) -> None:
        arguments = self._arguments.copy()
        for index, view in self._pointers:
            arguments[index] = addresses[view.slot] + view.offset
        for index, view in self._descriptors:
            arguments[index] = _DescriptorArgument(addresses[view.slot] + view.offset, view)
        self._launcher(programs or self._programs, 1, 1, stream, *self._handles, *arguments)


class _DescriptorArgument:
    """What Triton's launcher reads of a `TensorDescriptor`, with no tensor to build."""

    __slots__ = ("_address", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False  # which later Tritons read; `_launcher` sets the element type itself

    def __init__(self, address: int, view: View) -> None:
        self._address, self.shape, self.strides = address, view.shape, view.strides

    @property
    def base(self) -> "_DescriptorArgument":
        return self

    def data_ptr(self) -> int:
        return self._address


def _plain_value(argument: Any, _: object) -> Any:
    return argument.value if isinstance(argument, Int | Const) else argument


@functools.cache
def _load(build: KernelBuild, device_index: int) -> Any:
    from triton.compiler import CompiledKernel

    compiled = compile_kernel(build)
    # A compiled kernel holds the handles of one device, so each device gets its own.
    kernel = CompiledKernel(compiled.src, compiled.metadata_group, compiled.hash)
    kernel._init_handles()
    return kernel


@functools.cache
def _launcher(
    build: KernelBuild, boxes: tuple[tuple[tuple[int, ...], bool], ...], starts_early: bool
) -> Any:
    """Triton's launcher, set to encode each descriptor with its run-time box."""
    from triton.backends.nvidia.driver import CudaLauncher

    compiled = compile_kernel(build)
    layouts = []
    for layout, (box, round_to_tf32) in zip(compiled.metadata.tensordesc_meta, boxes, strict=True):
        # The last axis stays as compiled: Triton cuts it into pieces of the swizzle's width.
        changes = {"block_size": [*box[:-1], layout["block_size"][-1]]}
        layouts.append(layout | changes | ({"elem_type": _TMA_TYPE_TF32} if round_to_tf32 else {}))
    metadata = compiled.metadata._replace(tensordesc_meta=layouts, launch_pdl=starts_early)
    return CudaLauncher(compiled.src, metadata)


def interpret(launch: Launch, tensors: Sequence[torch.Tensor | None], programs: int | None) -> None:
    """Run a launch on CPU tensors."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle
    from triton.tools.tensor_descriptor import TensorDescriptor

    def pointer(view: View) -> torch.Tensor:
        tensor = tensors[view.slot]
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
            return TensorDescriptor(pointer(view), view.shape, view.strides, argument.box)
        if isinstance(argument, Const):
            return argument.value if len(path) == 1 else tl.constexpr(argument.value)
        if isinstance(argument, Int):
            # The interpreter ignores promises, and a broken one faults only on a GPU.
            assert argument.value % argument.multiple == 0, f"{argument} breaks its promise"
            if argument.wide:
                return tl.tensor(TensorHandle(np.array([argument.value]), tl.int64), tl.int64)
            return argument.value
        return argument

    launch.build.kernel[(programs or launch.programs,)](*map_leaves(convert, launch.arguments))
