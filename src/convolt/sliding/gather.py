"""The adjoint of any window on the GPU: each pixel gathers from the windows that hold it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import ceil_div
from convolt.device.gpu.indexing import Repeats, repeat_of, tile_offsets
from convolt.runtime.arguments import Const, Scalar
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder
from convolt.sliding.gpu import (
    LANES,
    Tile,
    Tiling,
    WindowAxis,
    Windowed,
    count_pixels,
    is_channels_first,
    is_within,
    mean,
    own_tile,
    saturated,
    tile_by_channels,
    total_type,
    unroll_factor,
)


class Meetings(NamedTuple):
    """The taps that meet one cell of an axis lie `period` apart, in windows `retreat` apart."""

    terms: Scalar  # the most that meet any cell
    period: Scalar
    retreat: Scalar
    inverse: Scalar  # of `retreat`, modulo `period`
    common: Const  # the factor that stride and dilation share
    repeats: Repeats


@triton.jit
def gather_windows(
    image: tl.tensor,
    windows: tl.tensor,
    argmax: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    meetings: "tuple[Meetings, ...]",
    copies: tl.tensor,  # of the image, that its padding overlaps
    terms: tl.tensor,
    divisor: tl.tensor,  # None unless the windows are averages
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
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
        offsets = tile_offsets(channel * tiling.pitches.position, offsets, WINDOWS_CHANNELS_FIRST)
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
            if argmax is not None:
                shifted = tile_offsets(winner_offsets, winner_shift, WINDOWS_CHANNELS_FIRST)
                value = tl.where(tl.load(argmax + shifted, live & exists) == number, value, 0)
            if divisor is not None:
                value *= 1.0 / tl.where(exists, count_pixels(own, axes, divisor), 1).to(total.dtype)
            total += value
            count += exists.to(tl.int32)

    if MEAN:
        total = mean(total, tl.maximum(count, 1))
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += cells[i] * axes[i].pitches.image
    image += tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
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


def gather(recorder: Recorder, work: Windowed, *, mean: bool = False) -> None:
    meetings, copies, terms = [], 1, 1
    for slide in work.slides:
        common = math.gcd(slide.stride, slide.dilation)
        period, retreat = slide.stride // common, slide.dilation // common
        repeats = Repeats.of(slide.effective_mode, slide.size, slide.before, slide.after)
        numbers = ceil_div(slide.taps, period), period, retreat, pow(retreat, -1, period)
        count, period_, retreat_, inverse = map(work.known, numbers)
        meetings.append(Meetings(count, period_, retreat_, inverse, Const(common), repeats))
        copies *= repeats.copies if isinstance(repeats.copies, int) else 1
        terms *= numbers[0]
    tile, cells = gathering(work), [slide.size for slide in work.slides]
    programs, shared = work.arguments(work.image.shape[0], cells, tile[:2], work.vector)
    recorder.launch(
        gather_windows,
        programs,
        Resources(tile.warps),
        **shared,
        meetings=tuple(meetings),
        copies=copies if copies > 1 else Const(1),
        terms=work.known(terms),
        UNROLL=unroll_factor(work, terms),
        MEAN=mean,
    )


def gathering(work: Windowed) -> Tile:
    """[channels, cells]"""
    if work.divisor is not None:
        return tile_by_channels(work, 16)
    if is_channels_first(work.image) != is_channels_first(work.windows):
        return tile_by_channels(work, 8)
    is_stream = work.keeps_taps and all(slide.stride == 1 for slide in work.slides)
    if is_stream and is_channels_first(work.image):
        return Tile(1 if work.windows.dtype.itemsize >= 4 else 2, 2 * LANES, warps=8)
    return tile_by_channels(work, 4)
