"""What the deformable operators ask of their tensors, and the results that they allocate."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.algorithms.deform.operands import Gradients, Operands
from convolt.ops import library
from convolt.ops.routing import autocast_dtype
from convolt.planning.tasks import check_alike, is_channels_last
from convolt.problems.window import Window

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def window_of(weight: Tensor, settings: Sequence[Sequence[int]]) -> Window:
    """From an operator's stride, dilation, before and after."""
    stride, dilation, before, after = map(tuple, settings)
    return Window(
        tuple(weight.shape[2:]), stride, dilation, before, after, ("zeros",) * len(stride)
    )


def settings_of(window: Window) -> tuple[tuple[int, ...], ...]:
    return window.stride, window.dilation, window.before, window.after


def autocast(
    operands: Operands[Tensor], bias: Tensor | None
) -> tuple[Operands[Tensor], Tensor | None]:
    """Offsets and mask stay as they are: they enter no product on the tensor cores."""
    input, offset, weight, mask = operands
    input, weight = input.to(autocast_dtype(input)), weight.to(autocast_dtype(weight))
    bias = None if bias is None else bias.to(autocast_dtype(bias))
    return Operands(input, offset, weight, mask), bias


def check_kinds(operands: Operands[Tensor], **alike: Tensor | None) -> None:
    """Check dtypes and devices. Offsets and mask may each have a dtype of their own."""
    input, offset, weight, mask = operands
    for name, tensor in (("input", input), ("offset", offset), ("mask", mask)):
        if tensor is None:
            continue
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}; pass float16, bfloat16, float32 or float64, "
                f"as in {name}.float()."
            )
        if tensor.device != input.device:
            raise ValueError(
                f"{name} is on {tensor.device} but input is on {input.device}; "
                f"move one of them, as in {name}.to('{input.device}')."
            )
    for name, tensor in (("weight", weight), *alike.items()):
        if tensor is not None:
            check_alike(name, tensor, "input", input)


def check_shapes(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, grad_output: Tensor | None
) -> None:
    """A traced program may be run on tensors that it was not traced for."""
    if not _shapes_fit(window, operands, bias, grad_output):
        shapes = [None if t is None else tuple(t.shape) for t in (*operands, bias, grad_output)]
        raise ValueError(
            f"convolt::deform_conv got tensors that do not fit its arguments: {shapes}, {window}. "
            "Trace the program again for these shapes."
        )


def _shapes_fit(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, grad_output: Tensor | None
) -> bool:
    input, offset, weight, mask = operands
    rank, settings = window.rank, settings_of(window)
    if not (
        rank in (2, 3)
        and input.dim() == offset.dim() == rank + 2
        and all(len(setting) == rank for setting in settings)
        and min(input.shape[1], *weight.shape[1:], *window.stride, *window.dilation) > 0
        and min(*window.before, *window.after) >= 0
    ):
        return False
    batch, channels, *size = input.shape
    output_size, taps = window.output_size(tuple(size)), math.prod(window.kernel)
    offset_groups = max(offset.shape[1] // (taps * rank), 1)
    return (
        min(output_size) > 0
        and channels % weight.shape[1] == channels % offset_groups == 0
        and weight.shape[0] % (channels // weight.shape[1]) == 0
        and offset.shape == (batch, offset_groups * taps * rank, *output_size)
        and (mask is None or mask.shape == (batch, offset_groups * taps, *output_size))
        and (bias is None or bias.shape == weight.shape[:1])
        and (grad_output is None or grad_output.shape == (batch, weight.shape[0], *output_size))
    )


def has_channels_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor.shape, tensor.stride())


def empty_output(operands: Operands[Tensor], channels_last: bool) -> Tensor:
    input, offset, weight, _ = operands
    return library.empty(input, (input.shape[0], weight.shape[0], *offset.shape[2:]), channels_last)


def empty_gradients(operands: Operands[Tensor], wanted: Sequence[bool]) -> Gradients[Tensor]:
    """Each in the memory order of its operand."""
    grads = [
        library.empty(t, t.shape, has_channels_last(t)) if is_wanted and t is not None else None
        for t, is_wanted in zip(operands, wanted, strict=True)
    ]
    return Gradients(*grads)


def in_order(tensor: Tensor, channels_last: bool) -> Tensor:
    """Dense in that memory order, by operations that every transform knows."""
    return (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()
    )


def stacked(
    tensors: Sequence[Tensor | None], dims: Sequence[int | None], count: int
) -> list[Tensor | None]:
    """The tensors of a `vmap` rule, each with the mapped axis first."""

    def stack(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    return [None if t is None else stack(t, dim) for t, dim in zip(tensors, dims, strict=True)]


def merged(stack: Tensor | None, axis: int) -> Tensor | None:
    """With the mapped axis as the outer part of another."""
    return None if stack is None else stack.movedim(0, axis).flatten(axis, axis + 1)
