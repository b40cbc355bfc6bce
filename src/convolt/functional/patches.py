"""An image's patches as columns, and back."""

# The kind of array that comes back is settled at run time.
# mypy: warn-return-any=False

from convolt.functional.arguments import ArrayT, Padding, PaddingMode, PerAxis
from convolt.functional.window_calls import call_fold, call_unfold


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

    `layout` names the result's axes. With `reduce="mean"` each cell is divided by the number of its
    terms, which undoes `unfold`. Cells that no window covers are 0.
    """
    window = kernel_size, stride, dilation, padding, padding_mode, flip
    return call_fold(input, layout, output_size, reduce, *window)
