"""Tiled copies between any two layouts, with padding, and their adjoint.

These transpose activations, pack weights, pad borders, and add up partial sums.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.kernels.gpu.borders import UNPADDED, Repeats, mode_argument, repeat_of, repeated_cell
from convolt.kernels.gpu.digits import Digit, digit, digits
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import View

# Per axis, the padding cells before the data, and their mode. Sizes tell how many come after.
Borders = Mapping[int, tuple[int, str]]

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE_BYTES = 8192
_SMALLEST_TILE = 512  # elements
_LOADS_IN_FLIGHT = 8  # terms that `fold_tiles` loads before it needs the first


class CopyAxis(NamedTuple):
    tile: Digit  # of the program's index
    size: Scalar
    source_size: Scalar
    before: Scalar
    mode: Const
    repeats: Repeats
    source_pitch: Scalar
    target_pitch: Scalar
    bias_pitch: Scalar


@triton.jit
def _tile_cells(
    axes: "tuple[CopyAxis, ...]", ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's target cells: one on each outer axis, and a tile on the last two."""
    cells = ()
    for i in tl.static_range(len(axes)):
        cell = digit(tl.program_id(0), axes[i].tile).to(axes[i].size.dtype)
        if i == len(axes) - 2:
            cell = (cell * ROWS + tl.arange(0, ROWS))[:, None]
        elif i == len(axes) - 1:
            cell = (cell * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        cells += (cell,)
    return cells


@triton.jit
def _target_offsets(axes: "tuple[CopyAxis, ...]", cells: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += cells[i] * axes[i].target_pitch
    last: tl.constexpr = len(axes) - 1
    return offsets, (cells[last - 1] < axes[last - 1].size) & (cells[last] < axes[last].size)


@triton.jit
def copy_tiles(
    source: tl.tensor,
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill one [ROWS, COLUMNS] tile of the target, which is the source with its padding.

    Fast because: the tile spans the source's contiguous axis and the target's, so both sides move
    whole vectors, and Triton turns the tile in swizzled shared memory.
    """
    cells = _tile_cells(axes, ROWS, COLUMNS)
    target_offsets, in_target = _target_offsets(axes, cells)
    offsets = 0
    in_source = in_target
    for i in tl.static_range(len(axes)):
        cell = cells[i]
        if axes[i].mode != UNPADDED:
            cell = repeated_cell(cell - axes[i].before, axes[i].source_size, axes[i].mode)
            in_source &= (cell >= 0) & (cell < axes[i].source_size)
        offsets += cell * axes[i].source_pitch
    tl.store(target + target_offsets, tl.load(source + offsets, in_source, 0), in_target)


@triton.jit
def fold_tiles(
    source: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    terms: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Sum, in a fixed order, the cells of a padded source that repeat each target cell."""
    cells = _tile_cells(axes, ROWS, COLUMNS)
    target_offsets, in_target = _target_offsets(axes, cells)
    total = tl.zeros((ROWS, COLUMNS), source.dtype.element_ty)
    for first in range(0, terms, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            term = first + unrolled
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
            total += tl.load(source + offsets, in_source, 0)
    if bias is not None:
        bias_offsets = 0
        for i in tl.static_range(len(axes)):
            bias_offsets += cells[i] * axes[i].bias_pitch
        total += tl.load(bias + bias_offsets, in_target)
    tl.store(target + target_offsets, total, in_target)


@dataclass(frozen=True)
class _Copy:
    """Views of one rank, and the border of each axis."""

    source: View
    target: View
    bias: View
    borders: tuple[tuple[int, str] | None, ...]

    def permute(self, order: list[int]) -> "_Copy":
        views = (view.permute(order) for view in (self.source, self.target, self.bias))
        return _Copy(*views, tuple(self.borders[axis] for axis in order))  # type: ignore[call-arg]


def copy(program: Program, source: View, target: View, borders: Borders | None = None) -> None:
    """Record `target = pad(source)`. An axis that is longer in the target ends in zeros."""
    size = source.dtype.itemsize
    if size not in _BITS:  # complex128 moves as two halves
        source, target = _halves(source), _halves(target)
    bits = _BITS[source.dtype.itemsize]
    work = _arrange(replace(source, dtype=bits), replace(target, dtype=bits), None, borders or {})
    tile = _tile_shape(work, program.device.processors)
    axes, programs = _axes(work, tile, folds=False)
    program.launch(
        copy_tiles,
        programs,
        Resources(),
        source=work.source,
        target=work.target,
        axes=axes,
        ROWS=tile[0],
        COLUMNS=tile[1],
    )


def fold(
    program: Program, source: View, target: View, borders: Borders, bias: View | None = None
) -> None:
    """Record the adjoint of `copy`, plus a bias of the target's shape, rounding once."""
    work = _arrange(source, target, bias, borders)
    tile = _tile_shape(work, program.device.processors)
    axes, programs = _axes(work, tile, folds=True)
    terms = math.prod(a.repeats.copies for a in axes if isinstance(a.repeats.copies, int))
    program.launch(
        fold_tiles,
        programs,
        Resources(),
        source=work.source,
        bias=bias and work.bias,
        target=work.target,
        axes=axes,
        terms=terms,
        ROWS=tile[0],
        COLUMNS=tile[1],
        UNROLL=_LOADS_IN_FLIGHT if math.prod(tile) <= 2 * _SMALLEST_TILE else 2,
    )


def sum_first_axis(program: Program, source: View, target: View) -> None:
    """Record `target = source.sum(0)`: circular padding of one cell repeats it all along."""
    fold(program, source, target.expand(0), {0: (0, "circular")})


def _halves(view: View) -> View:
    strides = tuple(2 * stride for stride in view.strides)
    return replace(view, dtype=torch.int64, shape=(*view.shape, 2), strides=(*strides, 1))


def _arrange(source: View, target: View, bias: View | None, borders: Borders) -> _Copy:
    """Merge the axes that can be, and put last the two that a tile should span."""
    bias = bias or replace(target, strides=(0,) * target.rank)
    by_axis = tuple(
        borders.get(axis, (0, "zeros") if source.shape[axis] != size else None)
        for axis, size in enumerate(target.shape)
    )
    kept = [axis for axis in range(target.rank) if target.shape[axis] > 1 or by_axis[axis]]
    kept.sort(key=lambda axis: (target.shape[axis] > 1, -abs(target.strides[axis])))
    work = _Copy(source, target, bias, by_axis).permute(kept)

    for axis in reversed(range(len(kept) - 1)):
        if not any(work.borders[axis : axis + 2]):
            views = [v.merge(axis, axis + 2) for v in (work.source, work.target, work.bias)]
            if views[0] and views[1] and views[2]:
                rest = work.borders[:axis] + work.borders[axis + 1 :]
                work = _Copy(views[0], views[1], views[2], rest)
    # Three axes at least, so that a batch of one shares its kernel with larger batches.
    while work.target.rank < 3:
        source, target, bias = (v.expand(0) for v in (work.source, work.target, work.bias))
        work = _Copy(source, target, bias, (None, *work.borders))

    written = work.target.rank - 1
    spanned = [axis for axis in range(written + 1) if work.target.shape[axis] > 1]
    read = min(spanned, key=lambda a: abs(work.source.strides[a]) or math.inf, default=written)
    if read == written:
        return work
    # The read axis goes last, where Triton puts neighbouring lanes if padding hides its stride.
    return work.permute([axis for axis in range(written + 1) if axis != read] + [read])


def _tile_shape(work: _Copy, processors: int) -> tuple[int, int]:
    """As square as the axes allow, and smaller where that would leave processors idle."""
    elements = _TILE_BYTES // work.target.dtype.itemsize
    while elements > _SMALLEST_TILE and work.target.numel < 4 * processors * elements:
        elements //= 4
    rows, columns = (triton.next_power_of_2(size) for size in work.target.shape[-2:])
    side = 1 << elements.bit_length() // 2
    transposes = abs(work.target.strides[-2]) < abs(work.target.strides[-1])
    if transposes and rows > side:
        columns = min(columns, side)
    else:
        columns = min(columns, elements // rows if transposes else elements)
    return elements // columns, columns


def _axes(work: _Copy, tile: tuple[int, int], *, folds: bool) -> tuple[tuple[CopyAxis, ...], int]:
    """The kernel's description of each axis, and the number of tiles."""
    source, target = work.source, work.target
    rank = target.rank
    steps = (1,) * (rank - 2) + tile
    counts = [triton.cdiv(size, step) for size, step in zip(target.shape, steps, strict=True)]
    # The shorter tile axis first: on one side, neighbouring programs then share whole rows.
    order = [*sorted((rank - 1, rank - 2), key=counts.__getitem__), *reversed(range(rank - 2))]

    read = rank - 1
    written = rank - 2 if target.strides[-2] == 1 else rank - 1
    source_pitches = pitches(source, read, source.run_alignment(read))
    target_pitches = pitches(target, written, target.run_alignment(written))
    bias_pitches = pitches(work.bias, None)
    wide = source.is_wide or target.is_wide

    axes = []
    for axis, tile_digit in enumerate(digits(counts, order)):
        size, source_size = target.shape[axis], source.shape[axis]
        vector = max(
            source.run_alignment(read) if axis == read else 1,
            target.run_alignment(written) if axis == written else 1,
        )
        before, mode = work.borders[axis] or (0, None)
        after = source_size - size - before
        axes.append(
            CopyAxis(
                tile_digit,
                Int(size, math.gcd(size, vector), wide),
                Int(source_size, math.gcd(source_size, vector), wide),
                before or Const(0),
                mode_argument(mode),
                Repeats.of(mode if folds and mode else "zeros", size, before, after),
                source_pitches[axis],
                target_pitches[axis],
                bias_pitches[axis] if any(work.bias.strides) else Const(0),
            )
        )
    return tuple(axes), math.prod(counts)
