"""Steps by torch's operators that several families need: padding, and some gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private

# For these, torch's layers call `F.pad` first.
TORCH_PAD_MODES = ("reflect", "replicate", "circular")

_LARGE_GRADIENT, _LARGE_PLANE = 2**24, 2**15  # elements

convolution_backward = torch.ops.aten.convolution_backward.default


class BorderRun(NamedTuple):
    """Neighbouring border pixels whose sources are neighbours too, or one and the same pixel."""

    axis: int
    start: int  # both count from the padded tensor's first pixel
    source: int  # the lowest source
    length: int
    direction: int  # 1, -1 for a mirror image, or 0 for one repeated pixel

    def border(self, padded: Tensor) -> Tensor:
        return padded.narrow(self.axis, self.start, self.length)

    def sources(self, padded: Tensor) -> Tensor:
        return padded.narrow(self.axis, self.source, self.length if self.direction else 1)

    def oriented(self, pixels: Tensor) -> Tensor:
        return pixels.flip(self.axis) if self.direction < 0 and self.length > 1 else pixels

    def fill(self, padded: Tensor) -> None:
        self.border(padded).copy_(self.oriented(self.sources(padded)))

    def add_to_sources(self, padded: Tensor) -> None:
        border = self.border(padded)
        images = self.oriented(border) if self.direction else border.sum(self.axis, keepdim=True)
        self.sources(padded).add_(images)


def border_runs(axis: int, mode: str, length: int, before: int, after: int) -> Iterator[BorderRun]:
    """They cover the padding on both sides of an axis, unless that is zeros."""
    if mode != "zeros":
        yield from _runs(axis, mode, length, before, -before, 0)
        yield from _runs(axis, mode, length, before, length, length + after)


def _runs(
    axis: int, mode: str, length: int, before: int, start: int, stop: int
) -> Iterator[BorderRun]:
    while start < stop:
        if mode == "replicate" or length == 1:
            source, count, direction = (0 if start < 0 else length - 1), stop - start, 0
        else:
            period = {"circular": length, "reflect": 2 * length - 2, "symmetric": 2 * length}[mode]
            phase = start % period
            if phase < length:
                source, count, direction = phase, min(length - phase, stop - start), 1
            else:
                count, direction = min(period - phase, stop - start), -1
                source = period - phase - count + (mode == "reflect")
        yield BorderRun(axis, before + start, before + source, count, direction)
        start += count


def without_padding(padded: Tensor, axis: int, mode: str, length: int, before: int) -> Tensor:
    """The adjoint of padding an axis: a view, to which each border pixel has been added."""
    for run in border_runs(axis, mode, length, before, padded.shape[axis] - before - length):
        run.add_to_sources(padded)
    return padded.narrow(axis, before, length)


def pad_keeps_order(mode: str, input: Tensor) -> bool:
    """Whether `F.pad` of a channels-last batch is channels-last."""
    return input.dim() > 3 and (
        mode not in TORCH_PAD_MODES or (mode != "circular" and input.is_cpu)
    )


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


def pulled_back(call: Callable[..., Tensor], sources: list[Any], grad: Tensor) -> Any:
    """The gradients of the sources, within a backward pass, by making the call anew."""
    if private.in_transform():  # which forbids `requires_grad_`
        return torch.func.vjp(call, *sources)[1](grad)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, since one of the tensors may have been computed from another.
        aliases = [_alias(each, is_recorded) for each in sources]
        result = call(*aliases)
    return torch.autograd.grad(result, aliases, grad, create_graph=is_recorded)


def _alias(tensor: Tensor, is_recorded: bool) -> Tensor:
    is_linked = is_recorded and tensor.requires_grad
    return tensor.view_as(tensor) if is_linked else tensor.detach().requires_grad_()
