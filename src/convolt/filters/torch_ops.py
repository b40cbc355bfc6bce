"""Separable filters from plain torch operations, on any device.

A block of the target is summed one axis and one tap at a time. No convolution or matrix product is
called, so there is no TF32, and no zero that could carry a NaN out of its footprint.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from convolt.core.reference import fold_inside
from convolt.filters.problem import AXES, FRAME, SAMPLE, Filtering, FilterProblem
from convolt.filters.reference import rounded

# On a CPU a block should stay in cache between taps; elsewhere it should outlast a launch.
_CPU_BLOCK_CELLS, _DEVICE_BLOCK_CELLS = 2**18, 2**24
# An axis's input, its sums, and up to twice their cells both before and after a cast.
_LIVE_BLOCKS = 6
# A longer window is summed in halves: over 300 equal taps, a float32 sum drifts by a 16-bit level.
_TAPS_AT_ONCE = 96


class TorchRoute:
    name = "torch"

    def why_not(self, problem: FilterProblem) -> str | None:
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        cells = 0
        for index in range(len(filtering.targets.tensors)):
            cells = max(cells, math.prod(_block_shape(filtering, index)))
        halvings = ((max(filtering.windows.longest) - 1) // _TAPS_AT_ONCE).bit_length()
        return (_LIVE_BLOCKS + halvings) * cells * filtering.sum_dtype.itemsize

    def builds(self, filtering: Filtering) -> tuple[Any, ...]:
        return ()

    def run(self, filtering: Filtering) -> None:
        sources, targets, windows, modes = filtering
        outer = AXES - len(modes)
        for index in range(len(targets.tensors)):
            source, target = sources.view(index), targets.view(index)
            for block in _blocks(target, _block_shape(filtering, index)):
                row = index + block[SAMPLE].start if len(windows.taps) > 1 else 0
                cells = source[block[:outer]]
                for axis, mode in enumerate(modes):
                    window = windows.taps[row, axis, : windows.longest[axis]]
                    span, place = windows.spans[row, axis], outer + axis
                    cells = _filter(cells, place, block[place], window, span, mode, filtering)
                target[block] = rounded(cells, target.dtype)


def _block_shape(filtering: Filtering, index: int) -> list[int]:
    """Only samples, frames and the outermost filtered axis are cut, so nothing is summed twice."""
    outer = AXES - len(filtering.modes)
    shape: list[int] = filtering.targets.shapes[index].tolist()
    inner = zip(shape[outer + 1 :], filtering.sources.shapes[index, outer + 1 :], strict=True)
    shape[outer + 1 :] = [int(max(sizes)) for sizes in inner]
    if len(filtering.windows.taps) > 1:
        shape[SAMPLE] = min(shape[SAMPLE], 1)
    budget = _CPU_BLOCK_CELLS if filtering.targets.tensors[0].is_cpu else _DEVICE_BLOCK_CELLS
    for place in (SAMPLE, FRAME, outer):
        if (cells := math.prod(shape)) > budget:
            shape[place] = max(shape[place] * budget // cells, 1)
    return shape


def _blocks(target: Tensor, shape: list[int]) -> Iterator[tuple[slice, ...]]:
    if target.numel():
        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(target.shape, shape, strict=True)
        ]
        yield from itertools.product(*cuts)


def _filter(
    cells: Tensor,
    axis: int,
    results: slice,
    taps: Tensor,
    span: Tensor,
    mode: str,
    filtering: Filtering,
) -> Tensor:
    """Those `results` of filtering one axis. A window on a device is used without being read."""
    count, dtype = results.stop - results.start, filtering.sum_dtype
    length, before = span.tolist() if span.is_cpu else span
    weights: Any = taps[:length].tolist() if span.is_cpu else taps.to(dtype)
    positions = torch.arange(results.start, results.stop + len(weights) - 1, device=cells.device)
    positions -= before

    def sum_taps(first: int, end: int) -> Tensor:
        sums: Tensor | None = None
        for tap in range(first, end):
            if (shift := (tap - first) % count) == 0:  # in steps, or the taps could dwarf the block
                reached = positions[tap : min(tap + count, end) + count - 1]
                reach = _gather(cells, axis, reached, mode).to(dtype)
            shifted, weight = reach.narrow(axis, shift, count), weights[tap]
            if not span.is_cpu:
                product = torch.where(tap < length, shifted * weight, 0)
                sums = product if sums is None else sums.add_(product)
            else:
                sums = shifted * weight if sums is None else sums.add_(shifted, alpha=weight)
        assert sums is not None
        return sums

    return _in_halves(sum_taps, 0, len(weights))


def _in_halves(sum_taps: Callable[[int, int], Tensor], first: int, end: int) -> Tensor:
    if end - first <= _TAPS_AT_ONCE:
        return sum_taps(first, end)
    middle = (first + end) // 2
    return _in_halves(sum_taps, first, middle).add_(_in_halves(sum_taps, middle, end))


def _gather(cells: Tensor, axis: int, positions: Tensor, mode: str) -> Tensor:
    size, dtype = cells.shape[axis], cells.dtype
    if dtype is torch.uint16:  # torch cannot index it on every device
        cells = cells.view(torch.int16)
    inside = fold_inside(positions, size, mode).clamp(0, size - 1)
    index: list[slice | Tensor] = [slice(None)] * AXES
    index[axis] = inside
    gathered = cells[tuple(index)]
    if mode == "zeros":
        gathered.masked_fill_((inside != positions).view(-1, *[1] * (AXES - 1 - axis)), 0)
    return gathered.view(dtype)
