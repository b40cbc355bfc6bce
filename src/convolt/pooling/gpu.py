"""Max and average pooling in Triton, and their gradients.

Rows share a column's arithmetic, so a kernel that has much of it wants many. With few, a CTA
needs fewer registers, and reads longer runs of memory.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from convolt.core.dtypes import BITS
from convolt.core.geometry import Slide, ceil_div, next_power_of_2
from convolt.core.views import LINE_BYTES, View
from convolt.device.gpu.epilogue import narrowed
from convolt.device.gpu.indexing import UNPADDED, is_within, tile_offsets
from convolt.pooling.algorithms import SearchProblem
from convolt.runtime.arguments import Table
from convolt.runtime.recorder import Recorder
from convolt.sliding import gpu as sliding
from convolt.sliding.gather import gather
from convolt.sliding.gpu import THREADS, WIDE_STRIDE, Tile, Tiling, WindowAxis, Windowed
from convolt.sliding.problem import SlidingProblem

_FEW_TAPS = 9  # whose loads fit the registers for eight channels at once
_SPLIT_TILE = Tile(32, 32)  # [taps, windows]
_DISTANT_UNROLL = 16  # taps at once, where windows lie far apart
_MOST_PHASES, _MOST_BLOCK_WINDOWS = 16, 9  # of a block whose gradient the registers can hold


@triton.constexpr_function
def _lowest(element: tl.dtype) -> float:
    return float("-inf") if element.is_floating() else element.get_int_min_value()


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    SEARCH: tl.constexpr,  # for the maximum; otherwise `argmax` is read, if there is one
    SPLIT_K: tl.constexpr,  # whether the rows divide a window's taps, and channels are an axis
) -> None:
    """Reduce each window to its maximum, its mean, or the pixel that `argmax` names.

    Layout: any strides; image [channel, *axes], the others [channel, *positions].
    Tiles: [BLOCK_M channels, BLOCK_N windows]; with SPLIT_K, [BLOCK_M taps, BLOCK_N windows].
    Fast because: a small window is unrolled, so that all its loads are in flight at once.
    """
    row, positions, live = sliding.cta_tile(tiling, axes, BLOCK_M, BLOCK_N)
    channel = row * 0 if SPLIT_K else row
    starts, offsets, window_offsets, argmax_offsets = (), 0, 0, 0
    for i in tl.static_range(len(axes)):
        starts += (positions[i] * axes[i].stride - axes[i].before,)
        offsets += starts[i] * axes[i].pitches.image
        window_offsets += positions[i] * axes[i].pitches.position
        argmax_offsets += positions[i] * axes[i].pitches.argmax
    offsets = tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
    window_offsets = tile_offsets(
        channel * tiling.pitches.position, window_offsets, WINDOWS_CHANNELS_FIRST
    )
    argmax_offsets = tile_offsets(
        channel * tiling.pitches.argmax, argmax_offsets, WINDOWS_CHANNELS_FIRST
    )

    element: tl.constexpr = image.dtype.element_ty
    padding: tl.constexpr = _lowest(element) if SEARCH else 0
    acc = tl.full(
        live.shape, padding, element if SEARCH and element.is_int() else sliding.sum_type(element)
    )
    if argmax is not None and not SEARCH:
        best_tap = tl.load(argmax + argmax_offsets, live)
    else:
        best_tap = tl.broadcast_to(_first_tap_inside(starts, axes), live.shape)
    upcoming = sliding.unravel_tap(tl.zeros((), tl.int32), axes)[0]
    for first in tl.range(0, taps, BLOCK_M if SPLIT_K else 1, loop_unroll_factor=UNROLL):
        if SPLIT_K:
            tap = first + row.to(tl.int32)
            axis_taps = sliding.unravel_tap(tap, axes)[0]
        else:
            tap, axis_taps, upcoming = tl.cast(first, tl.int32), upcoming, _next_tap(upcoming, axes)
        pointers, inside = image + offsets, live & (tap < taps)
        for i in tl.static_range(len(axes)):
            pointers += axis_taps[i] * axes[i].dilation * axes[i].pitches.image
            if axes[i].mode != UNPADDED:
                inside &= is_within(starts[i] + axis_taps[i] * axes[i].dilation, axes[i].size)
        value = tl.load(pointers, inside, padding).to(acc.dtype)
        if divisor is not None:
            acc += value
        elif not SEARCH:
            acc = tl.where(best_tap == tap, value, acc)
        elif argmax is None and indices is None and not SPLIT_K:
            acc = tl.maximum(acc, value, tl.PropagateNan.ALL).to(acc.dtype)
        else:
            is_better = (value > acc) | (value != value)
            acc, best_tap = tl.where(is_better, value, acc), tl.where(is_better, tap, best_tap)

    if SPLIT_K:
        live &= row == 0
        if SEARCH:
            acc, best_tap = _best_of_rows(acc, best_tap)
        else:
            acc = tl.sum(acc, 0, keep_dims=True)
    if divisor is not None:
        acc = narrowed(sliding.mean(acc, sliding.count_pixels(positions, axes, divisor)), element)
    if argmax is not None and SEARCH:  # first, or the compiler keeps every comparison until here
        tl.store(argmax + argmax_offsets, best_tap, live)
    tl.store(windows + window_offsets, acc, live)
    if indices is not None:
        tl.store(indices + window_offsets, _flat_index(best_tap, starts, axes, 1 + SPLIT_K), live)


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
    """It is the argmax if all pixels hold the lowest value, as the padding does."""
    tap = tl.zeros(starts[0].shape, tl.int32)
    for i in tl.static_range(len(axes)):
        tap *= axes[i].taps
        if axes[i].mode != UNPADDED:
            tap += tl.cdiv(tl.maximum(-starts[i], 0), axes[i].dilation).to(tl.int32)
    return tap


@triton.jit
def _flat_index(
    tap: tl.tensor, starts: tl.tuple, axes: "tuple[WindowAxis, ...]", FIRST_AXIS: tl.constexpr
) -> tl.tensor:
    """Within its sample's channel; -1 where a dilated window misses the image."""
    taps = sliding.unravel_tap(tap, axes)[0]
    index, inside = 0, tap >= 0
    for i in tl.static_range(FIRST_AXIS, len(axes)):
        pixel = starts[i] + taps[i] * axes[i].dilation
        index = index * axes[i].size + pixel
        inside &= is_within(pixel, axes[i].size)
    return tl.where(inside, index, -1)


def _pool(recorder: Recorder, work: Windowed, indices: View | None, *, search: bool) -> None:
    """Where neighbouring windows lie far apart in memory, a warp reads one of them."""
    last = work.slides[-1]
    are_distant = last.stride >= WIDE_STRIDE or last.output_size == 1
    fills_rows = work.taps >= _SPLIT_TILE.block_m
    splits = sliding.is_channels_first(work.image) and are_distant and fills_rows
    if splits:
        work, vector, tile, unroll = _with_channels_as_axis(work), 1, _SPLIT_TILE, 2
    else:
        vector, tile = work.vector, _pooling_tile(work, are_distant)
        unroll = sliding.unroll_factor(work, work.taps, _DISTANT_UNROLL if are_distant else 4)
    extent = tile.block_m if splits else work.image.shape[0], *work.windows.shape[1:]
    taps = work.specialized(work.taps)
    own: dict[str, Any] = {"taps": taps, "UNROLL": unroll, "SEARCH": search, "SPLIT_K": splits}
    if splits:
        own |= {"IMAGE_CHANNELS_FIRST": False, "WINDOWS_CHANNELS_FIRST": False}
    work.launch(recorder, pool_windows, tile, extent, vector, indices=indices, **own)


def _pooling_tile(work: Windowed, are_distant: bool) -> Tile:
    if work.is_large and are_distant and not sliding.is_channels_first(work.image):
        rows = min(LINE_BYTES // work.image.dtype.itemsize, next_power_of_2(work.image.shape[0]))
        return Tile(rows, THREADS // rows)  # few results must fill the GPU
    return _tile(work, 8 if work.taps <= _FEW_TAPS else 4)


def _tile(work: Windowed, per_thread: int) -> Tile:
    """A thread takes that many channels if windows overlap. Otherwise there is little to share."""
    overlaps = any(slide.span > slide.stride for slide in work.slides)
    return sliding.tile_by_channels(work, per_thread if overlaps else 2)


def _with_channels_as_axis(work: Windowed) -> Windowed:
    """They follow the batch, and leave a single channel in their place."""
    image, windows = (view.move(0, 1).expand(0) for view in (work.image, work.windows))
    argmax = work.argmax and work.argmax.move(0, 1).expand(0)
    channels = work.image.shape[0]
    slides = (work.slides[0], Slide(channels, channels), *work.slides[1:])
    return Windowed(image, windows, slides, argmax, work.counted[:1] + work.counted, work.divisor)


@triton.constexpr_function
def _unsigned(bits: int) -> tl.dtype:
    return tl.core.get_int_dtype(bits, signed=False)


@triton.jit
def spread_windows(
    image: tl.tensor,
    windows: tl.tensor,
    argmax: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    divisor: tl.tensor,  # None unless the windows are averages
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    SHIFTS: tl.constexpr,  # on each axis, from a block's place to that of each window over it
    PHASES: tl.constexpr,  # each pixel's place in the block, and the (window, tap) that read it
    PAIRED: tl.constexpr,  # whether an element of `image` is the bits of two neighbouring pixels
) -> None:
    """A pooling's gradient, by blocks of pixels that are one stride long on each axis.

    Layout: any strides; image [channel, *axes], windows and argmax [channel, *positions].
    Tiles: [BLOCK_M channels, BLOCK_N blocks].
    Fast because: windows overlap all blocks alike, so each is loaded once for a block, and each
    tap costs one comparison.
    """
    channel, blocks, live = sliding.cta_tile(tiling, axes, BLOCK_M, BLOCK_N)
    element: tl.constexpr = windows.dtype.element_ty
    bits: tl.constexpr = element.primitive_bitwidth
    values, picks = (), ()
    for window in tl.static_range(len(SHIFTS)):
        positions, offsets, argmax_offsets, exists = (), 0, 0, live
        for i in tl.static_range(len(axes)):
            positions += (blocks[i] + SHIFTS[window][i],)
            exists &= is_within(positions[i], axes[i].positions)
            offsets += positions[i] * axes[i].pitches.position
            argmax_offsets += positions[i] * axes[i].pitches.argmax
        offsets = tile_offsets(channel * tiling.pitches.position, offsets, WINDOWS_CHANNELS_FIRST)
        value = tl.load(windows + offsets, exists, 0).to(sliding.sum_type(element))
        if argmax is not None:
            offsets = tile_offsets(
                channel * tiling.pitches.argmax, argmax_offsets, WINDOWS_CHANNELS_FIRST
            )
            picks += (tl.load(argmax + offsets, exists).to(tl.int32),)
        else:
            count = sliding.count_pixels(positions, axes, divisor)
            value *= 1.0 / tl.where(count == 0, 1, count).to(value.dtype)
        values += (value,)

    for phase in tl.static_range(0, len(PHASES), 1 + PAIRED):
        acc = _sum_phase(values, picks, live, PHASES, phase).to(element)
        if PAIRED:
            later = _sum_phase(values, picks, live, PHASES, phase + 1).to(element)
            acc = acc.to(_unsigned(bits), bitcast=True).to(image.dtype.element_ty)
            acc |= later.to(_unsigned(bits), bitcast=True).to(acc.dtype) << bits
        offsets, inside = 0, live
        for i in tl.static_range(len(axes)):
            place = blocks[i] * axes[i].stride + PHASES[phase][0][i]
            inside &= place < axes[i].size
            if PAIRED and i == len(axes) - 1:
                place >>= 1
            offsets += place * axes[i].pitches.image
        offsets = tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
        tl.store(image + offsets, acc, inside)


@triton.jit
def _sum_phase(
    values: tl.tuple, picks: tl.tuple, live: tl.tensor, PHASES: tl.constexpr, PHASE: tl.constexpr
) -> tl.tensor:
    """The gradient of one pixel of each block. `picks` holds each window's argmax, if any."""
    acc = tl.zeros(live.shape, values[0].dtype)
    for i in tl.static_range(len(PHASES[PHASE][1])):
        added = values[PHASES[PHASE][1][i][0]]
        if i > 0:
            added += acc
        if len(picks) > 0:
            added = tl.where(picks[PHASES[PHASE][1][i][0]] == PHASES[PHASE][1][i][1], added, acc)
        acc = added
    return acc


def spread(recorder: Recorder, work: Windowed) -> None:
    """By blocks if their registers hold the windows, and otherwise pixel by pixel."""
    strides = [slide.stride for slide in work.slides]
    if math.prod(strides) > _MOST_PHASES or work.is_large:
        return gather(recorder, work)
    shifts, phases = _block_tables(work.slides)
    if len(shifts) > _MOST_BLOCK_WINDOWS:
        return gather(recorder, work)

    vector, image = work.vector, work.image
    tile = _tile(work, 8 if work.divisor is None else 16)
    paired = strides[-1] % 2 == 0 and image.vector(-1) > 1 and image.dtype.itemsize < 8
    blocks = [ceil_div(slide.size, slide.stride) for slide in work.slides]
    work = replace(work, image=_in_pairs(image)) if paired else work
    own: dict[str, Any] = {"SHIFTS": shifts, "PHASES": phases, "PAIRED": paired}
    work.launch(recorder, spread_windows, tile, (image.shape[0], *blocks), vector, **own)


def _block_tables(slides: tuple[Slide, ...]) -> tuple[Table, Table]:
    """SHIFTS and PHASES of `spread_windows`."""
    shifts: dict[tuple[int, ...], int] = {}
    places = itertools.product(*(range(slide.stride) for slide in slides))
    phases: dict[tuple[int, ...], list[tuple[int, int]]] = {place: [] for place in places}
    for number, taps in enumerate(itertools.product(*(range(slide.taps) for slide in slides))):
        axes = zip(taps, slides, strict=True)
        reaches = [divmod(tap * s.dilation - s.before, s.stride) for tap, s in axes]
        window = shifts.setdefault(tuple(-blocks for blocks, _ in reaches), len(shifts))
        phases[tuple(place for _, place in reaches)].append((window, number))
    return Table(tuple(shifts)), Table(tuple((at, tuple(read)) for at, read in phases.items()))


def _in_pairs(image: View) -> View:
    halved = tuple(stride // 2 for stride in image.strides[:-1])
    shape = (*image.shape[:-1], image.shape[-1] // 2)
    return replace(image, dtype=BITS[2 * image.dtype.itemsize], shape=shape, strides=(*halved, 1))


def lower(recorder: Recorder, problem: SlidingProblem) -> None:
    work = Windowed.of(problem)
    if isinstance(problem, SearchProblem):
        _pool(recorder, work, problem.indices and View.of("indices", problem.indices), search=True)
    elif problem.is_adjoint:
        spread(recorder, work)
    else:
        _pool(recorder, work, None, search=False)
