"""`to_channels_last`, `to_channels_first`, and the operator `convolt::reorder` behind them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, overload

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.algorithm import Program
from convolt.core.arguments import ArrayT, check_tensor, on_other
from convolt.core.dispatch import is_subclass, records_derivatives, runs_directly
from convolt.core.geometry import Shape
from convolt.core.options import current_options
from convolt.core.plans import NO_ALGORITHM, Plan, find
from convolt.core.views import is_channels_last
from convolt.memory_order.algorithms import copy_into, plan_copy

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define("reorder(Tensor input, bool channels_last) -> Tensor")

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@overload
def to_channels_last(input: Tensor) -> Tensor: ...


@overload
def to_channels_last(input: ArrayT) -> ArrayT: ...


def to_channels_last(input: Any) -> Any:
    """The same tensor, `(batch, channels, ...)`, dense with its channels innermost in memory.

    It takes any rank and dtype. Nothing is copied if the elements already lie in that order.
    """
    if not isinstance(input, Tensor):
        return on_other(to_channels_last, input)
    check_tensor("input", input)
    if input.dim() < 3:
        return to_channels_first(input)
    if not input.movedim(1, -1).is_contiguous():
        return reorder(input, True)
    if input.stride(1) == 1 and input.stride(-1) == input.shape[1]:
        return input
    # An axis of size one may have any stride, and later operators read the order from the strides.
    last = input.movedim(1, -1)
    return last.view(-1).view(last.shape).movedim(-1, 1)


@overload
def to_channels_first(input: Tensor) -> Tensor: ...


@overload
def to_channels_first(input: ArrayT) -> ArrayT: ...


def to_channels_first(input: Any) -> Any:
    """The same tensor, contiguous. Nothing is copied if its elements already lie that way."""
    if not isinstance(input, Tensor):
        return on_other(to_channels_first, input)
    check_tensor("input", input)
    if not input.is_contiguous():
        return reorder(input, False)
    if input.dim() >= 3 and is_channels_last(input.shape, input.stride()):
        return input.view(-1).view(input.shape)
    return input


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    input = given["input"]
    channels_last = name == "to_channels_last" and input.dim() >= 3
    plan = find(plan_copy, channels_last, current_options(), (input, None))
    if (input.movedim(1, -1) if channels_last else input).is_contiguous():
        plan = replace(plan, algorithm=NO_ALGORITHM, program=Program(lambda source, _: source))
    return plan, tuple(input.shape)


def reorder(input: Tensor, channels_last: bool) -> Tensor:
    """A dense copy, with axis 1 innermost or in its place."""
    result: Tensor
    if is_subclass(input):  # which knows only torch's operators
        result = copied_by_torch(input, channels_last)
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
    return copied_by_torch(tensor, channels_last)


def copied_by_torch(tensor: Tensor, channels_last: bool) -> Tensor:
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
    return copy_into(input, None, channels_last)


def _fake(input: Tensor, channels_last: bool) -> Tensor:
    return library.empty(input, input.shape, channels_last)


def _differentiate(compute: Callable[..., Tensor], input: Tensor, channels_last: bool) -> Tensor:
    return _Reorder.apply(input, channels_last, compute)


def _vmap(info: Any, dims: Sequence[Any], input: Tensor, channels_last: bool) -> tuple[Tensor, int]:
    stack = input.movedim(dims[0], 0)
    if stack.dim() == 1:
        return stack.clone(), 0
    return OPERATOR(stack.flatten(0, 1), channels_last).unflatten(0, stack.shape[:2]), 0


def _onnx(input: Tensor, channels_last: bool) -> Tensor:
    return input.clone()


library.register(
    OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap, onnx=_onnx
)
