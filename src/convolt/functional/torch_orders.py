"""Whether torch would give a channels-last result, which the drop-ins and layers then do too.

Models call `.view` on results, so the order is part of the answer. In torch it depends on the
kernel that serves a call, and so on the device, the dtype and even the sizes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.ops.routing import onednn_takes, records_derivatives
from convolt.planning.tasks import Task, is_channels_last
from convolt.problems.conv import Pass

_PAD_MODES = ("reflect", "replicate", "circular")  # for which torch's layers call `F.pad` first

# Torch leaves a single float32 sample to its own kernel, up to this batch * channels * D * H.
_MOST_ROWS_WITHOUT_ONEDNN = 20480


def lies_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return strides[1] <= strides[-1] and is_channels_last(tensor.shape, strides)


def pad_keeps_order(mode: str, input: Tensor) -> bool:
    """Whether `F.pad` of a channels-last batch is channels-last."""
    return input.dim() > 3 and (mode not in _PAD_MODES or (mode != "circular" and input.is_cpu))


def convolves_last(
    task: Task, input: Tensor, weight: Tensor, input_is_last: bool, dtype: torch.dtype
) -> bool:
    """For a batch. Its order and dtype are given, since it may be yet to be written or cast."""
    if input_is_last:
        window = task.geometry.window
        modes = window.mode
        if modes[0] in _PAD_MODES and len(set(modes)) == 1:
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


def pools_last(is_max: bool, with_indices: bool, is_batch: bool, image: Tensor) -> bool:
    """`image` has a batch axis, even if the caller's tensor has none."""
    rank = image.dim() - 2
    if rank == 3 and not is_max:
        return False
    if not is_batch:
        return rank == 3 and image.movedim(1, -1).is_contiguous() and not image.is_contiguous()
    if rank == 1 and is_max and image.is_cpu and not (with_indices or records_derivatives(image)):
        return False  # the one 1-D kernel; all other calls are 2-D ones
    return lies_last(image)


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
        from convolt.planning.compiling import constant_result

        return constant_result(question, *args)
    return question(*args)
