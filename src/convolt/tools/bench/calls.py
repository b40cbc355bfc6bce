"""One pass of a convolution layer, as a call to convolt and as a call to PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.tools.bench.layers import ConvLayer
from convolt.tools.bench.operands import ConvOperands


def convolt_call(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> partial[Tensor]:
    """The call of a public function; its `func`, `args` and `keywords` suit `convolt.plan`."""
    x, weight, grad_y = operands.input, operands.weight, operands.grad_output

    def bind(function: Callable[..., Tensor], *args: object, **more: object) -> partial[Tensor]:
        geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        return partial(function, *args, groups=layer.groups, **geometry, **more)

    match pass_name, layer.transposed:
        case "forward", False:
            return bind(convolt.conv, x, weight, operands.bias)
        case "input_grad", False:
            return bind(convolt.grad.conv_input, layer.input, weight, grad_y)
        case "weight_grad", False:
            return bind(convolt.grad.conv_weight, x, layer.weight, grad_y)
        case "forward", True:
            extra = layer.output_padding
            return bind(convolt.conv_transpose, x, weight, operands.bias, output_padding=extra)
        case "input_grad", True:
            return bind(convolt.conv, grad_y, weight)
        case "weight_grad", True:
            return bind(convolt.grad.conv_weight, grad_y, layer.weight, x)
    raise ValueError(f"A convolution has no pass {pass_name!r}.")


def torch_call(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> Callable[[], Tensor]:
    """What PyTorch launches for this pass while it trains the layer.

    It pads both sides of an axis alike, so models reach unequal padding with `F.pad` before a
    convolution, or a slice after a transposed one. The forward pass and the input gradient pay for
    that step; the weight gradient reuses the tensor that they have padded.
    """
    x, weight, bias, grad_y = operands.input, operands.weight, operands.bias, operands.grad_output
    equal = all(before == after for before, after in layer.padding)
    pads_input = not equal and not layer.transposed
    crops_output = not equal and layer.transposed
    widths = [width for pair in reversed(layer.padding) for width in pair]
    crop = (..., *[slice(before, -after or None) for before, after in layer.padding])
    geometry = (
        layer.stride,
        [before if equal else 0 for before, _ in layer.padding],
        layer.dilation,
        layer.transposed,
        layer.output_padding,
        layer.groups,
    )

    def padded_x() -> Tensor:
        return F.pad(x, widths) if pads_input else x

    def padded_grad_y() -> Tensor:
        return F.pad(grad_y, widths) if crops_output else grad_y

    def forward() -> Tensor:
        y = torch.convolution(padded_x(), weight, bias, *geometry)
        return y[crop] if crops_output else y

    if pass_name == "forward":
        return forward

    saved_x = padded_x()

    def backward(grad: Tensor, index: int) -> Tensor:
        wanted = [index == 0, index == 1, False]
        grads: tuple[Tensor, ...] = torch.ops.aten.convolution_backward.default(
            grad, saved_x, weight, None, *geometry, wanted
        )
        return grads[index]

    def input_grad() -> Tensor:
        grad_x = backward(padded_grad_y(), 0)
        return F.pad(grad_x, [-width for width in widths]) if pads_input else grad_x

    return input_grad if pass_name == "input_grad" else partial(backward, padded_grad_y(), 1)
