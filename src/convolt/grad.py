"""A convolution's gradients as functions of their own, as in `torch.nn.grad`."""

# The kind of array that comes back is known only at run time.
# mypy: warn-return-any=False

from collections.abc import Sequence

from convolt.convolution.call import call
from convolt.core.arguments import Array, ArrayT, Padding, PaddingMode, PerAxis

__all__ = ["conv_input", "conv_weight"]


def conv_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: ArrayT,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv` for an input of shape `input_size`; pass that call's settings.

    The result is channels-last if `grad_output` or the weight is, and contiguous otherwise.
    """
    settings = (stride, padding, dilation, groups, padding_mode, flip, layout, 0, input_size)
    return call("conv_input", grad_output, weight, None, settings, out)


def conv_weight(
    input: ArrayT,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv` for a weight of shape `weight_size`; pass that call's settings.

    The result is channels-last if the input or `grad_output` is, and contiguous otherwise.
    """
    settings = (stride, padding, dilation, groups, padding_mode, flip, layout, 0, weight_size)
    return call("conv_weight", input, grad_output, None, settings, out)
