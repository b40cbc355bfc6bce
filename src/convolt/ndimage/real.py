"""Separable filters of real tensors with any number of axes, and sums of them."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.core.devices import has_numba
from convolt.filters.api import separable_filter
from convolt.filters.problem import Shortcut, acc_dtype
from convolt.memory_order.api import to_channels_first
from convolt.ndimage import passes
from convolt.ndimage.passes import MOST_AXES, Form, Line, Product, Step

# Takes the input, the weights or None, `cval` and the result's dtype, all of them real.
Linear = Callable[[Tensor, Any, float, torch.dtype], Tensor]

_LONG_BOX = 48  # taps, from which a CPU's running sums repay a pass of their own
_LONGEST_SIDE = 256  # of a box whose two axes share a pass
_SHORT_LINE = 16  # taps, up to which a stencil beats the ring of rows
_SMALL_BYTES = 1 << 18  # that torch transposes in less time than our kernel takes to start
_NUMPY_MODES = {
    "symmetric": "symmetric",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class Separable:
    """The lines in turn, which matters if each pads the last one's result with `cval`."""

    def __init__(self, lines: Product) -> None:
        self.lines = lines
        self._are_numbers = not any(isinstance(line.window, Tensor) for line in lines)
        self._steps = functools.cache(self._read_steps)

    def __call__(self, x: Tensor, _: Any, cval: float, dtype: torch.dtype) -> Tensor:
        if not self.lines:
            return rounded(x, dtype).clone()
        is_plain = self._are_numbers and passes.is_plain(x)
        read = self._steps if is_plain else self._read_steps
        form = x.dim(), x.dtype, dtype, passes.has_channels(x)
        for padded, step in read(form, x.is_cpu, cval != 0, is_plain):
            if padded is None:
                x = step(x)
            else:
                axis, taps, size = padded.axis, len(padded.window), x.shape[padded.axis]
                wide = x.to(acc_dtype(x.dtype, dtype))
                x = step(extended(wide, axis, taps, padded.centre, padded.mode, cval))
                x = x.narrow(axis, taps // 2, size)
        return x

    def _read_steps(
        self, fields: tuple[Any, ...], is_cpu: bool, has_cval: bool, is_plain: bool
    ) -> list[tuple[Line | None, Step]]:
        """Each pass, after the line whose padding must be written out for it, if any."""
        form = Form(*fields)

        def is_padded(line: Line) -> bool:
            is_shifted = line.centre != len(line.window) // 2
            return (has_cval and line.mode == "zeros") or (is_shifted and not is_plain)

        def share_a_pass(lines: Product) -> bool:
            if is_plain and is_cpu and any(map(_is_long_box, lines)):
                return _is_box(lines, form)
            return form.rank - MOST_AXES <= len(lines) <= MOST_AXES

        groups: list[list[Line]] = []
        for line in self.lines:
            joined = [*groups[-1], line] if groups else []
            if joined and share_a_pass(joined) and not any(map(is_padded, joined)):
                groups[-1] = joined
            else:
                groups.append([line])
        steps, source, wide = [], form.source, acc_dtype(form.source, form.target)
        for group in groups:
            padded = group[0] if is_padded(group[0]) else None
            lines = [Line.centred(*padded[:3])] if padded else group
            target = form.target if group is groups[-1] else wide
            own = form._replace(source=wide if padded else source, target=target)
            steps.append((padded, _step(lines, own, is_plain)))
            source = target
        return steps


def _is_long_box(line: Line) -> bool:
    return len(line.window) >= _LONG_BOX and _is_mean(line)


def _is_mean(line: Line) -> bool:
    return countOf(line.window, 1 / len(line.window)) == len(line.window)


def _is_box(lines: Product, form: Form) -> bool:
    """Whether they suit one pass of running sums, whose tiles grow with both lengths."""
    if len(lines) == 1 or not any(map(_is_long_box, lines)):
        return _is_long_box(lines[0])
    has_width = form.width_axis(lines) in (line.axis for line in lines)
    is_plane = has_width and len(lines) == 2 >= form.rank - MOST_AXES
    return is_plane and all(_is_mean(line) and len(line.window) <= _LONGEST_SIDE for line in lines)


def _step(lines: Product, form: Form, is_plain: bool) -> Step:
    first = lines[0]
    if form.rank > MOST_AXES + len(lines):  # then there is one line
        has_channels = form.has_channels and first.axis == form.rank - 2
        step = _step([first._replace(axis=1)], Form(3, *form[1:3], has_channels), is_plain)

        def on_three_axes(x: Tensor) -> Tensor:
            rows = x.reshape(math.prod(x.shape[: first.axis]), x.shape[first.axis], -1)
            return step(rows).reshape(x.shape)

        return on_three_axes
    if not is_plain:
        return passes.differentiable(lines, form)
    is_short = len(lines) == 1 and len(first.window) <= _SHORT_LINE
    return passes.bind([lines], Shortcut(len(first.window) * is_short, _is_box(lines, form)), form)


class Stencil:
    """A sum of short products, which a CPU takes in one pass. `otherwise` computes the same."""

    def __init__(self, products: Sequence[Product], otherwise: Linear) -> None:
        modes = {line.axis: line.mode for each in products for line in each}
        self._axes, self._otherwise = len(modes), otherwise
        self._has_constant = "zeros" in modes.values()
        taps = sum(math.prod(len(line.window) for line in each) for each in products)
        self._bound = functools.cache(functools.partial(passes.bind, products, Shortcut(taps)))

    def __call__(self, x: Tensor, weights: Any, cval: float, dtype: torch.dtype) -> Tensor:
        fits = max(x.dim() - MOST_AXES, 1) <= self._axes <= MOST_AXES
        is_padded = cval and self._has_constant
        if fits and not is_padded and x.is_cpu and passes.is_plain(x) and has_numba():
            return self._bound(Form(x.dim(), x.dtype, dtype, passes.has_channels(x)))(x)
        return self._otherwise(x, weights, cval, dtype)


def summed(terms: Sequence[Linear]) -> Linear:
    def total(x: Tensor, weights: Any, cval: float, dtype: torch.dtype) -> Tensor:
        parts = (term(x, weights, cval, acc_dtype(x.dtype, dtype)) for term in terms)
        first = next(parts)  # a new tensor, and writing to it saves a CPU most of the time
        add = Tensor.add if first.requires_grad else Tensor.add_
        return rounded(functools.reduce(add, parts, first), dtype)

    return total if len(terms) > 1 else terms[0] if terms else Separable([])


def in_c_order(x: Tensor) -> Tensor:
    """If it is in Fortran's. Transposing takes less time than the kernels would lose."""
    if x.is_contiguous() or (x.is_cpu and x.nbytes <= _SMALL_BYTES):
        return x.contiguous()
    if not (stored := x.permute(*reversed(range(x.dim())))).is_contiguous():
        return x
    for axis, length in enumerate(x.shape[:-1]):
        stored = to_channels_first(stored.reshape(math.prod(x.shape[:axis]), -1, length).mT)
    return stored.reshape(x.shape)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest, and saturating, as the kernels do."""
    if x.dtype is dtype or dtype.is_floating_point:
        return x.to(dtype)
    rows = x.reshape(-1, x.shape[-1] if x.dim() else 1)
    return separable_filter(rows, (1,), layout="NW", out_dtype=dtype).view(x.shape)


def extended(x: Tensor, axis: int, taps: int, centre: int, mode: str, cval: float) -> Tensor:
    """With the pixels that the windows at both ends of the axis read."""
    widths = centre, taps - 1 - centre
    if mode == "zeros":
        sides = [x.new_full((*x.shape[:axis], n, *x.shape[axis + 1 :]), cval) for n in widths]
        return torch.cat([sides[0], x, sides[1]], axis)
    numpy_mode: Any = _NUMPY_MODES[mode]
    pixels = np.pad(np.arange(x.shape[axis]), widths, numpy_mode)
    return x.index_select(axis, torch.from_numpy(pixels).to(x.device))
