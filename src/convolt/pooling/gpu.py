"""Max and average pooling on the GPU, and their gradients.

Rows share a column's arithmetic, so a kernel that has much of it wants many. With few, a program
needs fewer registers, and reads longer runs of memory.
"""

import itertools
import math
from dataclasses import replace

import triton
import triton.language as tl

from convolt.core.dtypes import BITS
from convolt.core.geometry import Slide, ceil_div, next_power_of_2
from convolt.core.views import LINE_BYTES, View
from convolt.device.gpu.indexing import UNPADDED, tile_offsets
from convolt.runtime.arguments import Table
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder
from convolt.sliding.gather import gather
from convolt.sliding.gpu import (
    LANES,
    MOST_UNROLLED_TAPS,
    WIDE_STRIDE,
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
    split_tap,
    tile_by_channels,
    total_type,
    unroll_factor,
    windows_overlap,
)
from convolt.sliding.problem import Direction, SlidingProblem

_FEW_TAPS = 9  # whose loads fit the registers for eight channels at once

SHARED_TAPS = Tile(32, 32)  # [taps, windows]

_MOST_BLOCK_CELLS = 16
_MOST_BLOCK_WINDOWS = 9
_APART_UNROLL = 16


@triton.constexpr_function
def _lowest(element: tl.dtype) -> float:
    return float("-inf") if element.is_floating() else element.get_int_min_value()


@triton.constexpr_function
def _unsigned(bits: int) -> tl.dtype:
    return tl.core.get_int_dtype(bits, signed=False)


@triton.jit
def pool_windows(
    image: tl.tensor,
    windows: tl.tensor,
    argmax: tl.tensor,
    indices: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    taps: tl.tensor,
    divisor: tl.tensor,  # None unless the windows are averages
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    SEARCH: tl.constexpr,  # for the maximum; otherwise any `argmax` are read
    SHARED: tl.constexpr,  # whether the rows share out a window's taps, and channels are an axis
) -> None:
    """Reduce a tile of [channels, windows].

    Fast because: a small window is unrolled, so that all its loads are under way at once.
    """
    row, positions, live = own_tile(tiling, axes, ROWS, COLUMNS)
    channel = row * 0 if SHARED else row
    starts, offsets, window_offsets, winner_offsets = (), 0, 0, 0
    for i in tl.static_range(len(axes)):
        starts += (positions[i] * axes[i].stride - axes[i].before,)
        offsets += starts[i] * axes[i].pitches.image
        window_offsets += positions[i] * axes[i].pitches.position
        winner_offsets += positions[i] * axes[i].pitches.winner
    offsets = tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
    window_offsets = tile_offsets(
        channel * tiling.pitches.position, window_offsets, WINDOWS_CHANNELS_FIRST
    )
    winner_offsets = tile_offsets(
        channel * tiling.pitches.winner, winner_offsets, WINDOWS_CHANNELS_FIRST
    )

    element: tl.constexpr = image.dtype.element_ty
    padding: tl.constexpr = _lowest(element) if SEARCH else 0
    result = tl.full(
        live.shape, padding, element if SEARCH and element.is_int() else total_type(element)
    )
    if argmax is not None and not SEARCH:
        winner = tl.load(argmax + winner_offsets, live)
    else:
        winner = tl.broadcast_to(_first_tap_inside(starts, axes), live.shape)
    upcoming = split_tap(tl.zeros((), tl.int32), axes)[0]
    for first in tl.range(0, taps, ROWS if SHARED else 1, loop_unroll_factor=UNROLL):
        if SHARED:
            tap = first + row.to(tl.int32)
            own = split_tap(tap, axes)[0]
        else:
            tap, own, upcoming = tl.cast(first, tl.int32), upcoming, _next_tap(upcoming, axes)
        pointers, inside = image + offsets, live & (tap < taps)
        for i in tl.static_range(len(axes)):
            pointers += own[i] * axes[i].dilation * axes[i].pitches.image
            if axes[i].mode != UNPADDED:
                inside &= is_within(starts[i] + own[i] * axes[i].dilation, axes[i].size)
        value = tl.load(pointers, inside, padding).to(result.dtype)
        if divisor is not None:
            result += value
        elif not SEARCH:
            result = tl.where(winner == tap, value, result)
        elif argmax is None and indices is None and not SHARED:
            result = tl.maximum(result, value, tl.PropagateNan.ALL).to(result.dtype)
        else:
            is_better = (value > result) | (value != value)
            result, winner = tl.where(is_better, value, result), tl.where(is_better, tap, winner)

    if SHARED:
        live &= row == 0
        if SEARCH:
            result, winner = _best_of_rows(result, winner)
        else:
            result = tl.sum(result, 0, keep_dims=True)
    if divisor is not None:
        result = saturated(mean(result, count_pixels(positions, axes, divisor)), element)
    if argmax is not None and SEARCH:  # first, or the compiler keeps every comparison until here
        tl.store(argmax + winner_offsets, winner, live)
    tl.store(windows + window_offsets, result, live)
    if indices is not None:
        tl.store(indices + window_offsets, _flat_cell(winner, starts, axes, 1 + SHARED), live)


@triton.jit
def _next_tap(taps: tl.tuple, axes: "tuple[WindowAxis, ...]") -> tl.tuple:
    """Counting spares a large window, whose size is not compiled in, its divisions."""
    later, carry = (), 1
    for i in tl.static_range(len(axes) - 1, 0, -1):
        tap = taps[i] + carry
        carry = (tap == axes[i].taps).to(tl.int32)
        later = (tl.where(carry == 1, 0, tap),) + later
    return (taps[0],) + later


@triton.jit
def _best_of_rows(values: tl.tensor, taps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last NaN, or else the first of the greatest."""
    last_nan = tl.max(tl.where(values != values, taps, -1), 0, keep_dims=True)
    best = tl.max(values, 0, keep_dims=True).to(values.dtype)
    first = tl.min(tl.where(values == best, taps, 2**31 - 1), 0, keep_dims=True)
    if values.dtype.is_floating():
        best = tl.where(last_nan < 0, best, float("nan"))
    return best, tl.where(last_nan < 0, first, last_nan)


@triton.jit
def _first_tap_inside(starts: tl.tuple, axes: "tuple[WindowAxis, ...]") -> tl.tensor:
    """It wins if all cells hold the lowest value, as the padding does."""
    tap = tl.zeros(starts[0].shape, tl.int32)
    for i in tl.static_range(len(axes)):
        tap *= axes[i].taps
        if axes[i].mode != UNPADDED:
            tap += tl.cdiv(tl.maximum(-starts[i], 0), axes[i].dilation).to(tl.int32)
    return tap


@triton.jit
def _flat_cell(
    tap: tl.tensor, starts: tl.tuple, axes: "tuple[WindowAxis, ...]", FIRST_AXIS: tl.constexpr
) -> tl.tensor:
    """Within its sample's channel; -1 where a dilated window misses the image."""
    taps = split_tap(tap, axes)[0]
    index, inside = 0, tap >= 0
    for i in tl.static_range(FIRST_AXIS, len(axes)):
        cell = starts[i] + taps[i] * axes[i].dilation
        index = index * axes[i].size + cell
        inside &= is_within(cell, axes[i].size)
    return tl.where(inside, index, -1)


@triton.jit
def spread_windows(
    image: tl.tensor,
    windows: tl.tensor,
    argmax: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    divisor: tl.tensor,  # None unless the windows are averages
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    SHIFTS: tl.constexpr,  # on each axis, from a block's place to that of each window over it
    CELLS: tl.constexpr,  # each one's place in the block, and its pairs of (window, tap)
    PAIRED: tl.constexpr,  # whether an element of `image` is the bits of two neighbouring cells
) -> None:
    """A pooling's gradient, for a tile of [channels, blocks] that are one stride long on each axis.

    Fast because: all blocks meet their windows alike, so each window is loaded once for a block,
    and each tap costs one comparison.
    """
    channel, blocks, live = own_tile(tiling, axes, ROWS, COLUMNS)
    element: tl.constexpr = windows.dtype.element_ty
    bits: tl.constexpr = element.primitive_bitwidth
    values, winning = (), ()
    for window in tl.static_range(len(SHIFTS)):
        positions, offsets, winner_offsets, exists = (), 0, 0, live
        for i in tl.static_range(len(axes)):
            positions += (blocks[i] + SHIFTS[window][i],)
            exists &= is_within(positions[i], axes[i].positions)
            offsets += positions[i] * axes[i].pitches.position
            winner_offsets += positions[i] * axes[i].pitches.winner
        offsets = tile_offsets(channel * tiling.pitches.position, offsets, WINDOWS_CHANNELS_FIRST)
        value = tl.load(windows + offsets, exists, 0).to(total_type(element))
        if argmax is not None:
            offsets = tile_offsets(
                channel * tiling.pitches.winner, winner_offsets, WINDOWS_CHANNELS_FIRST
            )
            winning += (tl.load(argmax + offsets, exists).to(tl.int32),)
        else:
            count = count_pixels(positions, axes, divisor)
            value *= 1.0 / tl.where(count == 0, 1, count).to(value.dtype)
        values += (value,)

    for cell in tl.static_range(0, len(CELLS), 1 + PAIRED):
        total = _sum_meetings(values, winning, live, CELLS, cell).to(element)
        if PAIRED:
            later = _sum_meetings(values, winning, live, CELLS, cell + 1).to(element)
            total = total.to(_unsigned(bits), bitcast=True).to(image.dtype.element_ty)
            total |= later.to(_unsigned(bits), bitcast=True).to(total.dtype) << bits
        offsets, inside = 0, live
        for i in tl.static_range(len(axes)):
            place = blocks[i] * axes[i].stride + CELLS[cell][0][i]
            inside &= place < axes[i].size
            if PAIRED and i == len(axes) - 1:
                place >>= 1
            offsets += place * axes[i].pitches.image
        offsets = tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
        tl.store(image + offsets, total, inside)


@triton.jit
def _sum_meetings(
    values: tl.tuple, winning: tl.tuple, live: tl.tensor, CELLS: tl.constexpr, CELL: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(live.shape, values[0].dtype)
    for i in tl.static_range(len(CELLS[CELL][1])):
        added = values[CELLS[CELL][1][i][0]]
        if i > 0:
            added += total
        if len(winning) > 0:
            added = tl.where(winning[CELLS[CELL][1][i][0]] == CELLS[CELL][1][i][1], added, total)
        total = added
    return total


def has_distant_windows(work: Windowed) -> bool:
    last = work.slides[-1]
    return last.stride >= WIDE_STRIDE or last.output_size == 1


def pooling(work: Windowed) -> Tile:
    """[channels, windows]"""
    if (
        work.taps > MOST_UNROLLED_TAPS
        and has_distant_windows(work)
        and not is_channels_first(work.image)
    ):
        rows = min(LINE_BYTES // work.image.dtype.itemsize, next_power_of_2(work.image.shape[0]))
        return Tile(rows, LANES // rows)  # few results must fill the GPU
    if not windows_overlap(work):
        return tile_by_channels(work, 2)
    return tile_by_channels(work, 8 if work.taps <= _FEW_TAPS else 4)


def spreading(work: Windowed) -> Tile:
    """[channels, blocks]"""
    if not windows_overlap(work):
        return tile_by_channels(work, 2)
    return tile_by_channels(work, 8 if work.divisor is None else 16)


def lower(recorder: Recorder, problem: SlidingProblem) -> None:
    if problem.is_adjoint:
        spread(recorder, Windowed.of(problem))
    else:
        _pool(recorder, Windowed.of(problem), search=problem.direction is Direction.SEARCH)


def _pool(recorder: Recorder, work: Windowed, *, search: bool) -> None:
    """Where neighbouring windows lie far apart in memory, a warp reads one of them."""
    is_apart = has_distant_windows(work)
    is_shared = is_channels_first(work.image) and is_apart and work.taps >= SHARED_TAPS.rows
    if is_shared:
        work, vector, tile = work.with_channels_as_axis(), 1, SHARED_TAPS
    else:
        vector, tile = work.vector, pooling(work)
    rows = tile.rows if is_shared else work.image.shape[0]
    positions = [slide.output_size for slide in work.slides]
    programs, shared = work.arguments(rows, positions, tile[:2], vector)
    if is_shared:
        shared |= {"IMAGE_CHANNELS_FIRST": False, "WINDOWS_CHANNELS_FIRST": False}
    recorder.launch(
        pool_windows,
        programs,
        Resources(tile.warps),
        **shared,
        indices=work.indices,
        taps=work.known(work.taps),
        UNROLL=2 if is_shared else unroll_factor(work, work.taps, _APART_UNROLL if is_apart else 4),
        SEARCH=search,
        SHARED=is_shared,
    )


def spread(recorder: Recorder, work: Windowed) -> None:
    """By blocks if their registers hold the windows, and otherwise cell by cell."""
    strides = [slide.stride for slide in work.slides]
    if math.prod(strides) > _MOST_BLOCK_CELLS or work.taps > MOST_UNROLLED_TAPS:
        return gather(recorder, work)
    shifts, cells = _block_meetings(work.slides)
    if len(shifts) > _MOST_BLOCK_WINDOWS:
        return gather(recorder, work)

    vector, image = work.vector, work.image
    tile = spreading(work)
    paired = strides[-1] % 2 == 0 and image.vector(-1) > 1 and image.dtype.itemsize < 8
    blocks = [ceil_div(slide.size, slide.stride) for slide in work.slides]
    work = replace(work, image=_in_pairs(image)) if paired else work
    programs, shared = work.arguments(image.shape[0], blocks, tile[:2], vector)
    recorder.launch(
        spread_windows,
        programs,
        Resources(tile.warps),
        **shared,
        SHIFTS=shifts,
        CELLS=cells,
        PAIRED=paired,
    )


def _block_meetings(slides: tuple[Slide, ...]) -> tuple[Table, Table]:
    """SHIFTS and CELLS of `spread_windows`."""
    shifts: dict[tuple[int, ...], int] = {}
    places = itertools.product(*(range(slide.stride) for slide in slides))
    cells: dict[tuple[int, ...], list[tuple[int, int]]] = {place: [] for place in places}
    for number, taps in enumerate(itertools.product(*(range(slide.taps) for slide in slides))):
        axes = zip(taps, slides, strict=True)
        reaches = [divmod(tap * s.dilation - s.before, s.stride) for tap, s in axes]
        window = shifts.setdefault(tuple(-blocks for blocks, _ in reaches), len(shifts))
        cells[tuple(place for _, place in reaches)].append((window, number))
    return Table(tuple(shifts)), Table(tuple((at, tuple(met)) for at, met in cells.items()))


def _in_pairs(image: View) -> View:
    halved = tuple(stride // 2 for stride in image.strides[:-1])
    shape = (*image.shape[:-1], image.shape[-1] // 2)
    return replace(image, dtype=BITS[2 * image.dtype.itemsize], shape=shape, strides=(*halved, 1))
