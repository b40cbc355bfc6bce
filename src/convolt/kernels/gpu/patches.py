"""Copying an image's patches out, and summing windows back into an image."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.borders import UNPADDED, Repeats, repeat_of, repeated_cell
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.hardware import tile_offsets
from convolt.kernels.gpu.windows import (
    Tiling,
    WindowAxis,
    count_cells,
    divide_any,
    is_within,
    mean,
    own_tile,
    saturated,
    split_tap,
    total_type,
)
from convolt.runtime.arguments import Const, Scalar


class Meetings(NamedTuple):
    """The taps that meet one cell of an axis lie `period` apart, in windows `retreat` apart."""

    terms: Scalar  # the most that meet any cell
    period: Scalar
    retreat: Scalar
    inverse: Scalar  # of `retreat`, modulo `period`
    common: Const  # the factor that stride and dilation share
    repeats: Repeats


@triton.jit
def move_patches(
    image: tl.tensor,
    patches: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    channels: Divisor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAPS_IN_COLUMNS: tl.constexpr,  # between the first axis and the others
    CHANNELS_INSIDE: tl.constexpr,  # whether they change faster than taps, from row to row
    IMAGE_PLANAR: tl.constexpr,  # whether lanes lie along the columns on that side
    WINDOWS_PLANAR: tl.constexpr,
    BACK: tl.constexpr,  # a fold, in which each cell has exactly one window
) -> None:
    """Copy a tile of [channels and taps, positions], or of [channels, taps and positions].

    Fast because: an element's address is a row's offset plus a column's, and lanes lie along
    whichever of the two is closer in memory, on each side.
    """
    rows, positions, live = own_tile(tiling, axes, ROWS, COLUMNS)
    if TAPS_IN_COLUMNS:
        taps, first = split_tap(positions[0], axes)
        channel, positions = rows, (first,) + positions[1:]
    elif CHANNELS_INSIDE:
        rows, channel = divide_any(rows, channels)
        taps = split_tap(rows, axes)[0]
    else:
        taps, channel = split_tap(rows, axes)

    patch_taps, image_taps, patch_columns, image_columns, inside = 0, 0, 0, 0, live
    for i in tl.static_range(len(axes)):
        patch_taps += taps[i] * axes[i].pitches.tap
        patch_columns += positions[i] * axes[i].pitches.position
        start, reach = positions[i] * axes[i].stride - axes[i].before, taps[i] * axes[i].dilation
        if axes[i].mode == UNPADDED:
            image_taps += reach * axes[i].pitches.image
            image_columns += start * axes[i].pitches.image
        else:
            cell = repeated_cell(start + reach, axes[i].size, axes[i].mode)
            inside &= is_within(cell, axes[i].size)
            image_taps += cell * axes[i].pitches.image
    patch_rows, image_rows = channel * tiling.pitches.position, channel * tiling.pitches.image
    if TAPS_IN_COLUMNS:
        patch_columns, image_columns = patch_columns + patch_taps, image_columns + image_taps
    else:
        patch_rows, image_rows = patch_rows + patch_taps, image_rows + image_taps
    image += tile_offsets(image_rows, image_columns, IMAGE_PLANAR)
    patches += tile_offsets(patch_rows, patch_columns, WINDOWS_PLANAR)
    if BACK:
        tl.store(image, tl.load(patches, inside), inside)
    else:
        tl.store(patches, tl.load(image, inside, 0), live)


@triton.jit
def gather_windows(
    image: tl.tensor,
    windows: tl.tensor,
    winners: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    meetings: "tuple[Meetings, ...]",
    copies: tl.tensor,  # of the image, that its padding overlaps
    terms: tl.tensor,
    divisor: tl.tensor,  # None unless the windows are averages
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    IMAGE_PLANAR: tl.constexpr,
    WINDOWS_PLANAR: tl.constexpr,
    MEAN: tl.constexpr,  # whether a cell is divided by the number of its terms
) -> None:
    """Sum, for a tile of [channels, cells], what the windows over each cell hold for it.

    Fast because: only the taps that can meet a cell are visited, and from one to the next all
    addresses move alike. Each cell has one writer, so there are no atomics.
    """
    channel, cells, live = own_tile(tiling, axes, ROWS, COLUMNS)
    total = tl.zeros(live.shape, total_type(windows.dtype.element_ty))
    count = tl.zeros(cells[0].shape, tl.int32)
    for copy in range(copies):
        taps, positions, is_met = _first_meeting(cells, copy, axes, meetings)
        offsets, winner_offsets = 0, 0
        for i in tl.static_range(len(axes)):
            offsets += taps[i] * axes[i].pitches.tap + positions[i] * axes[i].pitches.position
            winner_offsets += positions[i] * axes[i].pitches.winner
        offsets = tile_offsets(channel * tiling.pitches.position, offsets, WINDOWS_PLANAR)
        winner_offsets += channel * tiling.pitches.winner

        for term in tl.range(terms, loop_unroll_factor=UNROLL):
            rest = tl.cast(term, tl.int32)
            own, exists, shift, winner_shift, number, place = (), is_met, 0, 0, 0, 1
            for i in tl.static_range(len(axes) - 1, -1, -1):
                step = rest % meetings[i].terms
                rest //= meetings[i].terms
                ahead, back = step * meetings[i].period, step * meetings[i].retreat
                own = (positions[i] - back,) + own
                exists &= (taps[i] + ahead < axes[i].taps) & is_within(own[0], axes[i].positions)
                shift += ahead * axes[i].pitches.tap - back * axes[i].pitches.position
                winner_shift -= back * axes[i].pitches.winner
                number += (taps[i] + ahead) * place
                place *= axes[i].taps
            value = tl.load(windows + (offsets + shift), live & exists, 0).to(total.dtype)
            if winners is not None:
                shifted = tile_offsets(winner_offsets, winner_shift, WINDOWS_PLANAR)
                value = tl.where(tl.load(winners + shifted, live & exists) == number, value, 0)
            if divisor is not None:
                value *= 1.0 / tl.where(exists, count_cells(own, axes, divisor), 1).to(total.dtype)
            total += value
            count += exists.to(tl.int32)

    if MEAN:
        total = mean(total, tl.maximum(count, 1))
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += cells[i] * axes[i].pitches.image
    image += tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_PLANAR)
    tl.store(image, saturated(total, image.dtype.element_ty), live)


@triton.jit
def _first_meeting(
    cells: tl.tuple,
    copy: tl.tensor,
    axes: "tuple[WindowAxis, ...]",
    meetings: "tuple[Meetings, ...]",
) -> tuple[tl.tuple, tl.tuple, tl.tensor]:
    """The lowest tap that meets a copy of the cells, its window, and whether there may be one."""
    taps, positions, is_met = (), (), cells[0] >= 0
    copy = tl.cast(copy, tl.int32)
    for i in tl.static_range(len(axes)):
        own_copy = meetings[i].repeats.first + copy % meetings[i].repeats.copies
        copy //= meetings[i].repeats.copies
        cell, is_held = repeat_of(cells[i], axes[i].size, own_copy, axes[i].mode)
        cell += axes[i].before
        is_met &= is_held & (cell >= 0) & (cell % meetings[i].common == 0)
        tap = cell // meetings[i].common % meetings[i].period * meetings[i].inverse
        tap %= meetings[i].period
        taps += (tap,)
        positions += ((cell - tap * axes[i].dilation) // axes[i].stride,)
    return taps, positions, is_met
