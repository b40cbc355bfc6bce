"""PyTorch's side of a convolution: the call to beat, and the result to agree with.

The check has to be cheap enough for layers of gigabytes, which rules out the float64 reference.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core.reference import TF32_TOLERANCE, TOLERANCES, VENDOR_ALLOWANCE, WINOGRAD_TOLERANCE
from convolt.tools.bench.case import ConvOperands
from convolt.tools.bench.layers import ConvLayer
from convolt.tools.bench.switches import exact_float32, switched

# The wide types need room for the rounding within sums of millions of terms.
_TOLERANCES = TOLERANCES | {torch.float32: 2**-10, torch.float64: 2**-32}

# Past this, PyTorch's float64 convolution is slow on most GPUs, and unfolds gigabytes on a CPU.
_MOST_FLOAT64_FLOPS = 2e9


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


def expected(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> Tensor:
    """PyTorch's result from the same values in a wide type, with TF32 off."""
    dtype = operands.input.dtype
    affordable = dtype == torch.float32 and layer.flops <= _MOST_FLOAT64_FLOPS
    wide = torch.float64 if affordable or dtype == torch.float64 else torch.float32
    with switched(torch.backends.cudnn, "benchmark", False), exact_float32():
        return torch_call(layer, pass_name, operands.to(wide))()


def tolerance(dtype: torch.dtype, *, tf32: bool = False, algorithm: str | None = None) -> float:
    """The largest `worst_error` of a right result."""
    if algorithm == "winograd":
        return WINOGRAD_TOLERANCE
    ours = TF32_TOLERANCE if tf32 and dtype == torch.float32 else _TOLERANCES[dtype]
    return ours * VENDOR_ALLOWANCE if algorithm == "vendor" else ours
