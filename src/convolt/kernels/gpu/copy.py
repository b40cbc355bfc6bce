"""Tiled copies between any two layouts, with padding, and their adjoint."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.borders import UNPADDED, Repeats, repeat_of, repeated_cell
from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.epilogue import Finish, finished
from convolt.kernels.gpu.hardware import admit_next, await_previous, tile_offsets
from convolt.runtime.arguments import Const, Scalar


class CopyAxis(NamedTuple):
    tile: Digit  # of the program's index
    size: Scalar
    source_size: Scalar
    before: Scalar
    mode: Const
    repeats: Repeats
    source_pitch: Scalar
    target_pitch: Scalar
    channel_pitch: Scalar  # of the channel's number, for the epilogue
    residual_pitch: Scalar


@triton.jit
def tile_cells(
    tile: tl.tensor, axes: "tuple[CopyAxis, ...]", ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's target cells: one on each outer axis, and a tile on the last two."""
    cells = ()
    for i in tl.static_range(len(axes)):
        cell = digit(tile, axes[i].tile).to(axes[i].size.dtype)
        if i == len(axes) - 2:
            cell = (cell * ROWS + tl.arange(0, ROWS))[:, None]
        elif i == len(axes) - 1:
            cell = cell * COLUMNS + tl.arange(0, COLUMNS)
        cells += (cell,)
    return cells


@triton.jit
def target_offsets(axes: "tuple[CopyAxis, ...]", cells: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += cells[i] * axes[i].target_pitch
    last: tl.constexpr = len(axes) - 1
    return offsets, (cells[last - 1] < axes[last - 1].size) & (cells[last] < axes[last].size)


@triton.jit
def _finished_cells(
    values: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    finish: Finish,
    axes: "tuple[CopyAxis, ...]",
    cells: tl.tuple,
    inside: tl.tensor,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    channel = 0
    offsets = 0
    for i in tl.static_range(len(axes)):
        channel += cells[i] * axes[i].channel_pitch
        offsets += cells[i] * axes[i].residual_pitch
    added = None if residual is None else tl.load(residual + offsets, inside)
    if finish.has_channels:
        values = finished(values, bias, scale, added, finish, channel, inside, ELEMENT)
    else:
        values = finished(values, bias, scale, added, finish, 0, None, ELEMENT)
    return values


@triton.jit
def copy_tiles(
    source: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    finish: Finish,  # None: bits move as they are
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    is_independent: tl.tensor,  # of what the kernel before writes
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCATTERED: tl.constexpr,  # whether a stride or a border keeps the columns from being contiguous
    CHAINED: tl.constexpr,
) -> None:
    """Fill one [ROWS, COLUMNS] tile of the target, which is the source with its padding.

    Fast because: the tile spans the source's contiguous axis and the target's, so both sides move
    whole vectors, and Triton turns the tile in swizzled shared memory.
    """
    if is_independent == 0:
        await_previous(CHAINED)
    admit_next(CHAINED)
    cells = tile_cells(tl.program_id(0), axes, ROWS, COLUMNS)
    places, in_target = target_offsets(axes, cells)
    offsets = 0
    in_source = in_target
    for i in tl.static_range(len(axes)):
        cell = cells[i]
        if axes[i].mode != UNPADDED:
            cell = repeated_cell(cell - axes[i].before, axes[i].source_size, axes[i].mode)
            in_source &= (cell >= 0) & (cell < axes[i].source_size)
        offsets = tile_offsets(
            offsets, cell * axes[i].source_pitch, SCATTERED and i == len(axes) - 1
        )
    values = tl.load(source + offsets, in_source, 0)
    if finish is not None:
        element: tl.constexpr = target.dtype.element_ty
        values = _finished_cells(
            values, bias, scale, residual, finish, axes, cells, in_target, element
        )
    tl.store(target + places, values, in_target)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous(CHAINED)  # so that whoever waits for this kernel has waited for both


@triton.jit
def fold_tiles(
    source: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    finish: Finish,
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    terms: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,  # that are loaded at once
    CHAINED: tl.constexpr,
) -> None:
    """Sum, in a fixed order, the cells of a padded source that repeat each target cell."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    cells = tile_cells(tl.program_id(0), axes, ROWS, COLUMNS)
    places, in_target = target_offsets(axes, cells)
    sums = tl.zeros((TERMS, ROWS, COLUMNS), source.dtype.element_ty)
    for first in tl.range(0, terms, TERMS, loop_unroll_factor=2):
        term = (first + tl.arange(0, TERMS))[:, None, None]
        offsets = 0
        in_source = in_target & (term < terms)
        for i in tl.static_range(len(axes)):
            cell = cells[i]
            if axes[i].mode != UNPADDED:
                copy = axes[i].repeats.first + term % axes[i].repeats.copies
                term //= axes[i].repeats.copies
                cell, held = repeat_of(cell, axes[i].size, copy, axes[i].mode)
                cell += axes[i].before
                in_source &= held & (cell >= 0) & (cell < axes[i].source_size)
            offsets += cell * axes[i].source_pitch
        sums += tl.load(source + offsets, in_source, 0)
    total = tl.sum(sums, 0)
    element: tl.constexpr = target.dtype.element_ty
    total = _finished_cells(total, bias, scale, residual, finish, axes, cells, in_target, element)
    tl.store(target + places, total, in_target)
