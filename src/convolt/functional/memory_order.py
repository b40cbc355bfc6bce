"""Moving a tensor between channels-first and channels-last memory."""

from collections.abc import Callable
from typing import Any, overload

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.functional.arguments import ArrayT, check_tensor
from convolt.ops.reorder import reorder
from convolt.planning.tasks import is_channels_last
from convolt.runtime.foreign import call_with_tensors, is_foreign


@overload
def to_channels_last(input: Tensor) -> Tensor: ...
@overload
def to_channels_last(input: ArrayT) -> ArrayT: ...
def to_channels_last(input: Any) -> Any:
    """The same tensor, `(batch, channels, ...)`, dense with its channels innermost in memory.

    It takes any rank and dtype. Nothing is copied if the cells already lie in that order.
    """
    if not isinstance(input, Tensor):
        return _on_other(to_channels_last, input)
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
    """The same tensor, contiguous. Nothing is copied if the cells already lie in that order."""
    if not isinstance(input, Tensor):
        return _on_other(to_channels_first, input)
    check_tensor("input", input)
    if not input.is_contiguous():
        return reorder(input, False)
    if input.dim() >= 3 and is_channels_last(input.shape, input.stride()):
        return input.view(-1).view(input.shape)
    return input


def _on_other(function: Callable[[Any], Any], input: Any) -> Any:
    """A foreign array, or the stand-in with which `torch.fx.symbolic_trace` records a call."""
    if isinstance(input, Proxy):
        return handle_torch_function(function, (input,), input)
    if not is_foreign(input):
        check_tensor("input", input)
    return call_with_tensors(lambda tensor, _: function(tensor), ["input"], [input])
