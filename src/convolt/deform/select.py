"""From the tensors of a deformable convolution to the route that fills its results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import profiled
from convolt.core.devices import describe, has_numba
from convolt.core.geometry import Window
from convolt.core.plans import fallback
from convolt.core.views import ALIGNMENT, LONGEST_AXIS
from convolt.deform import torch_ops
from convolt.deform.problem import Gradients, Operands
from convolt.memory_order.algorithms import copy_into

if TYPE_CHECKING:
    from convolt.core.views import View
    from convolt.deform.gpu import DeformLayer
    from convolt.runtime.recorder import Recorder


_CAPACITY = 1024
_MOST_PIXELS = 2**31 - 2**16  # they are counted in 32 bits, with room for a tile's overhang

# What a program depends on: (dtype, shape, strides, whether the address is aligned)
_Placement = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool]


_LEAST_SAMPLES = 1 << 16  # of all channels; a smaller call saves too little to repay the import
# The kernels count cells in int32, and move them by offsets of up to 2**30.
_LONGEST_AXIS, _MOST_CELLS = 1 << 29, 1 << 31


def forward(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, output: Tensor
) -> None:
    """Fill a fresh output from plain tensors that have been checked."""
    with profiled("convolt.deform_conv", operands[:3]):
        with fallback:
            if recorder := forward_program(window, operands, bias, output):
                return recorder.queue(*operands, bias, output)
            if suits(window, operands):
                from convolt.deform import cpu

                return cpu.forward(window, operands, bias, output, copy_into)  # type: ignore[arg-type]
        if not output.is_meta:
            output.copy_(torch_ops.forward(window, operands, bias))


def backward(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, grads: Gradients[Tensor]
) -> None:
    """Fill the gradients, which are fresh."""
    left = grads
    by_kernels = repeatable_part(grads)
    with profiled("convolt.deform_conv_backward", operands[:3]):
        if recorder := backward_program(window, operands, grad_output, by_kernels):
            with fallback:
                recorder.queue(*operands, grad_output, *by_kernels)
                left = Gradients(grads.input if by_kernels.input is None else None)
        if any(grad is not None for grad in left) and not grad_output.is_meta:
            _backward_without_triton(window, operands, grad_output, left)


def _backward_without_triton(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, grads: Gradients[Tensor]
) -> None:
    if suits(window, operands):
        from convolt.deform import cpu

        with fallback:
            return cpu.backward(window, operands, grad_output, grads, copy_into)  # type: ignore[arg-type]
    found = torch_ops.backward(window, operands, grad_output, [g is not None for g in grads])
    for grad, values in zip(grads, found, strict=True):
        if grad is not None and values is not None:
            grad.copy_(values)


def repeatable_part(grads: Gradients[Tensor]) -> Gradients[Tensor]:
    """Without the input's, whose kernel adds in any order, if torch's switch forbids that."""
    return grads._replace(input=None) if torch.are_deterministic_algorithms_enabled() else grads


def forward_program(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, output: Tensor
) -> Recorder | None:
    """None if the kernels do not apply."""
    return _find(window, False, (*operands, bias, output))


def backward_program(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, grads: Gradients[Tensor]
) -> Recorder | None:
    """None if the kernels do not apply, or nothing is wanted."""
    if all(grad is None for grad in grads):
        return None
    return _find(window, True, (*operands, grad_output, *grads))


def _find(window: Window, is_backward: bool, tensors: Sequence[Tensor | None]) -> Recorder | None:
    input = tensors[0]
    assert input is not None
    if not describe(input.device).capability:
        return None
    placements = [
        None if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() % ALIGNMENT == 0)
        for t in tensors
    ]
    tf32 = (
        input.dtype is torch.float32
        and input.is_cuda
        and private.float32_precision("cuda", "conv") == "tf32"
    )
    return _record(window, is_backward, input.device, tf32, *placements)


@functools.lru_cache(maxsize=_CAPACITY)
def _record(
    window: Window,
    is_backward: bool,
    device: torch.device,
    tf32: bool,
    *placements: _Placement | None,
) -> Recorder | None:
    from convolt.core.views import View
    from convolt.deform.gpu import DeformLayer, record_backward, record_forward
    from convolt.runtime.recorder import Recorder

    input, offset, weight, mask, *others = views = [
        placed and View(str(slot), placed[0], tuple(placed[1]), placed[2], 0, placed[3])
        for slot, placed in enumerate(placements)
    ]
    assert input and offset and weight
    recorder = Recorder(describe(device), map(str, range(len(views))))
    layer = DeformLayer(window, Operands(input, offset, weight, mask), tf32)
    present = [view for view in views if view]
    if not _fits_kernels(layer, present) or (
        recorder.device.interpreted and any(view.dtype is torch.bfloat16 for view in present)
    ):
        return None
    if is_backward:
        grad_output, *grads = others
        assert grad_output
        record_backward(recorder, layer, grad_output, Gradients(*grads))
    else:
        bias, output = others
        assert output
        record_forward(recorder, layer, bias, output)
    return recorder


def _fits_kernels(layer: DeformLayer, views: Sequence[View]) -> bool:

    window, size = layer.window, layer.operands.input.shape[2:]
    padded = map(sum, zip(window.before, size, window.after, strict=True))
    return (
        all(view.numel for view in views)
        and max(padded) < LONGEST_AXIS
        and layer.pixels < _MOST_PIXELS
    )


def suits(window: Window, operands: Operands[Tensor]) -> bool:
    input, offset, weight, _ = operands
    if not (input.is_cpu and input.numel() and weight.numel()):
        return False
    size = input.shape[2:]
    samples = math.prod((*input.shape[:2], *offset.shape[2:], *window.kernel))
    padded = map(sum, zip(window.before, size, window.after, strict=True))
    return (
        samples >= _LEAST_SAMPLES
        and max(padded) < _LONGEST_AXIS
        and math.prod(size) < _MOST_CELLS
        and has_numba()
    )
