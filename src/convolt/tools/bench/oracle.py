"""Deciding whether a result is right, cheaply enough for layers of gigabytes."""

import torch
from torch import Tensor

from convolt.core.reference import TF32_TOLERANCE, TOLERANCES, VENDOR_ALLOWANCE
from convolt.tools.bench.calls import torch_call
from convolt.tools.bench.layers import ConvLayer
from convolt.tools.bench.operands import ConvOperands
from convolt.tools.bench.switches import exact_float32, switched

# The wide types need room for the rounding within sums of millions of terms.
_TOLERANCES = TOLERANCES | {torch.float32: 2**-10, torch.float64: 2**-32}

# Past this, PyTorch's float64 convolution is slow on most GPUs, and unfolds gigabytes on a CPU.
_MOST_FLOAT64_FLOPS = 2e9


def expected(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> Tensor:
    """PyTorch's result from the same values in a wide type, with TF32 off."""
    dtype = operands.input.dtype
    affordable = dtype == torch.float32 and layer.flops <= _MOST_FLOAT64_FLOPS
    wide = torch.float64 if affordable or dtype == torch.float64 else torch.float32
    with switched(torch.backends.cudnn, "benchmark", False), exact_float32():
        return torch_call(layer, pass_name, operands.to(wide))()


def tolerance(dtype: torch.dtype, *, tf32: bool = False, vendor: bool = False) -> float:
    """The largest `error` of a right result."""
    ours = TF32_TOLERANCE if tf32 and dtype == torch.float32 else _TOLERANCES[dtype]
    return ours * VENDOR_ALLOWANCE if vendor else ours
