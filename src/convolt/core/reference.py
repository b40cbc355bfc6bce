"""What the float64 references share, and how a result is judged against them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from convolt.core.dtypes import BITS, FP8
from convolt.core.geometry import Window
from convolt.core.views import Operand

# The largest `worst_error` of a right result: twice its rounding, or what long sums gather.
TOLERANCES = {
    FP8: 2**-3,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-9,
    torch.float32: 2**-14,
    torch.float64: 2**-40,
}
TF32_TOLERANCE, FP8_SUM_TOLERANCE = 2**-7, 2**-5  # of sums of such operands
WINOGRAD_TOLERANCE = 2**-5  # its inverse transform amplifies the rounding of float16 products
VENDOR_ALLOWANCE = 8  # it rounds between partial sums, and may go by way of a transform

_BAND_BYTES = 4096
_POISON = -1  # all bits set, which is NaN in every floating-point dtype


def worst_error(result: Tensor, expected: Tensor, *, slack: float = 0, typical: float = 0) -> float:
    """The worst element's error beyond `slack`, over its expected size plus the typical one.

    That is the root mean square of them all, or `typical` if more, since a few sums may all cancel.
    A norm over the whole tensor would average one wrong tile away. A NaN counts as infinite.
    """
    if result.shape != expected.shape:
        return math.inf
    mean = torch.linalg.vector_norm(expected) / math.sqrt(expected.numel())
    scale = expected.abs().add_(mean.clamp(min=max(typical, torch.finfo(expected.dtype).tiny)))
    worst = (result.to(expected.dtype) - expected).abs_().sub_(slack).div_(scale).max().item()
    return math.inf if math.isnan(worst) else max(worst, 0.0)


class Guarded:
    """A tensor with an operand's strides and alignment. It starts as poison, as does all around."""

    def __init__(self, operand: Operand, device: torch.device) -> None:
        dtype = operand.dtype
        band = _BAND_BYTES // dtype.itemsize
        start = band + (not operand.aligned)
        length = start + max(operand.reach, 0) + 1 + band
        self._memory = torch.full((length,), _POISON, dtype=BITS[dtype.itemsize], device=device)
        self.tensor = self._memory.view(dtype).as_strided(operand.shape, operand.strides, start)

    @property
    def elements(self) -> Tensor:
        """The tensor without the repeats of its expanded axes, which torch refuses to write."""
        return self.tensor[tuple(slice(None if step else 1) for step in self.tensor.stride())]

    def wipe(self) -> bool:
        """Poison the tensor again, and say whether everything around it still was."""
        self.elements.view(self._memory.dtype).fill_(_POISON)
        is_intact = bool(self._memory.eq(_POISON).all())
        self._memory.fill_(_POISON)
        return is_intact


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)).contiguous()


def with_zero_pixel(pixels: Tensor) -> Tensor:
    """Append the one pixel that stands for all zero padding."""
    return torch.cat([pixels, pixels.new_zeros((*pixels.shape[:-1], 1))], dim=-1)


def tap_pixels(
    window: Window, size: tuple[int, ...], device: torch.device
) -> Iterator[tuple[int, Tensor]]:
    """Each tap's flat index in the weight, and the flat input pixel that each output reads."""
    output_size = window.output_size(size)
    zero_pixel = torch.Size(size).numel()
    taps = list(itertools.product(*map(range, window.kernel)))
    for index, tap in enumerate(reversed(taps) if window.flip else taps):
        flat = torch.zeros((), dtype=torch.int64, device=device)
        inside = torch.ones((), dtype=torch.bool, device=device)
        for axis, length in enumerate(size):
            position = torch.arange(output_size[axis], device=device) * window.stride[axis]
            position += tap[axis] * window.dilation[axis] - window.before[axis]
            position = fold_inside(position, length, window.mode[axis])
            flat = flat[..., None] * length + position
            inside = inside[..., None] & (position >= 0) & (position < length)
        yield index, torch.where(inside, flat, zero_pixel).flatten()


def fold_inside(position: Tensor, length: int, mode: str) -> Tensor:
    """The pixel whose value a position takes; with zero padding, positions stay outside."""
    if mode == "zeros" or length == 0:
        return position
    if mode == "replicate" or length == 1:
        return position.clamp(0, length - 1)
    if mode == "circular":
        return position % length
    if mode == "reflect":
        phase = position % (2 * length - 2)
        return torch.minimum(phase, 2 * length - 2 - phase)
    phase = position % (2 * length)
    return torch.minimum(phase, 2 * length - 1 - phase)


def tap_sources(window: Window, size: Sequence[int], device: torch.device) -> Tensor:
    """(taps, positions)"""
    return torch.stack([pixels for _, pixels in tap_pixels(window, tuple(size), device)])


def under_taps(image: Tensor, window: Window) -> Tensor:
    """(batch, channels, taps, positions): what each tap of each window reads."""
    sources = tap_sources(window, image.shape[2:], image.device)
    return with_zero_pixel(widen(image).flatten(2))[..., sources]
