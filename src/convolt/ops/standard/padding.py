"""A window's padding written out, and its adjoint."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from convolt.problems.window import Window


def pads_as_torch_does(window: Window) -> bool:
    """With zeros, by fixed widths that are the same on both sides."""
    is_fixed = all(isinstance(width, int) for width in (*window.before, *window.after))
    return is_fixed and window.before == window.after and window.pads_with_zeros


def padded(image: Tensor, window: Window, fill: float = 0) -> Tensor:
    """`fill` stands for the zeros of that mode."""
    for mode in dict.fromkeys(window.mode):
        axes = [axis for axis in range(window.rank) if window.mode[axis] == mode]
        widths = _widths(window, axes)
        if all(statically_known_true(width == 0) for width in widths):
            continue
        if mode == "zeros":
            image = F.pad(image, widths, value=fill)
        elif mode == "replicate" or (mode == "reflect" and _reflects_once(image, window, axes)):
            image = F.pad(image, widths, mode)
        else:
            for axis in axes:
                sources = _sources(window, axis, image.shape[2 + axis], image.device)
                image = image.index_select(2 + axis, sources)
    return image


def unpadded(cells: Tensor, window: Window, size: tuple[int, ...]) -> Tensor:
    """The adjoint of `padded`. `cells` may end early, where the last window does."""
    widths: list[int] = []
    for axis in range(window.rank):
        length = cells.shape[2 + axis]
        if window.mode[axis] == "zeros":
            widths[:0] = -window.before[axis], size[axis] + window.before[axis] - length
            continue
        widths[:0] = 0, 0
        shape = (*cells.shape[: 2 + axis], size[axis], *cells.shape[3 + axis :])
        sources = _sources(window, axis, size[axis], cells.device)[:length]
        sources = sources.view(-1, *[1] * (window.rank - 1 - axis)).expand_as(cells)
        cells = cells.new_zeros(shape).scatter_add(2 + axis, sources, cells)
    return F.pad(cells, widths)


def _widths(window: Window, axes: list[int]) -> list[int]:
    """Those of `F.pad`, for these axes alone."""
    pairs = [
        (window.before[a], window.after[a]) if a in axes else (0, 0) for a in range(window.rank)
    ]
    return [width for pair in reversed(pairs) for width in pair]


def _reflects_once(image: Tensor, window: Window, axes: list[int]) -> bool:
    """Which is as far as torch reflects."""
    return all(
        statically_known_true(width < image.shape[2 + axis])
        for axis in axes
        for width in (window.before[axis], window.after[axis])
    )


def _sources(window: Window, axis: int, length: int, device: torch.device) -> Tensor:
    """For each cell of a padded axis, the cell of the image that it repeats."""
    mode = window.mode[axis]
    places = torch.arange(-window.before[axis], length + window.after[axis], device=device)
    if mode == "replicate":
        return places.clamp(0, length - 1)
    if mode == "circular":
        return places % torch.full_like(places, length)
    repeats_edge = int(mode == "symmetric")
    period = torch.full_like(places, 2 * (length - 1 + repeats_edge)).clamp(min=1)
    phase = places % period
    return torch.minimum(phase, period - repeats_edge - phase)
