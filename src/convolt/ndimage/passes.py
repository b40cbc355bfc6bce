"""One pass of the filter kernels, along lines: with derivatives, or bound ahead without them."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.options import current_options
from convolt.filters.api import result_dtype, separable_filter
from convolt.filters.problem import AXES, CHANNEL, FRAME, SAMPLE, Shortcut, Terms, acc_dtype
from convolt.filters.select import FilterTask, execute

MOST_AXES = 3  # that one pass filters, and that it leaves
_MOST_CHANNELS = 16

Step = Callable[[Tensor], Tensor]


class Line(NamedTuple):
    """A correlation along one axis."""

    axis: int
    window: Any  # a tuple of numbers, or a tensor
    mode: str
    centre: int

    @classmethod
    def centred(cls, axis: int, window: Any, mode: str) -> "Line":
        return cls(axis, window, mode, len(window) // 2)


# A separable filter: lines along different axes.
Product = Sequence[Line]


class Form(NamedTuple):
    """What a pass depends on, besides its lines."""

    rank: int
    source: torch.dtype
    target: torch.dtype
    is_cpu: bool
    has_channels: bool  # whether the last axis is too short to be a row of a CPU's tile

    def width_axis(self, lines: Product) -> int:
        """That of a tile's rows, which take in the channels unless those are filtered."""
        last = self.rank - 1
        return last - (self.has_channels and all(line.axis != last for line in lines))


def form_of(x: Tensor, target: torch.dtype) -> tuple[Any, ...]:
    """The fields of a `Form`, which takes longer to make."""
    return x.dim(), x.dtype, target, x.is_cpu, x.size(-1) <= _MOST_CHANNELS


def is_plain(x: Tensor) -> bool:
    return runs_directly(x) and not records_derivatives(x)


def differentiable(product: Product, form: Form) -> Step:
    """For lines whose centre is the middle."""
    axes, windows, modes, _ = zip(*sorted(_widened(product, form), key=itemgetter(0)), strict=True)
    layout = "".join("NFCDHW"[place] for place in _places(axes, form.rank))
    return functools.partial(
        separable_filter, windows=windows, layout=layout, padding_mode=modes, out_dtype=form.target
    )


def bind(
    products: Sequence[Product], shortcut: Shortcut, form: Form, is_magnitude: bool = False
) -> Step:
    """Their sum or magnitude, for plain tensors and windows of numbers. Each axis has one mode.

    `separable_filter`'s checks would take longer than a small image does.
    """
    rank, source, dtype = form.rank, form.source, result_dtype(form.source, form.target)
    by_axis = {line.axis: line for each in products for line in each}
    modes = dict(sorted((line.axis, line.mode) for line in _widened([*by_axis.values()], form)))
    axes = [*modes]
    lines = [
        ((term, 0, axes.index(line.axis)), line)
        for term, each in enumerate(products)
        for line in each
    ]

    lengths = np.ones((len(products), 1, len(axes)), np.int32)
    centres = np.zeros_like(lengths)
    for place, line in lines:
        lengths[place], centres[place] = len(line.window), line.centre
    before, after = centres.max((0, 1), initial=0), (lengths - centres).max((0, 1), initial=1)
    longest = tuple((before + after).tolist())
    taps = np.ones((*lengths.shape, lengths.max()), f"f{acc_dtype(source, dtype).itemsize}")
    for place, line in lines:
        taps[place][: len(line.window)] = line.window
    terms = Terms.of_arrays(taps, lengths, longest, shortcut._replace(is_constant=True), centres)
    task = FilterTask(_places(axes, rank), (*modes.values(),), dtype, False, (0,) * len(axes))
    task = task._replace(is_magnitude=is_magnitude)
    return lambda x: execute(task, terms, current_options(), (x,))[0]


def _widened(product: Product, form: Form) -> Product:
    """A CPU's tiles have two axes, so a single line takes half the time beside an identity."""
    if not form.is_cpu or len(product) != 1 or (width := form.width_axis(product)) == 0:
        return product
    return [*product, Line.centred(width - (product[0].axis == width), (1,), "zeros")]


def _places(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    filtered, others = iter(range(AXES - len(axes), AXES)), iter((SAMPLE, FRAME, CHANNEL))
    *outer, last = (next(filtered if axis in axes else others) for axis in range(rank))
    return *outer, last if rank - 1 in axes else CHANNEL
