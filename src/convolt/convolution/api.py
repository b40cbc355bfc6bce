"""Convolution and transposed convolution."""

# The kind of array that comes back is known only at run time.
# mypy: warn-return-any=False

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from convolt.compat.after_import import after_import
from convolt.convolution.call import call, epilogue_of
from convolt.core.activations import Activation
from convolt.core.arguments import Array, ArrayT, Padding, PaddingMode, PerAxis, drop_in


def conv(
    input: ArrayT,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    upsample: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: ArrayT | None = None,
    scale: Array | float | None = None,
    residual: Array | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> ArrayT:
    """Convolve in 1 to 3 dimensions; the weight gives the rank.

    The result is `activation(conv * scale + bias + residual)`. It is channels-last if the input or
    the weight is, and contiguous otherwise. Operands may also be int8 or float8_e4m3fn.

    Args:
        input: `(batch, in, *size)` or `(in, *size)`, with any strides.
        weight: `(out, in / groups, *kernel)`.
        bias: One value per output channel.
        stride: One int, or one per axis.
        padding: An int, one int or one `(before, after)` pair per axis, `"valid"`, `"same"` (with
            any stride) or `"causal"` (on the first spatial axis; the others are `"same"`).
        dilation: One int, or one per axis.
        groups: The number of independent channel groups.
        upsample: One int, or one per axis. Each pixel of the input is first repeated so often,
            as by `interpolate(mode="nearest")`. The other settings apply to that larger input.
        padding_mode: `"zeros"`, `"reflect"`, `"symmetric"`, `"replicate"` or `"circular"`, or one
            of them per axis.
        flip: Reverse the kernel on every axis: true convolution, not correlation.
        layout: Names the input's axes from N, F, C, D, H and W, as in `"NHWC"`. With C last, the
            weight is `(out, *kernel, in / groups)`.
        out: Where to write the result. It may have any strides, and may overlap the input.
        scale: One number, or one value per output channel.
        residual: Broadcasts to the result's shape.
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `("leaky_relu", slope)`, `"gelu"`,
            `"gelu_tanh"`, `"silu"`, `"hardswish"`, `"elu"` or `"mish"`.
        out_dtype: By default the input's; bfloat16 for fp8; for int8, int32 if the result is
            whole and float32 if not. Integers and fp8 saturate.
    """
    window = stride, padding, dilation, groups, padding_mode, flip, layout
    settings = (*window, 0, None, None, upsample)
    epilogue = epilogue_of(bias, scale, residual, activation, out_dtype)
    return call("conv", input, weight, bias, settings, out, epilogue)


def _conv_named(name: str) -> Callable[..., Any]:
    def function(
        input: ArrayT,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        upsample: PerAxis = 1,
        padding_mode: PaddingMode = "zeros",
        flip: bool = False,
        layout: str | None = None,
        out: ArrayT | None = None,
        scale: Array | float | None = None,
        residual: Array | None = None,
        activation: Activation = None,
        out_dtype: torch.dtype | None = None,
    ) -> ArrayT:
        window = stride, padding, dilation, groups, padding_mode, flip, layout
        settings = (*window, 0, None, None, upsample)
        epilogue = epilogue_of(bias, scale, residual, activation, out_dtype)
        return call(name, input, weight, bias, settings, out, epilogue)

    return function


conv1d = drop_in(conv, 1, _conv_named)
conv2d = drop_in(conv, 2, _conv_named)
conv3d = drop_in(conv, 3, _conv_named)


def conv_transpose(
    input: ArrayT,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: ArrayT | None = None,
    scale: Array | float | None = None,
    residual: Array | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> ArrayT:
    """The adjoint of `conv` with the same weight and settings, plus a bias.

    The weight is `(in, out / groups, *kernel)`, or `(in, *kernel, out / groups)` for a layout with
    C last. `output_padding` lengthens each axis at its end. With `"same"` or `"causal"` padding the
    result's size is `size * stride`. The other arguments are as in `conv`.
    """
    settings = (stride, padding, dilation, groups, padding_mode, flip, layout, output_padding, None)
    epilogue = epilogue_of(bias, scale, residual, activation, out_dtype)
    return call("conv_transpose", input, weight, bias, settings, out, epilogue)


def _conv_transpose_named(name: str) -> Callable[..., Any]:
    def function(
        input: ArrayT,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        padding_mode: PaddingMode = "zeros",
        flip: bool = False,
        layout: str | None = None,
        out: ArrayT | None = None,
        scale: Array | float | None = None,
        residual: Array | None = None,
        activation: Activation = None,
        out_dtype: torch.dtype | None = None,
    ) -> ArrayT:
        added = output_padding
        settings = (stride, padding, dilation, groups, padding_mode, flip, layout, added, None)
        epilogue = epilogue_of(bias, scale, residual, activation, out_dtype)
        return call(name, input, weight, bias, settings, out, epilogue)

    return function


conv_transpose1d = drop_in(conv_transpose, 1, _conv_transpose_named)
conv_transpose2d = drop_in(conv_transpose, 2, _conv_transpose_named)
conv_transpose3d = drop_in(conv_transpose, 3, _conv_transpose_named)


def _extend_inductor(post_grad: ModuleType) -> None:
    from convolt.convolution import inductor_pass

    inductor_pass.register(post_grad)


after_import("torch._inductor.fx_passes.post_grad", "its padding pass", _extend_inductor)
