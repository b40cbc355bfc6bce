"""The adjoint of any window in Triton: each pixel gathers from the windows that hold it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import ceil_div
from convolt.device.gpu.epilogue import narrowed
from convolt.device.gpu.indexing import Repeats, count_copies, is_within, repeat_of, tile_offsets
from convolt.runtime.arguments import Const, Scalar
from convolt.runtime.recorder import Recorder
from convolt.sliding import gpu
from convolt.sliding.gpu import THREADS, Tile, Tiling, WindowAxis, Windowed, is_channels_first


class Readers(NamedTuple):
    """The taps that read one pixel of an axis lie `period` apart, in windows `retreat` apart."""

    terms: Scalar  # the most that read any pixel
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
    readers: "tuple[Readers, ...]",
    copies: tl.tensor,  # of the image, that its padding overlaps
    terms: tl.tensor,
    divisor: tl.tensor,  # None unless the windows are averages
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    IMAGE_CHANNELS_FIRST: tl.constexpr,
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    MEAN: tl.constexpr,  # whether a pixel is divided by the number of its terms
) -> None:
    """Add up what the windows over each pixel hold for it.

    Layout: any strides; image [channel, *axes], windows [channel, *positions], then any taps.
    Tiles: [BLOCK_M channels, BLOCK_N pixels] of the image.
    Fast because: only the taps that can read a pixel are visited, and from one to the next all
    addresses move alike. Each element has one writer, so there are no atomics.
    """
    channel, pixels, live = gpu.cta_tile(tiling, axes, BLOCK_M, BLOCK_N)
    acc = tl.zeros(live.shape, gpu.sum_type(windows.dtype.element_ty))
    count = tl.zeros(pixels[0].shape, tl.int32)
    for copy in range(copies):
        taps, positions, is_read = _first_reader(pixels, copy, axes, readers)
        offsets, argmax_offsets = 0, 0
        for i in tl.static_range(len(axes)):
            offsets += taps[i] * axes[i].pitches.tap + positions[i] * axes[i].pitches.position
            argmax_offsets += positions[i] * axes[i].pitches.argmax
        offsets = tile_offsets(channel * tiling.pitches.position, offsets, WINDOWS_CHANNELS_FIRST)
        argmax_offsets += channel * tiling.pitches.argmax

        for term in tl.range(terms, loop_unroll_factor=UNROLL):
            rest = tl.cast(term, tl.int32)
            window, exists, shift, argmax_shift, number, place = (), is_read, 0, 0, 0, 1
            for i in tl.static_range(len(axes) - 1, -1, -1):
                step = rest % readers[i].terms
                rest //= readers[i].terms
                ahead, back = step * readers[i].period, step * readers[i].retreat
                window = (positions[i] - back,) + window
                exists &= (taps[i] + ahead < axes[i].taps) & is_within(window[0], axes[i].positions)
                shift += ahead * axes[i].pitches.tap - back * axes[i].pitches.position
                argmax_shift -= back * axes[i].pitches.argmax
                number += (taps[i] + ahead) * place
                place *= axes[i].taps
            value = tl.load(windows + (offsets + shift), live & exists, 0).to(acc.dtype)
            if argmax is not None:
                shifted = tile_offsets(argmax_offsets, argmax_shift, WINDOWS_CHANNELS_FIRST)
                value = tl.where(tl.load(argmax + shifted, live & exists) == number, value, 0)
            if divisor is not None:
                counted = gpu.count_pixels(window, axes, divisor)
                value *= 1.0 / tl.where(exists, counted, 1).to(acc.dtype)
            acc += value
            count += exists.to(tl.int32)

    if MEAN:
        acc = gpu.mean(acc, tl.maximum(count, 1))
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += pixels[i] * axes[i].pitches.image
    image += tile_offsets(channel * tiling.pitches.image, offsets, IMAGE_CHANNELS_FIRST)
    tl.store(image, narrowed(acc, image.dtype.element_ty), live)


@triton.jit
def _first_reader(
    pixels: tl.tuple,
    copy: tl.tensor,
    axes: "tuple[WindowAxis, ...]",
    readers: "tuple[Readers, ...]",
) -> tuple[tl.tuple, tl.tuple, tl.tensor]:
    """The lowest tap that reads a copy of the pixels, its window, and whether there may be one."""
    taps, positions, is_read = (), (), pixels[0] >= 0
    copy = tl.cast(copy, tl.int32)
    for i in tl.static_range(len(axes)):
        axis_copy = readers[i].repeats.first + copy % readers[i].repeats.copies
        copy //= readers[i].repeats.copies
        pixel, is_held = repeat_of(pixels[i], axes[i].size, axis_copy, axes[i].mode)
        pixel += axes[i].before
        is_read &= is_held & (pixel >= 0) & (pixel % readers[i].common == 0)
        tap = pixel // readers[i].common % readers[i].period * readers[i].inverse
        tap %= readers[i].period
        taps += (tap,)
        positions += ((pixel - tap * axes[i].dilation) // axes[i].stride,)
    return taps, positions, is_read


def gather(recorder: Recorder, work: Windowed, *, mean: bool = False) -> None:
    readers, terms = [], 1
    for slide in work.slides:
        common = math.gcd(slide.stride, slide.dilation)
        period, retreat = slide.stride // common, slide.dilation // common
        repeats = Repeats.of(slide.effective_mode, slide.size, slide.before, slide.after)
        count, inverse = ceil_div(slide.taps, period), pow(retreat, -1, period)
        steps = map(work.specialized, (count, period, retreat, inverse))
        readers.append(Readers._make((*steps, Const(common), repeats)))
        terms *= count
    copies = count_copies(each.repeats for each in readers)
    work.launch(
        recorder,
        gather_windows,
        _tile(work),
        [work.image.shape[0], *(slide.size for slide in work.slides)],
        work.vector,
        readers=tuple(readers),
        copies=copies if copies > 1 else Const(1),
        terms=work.specialized(terms),
        UNROLL=gpu.unroll_factor(work, terms),
        MEAN=mean,
    )


def _tile(work: Windowed) -> Tile:
    if work.divisor is not None:
        return gpu.tile_by_channels(work, 16)
    if is_channels_first(work.image) != is_channels_first(work.windows):
        return gpu.tile_by_channels(work, 8)
    is_stream = work.keeps_taps and all(slide.stride == 1 for slide in work.slides)
    if is_stream and is_channels_first(work.image):
        return Tile(1 if work.windows.dtype.itemsize >= 4 else 2, 2 * THREADS, warps=8)
    return gpu.tile_by_channels(work, 4)
