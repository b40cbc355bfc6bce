"""Handing small layers to torch whole, with their gradients.

The rules would give each of their passes to cuDNN, and they take less time on the GPU than on the
host. So all that counts is how few attributes are read before torch is called.
"""

from typing import Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.functional.request_cache import cached_by_settings
from convolt.functional.requests import Form, read_request
from convolt.functional.torch_orders import lies_last
from convolt.ops.routing import PLAIN_TYPES, is_intercepted, runs_directly
from convolt.planning.options import Options, current_options
from convolt.planning.tasks import Shape
from convolt.problems.conv import Pass
from convolt.problems.epilogue import FLOATS
from convolt.problems.operand import ALIGNMENT

_convolution = torch.convolution
_grad_enabled = torch.is_grad_enabled


def run_if_small(
    form: Form, first: Any, second: Any, bias: Any, settings: tuple[Any, ...], options: str | None
) -> Tensor | None:
    """None leaves the call to the general route, which also names the cause of any error."""
    if (
        is_intercepted()
        or type(first) not in PLAIN_TYPES
        or type(second) not in PLAIN_TYPES
        or not (first.is_cuda and second.is_cuda)  # torch lets meta ones by
        or not private.cudnn_enabled()
        or not (bias is None or (type(bias) in PLAIN_TYPES and bias.is_cuda))
    ):
        return None
    is_recorded = _grad_enabled() and (
        second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)
    )
    # Torch would keep a frozen layer's input, and cuDNN's gradients can fault on misaligned memory.
    if is_recorded and (
        not second.requires_grad or _is_misaligned(first) or _is_misaligned(second)
    ):
        return None
    if options is None:
        options = current_options()
    try:
        rest = torch_arguments(form, first.shape, second.shape, first.dtype, options, settings)
        # In another mode torch's layer copies its input, even if it pads by nothing.
        if rest is None or (settings[4] != "zeros" and lies_last(first)):
            return None
        result = _convolution(first, second, bias, *rest)
    except (TypeError, ValueError, RuntimeError):
        return None
    if is_recorded and (node := result.grad_fn) is not None:
        node.register_prehook(_aligned)
    return result


def _is_misaligned(tensor: Tensor) -> bool:
    return private.has_storage(tensor) and tensor.data_ptr() % ALIGNMENT != 0


def _aligned(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    (grad,) = grads
    if grad is not None and runs_directly(grad) and _is_misaligned(grad):
        return (grad.clone(),)
    return None


@cached_by_settings
def torch_arguments(
    form: Form,
    first: Shape,
    second: Shape,
    dtype: torch.dtype,
    options: str,
    settings: tuple[Any, ...],
) -> tuple[Any, ...] | None:
    """Those of `torch.convolution` after the bias, if the layer is small and torch can say it."""
    from convolt.planning.decision import leaves_to_torch

    # Only the drop-ins promise torch's memory order.
    if form.drop_in_rank is None or dtype not in FLOATS or Options.parse(options) != Options():
        return None
    request = read_request(form, first, second, None, settings)
    geometry = request.task.geometry
    window, is_transposed = geometry.window, form.computes is Pass.INPUT_GRAD
    if request.layouts or window.flip or not window.pads_with_zeros:
        return None
    extra = (0,) * window.rank
    if is_transposed:
        extra = geometry.output_padding
        if not all(0 <= cells < step for cells, step in zip(extra, window.stride, strict=True)):
            return None
    elif window.before != window.after:
        return None
    if not leaves_to_torch(geometry):
        return None
    return window.stride, window.before, window.dilation, is_transposed, extra, geometry.groups
