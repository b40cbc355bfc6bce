"""Checking the shapes and settings of patches and pooling.

Nothing here sees a tensor, so eager calls look the outcome up in a cache.
"""

import math
from dataclasses import dataclass
from typing import Any

from convolt.functional import arguments
from convolt.functional.layouts import Layout
from convolt.functional.limits import check_limits
from convolt.planning.tasks import Shape
from convolt.problems.sliding import Kind, Sliding
from convolt.problems.window import Window

_REDUCTIONS = {"sum": Kind.PATCHES, "mean": Kind.MEAN_PATCHES}


@dataclass(frozen=True)
class WindowRequest:
    sliding: Sliding
    layout: Layout | None  # of the image; None if it has torch's axes
    shape: Shape  # of the result, in the caller's axes
    torch_padding: Shape | None = None  # of a pooling, if torch's own function could take it


def read_unfold(shape: Shape, layout: Any, *window: Any) -> WindowRequest:
    """`window` is (kernel_size, stride, dilation, padding, padding_mode, flip)."""
    axes = _image_layout(shape, layout, None)
    image = axes.shape_to_torch(shape)
    sliding = Sliding(Kind.PATCHES, _read_window("input", image[2:], *window), image)
    return _request(sliding, axes, (*axes.batch_shape(shape), *sliding.windows[1:]))


def read_fold(
    shape: Shape, layout: Any, output_size: Any, reduce: Any, *window: Any
) -> WindowRequest:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce={reduce!r} is unknown; pass 'sum' or 'mean'.")
    rank = rank_of(output_size, *window[:5])
    if not 1 <= rank <= 3:
        raise ValueError(f"output_size={output_size!r} must have 1 to 3 axes, as must the window.")
    axes = Layout.torch_axes(rank) if layout is None else _named_layout(layout)
    rank = len(axes.letters) - axes.batch_axes - ("C" in axes.letters)
    if len(shape) != axes.batch_axes + 2:
        raise ValueError(
            f"input of shape {shape} does not suit an image with the axes {axes.letters}; pass "
            f"{axes.batch_axes + 2} axes: any batch axes, channels times taps, and windows."
        )
    size = arguments.integers("output_size", output_size, rank, 0)
    sliding_window = _read_window("output_size", size, *window)
    *batch, rows, positions = shape
    taps, windows = math.prod(sliding_window.kernel), sliding_window.output_size(size)
    if rows % taps != 0 or (rows != taps and "C" not in axes.letters):
        raise ValueError(
            f"input of shape {shape} has {rows} rows, but kernel_size={window[0]!r} takes {taps} "
            f"for each channel of an image with the axes {axes.letters}."
        )
    if positions != math.prod(windows):
        raise ValueError(
            f"input of shape {shape} has {positions} windows, but an image of size {size} has "
            f"{math.prod(windows)}, as {windows}; pass the size and settings that unfolded it."
        )
    image = (math.prod(batch), rows // taps, *size)
    sliding = Sliding(_REDUCTIONS[reduce], sliding_window, image)
    return _request(sliding, axes, axes.shape_from_torch(image, tuple(batch)))


def read_pool(
    shape: Shape,
    layout: Any,
    drop_in_rank: int | None,
    kind: Kind,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    divisor_override: Any,
) -> WindowRequest:
    axes = _image_layout(shape, layout, drop_in_rank)
    image = axes.shape_to_torch(shape)
    size = image[2:]
    if any(cells == 0 for cells in size):
        raise ValueError(
            f"input of shape {shape} has an empty spatial axis, so its windows hold nothing."
        )
    for key, flag in (("ceil_mode", ceil_mode), ("count_include_pad", count_include_pad)):
        if not isinstance(flag, int):
            raise TypeError(f"{key}={flag!r} must be True or False.")
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):
        stride = kernel_size
    given = _unchecked_window(size, kernel_size, stride, dilation, padding, "zeros", False)
    before, after, span = given.before, list(given.after), given.span
    for axis, step in enumerate(given.stride):
        if before[axis] >= span[axis] or after[axis] >= span[axis]:
            raise ValueError(
                f"padding={padding!r} leaves a window with nothing but padding; on spatial axis "
                f"{axis} pass less than its span, {span[axis]}."
            )
        if ceil_mode:  # a last window may overhang, as long as it starts before the image ends
            after[axis] = min(after[axis] + step - 1, span[axis] - 1)
    window = Window(given.kernel, given.stride, given.dilation, before, tuple(after), given.mode)
    _check_fits("input", size, window, padding)

    counted: list[int] = []
    if kind is Kind.AVERAGE:
        for pair in zip(before, given.after, strict=True):
            counted += pair if count_include_pad else (0, 0)
    sliding = Sliding(kind, window, image, tuple(counted), _read_divisor(divisor_override))
    is_usual = all(
        a == b and 2 * a <= k for a, b, k in zip(before, given.after, given.kernel, strict=True)
    )
    result = axes.shape_from_torch(sliding.windows, axes.batch_shape(shape))
    return _request(sliding, axes, result, before if is_usual else None)


def rank_of(*settings: Any) -> int:
    """From the first setting that is given per axis. As in torch, numbers alone mean 2-D."""
    lengths = [len(setting) for setting in settings if isinstance(setting, (tuple, list))]
    return lengths[0] if lengths else 2


def _request(
    sliding: Sliding, layout: Layout, shape: Shape, torch_padding: Shape | None = None
) -> WindowRequest:
    check_limits(sliding.window, sliding.image, sliding.windows)
    return WindowRequest(sliding, None if layout.is_torch else layout, shape, torch_padding)


def _named_layout(layout: Any, rank: int | None = None) -> Layout:
    axes = Layout.parse(layout)
    spatial = len([letter for letter in axes.letters if letter in "DHW"])
    if spatial == 0 or (rank is not None and spatial != rank):
        raise ValueError(
            f"layout={layout!r} names {spatial} spatial axes; "
            f"name {rank or '1 to 3'} of D, H and W."
        )
    return axes


def _image_layout(shape: Shape, layout: Any, drop_in_rank: int | None) -> Layout:
    if layout is not None:
        axes = _named_layout(layout, drop_in_rank)
        if len(axes.letters) != len(shape):
            raise ValueError(
                f"layout={layout!r} does not suit input of shape {shape}; pass one letter for "
                "each axis."
            )
        return axes
    if drop_in_rank is None:
        if not 3 <= len(shape) <= 5:
            raise ValueError(
                f"input of shape {shape} must have a batch, channels and 1 to 3 spatial axes; "
                "or name its axes with layout=."
            )
        return Layout.torch_axes(len(shape) - 2)
    if len(shape) - drop_in_rank not in (1, 2):
        raise ValueError(
            f"input of shape {shape} does not suit {drop_in_rank}-D pooling; pass "
            f"{drop_in_rank + 2} axes, or {drop_in_rank + 1} without a batch."
        )
    return Layout.torch_axes(drop_in_rank, batched=len(shape) == drop_in_rank + 2)


def _unchecked_window(
    size: Shape, kernel_size: Any, stride: Any, dilation: Any, padding: Any, mode: Any, flip: Any
) -> Window:
    rank = len(size)
    kernel = arguments.integers("kernel_size", kernel_size, rank, 1)
    steps = arguments.integers("stride", stride, rank, 1)
    gaps = arguments.integers("dilation", dilation, rank, 1)
    if not isinstance(flip, bool):
        raise TypeError(f"flip={flip!r} must be True or False.")
    span = tuple([gaps[axis] * (kernel[axis] - 1) + 1 for axis in range(rank)])
    before, after = arguments.padding_widths(padding, size, span, steps)
    return Window(kernel, steps, gaps, before, after, arguments.padding_modes(mode, rank), flip)


def _read_window(name: str, size: Shape, *settings: Any) -> Window:
    window = _unchecked_window(size, *settings)
    _check_fits(name, size, window, settings[3])
    return window


def _check_fits(name: str, size: Shape, window: Window, padding: Any) -> None:
    for axis, span in enumerate(window.span):
        if size[axis] + window.before[axis] + window.after[axis] < span:
            raise ValueError(
                f"{name} is too small: spatial axis {axis} has {size[axis]} cells and "
                f"padding={padding!r}, but the window spans {span}. Pad more, or use a smaller "
                "kernel_size or dilation."
            )
        if window.mode[axis] != "zeros" and size[axis] == 0:
            raise ValueError(
                f"padding_mode={window.mode[axis]!r} has nothing to repeat on spatial axis {axis} "
                f"of {name}; pass 'zeros'."
            )


def _read_divisor(divisor_override: Any) -> int:
    if divisor_override is None:
        return 0
    divisor = arguments.integer("divisor_override", divisor_override, divisor_override, -(2**31))
    if divisor == 0:
        raise ValueError("divisor_override=0 would divide by zero; pass another number, or None.")
    if isinstance(divisor, int) and divisor >= 2**63:
        raise ValueError(f"divisor_override={divisor} is too large; pass less than 2**63.")
    return divisor
