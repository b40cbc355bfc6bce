"""Cutting a pass into launches: which kernel each takes, and in which roles it sees the axes."""

import functools
import itertools
import math
from typing import Literal, NamedTuple

import torch

from convolt.filters.gpu import separable
from convolt.filters.problem import AXES, SAMPLE, FilterProblem
from convolt.runtime.compiler import Resources

# Small CTAs wait less at their barriers. But a window's halo takes lanes for every interleaved
# channel, which calls for large ones unless bands need the shared memory.
_SMALL = Resources(warps=8, blocks_per_sm=4)
_LARGE = Resources(warps=16, blocks_per_sm=2)
_OF_TERMS = Resources(warps=8, blocks_per_sm=3)  # whose total takes registers
_OF_STENCIL = Resources(warps=4, blocks_per_sm=8)

WARP = 32  # lanes, and banks of shared memory
_SHORT_LINE = 8  # taps that a stencil slides down a strip at once
_TINY = 3  # taps on each axis, whose products cost less than shared memory or a second launch
_LONG_BOX = 32
_BOX_TILE = 1024  # elements, and the most rows
_SECTOR_LANES = 8
_BOX_ELEMENTS = 32, 16  # of a thread, along memory and across it. One warp scans with no barrier.
_BOX_WARP_ELEMENTS = 256  # those times the warps on an SM


class Sweep(NamedTuple):
    """One launch: a batch's axes in the kernel's roles, and which of those it filters."""

    roles: tuple[int, ...]
    down: bool
    across: bool
    deep: bool
    resources: Resources
    way: Literal["tiles", "stencil", "box"] = "tiles"
    combine: int = separable.ONE.value
    is_first: bool = True
    block: int = 0  # rows of a box's tile
    is_strided: bool = False  # whether a box's axis is not the innermost

    @property
    def filtered(self) -> list[int]:
        return list(itertools.compress(self.roles, (self.down, self.across, False, self.deep)))

    @property
    def lanes(self) -> int:
        threads = self.resources.warps * WARP
        return threads * _BOX_ELEMENTS[self.is_strided] // self.block if self.block else threads


class _Axes(NamedTuple):
    """All that the roles depend on, so that batches of many sizes share an answer."""

    order: tuple[int, ...]  # the innermost first
    sizes: tuple[int, ...]  # up to a warp's
    shares_taps: bool


def allows_bands(source: torch.dtype, target: torch.dtype, axes: int) -> bool:
    return source == target == torch.uint8 and axes == 2


def sweeps_of(problem: FilterProblem) -> tuple[Sweep, ...]:
    sources, longest, first = problem.sources, problem.longest, AXES - len(problem.longest)
    strides, sizes = sources.strides[0].tolist(), sources.largest
    order = sorted(range(AXES), key=lambda axis: (sizes[axis] == 1, strides[axis], -axis))
    axes = _Axes(tuple(order), tuple([min(size, WARP) for size in sizes]), problem.shares_taps)
    if problem.shortcut.is_box:
        return tuple([_of_box(axes, *each) for each in enumerate(longest, first) if each[1] > 1])
    across, downs = _directions(axes, (True,) * len(longest))
    if _is_stencil(problem, across is None):
        return (_sweep(axes, _OF_STENCIL, downs[0], across, *downs[1:])._replace(way="stencil"),)

    bands = allows_bands(sources.dtype, problem.targets.dtype, len(longest))
    resources = _OF_TERMS if problem.terms > 1 else _SMALL if bands or order[0] >= first else _LARGE
    most = resources.warps * WARP * 3 // 4  # with more taps, a tile is nearly all halo
    sweeps = _of_tiles(axes, tuple([taps <= most for taps in longest]), resources)
    if problem.terms == 1:
        return sweeps
    last = separable.MAGNITUDE if problem.is_magnitude else separable.SUM
    ends = [separable.EACH.value] * (len(sweeps) - 1) + [last.value]
    return tuple(
        [s._replace(combine=e, resources=resources) for s, e in zip(sweeps, ends, strict=True)]
    )


def _is_stencil(problem: FilterProblem, is_down_only: bool) -> bool:
    if taps := problem.shortcut.stencil_taps:
        return problem.terms > 1 or (is_down_only and taps <= _SHORT_LINE)
    if not problem.shortcut.is_constant:  # a blur's random sigma must not cause a compile
        return False
    is_tiny = len(problem.longest) > 1 and max(problem.longest) <= _TINY
    has_bytes = len(problem.longest) == 2 and problem.sources.dtype.itemsize == 1  # bands win
    return is_tiny and not (has_bytes or problem.is_magnitude)


@functools.lru_cache(maxsize=256)
def _of_tiles(axes: _Axes, fits: tuple[bool, ...], resources: Resources) -> tuple[Sweep, ...]:
    across, (down, *later) = _directions(axes, fits)
    first = _sweep(axes, _SMALL if across is None else resources, down, across)
    return first, *[_sweep(axes, _SMALL, each)._replace(is_first=False) for each in later]


def _of_box(axes: _Axes, axis: int, taps: int) -> Sweep:
    if taps < _LONG_BOX:
        return _sweep(axes, _SMALL, axis)
    block, is_strided = min(1 << taps.bit_length() - 1, _BOX_TILE), axis != axes.order[0]
    elements = _BOX_ELEMENTS[is_strided]
    warps = max(_BOX_TILE, block * _SECTOR_LANES * is_strided) // (elements * WARP)
    resources = Resources(warps, blocks_per_sm=_BOX_WARP_ELEMENTS // (elements * warps))
    return _sweep(axes, resources, axis)._replace(way="box", block=block, is_strided=is_strided)


@functools.lru_cache(maxsize=256)
def _directions(axes: _Axes, fits: tuple[bool, ...]) -> tuple[int | None, list[int | None]]:
    """The innermost window that fits a tile goes across, and the others down."""
    first, order = AXES - len(fits), axes.order
    filtered = [axis for axis in order if axis >= first]
    across = next((axis for axis in filtered if fits[axis - first]), None)
    if len(fits) == 1 and math.prod(axes.sizes[a] for a in order[: order.index(first)]) >= WARP:
        across = None  # the axes inside it can fill the lanes
    return across, [axis for axis in filtered if axis != across] or [None]


def _sweep(
    axes: _Axes,
    resources: Resources,
    down: int | None,
    across: int | None = None,
    deep: int | None = None,
) -> Sweep:
    outer = [] if axes.shares_taps else [SAMPLE]
    free = [axis for axis in axes.order if axis not in (down, across, deep, *outer)]
    rows = max(reversed(free), key=axes.sizes.__getitem__) if down is None else down
    free = [axis for axis in free if axis != rows]
    pixels = max(free, key=axes.sizes.__getitem__) if across is None else across
    channels, *others = (axis for axis in free if axis != pixels)
    roles = rows, pixels, channels, *([] if deep is None else [deep]), *others, *outer
    return Sweep(roles, down is not None, across is not None, deep is not None, resources)
