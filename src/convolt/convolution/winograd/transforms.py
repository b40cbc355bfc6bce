"""The two transforms: from tiles of pixels to their points, and from products back to pixels."""

import math
from dataclasses import replace

import triton
import triton.language as tl

from convolt.convolution.repair import raise_unless_finite
from convolt.convolution.winograd.scales import (
    Scaling,
    exponent_of,
    large_pixels,
    largest,
    later_frames_cancel,
    load_amaxes,
    measure,
    power_of_two,
)
from convolt.convolution.winograd.tiles import (
    FRAME,
    Channels,
    PixelAxis,
    TileAxis,
    Tiling,
    block_arguments,
    block_at,
    load_pixels,
    pixel_axes,
    pixel_offsets,
    point_offsets,
    transformed,
)
from convolt.core.epilogue import Epilogue
from convolt.core.views import View
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import await_previous
from convolt.runtime.recorder import Recorder

_RESCALING_BLOCKS_PER_SM = 8


@triton.jit
def to_points(
    source: tl.tensor,
    history: tl.tensor,
    points: tl.tensor,
    scaling: Scaling,
    axes: "tuple[TileAxis, ...]",
    channels: Channels,
    source_axes: "tuple[PixelAxis, ...]",  # and then the channels'
    history_axes: "tuple[PixelAxis, ...]",
    blocks: tl.tensor,
    MATRICES: tl.constexpr,  # one for each axis
    BLOCK_N: tl.constexpr,  # tiles of the last axis
    BLOCK_C: tl.constexpr,  # channels
    HISTORY_PIXELS: tl.constexpr,  # a tile's first ones, which alone can lie in the history
    MEASURES: tl.constexpr,
    SPECULATES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Transform [BLOCK_N, BLOCK_C] blocks of tiles, in two launches.

    The first MEASURES the amaxes, and the second writes the scaled points. Most activations need no
    scale, so the first may SPECULATE on that and write them; the second then skips those tiles.
    Fast because: a thread holds all of a tile's pixels for its own few channels, so a transform is
    plain arithmetic on registers, and all its loads are in flight together.
    """
    await_previous(CHAINED)
    turns = 1
    if SPECULATES and not MEASURES:  # a few CTAs, since most blocks are skipped
        turns = tl.cdiv(blocks - tl.program_id(0), tl.num_programs(0))
    for turn in range(turns):
        block = tl.program_id(0) + turn * tl.num_programs(0)
        tiles, channel, live = block_at(block, axes, channels, BLOCK_N, BLOCK_C)
        amaxes = load_amaxes(scaling, tiles, axes, axes[FRAME].pixels)
        is_due = True
        if not MEASURES:
            exponent = exponent_of(scaling, largest(amaxes))
            if SPECULATES:
                is_due = tl.max(tl.abs(exponent) + tl.zeros((1, 1), tl.int32)) > 0
        if is_due:
            values = load_pixels(source, source_axes, axes, tiles, channel, live, None)
            if history is not None:
                past = load_pixels(
                    history, history_axes, axes, tiles, channel, live, HISTORY_PIXELS
                )
                values = _with_added(values, past)
            if MEASURES:
                measure(scaling, tiles, axes, values, amaxes)
            else:
                values = _times(values, power_of_two(-exponent))
            if SPECULATES or not MEASURES:
                values = transformed(values, MATRICES)
                pointers = points + (point_offsets(tiles, axes) + channel)
                for i in tl.static_range(len(values)):
                    tl.store(pointers, values[i].to(tl.float16), live)
                    pointers += channels.point_pitch


@triton.jit
def _with_added(values: tl.tuple, first: tl.tuple) -> tl.tuple:
    sums = ()
    for i in tl.static_range(len(first)):
        sums += (values[i] + first[i],)
    return sums + values[len(first) :]


@triton.jit
def _times(values: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled = ()
    for i in tl.static_range(len(values)):
        scaled += (values[i] * factor,)
    return scaled


def record_to_points(
    recorder: Recorder,
    source: View,
    history: View | None,
    points: View,
    tilings: tuple[Tiling, ...],
    scaling: Scaling,
) -> None:
    """The amaxes must start as zeros. A history ends where the source's frames begin."""
    arguments, blocks, resources = block_arguments(source, points, tilings, to_points=True)
    history_axes, history_pixels = (), 0
    if history:
        frames, tiling = history.shape[FRAME.value], tilings[FRAME.value]
        earlier = replace(tiling, before=tiling.before - frames)
        history_axes = pixel_axes(history, (*tilings[:2], earlier, *tilings[3:]))
        inner = math.prod(len(each.matrix[0]) for each in tilings[3:])
        history_pixels = min(max(tiling.before, 1), len(tiling.matrix[0])) * inner
    speculates = scaling.lowest < scaling.highest
    few = min(blocks, _RESCALING_BLOCKS_PER_SM * recorder.device.sm_count)
    for measures in (True, False):
        recorder.launch(
            to_points,
            few if speculates and not measures else blocks,
            resources,
            early=True,
            source=source,
            history=history,
            points=points,
            scaling=scaling,
            source_axes=pixel_axes(source, tilings),
            history_axes=history_axes,
            blocks=blocks,
            HISTORY_PIXELS=history_pixels,
            MEASURES=measures,
            SPECULATES=speculates,
            **arguments,
        )


@triton.jit
def from_points(
    products: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,
    epilogue: KernelEpilogue,
    input_scaling: Scaling,
    partner_scaling: Scaling,  # whose batch is the result's channels
    axes: "tuple[TileAxis, ...]",
    channels: Channels,
    result_axes: "tuple[PixelAxis, ...]",
    residual_axes: "tuple[PixelAxis, ...]",
    MATRICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_C: tl.constexpr,
    POINTS: tl.constexpr,  # of a tile
    DOUBTS_SMALL: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Turn a [BLOCK_N, BLOCK_C] block of tiles of products into results, with their epilogue.

    A result that cannot be trusted is left to the repair as NaN: one that is not finite, one whose
    pixel is too small if the kernel DOUBTS_SMALL ones, or in a causal layer, one whose tile has a
    much larger later frame, which cancels only up to rounding.
    """
    await_previous(CHAINED)
    tiles, channel, live = block_at(tl.program_id(0), axes, channels, BLOCK_N, BLOCK_C)
    channel = channel.broadcast_to(BLOCK_N, BLOCK_C)  # so that terms load in the points' layout
    pointers = products + (point_offsets(tiles, axes) + channel)
    values = ()
    for _ in tl.static_range(POINTS):
        values += (tl.load(pointers, live, 0.0).to(tl.float32),)
        pointers += channels.point_pitch
    amaxes = load_amaxes(input_scaling, tiles, axes, axes[FRAME].points)
    own = tiles[0] * partner_scaling.group_pitch + channel * partner_scaling.batch_pitch
    partner_amax = tl.load(partner_scaling.amaxes + own, live, 0)
    amax = largest(amaxes)
    exponent = exponent_of(input_scaling, amax)
    factor = power_of_two(exponent) * power_of_two(exponent_of(partner_scaling, partner_amax))

    values = transformed(values, MATRICES)
    if DOUBTS_SMALL:
        large = large_pixels(values, amax.to(tl.float32, bitcast=True) * power_of_two(-exponent))
        large = tl.where(partner_amax == 0, -1, large)  # a filter of zeros is exact
    sums = ()
    for i in tl.static_range(len(values)):
        value = values[i] * factor
        is_right = tl.abs(value) < float("inf")
        if DOUBTS_SMALL:
            is_right &= large & (1 << i) != 0
        if len(amaxes) > 1:
            is_right &= later_frames_cancel(amaxes, i * axes[FRAME].pixels // len(values))
        sums += (tl.where(is_right, value, float("nan")),)
    # Every load comes before the first store, so that the epilogue's terms are loaded once.
    if residual is not None:
        added = load_pixels(residual, residual_axes, axes, tiles, channel, live, None)
    number = tiles[0] * channels.size + channel
    element: tl.constexpr = result.dtype.element_ty
    values = ()
    for i in tl.static_range(len(sums)):
        term = None if residual is None else added[i]
        values += (apply_epilogue(sums[i], bias, scale, term, epilogue, number, live, element),)
    offsets, masks = pixel_offsets(result_axes, axes, tiles, channel, live)
    checksums = 0.0
    for i in tl.static_range(len(values)):
        tl.store(result + offsets[i], values[i], masks[i])
        checksums += tl.where(masks[i], sums[i], 0.0)
    raise_unless_finite(alarm, tl.sum(checksums))


def record_from_points(
    recorder: Recorder,
    products: View,
    result: View,
    epilogue: Epilogue[View],
    tilings: tuple[Tiling, ...],
    input_scaling: Scaling,
    partner_scaling: Scaling,
    *,
    doubts_small: bool = False,
) -> None:
    """The recorder's alarm must be armed."""
    assert recorder.alarm
    arguments, blocks, resources = block_arguments(result, products, tilings, to_points=False)
    residual = epilogue.residual
    recorder.launch(
        from_points,
        blocks,
        resources,
        early=True,
        products=products,
        result=result,
        alarm=recorder.alarm.words,
        input_scaling=input_scaling,
        partner_scaling=partner_scaling,
        result_axes=pixel_axes(result, tilings),
        residual_axes=pixel_axes(residual, tilings) if residual else (),
        POINTS=products.shape[0],
        DOUBTS_SMALL=doubts_small,
        **epilogue_arguments(epilogue),
        **arguments,
    )
