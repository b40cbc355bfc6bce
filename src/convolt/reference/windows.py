"""Patches and pooling, one tap at a time.

Tensors have torch's axes. Results are float64, or complex128. Nothing here calls torch's own
patches, pooling or padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.problems.window import Window
from convolt.reference.conv import tap_cells, widen, with_zero_cell


def unfold(image: Tensor, window: Window) -> Tensor:
    cells = with_zero_cell(widen(image).flatten(2))
    return cells[..., _sources(window, image.shape[2:], image.device)].flatten(1, 2)


def fold(columns: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    sources = _sources(window, size, columns.device)
    values = widen(columns).unflatten(1, (-1, len(sources))).flatten(2)  # type: ignore[no-untyped-call]
    cells = values.new_zeros((*values.shape[:2], torch.Size(size).numel() + 1))
    total: Tensor = cells.index_add(2, sources.flatten(), values)[..., :-1]
    return total.reshape(*values.shape[:2], *size)


def max_pool(image: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima and their cells: the last NaN, or else the first of the greatest."""
    size = image.shape[2:]
    sources = _sources(window, size, image.device)
    inside = sources < size.numel()
    values = with_zero_cell(widen(image).flatten(2))[..., sources].where(inside, -torch.inf)
    taps = torch.arange(len(sources), device=image.device)[:, None]
    is_greatest = inside & (values == values.amax(2, keepdim=True))
    first = taps.where(is_greatest, len(sources) - 1).amin(2)
    last_nan = taps.where(values.isnan(), -1).amax(2)
    tap = last_nan.where(last_nan >= 0, first)[:, :, None]
    cells = sources.where(inside, -1).expand_as(values).gather(2, tap)
    shape = (*image.shape[:2], *window.output_size(tuple(size)))
    return values.gather(2, tap).view(shape), cells.view(shape)


def sum_pool(image: Tensor, window: Window) -> Tensor:
    shape = (*image.shape[:2], -1, *window.output_size(tuple(image.shape[2:])))
    return unfold(image, window).view(shape).sum(2)


def _sources(window: Window, size: Sequence[int], device: torch.device) -> Tensor:
    """(taps, positions)"""
    return torch.stack([cells for _, cells in tap_cells(window, tuple(size), device)])
