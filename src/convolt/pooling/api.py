"""The public pooling functions."""

from collections.abc import Callable
from typing import Any

from convolt.core.arguments import Array, ArrayT, Padding, PerAxis, drop_in
from convolt.pooling.call import call_pool

# The kind of array that comes back is decided at run time.
# mypy: warn-return-any=False


def max_pool(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str | None = None,
) -> Any:
    """Each window's maximum, in 1-D to 3-D. The result is channels-last if the input is.

    Padding never wins, NaN does, and a tie goes to the first maximum.

    Args:
        input: `(batch, channels, *size)`, with any strides.
        kernel_size: One int, or one per axis, as are `stride` and `dilation`.
        stride: By default `kernel_size`.
        padding: Any form that `convolt.conv` takes, narrower than the window.
        ceil_mode: Add a last window that overhangs, where one starts before the image ends.
        return_indices: Also return each maximum's int64 index among its channel's pixels.
        layout: Names the input's axes from N, F, C, D, H and W, as in `"NHWC"`.
    """
    settings = kernel_size, stride, padding, dilation, ceil_mode
    return call_pool(input, "max_pool", layout, settings, return_indices)


def _max_pool_named(name: str) -> Callable[..., Any]:
    def function(
        input: Array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        layout: str | None = None,
    ) -> Any:
        settings = kernel_size, stride, padding, dilation, ceil_mode
        return call_pool(input, name, layout, settings, return_indices)

    return function


max_pool1d = drop_in(max_pool, 1, _max_pool_named)
max_pool2d = drop_in(max_pool, 2, _max_pool_named)
max_pool3d = drop_in(max_pool, 3, _max_pool_named)


def avg_pool(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str | None = None,
) -> ArrayT:
    """Each window's mean, in 1-D to 3-D. The result is channels-last if the input is.

    The sum is divided by `divisor_override`, or else by the number of the window's pixels. Padding
    counts among those if `count_include_pad`, and the overhang of `ceil_mode` never does. The other
    arguments are those of `max_pool`.
    """
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return call_pool(input, "avg_pool", layout, settings)


def avg_pool1d(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: str | None = None,
) -> ArrayT:
    """`torch.nn.functional.avg_pool1d`, plus the padding forms and keywords of `avg_pool`."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, None
    return call_pool(input, "avg_pool1d", layout, settings)


def _avg_pool_named(name: str) -> Callable[..., Any]:
    def function(
        input: ArrayT,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        layout: str | None = None,
    ) -> ArrayT:
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return call_pool(input, name, layout, settings)

    return function


# In 1-D, torch takes no `divisor_override`.
avg_pool2d = drop_in(avg_pool, 2, _avg_pool_named)
avg_pool3d = drop_in(avg_pool, 3, _avg_pool_named)
