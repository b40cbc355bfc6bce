"""Implicit GEMM for the weight gradient: the kernel, its configs and its launches.

M runs over the output channels, N over the taps and input channels, and K over the pixels. The
figures of the model of time are fitted to `benchmarks/sweep.py` on an H100.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution import repair
from convolt.convolution.gemm.loads import TMA_LOADERS, Source, load_pixels, pixels_operand
from convolt.convolution.gemm.product import SECTOR_PIXELS
from convolt.convolution.gemm.staging import readable_input, readable_output
from convolt.convolution.layer import KERNEL, LayerViews, is_channels_first
from convolt.core.algorithm import config_name
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import LINE_BYTES, LONGEST_AXIS, View
from convolt.device.gpu import walks
from convolt.device.gpu.copy import copy, sum_axes
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Digit, Divisor, admit_next, digit, digits, divide
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, WalkAxis
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_START_CLOCKS = 1500  # for a CTA to fill its pipeline
_STORE_CLOCKS = 0.2  # for a CTA to store one element
_REDUCE_CLOCKS = 0.004  # for the whole GPU to add one partial sum
_CHANNELS_FIRST_ROW_CLOCKS = 0.007  # more for a pixel, where each row is a run of its own
_DILATED_COLUMN_CLOCKS = 0.04  # the same for each column, where taps share no cached rows
_SHALLOW_STRIDED = 1.15  # times as slow, since few of a strided layer's loads hit the L2 cache
_MOST_WAVES = 6
_FEWEST_STEPS = 4  # of a split
_BLOCK_ALIGNMENT = 16
_NARROW_ROWS = 64  # tiles of which wait for shared memory
_MOST_TILES_WITH_BIAS = 8
_LARGEST_TILE_WITH_BIAS = 128 * 128  # beside which registers hold the bias's accumulator
# Up to so many, summing the bias in every tile costs the GPU less than torch's sum costs the host.
_MOST_MACS_WITH_BIAS = 2**35
_TORCH_SUM_CLOCKS = 20_000  # that such a layer's config may lose to avoid that sum


class Schedule(NamedTuple):
    """What each CTA sums. Those of one split of K run together, and so share its pixels in L2."""

    split: Digit
    group: Digit
    row_block: Digit
    panel_set: Digit
    boxes: int
    steps: int  # the most boxes of one split
    split_pitch: int  # in boxes, as is the next
    step_pitch: int
    last_row: Scalar  # at which a tile may start, and the same for a panel
    last_column: Scalar


class Partials(NamedTuple):
    """A view of (split, group, tap, row, channel)."""

    taps: Const
    rows: Scalar
    channels: Scalar
    channel_divisor: Divisor
    pitches: tuple[Scalar, ...]


@triton.jit
def weight_grad_gemm(
    inputs: "tl.tensor | tl.tensor_descriptor",
    gradients: "tl.tensor | tl.tensor_descriptor",
    result: tl.tensor,
    bias_partials: tl.tensor,  # of (split, group, row)
    alarm: tl.tensor,
    is_armed: tl.tensor,
    input_source: Source,
    gradient_source: Source,
    partials: Partials,
    walk: "tuple[WalkAxis, ...]",
    still: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    BLOCK_M: tl.constexpr,  # output channels
    BLOCK_N: tl.constexpr,  # input channels of one tap, or for the flat loader of several
    BLOCK_K: tl.constexpr,  # pixels that one step sums, in one box
    PANELS: tl.constexpr,  # accumulator tiles side by side, each with its own tap or channels
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum PANELS tiles of [BLOCK_M, BLOCK_N] over one split of the pixels.

    Layout: inputs and gradients (group, channel, batch, *size); the result as in `Partials`.
    Tiles: gradient [BLOCK_M, BLOCK_K] @ input [BLOCK_K, BLOCK_N], with the input shifted by the
    panel's tap. Each split has its own partial sums, so no atomics are needed.
    Fast because: the panels share one load of the gradient, so narrow layers still do enough
    arithmetic for each byte.
    """
    admit_next(CHAINED)
    cta = tl.program_id(0)
    split = digit(cta, schedule.split)
    group = digit(cta, schedule.group)
    row = tl.minimum(digit(cta, schedule.row_block) * BLOCK_M, schedule.last_row)
    first_panel = digit(cta, schedule.panel_set) * PANELS
    zeros = walks.split_phase(tl.zeros((), tl.int32), walk)
    ranges = walks.tap_ranges(zeros, zeros, walk, boxes)[0]

    taps = ()
    channels = ()
    shifts = ()
    accs = ()
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            column = (first_panel + panel) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            index, channel = divide(column, partials.channel_divisor)
            channel = tl.where(index < partials.taps, channel, partials.channels)
            tap, shift, _ = walks.nth_tap(index, ranges, zeros, walk)
        else:
            tap, shift, block = walks.nth_tap(first_panel + panel, ranges, zeros, walk)
            channel = tl.minimum(block * BLOCK_N, schedule.last_column)
        taps += (tap,)
        channels += (channel,)
        shifts += (shift,)
        accs += (tl.zeros((BLOCK_M, BLOCK_N), accumulator_type(result.dtype.element_ty)),)
    bias_acc = tl.zeros((BLOCK_M, 16), accs[0].dtype)

    # From the end of memory, which a copy has left in the L2 cache.
    remaining = schedule.boxes - split * schedule.split_pitch
    for step in range(tl.minimum(tl.cdiv(remaining, schedule.step_pitch), schedule.steps)):
        origin = walks.box_origin(remaining - 1 - step * schedule.step_pitch, boxes)
        left = load_pixels(
            gradients, gradient_source, still, boxes, origin, zeros, group, row, BLOCK_M, BLOCK_K
        )
        updated = ()
        for panel in tl.static_range(PANELS):
            moved, first = shifts[panel], channels[panel]
            right = load_pixels(
                inputs, input_source, walk, boxes, origin, moved, group, first, BLOCK_N, BLOCK_K
            )
            updated += (tl.dot(left, right.T, accs[panel], PRECISION, out_dtype=accs[panel].dtype),)
        accs = updated
        if bias_partials is not None:
            ones = tl.full((BLOCK_K, 16), 1, left.dtype)
            bias_acc = tl.dot(left, ones, bias_acc, PRECISION, out_dtype=bias_acc.dtype)

    if is_armed == 1:
        checksums = tl.sum(accs[0], 1)
        for panel in tl.static_range(1, PANELS):
            checksums += tl.sum(accs[panel], 1)
        repair.raise_unless_finite(alarm, checksums)
    rows = (row + tl.arange(0, BLOCK_M))[:, None]
    start = split * partials.pitches[0] + group * partials.pitches[1] + rows * partials.pitches[3]
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            columns = channels[panel].T
            offsets = taps[panel].T * partials.pitches[2]
        else:
            columns = (channels[panel] + tl.arange(0, BLOCK_N))[None, :]
            offsets = taps[panel] * partials.pitches[2]
        offsets += start + columns * partials.pitches[4]
        inside = (rows < partials.rows) & (columns < partials.channels)
        tl.store(result + offsets, accs[panel], inside)
    if bias_partials is not None:
        bias_partials += (split * schedule.group.radix.value + group) * partials.rows + rows
        copies = tl.arange(0, 16)[None, :]
        is_first = (first_panel == 0) & (copies == 0)
        tl.store(bias_partials + copies, bias_acc, is_first & (rows < partials.rows))


@dataclass(frozen=True)
class Wgrad:
    """A layer whose activations the kernel can read, and their loaders."""

    layer: LayerViews
    input_loader: str
    gradient_loader: str

    @classmethod
    def of(cls, recorder: Recorder, layer: LayerViews) -> "Wgrad":
        """Records the copies, if any, that make both operands readable."""
        layer, input_loader = readable_input(recorder, layer.simplified())
        # Each copy may make more axes adjacent.
        layer, gradient_loader = readable_output(recorder, layer.simplified())
        gradient_loader = "gather" if gradient_loader == "flat" else gradient_loader  # has no taps
        return cls(layer.simplified(), input_loader, gradient_loader)

    def count_panel_sets(self, block_n: int, panels: int) -> int:
        """That cover all taps and input channels."""
        taps, channels = self.layer.taps, self.layer.in_channels
        if self.input_loader == "flat":
            return ceil_div(taps * channels, block_n * panels)
        return ceil_div(taps * ceil_div(channels, block_n), panels)

    def boxes(self, block_k: int) -> Boxes:
        extent = tuple(slide.output_size for slide in self.layer.slides)
        if "channels_first" in (self.input_loader, self.gradient_loader):
            return walks.rows(extent, block_k)
        channels_first = is_channels_first(self.layer.input) or is_channels_first(self.layer.output)
        return walks.cover(extent, block_k, SECTOR_PIXELS if channels_first else 1)


@dataclass(frozen=True)
class WgradConfig:
    block_m: int  # output channels
    block_n: int  # input channels of a panel
    block_k: int  # pixels that one step sums
    panels: int
    split_k: int
    resources: Resources

    @property
    def name(self) -> str:
        return config_name(
            tile=(self.block_m, self.block_n, self.block_k),
            panels=self.panels,
            split_k=self.split_k,
            **self.resources.settings,
        )


class _Shape(NamedTuple):
    block_m: int
    block_n: int
    panels: int
    warps: int
    blocks_per_sm: int
    pixel_clocks: float  # of an SM, to add one pixel to one tile


_TMA_SHAPES = (
    _Shape(128, 256, 1, 8, 1, 14.1),
    _Shape(256, 128, 1, 8, 1, 15.5),
    _Shape(128, 128, 3, 8, 1, 21.7),
    _Shape(128, 128, 1, 4, 2, 7.3),
    _Shape(128, 128, 1, 8, 1, 8.2),
    _Shape(128, 64, 3, 4, 1, 13.5),
    _Shape(128, 64, 1, 4, 3, 5.8),
    _Shape(64, 128, 1, 4, 2, 6.8),
    _Shape(64, 64, 3, 4, 2, 9.4),
    _Shape(64, 64, 1, 4, 3, 3.8),
)
_GATHER_SHAPES = (
    _Shape(128, 128, 1, 8, 1, 16),
    _Shape(64, 64, 1, 4, 2, 6),
    _Shape(16, 64, 1, 4, 2, 4),
)
_EXACT_SHAPES = (_Shape(64, 64, 1, 4, 2, 64), _Shape(16, 64, 1, 4, 2, 24))


def with_wide_side_as_rows(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """At stride 1 the gradient may as well slide over the input, which swaps a tile's sides."""
    gains = _NARROW_ROWS == layer.out_channels <= layer.in_channels // 2 and layer.taps > 1
    may_swap = layer.can_swap and not layer.borders
    return repair.swapped(recorder, layer) if gains and may_swap else layer


def candidates(recorder: Recorder, layer: LayerViews) -> dict[WgradConfig, float]:
    """Every config that can run the layer, with its likely time in clocks."""
    wgrad = Wgrad.of(recorder, layer)
    layer, itemsize = wgrad.layer, layer.input.dtype.itemsize
    uses_tma = wgrad.input_loader in TMA_LOADERS and wgrad.gradient_loader in TMA_LOADERS
    shapes: tuple[_Shape, ...] = _TMA_SHAPES if uses_tma else _GATHER_SHAPES
    if itemsize > 2 and not layer.tf32:
        shapes = _EXACT_SHAPES
    block_k = LINE_BYTES // itemsize
    boxes = wgrad.boxes(block_k).total
    row_clocks = _CHANNELS_FIRST_ROW_CLOCKS * (wgrad.gradient_loader == "channels_first")
    column_clocks = _DILATED_COLUMN_CLOCKS * any(slide.dilation > 1 for slide in layer.slides[:-1])
    is_strided = any(slide.stride > 1 for slide in layer.slides)
    found = {}
    for block_m, block_n, panels, warps, blocks_per_sm, pixel_clocks in shapes:
        most = Resources(warps, 5 if uses_tma else 3, blocks_per_sm)
        resources = most.fitted(recorder.device, (block_m + block_n * panels) * LINE_BYTES)
        if resources.stages < 2:
            continue
        row_blocks = ceil_div(layer.out_channels, block_m)
        tiles = layer.groups * row_blocks * wgrad.count_panel_sets(block_n, panels)
        slots = blocks_per_sm * recorder.device.sm_count
        pixel_clocks += block_m * row_clocks + block_n * panels * column_clocks
        if is_strided and uses_tma and panels == 1 and resources.stages <= 3:
            pixel_clocks *= _SHALLOW_STRIDED
        for waves in range(_MOST_WAVES + 1):
            split_k = max(min(waves * slots // tiles, boxes // _FEWEST_STEPS), 1)
            main_loop = ceil_div(boxes, split_k) * block_k * pixel_clocks
            cta_clocks = _START_CLOCKS + main_loop + block_m * block_n * panels * _STORE_CLOCKS
            clocks = ceil_div(tiles * split_k, slots) * blocks_per_sm * cta_clocks
            clocks += layer.weight.numel * split_k * _REDUCE_CLOCKS if split_k > 1 else 0
            config = WgradConfig(block_m, block_n, block_k, panels, split_k, resources)
            if layer.bias_grad and _has_few_macs(layer) and not _has_room_for_bias(wgrad, config):
                clocks += _TORCH_SUM_CLOCKS
            found[config] = clocks
    return found


def lower(recorder: Recorder, layer: LayerViews, config: WgradConfig) -> bool:
    """Returns whether it fills the bias's gradient too."""
    wgrad = Wgrad.of(recorder, layer)
    if not _has_room_for_bias(wgrad, config):
        wgrad = replace(wgrad, layer=replace(wgrad.layer, bias_grad=None))
    weight = wgrad.layer.weight.move(2, -1)  # (group, out, *taps, in), as the kernel writes
    if config.split_k > 1:
        partials = recorder.scratch((config.split_k, *weight.shape), sum_dtype(weight.dtype))
        _launch(recorder, wgrad, config, partials)
        sum_axes(recorder, partials, weight)
    elif weight.strides[-1] == 1 and weight.merge(2, weight.rank - 1):  # takes whole vectors
        _launch(recorder, wgrad, config, weight.expand(0))
    else:
        ordered = recorder.scratch(weight.shape, weight.dtype)
        _launch(recorder, wgrad, config, ordered.expand(0))
        copy(recorder, ordered, weight)
    return wgrad.layer.bias_grad is not None


def _has_room_for_bias(wgrad: Wgrad, config: WgradConfig) -> bool:
    """Every tile that reads a gradient sums it. With many, a pass of its own is cheaper."""
    are_few = wgrad.count_panel_sets(config.block_n, config.panels) <= _MOST_TILES_WITH_BIAS
    area = config.block_m * config.block_n * config.panels
    is_exact = wgrad.layer.output.dtype.itemsize == 2  # TF32 would round the terms
    return is_exact and (are_few or _has_few_macs(wgrad.layer)) and area <= _LARGEST_TILE_WITH_BIAS


def _has_few_macs(layer: LayerViews) -> bool:
    return layer.output.numel * layer.in_channels * layer.taps <= _MOST_MACS_WITH_BIAS


def _last_start(channels: int, length: int) -> Int:
    """The last block overlaps its neighbour if it can. One that overhangs costs up to 45%."""
    overlaps = channels >= length and channels % _BLOCK_ALIGNMENT == 0
    return Int(channels - length if overlaps else LONGEST_AXIS, _BLOCK_ALIGNMENT)


def _schedule(wgrad: Wgrad, config: WgradConfig, boxes: int) -> tuple[Schedule, int]:
    """And the number of CTAs."""
    layer, steps = wgrad.layer, ceil_div(boxes, config.split_k)
    panel_sets = wgrad.count_panel_sets(config.block_n, config.panels)
    counts = config.split_k, layer.groups, ceil_div(layer.out_channels, config.block_m), panel_sets
    # Splits take turns along the memory. Narrow tiles are up to 25% faster on runs of their own.
    box_pitches = (steps, 1) if config.block_m <= _NARROW_ROWS else (1, config.split_k)
    last_row = _last_start(layer.out_channels, config.block_m)
    last_column = _last_start(layer.in_channels, config.block_n)
    schedule = Schedule._make((*digits(counts), boxes, steps, *box_pitches, last_row, last_column))
    return schedule, math.prod(counts)


def _launch(recorder: Recorder, wgrad: Wgrad, config: WgradConfig, result: View) -> None:
    layer, tf32, boxes = wgrad.layer, wgrad.layer.tf32, wgrad.boxes(config.block_k)
    moving = [Walk.forward(slide) for slide in layer.slides]
    still = [Walk(walk.pixels) for walk in moving]
    inputs = layer.input, wgrad.input_loader, moving
    gradients = layer.output, wgrad.gradient_loader, still
    repair.arm_for_overhang(recorder, layer, *boxes.shape)
    bias_partials = layer.bias_grad
    if bias_partials and (config.split_k > 1 or bias_partials.strides != (1,)):
        bias_partials = recorder.scratch((config.split_k, *bias_partials.shape), torch.float32)
    result = result.flatten(KERNEL, result.rank - 1).move(KERNEL, 2)
    vector = result.vector(-1)
    channels = Int(layer.in_channels, vector), Divisor.of(layer.in_channels)
    schedule, ctas = _schedule(wgrad, config, boxes.total)
    recorder.launch(
        weight_grad_gemm,
        ctas,
        config.resources,
        inputs=pixels_operand(*inputs, boxes, config.block_n, tf32=tf32),
        gradients=pixels_operand(*gradients, boxes, config.block_m, tf32=tf32),
        result=result,
        bias_partials=bias_partials,
        input_source=Source.of(*inputs, tf32=tf32),
        gradient_source=Source.of(*gradients, tf32=tf32),
        partials=Partials(
            Const(layer.taps), layer.out_channels, *channels, pitches(result, -1, vector)
        ),
        walk=tuple(walk.axis() for walk in moving),
        still=tuple(walk.axis() for walk in still),
        boxes=boxes.axes(),
        schedule=schedule,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        PANELS=config.panels,
        PRECISION="tf32" if tf32 else "ieee",
        **repair.weight_grad_alarm(recorder, layer),
    )
    if layer.bias_grad and bias_partials and bias_partials is not layer.bias_grad:
        sum_axes(recorder, bias_partials, layer.bias_grad)
