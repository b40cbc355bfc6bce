"""Steps by torch's operators, for any device and dtype, that patches and pooling share."""

from collections.abc import Callable

import torch
from torch import Tensor

from convolt.core.torch_ops import border_runs, without_padding
from convolt.sliding.problem import Sliding

_LOW_HALF = 2**32 - 1


def with_padding(image: Tensor, sliding: Sliding) -> Tensor:
    """With just the pixels that some window reaches."""
    slides = sliding.slides
    if any(slide.is_padded for slide in slides):
        image = torch.constant_pad_nd(image, [n for s in slides[::-1] for n in (s.before, s.after)])
        for axis, slide in enumerate(slides, 2):
            for run in border_runs(axis, slide.mode, slide.size, slide.before, slide.after):
                run.fill(image)
    return image[:, :, *[slice((s.output_size - 1) * s.stride + s.span) for s in slides]]


def patches_of(padded: Tensor, sliding: Sliding) -> Tensor:
    """A view of (batch, channels, *taps, *positions)."""
    rank = sliding.window.rank
    for axis, slide in enumerate(sliding.slides, 2):
        padded = padded.unfold(axis, slide.span, slide.stride)[..., :: slide.dilation]
    return padded.movedim(tuple(range(-rank, 0)), tuple(range(2, 2 + rank)))


def folded(values: Tensor, sliding: Sliding) -> Tensor:
    """From (batch, channels, *taps, *positions), by one axis after another: that takes as many
    steps as the sum of their taps, and not the product."""
    axis = 1 + sliding.window.rank  # of the positions, once their taps are gone
    for slide in sliding.slides:
        shape = list(values[:, :, 0].shape)
        shape[axis] = slide.before + slide.size + slide.after
        padded = values.new_zeros(shape)
        windows = padded.unfold(axis, slide.span, slide.stride).narrow(axis, 0, slide.output_size)
        for tap in range(slide.taps):
            windows[..., tap * slide.dilation].add_(values[:, :, tap])
        values = without_padding(padded, axis, slide.mode, slide.size, slide.before)
    return values


def coverage(sliding: Sliding, device: torch.device) -> Tensor:
    """The number of taps that read each pixel, or 1 if none does."""
    one = torch.ones((), dtype=torch.int64, device=device)
    ones = one.expand(1, 1, *sliding.window.kernel, *sliding.positions)
    return folded(ones, sliding).clamp_(min=1)


def widened(tensor: Tensor) -> Tensor:
    """In the dtype in which its elements are added."""
    if tensor.is_complex():
        return tensor.to(torch.complex128 if tensor.itemsize > 8 else torch.complex64)
    if tensor.is_floating_point():
        return tensor.to(torch.float64 if tensor.itemsize > 4 else torch.float32)
    return tensor.long()


def mean_of(
    add_up: Callable[[Tensor], Tensor], values: Tensor, count: Tensor, dtype: torch.dtype
) -> Tensor:
    """`add_up(values) / count`, for values that were widened from `dtype`."""
    if values.dtype is not torch.int64:
        return add_up(values) / count
    if dtype.itemsize < 8:
        return _nearest_quotient(add_up(values), count)
    # A sum may overflow where its mean does not, so this is a long division of the two halves.
    high = add_up(values >> 32 if dtype.is_signed else values >> 32 & _LOW_HALF)
    quotient = high.div(count, rounding_mode="trunc")
    rest = (high - quotient * count) * 2**32 + add_up(values & _LOW_HALF)
    return quotient * 2**32 + _nearest_quotient(rest, count)


def _nearest_quotient(total: Tensor, count: Tensor) -> Tensor:
    """Ties go to even."""
    quotient, rest = total.abs() // count.abs(), total.abs() % count.abs()
    return (quotient + (2 * rest + quotient % 2 > count.abs())) * total.sign() * count.sign()


def store_saturated(target: Tensor, total: Tensor) -> None:
    if total.dtype is torch.int64 and target.dtype not in (torch.bool, torch.int64, torch.uint64):
        limits = torch.iinfo(target.dtype)
        total = total.clamp(limits.min, limits.max)
    target.copy_(total)
