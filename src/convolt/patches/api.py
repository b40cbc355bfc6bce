"""`unfold` and `fold`: the public functions, and how their arguments are read."""

# The kind of array that comes back is decided at run time.
# mypy: warn-return-any=False
import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.arguments import ArrayT, Padding, PaddingMode, PerAxis
from convolt.core.dispatch import is_subclass, runs_directly, taken_over
from convolt.core.geometry import Shape, Window
from convolt.core.layouts import Layout
from convolt.core.plans import Plan
from convolt.patches.algorithms import ALGORITHMS, as_onnx
from convolt.sliding.op import FAMILIES, Family, plan_slide, read_call, slide
from convolt.sliding.problem import Kind, Sliding, WindowRequest, rank_of

# The order in which a call passes on its window's settings.
_WINDOW = ("kernel_size", "stride", "dilation", "padding", "padding_mode", "flip")
_REDUCTIONS = {"sum": Kind.PATCHES, "mean": Kind.MEAN_PATCHES}

FAMILIES[Kind.PATCHES] = FAMILIES[Kind.MEAN_PATCHES] = Family(ALGORITHMS, as_onnx)


def unfold(
    input: ArrayT,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
) -> ArrayT:
    """Copy each window of `(batch, channels, *size)` into a column, in 1-D to 3-D and any dtype.

    The result is contiguous, of shape `(batch, channels * taps, windows)`, in torch's order. `flip`
    reverses the taps of each channel. The other arguments are those of `convolt.conv`.
    """
    return call_unfold(input, layout, kernel_size, stride, dilation, padding, padding_mode, flip)


def fold(
    input: ArrayT,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    reduce: str = "sum",
) -> ArrayT:
    """Add columns back into an image: the adjoint of `unfold` with the same settings.

    `layout` names the result's axes. With `reduce="mean"` each pixel is divided by the number of
    its terms, which undoes `unfold`. Pixels that no window covers are 0.
    """
    window = kernel_size, stride, dilation, padding, padding_mode, flip
    return call_fold(input, layout, output_size, reduce, *window)


@traced_only_inline
def call_unfold(input: Any, *settings: Any) -> Any:
    if not isinstance(input, Tensor):
        return arguments.on_other(call_unfold, input, *settings)
    if input.is_quantized:
        arguments.check_tensor("input", input)
    direct = runs_directly(input)
    request = read_call(_read_unfold, input, settings, direct)
    sliding, layout = request.sliding, request.layout
    if layout is None:
        return _patches(sliding, False, False, input, direct)
    return _patches(sliding, False, False, layout.to_torch(input), direct).view(request.shape)


@traced_only_inline
def call_fold(input: Any, *settings: Any) -> Any:
    if not isinstance(input, Tensor):
        return arguments.on_other(call_fold, input, *settings)
    direct = runs_directly(input)
    request = read_call(_read_fold, input, settings, direct)
    sliding, layout = request.sliding, request.layout
    if layout is None:
        return _patches(sliding, True, False, input, direct)
    columns, channels_last = input.reshape(sliding.windows), layout.has_channels_last
    image = _patches(sliding, True, channels_last, columns, direct)
    return layout.result(image, request.shape, channels_last)


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    input, is_fold = given["input"], name == "fold"
    names = ("layout", *("output_size", "reduce") * is_fold, *_WINDOW)
    read = _read_fold if is_fold else _read_unfold
    request = read_call(read, input, tuple(map(given.get, names)), direct=True)
    sliding, layout = request.sliding, request.layout
    if layout is not None:
        input = input.reshape(sliding.windows) if is_fold else layout.to_torch(input)
    channels_last = is_fold and layout is not None and layout.has_channels_last
    return plan_slide(sliding, is_fold, channels_last, input), request.shape


def _patches(
    sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor, direct: bool
) -> Tensor:
    """A tensor subclass gets to see torch's function, if that can express the call."""
    window = sliding.window
    if direct or not (
        is_subclass(input)
        and input.is_floating_point()
        and (sliding.kind, window.rank, window.flip) == (Kind.PATCHES, 2, False)
        and window.before == window.after
        and window.pads_with_zeros
    ):
        return slide(sliding, adjoint, channels_last, input, None, direct)
    settings: Any = window.kernel, window.dilation, window.before, window.stride
    with taken_over(lambda plain: slide(sliding, adjoint, channels_last, plain), input):
        size = sliding.image[2:]
        return F.fold(input, size, *settings) if adjoint else F.unfold(input, *settings)


def _read_unfold(shape: Shape, layout: Any, *window: Any) -> WindowRequest:
    axes = Layout.read(layout, "input", shape)
    image = axes.shape_to_torch(shape)
    sliding = Sliding(Kind.PATCHES, _read_window("input", image[2:], *window), image)
    return WindowRequest.checked(sliding, axes, (*axes.batch_shape(shape), *sliding.windows[1:]))


def _read_fold(
    shape: Shape, layout: Any, output_size: Any, reduce: Any, *window: Any
) -> WindowRequest:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce={reduce!r} is unknown; pass 'sum' or 'mean'.")
    kernel_size, stride, dilation, padding, padding_mode, _ = window
    rank = rank_of(output_size, kernel_size, stride, dilation, padding, padding_mode)
    if not 1 <= rank <= 3:
        raise ValueError(f"output_size={output_size!r} must have 1 to 3 axes, as must the window.")
    axes = Layout.torch_axes(rank) if layout is None else Layout.parse(layout)
    if len(shape) != axes.batch_axes + 2:
        raise ValueError(
            f"input of shape {shape} does not suit an image with the axes {axes.letters}; pass "
            f"{axes.batch_axes + 2} axes: any batch axes, channels times taps, and windows."
        )
    size = arguments.integers("output_size", output_size, axes.rank, 0)
    sliding_window = _read_window("output_size", size, *window)
    *batch, rows, positions = shape
    taps, windows = math.prod(sliding_window.kernel), sliding_window.output_size(size)
    if rows % taps != 0 or (rows != taps and "C" not in axes.letters):
        raise ValueError(
            f"input of shape {shape} has {rows} rows, but kernel_size={kernel_size!r} takes "
            f"{taps} for each channel of an image with the axes {axes.letters}."
        )
    if positions != math.prod(windows):
        raise ValueError(
            f"input of shape {shape} has {positions} windows, but an image of size {size} has "
            f"{math.prod(windows)}, as {windows}; pass the size and settings that unfolded it."
        )
    image = (math.prod(batch), rows // taps, *size)
    sliding = Sliding(_REDUCTIONS[reduce], sliding_window, image)
    return WindowRequest.checked(sliding, axes, axes.shape_from_torch(image, tuple(batch)))


def _read_window(name: str, size: Shape, *settings: Any) -> Window:
    window = arguments.read_window(size, *settings)
    arguments.check_fits(name, size, window, settings[_WINDOW.index("padding")])
    return window
