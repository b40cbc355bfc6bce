"""Reading `scale`, `residual`, `activation` and `out_dtype`."""

import numbers
from typing import Any

import torch
from torch import Tensor

from convolt.functional.arguments import check_tensor
from convolt.functional.requests import Request
from convolt.ops.fused_checks import check_fused
from convolt.planning.tasks import Fused, Shape
from convolt.problems.epilogue import LARGEST

Extras = tuple[Any, ...]  # the fields of `Fused`, unchecked, in the caller's axes

NO_EXTRAS: Extras = tuple(Fused())


def extras(scale: Any, residual: Any, activation: Any, out_dtype: Any) -> Extras | None:
    if scale is None and residual is None and activation is None and out_dtype is None:
        return None
    return scale, residual, None, activation, out_dtype, None


def arrays_of(given: Extras) -> tuple[Any, ...]:
    """The scale, unless it is a number, the residual and the history."""
    return None if isinstance(given[0], numbers.Real) else given[0], given[1], given[2]


def read_fused(
    request: Request, first: Tensor, bias: Tensor | None, given: Extras, out: Tensor | None
) -> Fused:
    scale, residual, history, activation, out_dtype, norm = given
    if scale is not None:
        scale = _read_scale(scale, first, out_dtype)
    if residual is not None:
        residual = _read_residual(residual, request)
    if out_dtype is None and out is not None and first.dtype in LARGEST:
        out_dtype = out.dtype
    fused = Fused(scale, residual, history, activation, out_dtype, norm)
    check_fused(request.task, first, bias, fused)
    return fused


def _read_scale(scale: Any, first: Tensor, out_dtype: Any) -> Tensor:
    if isinstance(scale, numbers.Real):
        is_wide = first.dtype is torch.float64 or out_dtype is torch.float64
        return first.new_full((), float(scale), dtype=torch.float64 if is_wide else torch.float32)
    check_tensor("scale", scale)
    tensor: Tensor = scale
    return tensor.to(first.device) if tensor.dim() == 0 else tensor  # as in torch's arithmetic


def check_broadcasts(residual: Tensor, shape: Shape) -> None:
    sizes = zip(residual.shape[::-1], shape[::-1], strict=False)
    if residual.dim() > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"residual has shape {tuple(residual.shape)}; pass one that broadcasts to the "
            f"result's, {shape}."
        )


def _read_residual(residual: Tensor, request: Request) -> Tensor:
    check_tensor("residual", residual)
    shape = request.shape
    if tuple(residual.shape) != shape:
        check_broadcasts(residual, shape)
        residual = residual.expand(shape)
    return residual if request.layouts is None else request.layouts[2].to_torch(residual)
