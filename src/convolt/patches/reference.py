"""`unfold` and `fold` by the definition. Nothing here calls torch's own, or its padding.

Tensors have torch's axes. Results are float64, or complex128.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.core.geometry import Window
from convolt.core.reference import tap_sources, under_taps, widen


def unfold(image: Tensor, window: Window) -> Tensor:
    return under_taps(image, window).flatten(1, 2)


def fold(columns: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    sources = tap_sources(window, size, columns.device)
    values = widen(columns).unflatten(1, (-1, len(sources))).flatten(2)  # type: ignore[no-untyped-call]
    pixels = values.new_zeros((*values.shape[:2], torch.Size(size).numel() + 1))
    total: Tensor = pixels.index_add(2, sources.flatten(), values)[..., :-1]
    return total.reshape(*values.shape[:2], *size)
