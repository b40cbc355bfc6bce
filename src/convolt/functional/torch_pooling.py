"""Calling torch's own pooling, in forms whose gradients it gets right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.functional.window_requests import WindowRequest
from convolt.ops.routing import is_intercepted, is_transformed, records_derivatives
from convolt.problems.sliding import FLOATS, Kind
from convolt.problems.window import Window

_MAX_POOLS: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVG_POOLS: tuple[Callable[..., Tensor], ...] = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)


def pool(
    request: WindowRequest,
    image: Tensor,
    with_indices: bool,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Sequence[Tensor]:
    """The result, and then the indices if asked."""
    window, dtype = request.sliding.window, image.dtype
    widens = dtype in FLOATS[:2] and _sums_gradient_in_16_bits(window, image)
    image, padding = image.float() if widens else image, request.torch_padding
    assert padding is not None
    shared = image, window.kernel, window.stride, padding
    if request.sliding.kind is Kind.PICK:
        found = _MAX_POOLS[window.rank - 1](*shared, window.dilation, bool(ceil_mode), with_indices)
        results = found if with_indices else [found]
    else:
        results = [average(*shared, bool(ceil_mode), bool(count_include_pad), divisor)]
    return [results[0].to(dtype), *results[1:]] if widens else results


def _sums_gradient_in_16_bits(window: Window, image: Tensor) -> bool:
    """On a CPU, torch adds the terms of overlapping windows straight into the gradient."""
    if not (image.is_cpu and (records_derivatives(image) or is_transformed())):
        return False
    if window.rank == 3 and torch.is_autocast_enabled("cpu"):
        return False  # it pools in float32, and returns that
    return any(step < span for step, span in zip(window.stride, window.span, strict=True))


def average(
    image: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Torch's average pooling, of any rank. The sequences have an entry for each axis.

    If padding is counted, Inductor's backward pass also counts the overhang of `ceil_mode`. So a
    call that may be compiled counts none, and has its padding written out.
    """
    rank = len(kernel)
    function = _AVG_POOLS[rank - 1]
    if divisor:
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad, divisor)
    if not (ceil_mode and count_include_pad and is_intercepted() and image.is_floating_point()):
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad)
    if all(width == 0 for width in padding):
        return function(image, kernel, stride, padding, True, False)
    padded = F.pad(image, [width for width in padding[::-1] for _ in range(2)])
    result = function(padded, kernel, stride, 0, True, False)
    for axis in range(-rank, 0):  # no window starts in the padding after the image
        starts = (image.shape[axis] + padding[axis] + stride[axis] - 1) // stride[axis]
        result = result.narrow(axis, 0, min(starts, result.shape[axis]))
    return result.clone()  # dense, in the same memory order
