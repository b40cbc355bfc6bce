"""The bias's gradient, where no kernel of ours sums it on the way."""

import torch
from torch import Tensor

_LARGE_GRADIENT, _LARGE_PLANE = 2**24, 2**15  # elements


def bias_grad_of(grad: Tensor) -> Tensor:
    """By operators that can be traced and differentiated."""
    axes = (0, *range(2, grad.dim()))
    if _rounds_partial_sums(grad):
        return grad.sum(axes, dtype=torch.float32).to(grad.dtype)
    return grad.sum(axes, dtype=grad.dtype)


def _rounds_partial_sums(grad: Tensor) -> bool:
    """For a single result, torch keeps each CPU thread's share in the tensor's own dtype."""
    return grad.is_cpu and grad.dtype.itemsize == 2 and grad.shape[1] == 1


def sum_bias_grad(grad: Tensor, out: Tensor) -> Tensor:
    """Torch reads vectors only where it sums one run, so large planes are summed apart first."""
    if _rounds_partial_sums(grad):
        return out.copy_(bias_grad_of(grad))
    axes = tuple(range(2, grad.dim()))
    is_large = grad.numel() >= _LARGE_GRADIENT and grad.stride(1) >= _LARGE_PLANE
    if not (is_large and grad.is_cuda and len(grad) > 1):
        return torch.sum(grad, (0, *axes), out=out)
    return out.copy_(grad.sum(axes, dtype=torch.promote_types(grad.dtype, torch.float32)).sum(0))
