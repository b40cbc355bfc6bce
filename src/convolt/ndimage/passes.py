"""One pass of the filter kernels, along lines: with derivatives, or bound ahead without them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.options import current_options
from convolt.filters.api import separable_filter
from convolt.filters.problem import AXES, CHANNEL, FRAME, SAMPLE, Shortcut, Terms, acc_dtype
from convolt.filters.select import FilterTask, execute

MOST_AXES = 3  # that one pass filters, and that it leaves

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


def is_plain(x: Tensor) -> bool:
    return runs_directly(x) and not records_derivatives(x)


def differentiable(product: Product, rank: int, dtype: torch.dtype) -> Step:
    """For lines whose centre is the middle."""
    axes, windows, modes, _ = zip(
        *sorted(_widened(product, rank), key=lambda line: line.axis), strict=True
    )
    layout = "".join("NFCDHW"[place] for place in _places(axes, rank))
    return lambda x: separable_filter(
        x, windows, layout=layout, padding_mode=modes, out_dtype=dtype
    )


def bind(
    products: Sequence[Product],
    shortcut: Shortcut,
    rank: int,
    source: torch.dtype,
    dtype: torch.dtype,
) -> Step:
    """Their sum, for plain tensors and windows of numbers. They agree on each axis's mode.

    `separable_filter`'s checks would take longer than a small image does.
    """
    by_axis = {line.axis: line for each in products for line in each}
    modes = dict(sorted((line.axis, line.mode) for line in _widened([*by_axis.values()], rank)))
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
    longest = tuple((centres.max((0, 1)) + (lengths - centres).max((0, 1))).tolist())
    taps = np.ones((*lengths.shape, max(longest)), f"f{acc_dtype(source, dtype).itemsize}")
    for place, line in lines:
        taps[place][: len(line.window)] = line.window
    terms = Terms.of_arrays(taps, lengths, longest, shortcut, centres)
    task = FilterTask(_places(axes, rank), (*modes.values(),), dtype, False, (0,) * len(axes))
    return lambda x: execute(task, terms, current_options(), (x,))[0]


def _widened(product: Product, rank: int) -> Product:
    """Tiles have two axes, so a single line takes half the time beside an identity."""
    if len(product) != 1 or rank == 1:
        return product
    return [*product, Line.centred(rank - 1 - (product[0].axis == rank - 1), (1,), "zeros")]


def _places(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    filtered, others = iter(range(AXES - len(axes), AXES)), iter((SAMPLE, FRAME, CHANNEL))
    *outer, last = (next(filtered if axis in axes else others) for axis in range(rank))
    return *outer, last if rank - 1 in axes else CHANNEL
