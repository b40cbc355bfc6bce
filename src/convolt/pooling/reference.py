"""Pooling by the definition. Nothing here calls torch's pooling or padding.

Tensors have torch's axes. Results are float64.
"""

import torch
from torch import Tensor

from convolt.core.geometry import Window
from convolt.core.reference import tap_sources, under_taps


def max_pool(image: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima and their indices: the last NaN, or else the first of the greatest."""
    size = image.shape[2:]
    sources = tap_sources(window, size, image.device)
    inside = sources < size.numel()
    values = under_taps(image, window).where(inside, -torch.inf)
    taps = torch.arange(len(sources), device=image.device)[:, None]
    is_greatest = inside & (values == values.amax(2, keepdim=True))
    first = taps.where(is_greatest, len(sources) - 1).amin(2)
    last_nan = taps.where(values.isnan(), -1).amax(2)
    tap = last_nan.where(last_nan >= 0, first)[:, :, None]
    indices = sources.where(inside, -1).expand_as(values).gather(2, tap)
    shape = (*image.shape[:2], *window.output_size(tuple(size)))
    return values.gather(2, tap).view(shape), indices.view(shape)


def sum_pool(image: Tensor, window: Window) -> Tensor:
    positions = window.output_size(tuple(image.shape[2:]))
    return under_taps(image, window).sum(2).view(*image.shape[:2], *positions)
