"""The dtypes of operands, accumulators and results."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_CAPABILITY = 89  # the first with fp8 arithmetic
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
LARGEST = {torch.int8: 127.0, FP8: 448.0}  # by quantised dtype
SMALLEST_AMAX = 1e-30  # by which a tensor is quantised, so that zeros too have a scale
RESULT_DTYPES = (*FLOATS, FP8, torch.int8, torch.int32)

# A sum of this many products of int8 values, each up to 128 * 128, is sure to fit int32.
MOST_INT8_TERMS = (2**31 - 1) // 2**14

INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)

# By size in bytes: the dtype in which elements move when their values do not matter.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_dtype(operands: torch.dtype) -> torch.dtype:
    if operands is torch.int8:
        return torch.int32
    return torch.float64 if operands is torch.float64 else torch.float32


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers and fp8 saturate. Integers round ties to even, and take NaN as 0."""
    if dtype is FP8:
        values = values.clamp(-LARGEST[FP8], LARGEST[FP8])
    elif not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        wide = values.double() if dtype is torch.int32 else values  # float32 lacks its maximum
        values = wide.nan_to_num(0).round().clamp(limits.min, limits.max)
    return values.to(dtype)
