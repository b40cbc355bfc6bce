"""The epilogue in torch's own operators, for the vendor and for derivatives."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.problems.epilogue import FLOATS, FP8, LARGEST, LEAKY_SLOPE, Norm

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": partial(F.leaky_relu, negative_slope=LEAKY_SLOPE),
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
}


def working_dtype(operands: torch.dtype, result: torch.dtype, *, scaled: bool) -> torch.dtype:
    """In which torch has to convolve, so that the sums are as good as the result needs."""
    if operands is torch.int8:
        return torch.float64  # holds every int32
    if operands is FP8:
        return torch.float32
    if result not in FLOATS or (scaled and operands is torch.float16):  # which may overflow first
        result = torch.float32
    return torch.promote_types(operands, result)


def finish(
    sums: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    norm: Norm[Tensor] | None = None,
) -> Tensor:
    """`activation(norm(sums * scale + bias) + residual)` as `dtype`. The sums are floats."""
    per_channel = (-1,) + (1,) * (sums.dim() - 2)
    wide = torch.promote_types(sums.dtype, torch.float32)
    if scale is not None:
        sums = sums * scale.to(wide).reshape(per_channel)
    elif any(term is not None and term.dtype != sums.dtype for term in (bias, residual)):
        sums = sums.to(wide)  # 16 bits may not hold the term
    if bias is not None:
        sums = sums + bias.to(sums.dtype).reshape(per_channel)
    if norm is not None:
        if any(term is not None and term.dtype != sums.dtype for term in norm.terms):
            norm = norm.map(lambda term: term.to(wide))
        sums = F.batch_norm(sums, norm.mean, norm.variance, norm.weight, norm.bias, eps=norm.eps)
    if residual is not None:
        sums = sums + residual.to(sums.dtype)
    return rounded(sums if activation is None else _FUNCTIONS[activation](sums), dtype)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers and fp8 saturate. Integers round ties to even, and take NaN as 0."""
    if dtype is FP8:
        values = values.clamp(-LARGEST[FP8], LARGEST[FP8])
    elif not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        wide = values.double() if dtype is torch.int32 else values  # float32 lacks its maximum
        values = wide.nan_to_num(0).round().clamp(limits.min, limits.max)
    return values.to(dtype)
