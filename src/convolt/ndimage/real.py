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

_LONG_BOX = 48  # taps, from which running sums repay a pass of their own
_LONGEST_SIDE = 256  # of a box whose two axes share a pass
_SHORT_LINE = 16  # taps, up to which a stencil beats the ring of rows
_MOST_GPU_TAPS = 343  # of a stencil, which sums them in float32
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
        for padded, step in read(passes.form_of(x, dtype), cval != 0, is_plain):
            if padded is None:
                x = step(x)
            else:
                axis, taps, size = padded.axis, len(padded.window), x.shape[padded.axis]
                wide = x.to(acc_dtype(x.dtype, dtype))
                x = step(extended(wide, axis, taps, padded.centre, padded.mode, cval))
                x = x.narrow(axis, taps // 2, size)
        return x

    def _read_steps(
        self, fields: tuple[Any, ...], has_cval: bool, is_plain: bool
    ) -> list[tuple[Line | None, Step]]:
        """Each pass, after the line whose padding must be written out for it, if any."""
        form = Form(*fields)

        def is_padded(line: Line) -> bool:
            is_shifted = line.centre != len(line.window) // 2
            return (has_cval and line.mode == "zeros") or (is_shifted and not is_plain)

        def share_a_pass(lines: Product) -> bool:
            if is_plain and any(map(_is_long_box, lines)):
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
        step = _step(
            [first._replace(axis=1)], form._replace(rank=3, has_channels=has_channels), is_plain
        )

        def on_three_axes(x: Tensor) -> Tensor:
            rows = x.reshape(math.prod(x.shape[: first.axis]), x.shape[first.axis], -1)
            return step(rows).reshape(x.shape)

        return on_three_axes
    if not is_plain:
        return passes.differentiable(lines, form)
    is_short = len(lines) == 1 and len(first.window) <= _SHORT_LINE
    return passes.bind([lines], Shortcut(len(first.window) * is_short, _is_box(lines, form)), form)


class Together:
    """Products for the kernels to add up, or to take the magnitude of, as they read the input."""

    def __init__(
        self,
        products: Callable[[Form], Sequence[Product]],
        *,
        is_stencil: bool = False,
        is_magnitude: bool = False,
    ) -> None:
        self._products, self._is_stencil, self._is_magnitude = products, is_stencil, is_magnitude
        self._step = functools.cache(self._read_step)

    def step(self, x: Tensor, cval: float, dtype: torch.dtype) -> Step | None:
        """None if the products must be taken one by one."""
        return self._step(passes.form_of(x, dtype), cval != 0) if passes.is_plain(x) else None

    def or_else(self, otherwise: Linear) -> Linear:
        def term(x: Tensor, weights: Any, cval: float, dtype: torch.dtype) -> Tensor:
            step = self.step(x, cval, dtype)
            return step(x) if step else otherwise(x, weights, cval, dtype)

        return term

    def _read_step(self, fields: tuple[Any, ...], has_cval: bool) -> Step | None:
        products, taps = self._products(form := Form(*fields)), 0
        paddings = {(line.axis, line.mode) for each in products for line in each}
        modes = dict(paddings)
        fits = max(form.rank - MOST_AXES, 1) <= len(modes) == len(paddings) <= MOST_AXES
        if self._is_stencil:
            taps = sum(math.prod(len(line.window) for line in each) for each in products)
            fits &= has_numba() if form.is_cpu else taps <= _MOST_GPU_TAPS
        if not fits or (has_cval and "zeros" in modes.values()):
            return None
        return passes.bind(products, Shortcut(taps), form, self._is_magnitude)


def sum_of(products: Sequence[Product], *, is_stencil: bool = False) -> Linear:
    together = Together(lambda _: products, is_stencil=is_stencil)
    return together.or_else(_summed([*map(Separable, products)]))


def _summed(terms: Sequence[Linear]) -> Linear:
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
    if not x.is_cpu:  # a CPU's kernel swaps only neighbouring axes
        return to_channels_first(x)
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
