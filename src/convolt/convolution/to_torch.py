"""Where the drop-ins follow torch: small layers go to it whole, and results take its order.

The rules would give each pass of a small layer to cuDNN, and it takes less time on the GPU than on
the host. So all that counts is how few attributes are read before torch is called.

Models call `.view` on results, so their memory order is part of the answer. In torch it depends on
the kernel that serves a call, and so on the device, the dtype and even the sizes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.convolution.problem import Pass, Task
from convolt.convolution.request import Form, read_request
from convolt.core.arguments import cached_by_settings
from convolt.core.dispatch import PLAIN_TYPES, onednn_takes, runs_directly
from convolt.core.dtypes import FLOATS
from convolt.core.geometry import Shape
from convolt.core.options import Options, current_options
from convolt.core.torch_ops import TORCH_PAD_MODES, pad_keeps_order
from convolt.core.views import ALIGNMENT, lies_last

_convolution = torch.convolution
_grad_enabled = torch.is_grad_enabled

# Torch leaves a single float32 sample to its own kernel, up to this batch * channels * D * H.
_MOST_ROWS_WITHOUT_ONEDNN = 20480


def run_if_small(
    form: Form, first: Any, second: Any, bias: Any, settings: tuple[Any, ...]
) -> Tensor | None:
    """For a call that nothing intercepts. None leaves it to the general path.

    Torch checks that the tensors are alike.
    """
    if (
        type(first) not in PLAIN_TYPES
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
    options = current_options()
    rest = torch_arguments(form, first.shape, second.shape, first.dtype, options, settings)
    # In another mode torch's layer copies its input, even if it pads by nothing.
    if rest is None or (settings[4] != "zeros" and lies_last(first)):
        return None
    result = _convolution(first, second, bias, *rest)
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
    from convolt.convolution.planner import leaves_to_torch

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
        if not all(0 <= pixels < step for pixels, step in zip(extra, window.stride, strict=True)):
            return None
    elif window.before != window.after:
        return None
    if not leaves_to_torch(geometry):
        return None
    return window.stride, window.before, window.dilation, is_transposed, extra, geometry.groups


def convolves_last(
    task: Task, input: Tensor, weight: Tensor, input_is_last: bool, dtype: torch.dtype
) -> bool:
    """For a batch. Its order and dtype are given, since it may be yet to be written or cast."""
    if input_is_last:
        window = task.geometry.window
        modes = window.mode
        if modes[0] in TORCH_PAD_MODES and len(set(modes)) == 1:
            input_is_last = pad_keeps_order(modes[0], input)
        elif len(modes) == 1:  # torch calls `contiguous`, which may leave a single channel be
            is_padded = task.computes is Pass.FORWARD and window.before != window.after
            input_is_last = not is_padded and input.is_contiguous()
    if not (input_is_last or lies_last(weight)):
        return False
    if input.is_cuda:
        is_on = dtype is not torch.float64 and _ask(private.cudnn_enabled)
        return is_on and not _output_padding_is_big(task)
    if weight.dim() < 5:
        return True
    return _runs_on_onednn(task, dtype) if input.is_cpu else dtype is not torch.float64


def _output_padding_is_big(task: Task) -> bool:
    """Neither cuDNN nor oneDNN takes one that reaches the stride, which needs a dilation."""
    geometry = task.geometry
    window = geometry.window
    if task.computes is Pass.FORWARD or max(window.dilation) == 1:
        return False
    return any(n >= step for n, step in zip(geometry.output_padding, window.stride, strict=True))


def _runs_on_onednn(task: Task, dtype: torch.dtype) -> bool:
    """On a CPU, torch's own 3-D kernels know only channels-first."""
    if not _ask(onednn_takes, dtype) or _output_padding_is_big(task):
        return False
    if dtype is not torch.float32:
        return True
    geometry = task.geometry
    window = geometry.window
    shape = geometry.input if task.computes is Pass.FORWARD else geometry.output
    batch, rows = shape[0], shape[1]
    for axis in (0, 1):
        before, after = window.before[axis], window.after[axis]
        written = after - before if window.mode[axis] == "zeros" else after + before  # by `F.pad`
        rows = rows * (shape[2 + axis] + (written if task.computes is Pass.FORWARD else 0))
    is_pointwise = max(*window.kernel[1:], *window.stride, *window.dilation) == 1
    if is_pointwise and _ask(torch.get_num_threads) == 1 and batch < 16:
        return False
    return (
        geometry.groups > 1
        or min(window.kernel[1:]) > 3
        or batch > 1
        or rows > _MOST_ROWS_WITHOUT_ONEDNN
    )


def _ask(question: Callable[..., Any], *args: Any) -> Any:
    """About torch's state, which Dynamo cannot trace."""
    if is_dynamo_compiling():
        from convolt.core.tracing import constant_result

        return constant_result(question, *args)
    return question(*args)
