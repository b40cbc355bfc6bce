"""Quantising on the GPU. The amax stays there, so the host never waits for it."""

import torch
import triton
import triton.language as tl

from convolt.convolution.quantize import QuantizeProblem
from convolt.core.algorithm import Program
from convolt.core.dtypes import LARGEST, SMALLEST_AMAX
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import next_power_of_2
from convolt.core.views import View
from convolt.device.gpu.copy import CopyAxis, convert, target_offsets, tile_elements, tiles_of
from convolt.device.gpu.epilogue import narrowed
from convolt.device.gpu.indexing import Digit, admit_next, await_previous, digit, digits
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, record, views_of

_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)
_BLOCKS_PER_SM = 8  # whose loads together keep the memory busy
_FRAMES = 2  # the axis
_FILTER_BLOCK = 2048


def prepare(problem: QuantizeProblem) -> Program:
    lower = _lower_input if problem.weight_scale else _lower_weight
    return record(problem, lambda recorder, _: lower(recorder, **views_of(problem)))


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other, tl.PropagateNan.ALL)


@triton.jit
def _amax(magnitudes: tl.tensor) -> tl.tensor:
    """Their bits order them as their values do, with NaN above all."""
    bits = tl.max(magnitudes.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scale_of(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The value of one level. Levels cannot carry a NaN or Inf, so this does."""
    return tl.where(amax == float("inf"), float("nan"), amax / LARGEST)


@triton.jit
def find_amax(
    source: tl.tensor,
    partials: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,  # with the next, the shape of a tile of `device.gpu.copy`
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Store the largest magnitude in each CTA's part of the tiles.

    The last tiles go first: their producer left them in the L2 cache, and the copy that follows
    then finds the first ones there.
    """
    admit_next(CHAINED)
    largest = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        elements = tile_elements(tiles - 1 - tile, axes, BLOCK_M, BLOCK_N)
        offsets, inside = target_offsets(axes, elements)
        largest = _larger(largest, tl.abs(tl.load(source + offsets, inside, 0.0).to(tl.float32)))
    tl.store(partials + tl.program_id(0), _amax(largest))


@triton.jit
def derive_scales(
    partials: tl.tensor,  # from `find_amax`
    weight_scale: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    weight_pitch: tl.tensor,
    BLOCK: tl.constexpr,  # at least `count`
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Store the factor that takes the amax to LARGEST, and what undoes it in each channel."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    lane = tl.arange(0, BLOCK)
    amax = _larger(_amax(tl.load(partials + lane, lane < count, 0.0)), _SMALLEST_AMAX)
    tl.store(factor, LARGEST / amax)
    input_scale = _scale_of(amax, LARGEST)
    for first in range(0, channels, BLOCK):
        channel = first + lane
        own = tl.load(weight_scale + channel * weight_pitch, channel < channels)
        tl.store(scale + channel, input_scale * own, channel < channels)


def _lower_input(
    recorder: Recorder,
    values: View,
    weight_scale: View,
    levels: View,
    scale: View,
    history: View | None = None,
) -> None:
    parts = [history, values] if history else [values]
    most = _BLOCKS_PER_SM * recorder.device.sm_count
    partials, count = recorder.scratch((2 * most,), torch.float32), 0
    for part in parts:
        axes, tile, tiles = tiles_of(recorder, part)
        recorder.launch(
            find_amax,
            min(tiles, most),
            Resources(blocks_per_sm=_BLOCKS_PER_SM),
            source=part,
            partials=partials.slice(0, count, most),
            axes=axes,
            tiles=tiles,
            BLOCK_M=tile[0],
            BLOCK_N=tile[1],
        )
        count += min(tiles, most)
    factor = recorder.scratch((1,), torch.float32)
    recorder.launch(
        derive_scales,
        1,
        Resources(warps=8),
        early=True,
        partials=partials,
        weight_scale=weight_scale,
        factor=factor,
        scale=scale,
        count=count,
        channels=weight_scale.numel,
        weight_pitch=weight_scale.strides[0],
        BLOCK=next_power_of_2(partials.numel),
        LARGEST=int(LARGEST[levels.dtype]),
    )
    start = 0
    for part in parts:
        own = levels.slice(_FRAMES, start, part.shape[_FRAMES])
        convert(recorder, part, own, Epilogue(scale=factor))
        start += part.shape[_FRAMES]


@triton.jit
def _load_filter(
    weight: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    places: "tuple[Digit, ...]",
    pitches: tl.tuple,
) -> tl.tensor:
    offsets = 0
    for i in tl.static_range(len(places)):
        offsets += digit(index, places[i]) * pitches[i]
    return tl.load(weight + offsets, index < length, 0.0).to(tl.float32)


@triton.jit
def quantize_filters(
    weight: tl.tensor,
    levels: tl.tensor,  # channels-last
    scale: tl.tensor,
    filter_pitch: tl.tensor,
    length: tl.tensor,  # of a filter
    places: "tuple[Digit, ...]",  # of an index into it: its taps, and then its input channel
    pitches: tl.tuple,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Quantise one output channel's weights by their own amax. The second read hits the cache."""
    weight += tl.program_id(0) * filter_pitch
    levels += tl.program_id(0).to(tl.int64) * length
    lane = tl.arange(0, BLOCK)
    largest = tl.full((BLOCK,), _SMALLEST_AMAX, tl.float32)
    for first in range(0, length, BLOCK):
        values = _load_filter(weight, first + lane, length, places, pitches)
        largest = _larger(largest, tl.abs(values))
    amax = _amax(largest)
    tl.store(scale + tl.program_id(0), _scale_of(amax, LARGEST))
    for first in range(0, length, BLOCK):
        values = _load_filter(weight, first + lane, length, places, pitches) * (LARGEST / amax)
        rounded = narrowed(values, levels.dtype.element_ty)
        tl.store(levels + first + lane, rounded, first + lane < length)


def _lower_weight(recorder: Recorder, values: View, levels: View, scale: View) -> None:
    view = values.move(1, -1)
    filters, *shape = view.shape
    filter_pitch, *others = pitches(view, None)
    recorder.launch(
        quantize_filters,
        filters,
        Resources(warps=8),
        weight=view,
        levels=levels,
        scale=scale,
        filter_pitch=filter_pitch,
        length=view.numel // filters,
        places=digits(shape),
        pitches=tuple(others),
        BLOCK=_FILTER_BLOCK,
        LARGEST=int(LARGEST[levels.dtype]),
    )
