"""The dtypes of `activation(conv * scale + bias + residual)`."""

import torch

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "gelu", "silu", "hardswish")
LEAKY_SLOPE = 0.01  # torch's default

FP8 = torch.float8_e4m3fn
FP8_CAPABILITY = 89  # the first with fp8 arithmetic
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LARGEST = {torch.int8: 127.0, FP8: 448.0}  # by quantised dtype
SMALLEST_PEAK = 1e-30  # by which a tensor is quantised, so that zeros too have a scale
RESULT_DTYPES = (*FLOATS, FP8, torch.int8, torch.int32)

# A sum of this many products of int8 values, each up to 128 * 128, is sure to fit int32.
MOST_INT8_TERMS = (2**31 - 1) // 2**14


def sum_dtype(operands: torch.dtype) -> torch.dtype:
    if operands is torch.int8:
        return torch.int32
    return torch.float64 if operands is torch.float64 else torch.float32


def keeps_integers(scale: object, added: list[torch.dtype | None], activation: str | None) -> bool:
    """Whether an epilogue, which adds tensors of these dtypes, takes integers to integers."""
    adds_integers = not any(dtype is not None and dtype.is_floating_point for dtype in added)
    return scale is None and adds_integers and activation in (None, "relu", "relu6")
