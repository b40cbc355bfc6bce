"""`convolt::max_pool` and `convolt::slide` as MaxPool, AveragePool and torch's patches."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.ops.standard.padding import padded, pads_as_torch_does, unpadded
from convolt.problems.sliding import Kind, Sliding
from convolt.problems.window import Window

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


def slide(sliding: Sliding, adjoint: bool, input: Tensor) -> Tensor:
    window = sliding.window
    if sliding.kind is Kind.AVERAGE and not adjoint and input.is_floating_point():
        return _average(sliding, input)
    if sliding.kind is Kind.PATCHES and window.rank == 2 and not window.flip:
        return _fold(sliding, input) if adjoint else _unfold(window, input)
    raise NotImplementedError(
        "Of convolt's patches and averages, ONNX export takes avg_pool of floats, and unfold and "
        f"fold in 2-D without flip or reduce='mean'; got {sliding.kind.value} of {input.dtype} "
        f"with {window}."
    )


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


def _average(sliding: Sliding, input: Tensor) -> Tensor:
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


def _unfold(window: Window, image: Tensor) -> Tensor:
    if pads_as_torch_does(window):
        return F.unfold(image, window.kernel, window.dilation, window.before, window.stride)
    return F.unfold(padded(image, window), window.kernel, window.dilation, 0, window.stride)


def _fold(sliding: Sliding, columns: Tensor) -> Tensor:
    window, size = sliding.window, sliding.image[2:]
    if pads_as_torch_does(window):
        return F.fold(columns, size, window.kernel, window.dilation, window.before, window.stride)
    whole = tuple(map(sum, zip(window.before, size, window.after, strict=True)))
    cells = F.fold(columns, whole, window.kernel, window.dilation, 0, window.stride)
    return unpadded(cells, window, size)
