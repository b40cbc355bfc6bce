"""What compiled and exported graphs need. Sizes may be symbolic, and this imports SymPy."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from convolt.compat.private import is_exporting
from convolt.core.dispatch import is_subclass, is_transformed
from convolt.core.geometry import Window
from convolt.core.options import Options

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SIZES = (int, torch.SymInt)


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


def unpadded(pixels: Tensor, window: Window, size: tuple[int, ...]) -> Tensor:
    """The adjoint of `padded`. `pixels` may end early, where the last window does."""
    widths: list[int] = []
    for axis in range(window.rank):
        length = pixels.shape[2 + axis]
        if window.mode[axis] == "zeros":
            widths[:0] = -window.before[axis], size[axis] + window.before[axis] - length
            continue
        widths[:0] = 0, 0
        shape = (*pixels.shape[: 2 + axis], size[axis], *pixels.shape[3 + axis :])
        sources = _sources(window, axis, size[axis], pixels.device)[:length]
        sources = sources.view(-1, *[1] * (window.rank - 1 - axis)).expand_as(pixels)
        pixels = pixels.new_zeros(shape).scatter_add(2 + axis, sources, pixels)
    return F.pad(pixels, widths)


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
    """For each pixel of a padded axis, the pixel of the image that it repeats."""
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


@torch.compiler.assume_constant_result
def is_free_to_choose(device: torch.device, options: str) -> bool:
    """Whether this is a GPU with cuDNN, and the user has not asked for any algorithm."""
    is_default = Options.parse(options) == Options()
    return device.type == "cuda" and is_default and torch.backends.cudnn.enabled


@torch.compiler.assume_constant_result
def constant_result(function: Callable[..., object], *args: object) -> object:
    """Dynamo runs the call, and does not trace it."""
    return function(*args)


def are_constants(values: Iterable[object]) -> bool:
    """Whether these sizes and settings, nested or not, are constants of the graph."""
    for value in values:  # which Dynamo traces faster than a generator
        if isinstance(value, _SIZES):
            if not has_static_value(value):
                return False
        elif isinstance(value, (tuple, list)):
            if not are_constants(value):
                return False
        elif not (value is None or isinstance(value, str)):
            return False
    return True


def may_use_inductor(input: Any, rank: int, options: str) -> bool:
    """An exported program keeps our operators, since it may run elsewhere."""
    return (
        isinstance(input, Tensor)
        and not is_subclass(input)
        and input.dim() == rank + 2
        and input.dtype in _DTYPES
        and not is_exporting()
        and not is_transformed()  # `vmap` has no channels-last copy
        and is_free_to_choose(input.device, options)
    )
