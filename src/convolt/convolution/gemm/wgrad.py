"""Implicit GEMM for the weight gradient.

The model's figures are fitted to `benchmarks/sweep.py` on an H100.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution.gemm.loads import Source, load_pixels, source_arguments
from convolt.convolution.gemm.staging import readable_input, readable_output
from convolt.convolution.gemm.stores import is_channels_first
from convolt.convolution.layer import KERNEL, LayerViews
from convolt.convolution.repair import (
    arm_for_overhang,
    raise_unless_finite,
    swapped,
    weight_grad_alarm,
)
from convolt.core.algorithm import config_name
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div
from convolt.core.views import LINE_BYTES, LONGEST_AXIS, View
from convolt.device.gpu.copy import copy, sum_axes
from convolt.device.gpu.indexing import (
    Digit,
    Divisor,
    accumulator_type,
    admit_next,
    digit,
    digits,
    divide,
)
from convolt.device.gpu.walks import (
    BoxAxis,
    Boxes,
    Walk,
    WalkAxis,
    box_origin,
    cover,
    nth_tap,
    rows,
    split_phase,
    tap_ranges,
)
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_CHANNELS_FIRST_RUN = 16  # cells: a sector of 16-bit elements


_START_CLOCKS = 1500  # for a program to fill its pipeline
_STORE_CLOCKS = 0.2  # for a program to store one sum
_FOLD_CLOCKS = 0.004  # for the whole GPU to add one partial sum
_CHANNELS_FIRST_ROW_CLOCKS = (
    0.007  # more for a pixel, where each row of the gradient is a run of its own
)
_DILATED_COLUMN_CLOCKS = 0.04  # the same for each column, where taps share no cached rows
_SHALLOW_STRIDED = 1.15  # times as slow, since few of a strided layer's loads hit the L2 cache
_MOST_WAVES = 6
_FEWEST_STEPS = 4  # of a split


_BLOCK_ALIGNMENT = 16
_NARROW_ROWS = 64  # tiles of which wait for shared memory
_MOST_TILES_WITH_BIAS = 8
_LARGEST_TILE_WITH_BIAS = 128 * 128  # beside which registers hold further sums


class Shares(NamedTuple):
    """What each program sums. Those of one split run together, and so share its pixels in L2."""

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
    shares: Shares,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
    PANELS: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum PANELS tiles of ROWS output channels by COLUMNS input channels over a share of the boxes.

    Tiles: gradient [ROWS, PIXELS] @ input [PIXELS, COLUMNS], with the input shifted by the panel's
    tap. Each split of the pixels has its own partial sums, so no atomics are needed.
    Fast because: the panels share one load of the gradient, so narrow layers still do enough
    arithmetic for each byte.
    """
    admit_next(CHAINED)
    program = tl.program_id(0)
    split = digit(program, shares.split)
    group = digit(program, shares.group)
    row = tl.minimum(digit(program, shares.row_block) * ROWS, shares.last_row)
    first_panel = digit(program, shares.panel_set) * PANELS
    zeros = split_phase(tl.zeros((), tl.int32), walk)
    ranges = tap_ranges(zeros, zeros, walk, boxes)[0]

    taps = ()
    channels = ()
    shifts = ()
    sums = ()
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            column = (first_panel + panel) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
            index, channel = divide(column, partials.channel_divisor)
            channel = tl.where(index < partials.taps, channel, partials.channels)
            tap, shift, _ = nth_tap(index, ranges, zeros, walk)
        else:
            tap, shift, block = nth_tap(first_panel + panel, ranges, zeros, walk)
            channel = tl.minimum(block * COLUMNS, shares.last_column)
        taps += (tap,)
        channels += (channel,)
        shifts += (shift,)
        sums += (tl.zeros((ROWS, COLUMNS), accumulator_type(result.dtype.element_ty)),)
    totals = tl.zeros((ROWS, 16), sums[0].dtype)

    # From the end of memory, which a copy has left in the L2 cache.
    remaining = shares.boxes - split * shares.split_pitch
    for step in range(tl.minimum(tl.cdiv(remaining, shares.step_pitch), shares.steps)):
        origin = box_origin(remaining - 1 - step * shares.step_pitch, boxes)
        left = load_pixels(
            gradients, gradient_source, still, boxes, origin, zeros, group, row, ROWS, PIXELS
        )
        updated = ()
        for panel in tl.static_range(PANELS):
            right = load_pixels(
                inputs,
                input_source,
                walk,
                boxes,
                origin,
                shifts[panel],
                group,
                channels[panel],
                COLUMNS,
                PIXELS,
            )
            updated += (tl.dot(left, right.T, sums[panel], PRECISION, out_dtype=sums[panel].dtype),)
        sums = updated
        if bias_partials is not None:
            ones = tl.full((PIXELS, 16), 1, left.dtype)
            totals = tl.dot(left, ones, totals, PRECISION, out_dtype=totals.dtype)

    if is_armed == 1:
        checksums = tl.sum(sums[0], 1)
        for panel in tl.static_range(1, PANELS):
            checksums += tl.sum(sums[panel], 1)
        raise_unless_finite(alarm, checksums)
    rows = (row + tl.arange(0, ROWS))[:, None]
    start = split * partials.pitches[0] + group * partials.pitches[1] + rows * partials.pitches[3]
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            columns = channels[panel].T
            offsets = taps[panel].T * partials.pitches[2]
        else:
            columns = (channels[panel] + tl.arange(0, COLUMNS))[None, :]
            offsets = taps[panel] * partials.pitches[2]
        offsets += start + columns * partials.pitches[4]
        inside = (rows < partials.rows) & (columns < partials.channels)
        tl.store(result + offsets, sums[panel], inside)
    if bias_partials is not None:
        bias_partials += (split * shares.group.radix.value + group) * partials.rows + rows
        copies = tl.arange(0, 16)[None, :]
        is_first = (first_panel == 0) & (copies == 0)
        tl.store(bias_partials + copies, totals, is_first & (rows < partials.rows))


@dataclass(frozen=True)
class Wgrad:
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

    @property
    def walks(self) -> tuple[Walk, ...]:
        return tuple(map(Walk.forward, self.layer.slides))

    @property
    def writes_in_place(self) -> bool:
        """Whether the kernel can store whole vectors into the weight's gradient itself."""
        weight = self.layer.weight
        return weight.strides[2] == 1 and weight.merge(KERNEL, weight.rank) is not None

    def count_panels(self, columns: int) -> int:
        """Panels of `columns` that cover all taps and input channels."""
        if self.input_loader == "flat":
            return ceil_div(self.layer.taps * self.layer.in_channels, columns)
        return self.layer.taps * ceil_div(self.layer.in_channels, columns)

    def boxes(self, pixels: int) -> Boxes:
        extent = tuple(slide.output_size for slide in self.layer.slides)
        if "planar" in (self.input_loader, self.gradient_loader):
            return rows(extent, pixels)
        channels_first = is_channels_first(self.layer.input) or is_channels_first(self.layer.output)
        return cover(extent, pixels, _CHANNELS_FIRST_RUN if channels_first else 1)


@dataclass(frozen=True)
class Panels:
    rows: int
    columns: int
    panels: int
    pixels: int
    resources: Resources
    splits: int  # of the pixels, each with its own partial sums

    @property
    def name(self) -> str:
        return config_name(
            tile=(self.rows, self.columns, self.pixels),
            panels=self.panels,
            split_k=self.splits,
            **self.resources.settings,
        )


class _Shape(NamedTuple):
    rows: int
    columns: int
    panels: int
    warps: int
    blocks_per_sm: int
    pixel_clocks: float  # of a processor, to add one pixel to one tile

    @property
    def area(self) -> int:
        return self.rows * self.columns * self.panels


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


def timed_panels(correlation: Wgrad, device: Device) -> Iterator[tuple[Panels, float]]:
    """Every tiling that can run the correlation, with its likely time in clocks."""
    layer = correlation.layer
    itemsize = layer.input.dtype.itemsize
    uses_tma = {correlation.input_loader, correlation.gradient_loader} <= {"box", "planar"}
    shapes: tuple[_Shape, ...] = _TMA_SHAPES if uses_tma else _GATHER_SHAPES
    if itemsize > 2 and not layer.tf32:
        shapes = _EXACT_SHAPES
    pixels = LINE_BYTES // itemsize
    boxes = correlation.boxes(pixels).total
    row_clocks = _CHANNELS_FIRST_ROW_CLOCKS * (correlation.gradient_loader == "planar")
    column_clocks = _DILATED_COLUMN_CLOCKS * any(slide.dilation > 1 for slide in layer.slides[:-1])
    is_strided = any(slide.stride > 1 for slide in layer.slides)
    for shape in shapes:
        resources = Resources(shape.warps, 5 if uses_tma else 3, shape.blocks_per_sm)
        stage_bytes = (shape.rows + shape.columns * shape.panels) * LINE_BYTES
        resources = resources.fitted(device, stage_bytes)
        if resources.stages < 2:
            continue
        panel_sets = ceil_div(correlation.count_panels(shape.columns), shape.panels)
        tiles = layer.groups * ceil_div(layer.out_channels, shape.rows) * panel_sets
        slots = shape.blocks_per_sm * device.sm_count
        loading = shape.rows * row_clocks + shape.columns * shape.panels * column_clocks
        pixel_clocks = shape.pixel_clocks + loading
        if is_strided and uses_tma and shape.panels == 1 and resources.stages <= 3:
            pixel_clocks *= _SHALLOW_STRIDED
        for waves in range(_MOST_WAVES + 1):
            splits = max(min(waves * slots // tiles, boxes // _FEWEST_STEPS), 1)
            summing = ceil_div(boxes, splits) * pixels * pixel_clocks
            recorder = _START_CLOCKS + summing + shape.area * _STORE_CLOCKS
            clocks = ceil_div(tiles * splits, slots) * shape.blocks_per_sm * recorder
            clocks += layer.weight.numel * splits * _FOLD_CLOCKS if splits > 1 else 0
            yield Panels(shape.rows, shape.columns, shape.panels, pixels, resources, splits), clocks


def with_wide_side_as_rows(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """At stride 1 the gradient may as well slide over the input, which swaps a tile's sides."""
    gains = _NARROW_ROWS == layer.out_channels <= layer.in_channels // 2 and layer.taps > 1
    return swapped(recorder, layer) if gains and layer.can_swap and not layer.borders else layer


def candidates(recorder: Recorder, layer: LayerViews) -> dict[Panels, float]:
    return dict(timed_panels(Wgrad.of(recorder, layer), recorder.device))


def lower(recorder: Recorder, layer: LayerViews, panels: Panels) -> bool:
    """Returns whether it fills the bias's gradient too."""
    correlation = Wgrad.of(recorder, layer)
    if not _has_room_for_bias(correlation, panels):
        correlation = replace(correlation, layer=replace(correlation.layer, bias_grad=None))
    weight = correlation.layer.weight.move(2, -1)  # (group, out, *taps, in), as the kernel writes
    if panels.splits > 1:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        partials = recorder.scratch((panels.splits, *weight.shape), dtype)
        _launch(recorder, correlation, panels, partials)
        sum_axes(recorder, partials, weight)
    elif correlation.writes_in_place:
        _launch(recorder, correlation, panels, weight.expand(0))
    else:
        ordered = recorder.scratch(weight.shape, weight.dtype)
        _launch(recorder, correlation, panels, ordered.expand(0))
        copy(recorder, ordered, weight)
    return correlation.layer.bias_grad is not None


def _has_room_for_bias(correlation: Wgrad, panels: Panels) -> bool:
    """Every tile that reads a gradient sums it. With many, a pass of its own is cheaper."""
    tiles = ceil_div(correlation.count_panels(panels.columns), panels.panels)
    area = panels.rows * panels.columns * panels.panels
    is_exact = correlation.layer.output.dtype.itemsize == 2  # TF32 would round the terms
    return is_exact and tiles <= _MOST_TILES_WITH_BIAS and area <= _LARGEST_TILE_WITH_BIAS


def _last_start(channels: int, length: int) -> Int:
    """The last block overlaps its neighbour if it can. One that overhangs costs up to 45%."""
    overlaps = channels >= length and channels % _BLOCK_ALIGNMENT == 0
    return Int(channels - length if overlaps else LONGEST_AXIS, _BLOCK_ALIGNMENT)


def _launch(recorder: Recorder, correlation: Wgrad, panels: Panels, result: View) -> None:
    layer, walks = correlation.layer, correlation.walks
    still = [Walk(walk.pixels) for walk in walks]
    boxes = correlation.boxes(panels.pixels)
    arm_for_overhang(recorder, layer, boxes.shape)
    inputs, input_source = source_arguments(
        layer.input, correlation.input_loader, walks, boxes, panels.columns, tf32=layer.tf32
    )
    gradients, gradient_source = source_arguments(
        layer.output, correlation.gradient_loader, still, boxes, panels.rows, tf32=layer.tf32
    )

    result = result.flatten(KERNEL, result.rank - 1).move(KERNEL, 2)
    vector = result.vector(-1)
    bias_partials = layer.bias_grad and recorder.scratch(
        (panels.splits, *layer.bias_grad.shape), torch.float32
    )
    partials = Partials(
        Const(layer.taps),
        layer.out_channels,
        Int(layer.in_channels, vector),
        Divisor.of(layer.in_channels),
        pitches(result, -1, vector),
    )
    counts = (
        panels.splits,
        layer.groups,
        ceil_div(layer.out_channels, panels.rows),
        ceil_div(correlation.count_panels(panels.columns), panels.panels),
    )
    steps = ceil_div(boxes.total, panels.splits)
    # Splits take turns along the memory. Narrow tiles are up to 25% faster on runs of their own.
    box_pitches = (steps, 1) if panels.rows <= _NARROW_ROWS else (1, panels.splits)
    last_row = _last_start(layer.out_channels, panels.rows)
    last_column = _last_start(layer.in_channels, panels.columns)
    split, group, row_block, panel_set = digits(counts)
    shares = Shares(
        split, group, row_block, panel_set, boxes.total, steps, *box_pitches, last_row, last_column
    )
    recorder.launch(
        weight_grad_gemm,
        math.prod(counts),
        panels.resources,
        inputs=inputs,
        gradients=gradients,
        result=result,
        bias_partials=bias_partials,
        input_source=input_source,
        gradient_source=gradient_source,
        partials=partials,
        walk=tuple(walk.axis() for walk in walks),
        still=tuple(walk.axis() for walk in still),
        boxes=boxes.axes(),
        shares=shares,
        ROWS=panels.rows,
        COLUMNS=panels.columns,
        PIXELS=panels.pixels,
        PANELS=panels.panels,
        PRECISION="tf32" if layer.tf32 else "ieee",
        **weight_grad_alarm(recorder, layer),
    )
    if layer.bias_grad and bias_partials:
        sum_axes(recorder, bias_partials, layer.bias_grad)
