"""A copy into another memory order, as a differentiable operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.ops import library
from convolt.ops.routing import is_subclass, records_derivatives, runs_directly
from convolt.planning.copies import copy_into
from convolt.planning.tasks import is_channels_last

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define("reorder(Tensor input, bool channels_last) -> Tensor")

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def reorder(input: Tensor, channels_last: bool) -> Tensor:
    """A dense copy, with axis 1 innermost or in its place."""
    result: Tensor
    if is_subclass(input):  # which knows only torch's operators
        result = _copied_by_torch(input, channels_last)
    elif not runs_directly(input) or input.is_conj():
        result = OPERATOR(input, channels_last)
    elif records_derivatives(input):
        result = _Reorder.apply(input, channels_last, _kernel)
    else:
        result = _kernel(input, channels_last)
    return result


def in_order(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor or a copy, by torch's operators, which a compiler fuses with their neighbours."""
    if is_channels_last(tensor.shape, tensor.stride()) == channels_last:
        return tensor
    return _copied_by_torch(tensor, channels_last)


def _copied_by_torch(tensor: Tensor, channels_last: bool) -> Tensor:
    # Not `contiguous`, which keeps the strides of axes of size one; later layers read those.
    if not channels_last:
        return tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dim() in _CHANNELS_LAST:  # Inductor takes any tensor of four axes for an image
        return tensor.clone(memory_format=_CHANNELS_LAST[tensor.dim()])
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


class _Reorder(library.Derivatives):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, channels_last: bool, compute: Callable[..., Tensor]
    ) -> Tensor:
        ctx.channels_last = channels_last
        return compute(input, channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None  # its reader knows best which order it wants

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        with library.primals():
            return reorder(tangent, ctx.channels_last)


def _kernel(input: Tensor, channels_last: bool) -> Tensor:
    result = _fake(input, channels_last)
    if input.numel() and not input.is_meta:
        copy_into(input, result)
    return result


def _fake(input: Tensor, channels_last: bool) -> Tensor:
    return library.empty(input, input.shape, channels_last)


def _differentiate(compute: Callable[..., Tensor], input: Tensor, channels_last: bool) -> Tensor:
    return _Reorder.apply(input, channels_last, compute)


def _vmap(info: Any, dims: Sequence[Any], input: Tensor, channels_last: bool) -> tuple[Tensor, int]:
    stack = input.movedim(dims[0], 0)
    if stack.dim() == 1:
        return stack.clone(), 0
    return OPERATOR(stack.flatten(0, 1), channels_last).unflatten(0, stack.shape[:2]), 0


def _standard(input: Tensor, channels_last: bool) -> Tensor:
    return input.clone()


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    standard=_standard,
)
