"""Pooling as MaxPool and AveragePool."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core.geometry import Window
from convolt.core.tracing import padded
from convolt.sliding.problem import Kind, Sliding

_MAX_POOLS: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVG_POOLS: Any = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)


def max_pool(sliding: Sliding, input: Tensor, with_indices: bool) -> list[Tensor]:
    window = sliding.window
    padding, ceil_mode = window.before, _ceil_mode(window)
    if ceil_mode is None:
        if with_indices:
            raise NotImplementedError(
                "return_indices=True can be exported to ONNX only with a padding that torch takes."
            )
        lowest = -torch.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
        input, padding, ceil_mode = padded(input, window, lowest), (0,) * window.rank, False
    settings = window.kernel, window.stride, padding, window.dilation, ceil_mode, with_indices
    found = _MAX_POOLS[window.rank - 1](input, *settings)
    return list(found) if with_indices else [found]


def _ceil_mode(window: Window) -> bool | None:
    """That with which torch's pooling, padded by `before`, has these windows; None if neither."""
    if not all(type(width) is int for width in (*window.before, *window.after)):
        return None
    if any(2 * width > taps for width, taps in zip(window.before, window.kernel, strict=True)):
        return None
    if window.before == window.after:
        return False
    axes = zip(window.before, window.stride, window.span, strict=True)
    overhang = tuple([min(width + step - 1, span - 1) for width, step, span in axes])
    return True if window.after == overhang else None


def average(sliding: Sliding, adjoint: bool, input: Tensor) -> Tensor:
    if sliding.kind is not Kind.AVERAGE or adjoint or not input.is_floating_point():
        raise NotImplementedError(
            f"ONNX export takes avg_pool of floats, and no pooling gradient; got {input.dtype}."
        )
    window, counted = sliding.window, sliding.counted
    pool, settings = _AVG_POOLS[window.rank - 1], (window.kernel, window.stride)
    ceil_mode = _ceil_mode(window)
    if ceil_mode is not None and not sliding.divisor:
        if not any(counted):
            return pool(input, *settings, window.before, ceil_mode, False)  # type: ignore[no-any-return]
        if counted[::2] == counted[1::2] and not ceil_mode:  # runtimes differ over an overhang
            return pool(input, *settings, window.before, False, True)  # type: ignore[no-any-return]
    means: Tensor = pool(padded(input, window), *settings)
    if sliding.divisor:
        return means * (sliding.taps / sliding.divisor)
    before, after = counted[::2], counted[1::2]
    ones = padded(torch.ones_like(input[:1, :1]), replace(window, before=before, after=after), 1)
    rest_before = tuple([a - b for a, b in zip(window.before, before, strict=True)])
    rest_after = tuple([a - b for a, b in zip(window.after, after, strict=True)])
    shares: Tensor = pool(
        padded(ones, replace(window, before=rest_before, after=rest_after)), *settings
    )
    return means / shares
