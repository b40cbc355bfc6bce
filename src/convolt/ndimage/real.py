"""Filters of real tensors with any number of axes, as calls of `separable_filter` and `conv`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.convolution.api import conv
from convolt.core.devices import describe
from convolt.core.options import options
from convolt.filters.api import separable_filter
from convolt.filters.problem import acc_dtype
from convolt.memory_order.api import to_channels_first

_MOST_AXES = 3  # that one call filters, and that it leaves
_NUMPY_MODES = {
    "symmetric": "symmetric",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class Line(NamedTuple):
    """A correlation along one axis."""

    axis: int
    window: Any  # numbers, or a tensor
    mode: str
    centre: int

    @classmethod
    def centred(cls, axis: int, window: Any, mode: str) -> "Line":
        return cls(axis, window, mode, len(window) // 2)


def separable(x: Tensor, lines: Sequence[Line], cval: float, dtype: torch.dtype) -> Tensor:
    """The lines in turn, which matters if each pads the last one's result with `cval`."""
    groups: list[list[Line]] = []
    for line in lines:
        if groups and _can_share_a_call([*groups[-1], line], x.dim(), cval):
            groups[-1].append(line)
        else:
            groups.append([line])
    wide = acc_dtype(x.dtype, dtype)
    for group in groups:
        target = dtype if group is groups[-1] else wide
        if _needs_extending(line := group[0], cval):
            x = _extended(x.to(wide), line.axis, len(line.window), line.centre, line.mode, cval)
            length = x.shape[line.axis] + 1 - len(line.window)
            x = _filtered(x, group, target).narrow(line.axis, len(line.window) // 2, length)
        else:
            x = _filtered(x, group, target)
    return x if groups else rounded(x, dtype).clone()


def in_c_order(x: Tensor) -> Tensor:
    """If it is in Fortran's. Transposing takes less time than the kernels would lose."""
    stored = x.permute(*reversed(range(x.dim()))) if x.dim() > 1 else x
    if x.is_contiguous() or not stored.is_contiguous():
        return x
    for axis, length in enumerate(x.shape[:-1]):
        stored = to_channels_first(stored.reshape(math.prod(x.shape[:axis]), -1, length).mT)
    return stored.reshape(x.shape)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest, and saturating, as the kernels do."""
    if x.dtype is dtype or dtype.is_floating_point:
        return x.to(dtype)
    rows = x.reshape(-1, x.shape[-1] if x.dim() else 1)
    return separable_filter(rows, (1,), layout="NW", out_dtype=dtype).view(x.shape)


def _needs_extending(line: Line, cval: float) -> bool:
    """The kernels know no other constant than 0, and no other centre than the middle."""
    return line.centre != len(line.window) // 2 or (line.mode == "zeros" and cval != 0)


def _can_share_a_call(lines: list[Line], rank: int, cval: float) -> bool:
    fits = rank - _MOST_AXES <= len(lines) <= _MOST_AXES
    return fits and not any(_needs_extending(line, cval) for line in lines)


def _filtered(x: Tensor, lines: list[Line], dtype: torch.dtype) -> Tensor:
    if x.dim() > _MOST_AXES + len(lines):  # then there is one line
        axis = lines[0].axis
        rows = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        return _filtered(rows, [lines[0]._replace(axis=1)], dtype).reshape(x.shape)
    if len(lines) == 1 and x.dim() > 1:  # tiles have two axes, so this halves the time
        beside = x.dim() - 1 - (lines[0].axis == x.dim() - 1)
        lines = [*lines, Line.centred(beside, (1,), "zeros")]
    axes, windows, modes, _ = zip(*sorted(lines, key=lambda line: line.axis), strict=True)
    filtered, others = iter("DHW"[-len(axes) :]), iter("NFC")
    letters = [next(filtered if axis in axes else others) for axis in range(x.dim())]
    if x.dim() - 1 not in axes:
        letters[-1] = "C"
    layout = "".join(letters)
    return separable_filter(x, windows, layout=layout, padding_mode=modes, out_dtype=dtype)


def _extended(x: Tensor, axis: int, taps: int, centre: int, mode: str, cval: float) -> Tensor:
    """With the pixels that the windows at both ends of the axis read."""
    widths = centre, taps - 1 - centre
    if mode == "zeros":
        sides = [x.new_full((*x.shape[:axis], n, *x.shape[axis + 1 :]), cval) for n in widths]
        return torch.cat([sides[0], x, sides[1]], axis)
    numpy_mode: Any = _NUMPY_MODES[mode]
    pixels = np.pad(np.arange(x.shape[axis]), widths, numpy_mode)
    return x.index_select(axis, torch.from_numpy(pixels).to(x.device))


def dense(
    x: Tensor, weights: Tensor, centres: Sequence[int], mode: str, cval: float, dtype: torch.dtype
) -> Tensor:
    """Correlate with weights that have as many axes as `x`."""
    wide = acc_dtype(x.dtype, dtype)
    if x.is_cuda:  # where torch's switch would allow TF32
        wide = torch.float64
    x, weights = x.to(wide), weights.to(wide)
    axes = [axis for axis, taps in enumerate(weights.shape) if taps > 1]
    # SciPy's taps of zero read nothing, and so pass no NaN on.
    has_holes = not weights.all() and not (math.isfinite(cval) and x.isfinite().all())
    weights_here = weights.to(x.device)
    if 0 < len(axes) <= _MOST_AXES and not has_holes and (mode != "zeros" or cval == 0):
        padding = [(centres[axis], weights.shape[axis] - 1 - centres[axis]) for axis in axes]
        return rounded(_convolved(x, weights_here, axes, padding, mode), dtype)

    total, inner = torch.zeros_like(x), [] if has_holes else axes[-_MOST_AXES:]
    for axis in axes:
        x = _extended(x, axis, weights.shape[axis], centres[axis], mode, cval)
    outer = [axis for axis in axes if axis not in inner]
    for taps in itertools.product(*[range(weights.shape[axis]) for axis in outer]):
        pixels, factor = x, weights_here
        for axis, tap in zip(outer, taps, strict=True):
            pixels, factor = (
                pixels.narrow(axis, tap, total.shape[axis]),
                factor.narrow(axis, tap, 1),
            )
        if inner:
            total = total + _convolved(pixels, factor, inner, 0, "zeros")
        elif factor or not has_holes:
            total = total + factor * pixels
    return rounded(total, dtype)


def _convolved(x: Tensor, weights: Tensor, axes: list[int], padding: Any, mode: Any) -> Tensor:
    """The other axes become the batch."""
    last = [*range(-len(axes), 0)]
    x = x.movedim(axes, last)
    batch, kernel = x.shape[: last[0]], [weights.shape[axis] for axis in axes]
    images = x.reshape(-1, 1, *x.shape[last[0] :])
    has_kernels = bool(describe(x.device).capability)  # cuDNN may spread a NaN
    with options(exact_nonfinite=has_kernels), torch.autocast(x.device.type, enabled=False):
        result = conv(images, weights.reshape(1, 1, *kernel), padding=padding, padding_mode=mode)
    return result.reshape(*batch, *result.shape[2:]).movedim(last, axes)
