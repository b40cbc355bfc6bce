"""The terms and dtypes of `activation(norm(conv * scale + bias) + residual)`."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

Term = TypeVar("Term")
Other = TypeVar("Other")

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


class Norm(NamedTuple, Generic[Term]):
    """A batch norm in inference. Each term is contiguous, with one value per channel."""

    mean: Term
    variance: Term
    weight: Term | None
    bias: Term | None
    eps: float

    @property
    def terms(self) -> tuple[Term | None, ...]:
        return self[:4]

    def map(self, convert: Callable[[Term], Other]) -> "Norm[Other]":
        weight, bias = (None if term is None else convert(term) for term in self[2:4])
        return Norm(convert(self.mean), convert(self.variance), weight, bias, self.eps)


def sum_dtype(operands: torch.dtype) -> torch.dtype:
    if operands is torch.int8:
        return torch.int32
    return torch.float64 if operands is torch.float64 else torch.float32


def keeps_integers(scale: object, added: list[torch.dtype | None], activation: str | None) -> bool:
    """Whether an epilogue, which adds tensors of these dtypes, takes integers to integers."""
    adds_integers = not any(dtype is not None and dtype.is_floating_point for dtype in added)
    return scale is None and adds_integers and activation in (None, "relu", "relu6")
