"""The `out` argument."""

import torch
from torch import Tensor

from convolt.core.arguments import check_tensor
from convolt.core.geometry import Shape


def check_out(out: Tensor, shape: Shape, *operands: Tensor | None) -> None:
    check_tensor("out", out)
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; pass one of shape {shape}.")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (out, *operands)):
        raise ValueError(
            "out= cannot record gradients, but an argument requires them; "
            "leave out= away, or call under torch.no_grad()."
        )


def check_writable(out: Tensor) -> None:
    """For plain tensors; torch's own copy checks the others."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode; write to it there, or pass a clone.")
    if out.is_contiguous():
        return
    extent = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < extent:
            raise ValueError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its elements may "
                "overlap each other; pass a tensor that is not expanded or unfolded."
            )
        extent += (size - 1) * stride


def may_overlap(out: Tensor, *operands: Tensor | None) -> bool:
    """Whether the addresses from `out`'s first element to its last meet those of an operand."""
    start, stop = _address_range(out)
    for operand in operands:
        if operand is not None:
            other_start, other_stop = _address_range(operand)
            if start < other_stop and other_start < stop:
                return True
    return False


def _address_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
    return start, start + (last + 1) * tensor.itemsize
