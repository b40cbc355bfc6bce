"""A copy into another memory order, as a differentiable operator."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from convolt.ops import library
from convolt.ops.routing import records_derivatives, runs_directly
from convolt.planning.copies import copy_into

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define("reorder(Tensor input, bool channels_last) -> Tensor")


def reorder(input: Tensor, channels_last: bool) -> Tensor:
    """A dense copy, with axis 1 innermost or in its place."""
    result: Tensor
    if not runs_directly(input) or input.is_conj():
        result = OPERATOR(input, channels_last)
    elif records_derivatives(input):
        result = _Reorder.apply(input, channels_last, _kernel)
    else:
        result = _kernel(input, channels_last)
    return result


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
