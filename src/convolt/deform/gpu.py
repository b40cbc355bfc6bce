"""Recording the launches of a deformable convolution and of its gradients."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from convolt.core.geometry import Window, ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, LINE_BYTES, View
from convolt.deform.gpu_kernels import (
    PointShares,
    Shares,
    deform_data_grad,
    deform_gemm,
    deform_weight_grad,
)
from convolt.deform.gpu_samples import SampleAxis, Sampling
from convolt.deform.problem import Gradients, Operands
from convolt.device.gpu.copy import copy, sum_axes
from convolt.device.gpu.indexing import Divisor, digits
from convolt.runtime.arguments import Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_CHANNEL_MULTIPLES = (64, 32, 16, 8, 4, 2, 1)
_MOST_PADDING = 4 / 3


_SHORTEST_SIDE = 16  # of a `tl.dot`
_SAMPLING_ROWS = 256  # making a sample takes about as long as multiplying it with this many rows
_LOADS_IN_FLIGHT = 8  # vectors for each lane
_WIDE = Resources(warps=8, blocks_per_sm=2)
_NARROW = Resources(warps=4, blocks_per_sm=4)


_SECTOR_BYTES = 32  # the least that a cache moves


_FEWEST_SPLIT_TERMS = 4  # that repay the storing and adding of partial sums


@dataclass(frozen=True)
class DeformLayer:
    """Input channels come in segments: runs that share a weight group and an offset group."""

    window: Window
    operands: Operands[View]
    tf32: bool

    @property
    def itemsize(self) -> int:
        return self.operands.input.dtype.itemsize

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def pixels(self) -> int:
        """Of the output, over the whole batch."""
        batch, _, *size = self.operands.offset.shape
        return batch * math.prod(size)

    @property
    def is_depthwise(self) -> bool:
        input, _, weight, _ = self.operands
        return weight.shape[:2] == (input.shape[1], 1)

    @property
    def groups(self) -> int:
        """Of weights. A depthwise layer makes one of all channels that share their positions."""
        if self.is_depthwise:
            return self.offset_groups
        return self.operands.input.shape[1] // self.operands.weight.shape[1]

    @property
    def offset_groups(self) -> int:
        return self.operands.offset.shape[1] // (self.taps * self.window.rank)

    @property
    def segments(self) -> int:
        return math.lcm(self.groups, self.offset_groups)

    @property
    def rows(self) -> int:
        """Output channels in a weight group."""
        return self.operands.weight.shape[0] // self.groups

    @property
    def filter_rows(self) -> int:
        """Weights that meet each sample."""
        return 1 if self.is_depthwise else self.rows

    @property
    def channels(self) -> int:
        """In a segment."""
        return self.operands.input.shape[1] // self.segments

    @property
    def padded_channels(self) -> int:
        """A multiple of every tile's width, so that no access needs a mask for channels."""
        padded = (round_up(self.channels, multiple) for multiple in _CHANNEL_MULTIPLES)
        return next(count for count in padded if count <= _MOST_PADDING * self.channels)

    def as_input(self, view: View) -> View:
        """(batch, *cell, segment, channel)"""
        return view.move(1, -1).split(-1, self.channels)

    def as_offset(self, view: View) -> View:
        """(batch, *pixel, offset group, tap, axis)"""
        return view.move(1, -1).split(-1, self.window.rank).split(-2, self.taps)

    def as_mask(self, view: View) -> View:
        """(batch, *pixel, offset group, tap)"""
        return view.move(1, -1).split(-1, self.taps)

    def as_output(self, view: View) -> View:
        """(batch, *pixel, group, row)"""
        return view.move(1, -1).split(-1, self.rows)

    def as_weight(self, view: View) -> View:
        """(group, segment in it, row, tap, channel), of a view whose taps make one axis."""
        by_tap = view.flatten(2, view.rank)
        if self.is_depthwise:
            return by_tap.split(0, self.channels).move(1, -1).expand(1)
        return by_tap.split(1, self.channels).split(0, self.rows).permute((0, 2, 1, 4, 3))


class Tile(NamedTuple):
    rows: int
    pixels: int
    taps: int
    width: int  # channels
    resources: Resources


def sampling_tile(layer: DeformLayer) -> Tile:
    """For the forward pass and the weight gradient."""
    return _tile(layer, _most_rows(layer), stages=2 if layer.itemsize == 2 else 1)


def data_grad_tile(layer: DeformLayer) -> Tile:
    """Its rows are the steps of a loop."""
    return _tile(layer, LINE_BYTES // layer.itemsize, stages=3)


def _tile(layer: DeformLayer, most_rows: int, stages: int) -> Tile:
    """Only wide tiles gain from loads that run `stages` ahead; narrow ones lose up to half."""
    width = math.gcd(layer.padded_channels, LINE_BYTES // layer.itemsize)
    if layer.is_depthwise:
        rows, taps = 1, 1
    else:
        rows, taps = _rows(layer, most_rows), ceil_div(_SHORTEST_SIDE, width)
    vectors = taps * ceil_div(width * layer.itemsize, ALIGNMENT)  # in one corner of a pixel
    is_wide = rows > 64 or (rows == 64 and vectors == 8)
    resources = _WIDE._replace(stages=stages) if is_wide else _NARROW
    loads = 32 * resources.warps * _LOADS_IN_FLIGHT // 2**layer.window.rank
    pixels = max(loads // vectors, _SHORTEST_SIDE)
    return Tile(rows, pixels if layer.is_depthwise else min(pixels, 64), taps, width, resources)


def _most_rows(layer: DeformLayer) -> int:
    """Without tensor cores, the operands take registers too."""
    return 256 if layer.tf32 or layer.itemsize == 2 else {4: 128, 8: 32}[layer.itemsize]


def _rows(layer: DeformLayer, most: int) -> int:
    """Each block of rows makes the samples again, so a half-empty tile may beat two full ones."""
    sides = (1 << bits for bits in range(_SHORTEST_SIDE.bit_length() - 1, most.bit_length()))
    return min(sides, key=lambda rows: ceil_div(layer.rows, rows) * (rows + _SAMPLING_ROWS))


def stage_input(recorder: Recorder, layer: DeformLayer) -> View:
    """The input with each corner's channels together, in a tensor that has no gaps."""
    source = layer.as_input(layer.operands.input)
    whole = source.merge(0, source.rank)
    is_dense = whole is not None and whole.strides == (1,) and source.aligned
    if is_dense and _fills_sectors(source) and layer.channels == layer.padded_channels:
        return source
    # Each segment is an image of its own, so that neighbouring corners share a cache line.
    batch, *size, segments, _ = source.shape
    images = recorder.scratch((batch, segments, *size, layer.padded_channels), source.dtype)
    copy(recorder, source, images.move(1, -2))
    return images.move(1, -2)


def stage_gradient(recorder: Recorder, layer: DeformLayer, grad_output: View) -> View:
    """The output's gradient as (flat pixel, group, row), with rows in whole vectors."""
    source = layer.as_output(grad_output)
    vector = min(ALIGNMENT // source.dtype.itemsize, next_power_of_2(layer.rows))
    flat = source.merge(0, source.rank - 2)
    if flat and flat.vector(-1) >= vector and _fills_sectors(flat):
        return flat
    *pixels, groups, rows = source.shape
    staged = recorder.scratch((groups, *pixels, round_up(rows, vector)), source.dtype).move(0, -2)
    copy(recorder, source, staged)
    return staged.flatten(0, len(pixels))


def _fills_sectors(view: View) -> bool:
    """Whether reading one of the runs that lie side by side in a pixel fetches little else."""
    runs, length = view.shape[-2:]
    return runs == 1 or length * view.dtype.itemsize >= _SECTOR_BYTES


def pack_weight(recorder: Recorder, layer: DeformLayer, tile: Tile) -> View:
    """The weight as (segment, row, tap, channel), in whole tiles."""
    weight = layer.operands.weight
    if not weight.merge(2, weight.rank):
        weight = recorder.scratch(weight.shape, weight.dtype)
        copy(recorder, layer.operands.weight, weight)
    packed = recorder.scratch(packed_shape(layer, tile), weight.dtype)
    copy(recorder, layer.as_weight(weight), packed)
    return packed.flatten(0, 2)


def packed_shape(layer: DeformLayer, tile: Tile) -> tuple[int, ...]:
    """That of `DeformLayer.as_weight`, in whole tiles."""
    rows, taps = round_up(layer.filter_rows, tile.rows), round_up(layer.taps, tile.taps)
    return layer.groups, layer.segments // layer.groups, rows, taps, layer.padded_channels


def sums_like(recorder: Recorder, view: View, count: int) -> View:
    """Scratch for `count` sets of sums, each laid out as a view that has no gaps."""
    memory = recorder.scratch((count, view.numel), sum_dtype(view))
    return replace(memory, shape=(count, *view.shape), strides=(view.numel, *view.strides))


def clear(recorder: Recorder, view: View) -> None:
    """Fill a view that has no gaps with zeros, as the padding of nothing."""
    flat = replace(view, shape=(view.numel,), strides=(1,))
    copy(recorder, flat.slice(0, 0, 0), flat)


def sum_dtype(view: View) -> torch.dtype:
    return torch.promote_types(view.dtype, torch.float32)


def record_forward(recorder: Recorder, layer: DeformLayer, bias: View | None, output: View) -> None:
    """`output` has no gaps."""
    tile = sampling_tile(layer)
    inputs = stage_input(recorder, layer)
    filters = pack_weight(recorder, layer, tile)
    result, bias = layer.as_output(output), bias and bias.split(0, layer.rows)
    if layer.is_depthwise:  # a tile's rows are its channels
        tile, terms = tile._replace(rows=tile.width), layer.taps
    else:
        terms = _group_blocks(layer, tile)
    counts = (layer.groups, ceil_div(layer.pixels, tile.pixels), ceil_div(layer.rows, tile.rows))
    shares, programs = _shares(recorder, tile, counts, terms)
    splits = shares.split.radix.value
    partials = sums_like(recorder, result, splits if splits > 1 else 0)
    is_channels_first = layer.rows == 1 or result.strides[-1] != 1
    vector = 1 if is_channels_first else result.vector(-1)
    recorder.launch(
        deform_gemm,
        programs,
        tile.resources,
        **_sampling_arguments(layer, tile, inputs),
        filters=filters,
        bias=bias,
        result=result,
        partials=partials,
        filter_pitches=_vector_pitches(filters, tile.width),
        bias_pitches=bias and pitches(bias, None),
        result_pitches=pitches(result, None if is_channels_first else -1, vector),
        partial_pitch=Int(result.numel if splits > 1 else 0, vector),
        row_count=Int(layer.rows, vector),
        shares=shares,
        CHANNELS_FIRST=is_channels_first,
    )
    if splits > 1:
        sum_axes(recorder, partials, result)


def record_backward(
    recorder: Recorder, layer: DeformLayer, grad_output: View, grads: Gradients[View]
) -> None:
    """The gradients have no gaps."""
    inputs = stage_input(recorder, layer)
    gradients = stage_gradient(recorder, layer, grad_output)
    if grads.weight:
        _record_weight_grad(recorder, layer, inputs, gradients, grads.weight)
    if grads.input or grads.offset or grads.mask:
        _record_data_grad(recorder, layer, inputs, gradients, grads)


def _record_weight_grad(
    recorder: Recorder, layer: DeformLayer, inputs: View, gradients: View, weight_grad: View
) -> None:
    tile = sampling_tile(layer)
    counts = (layer.groups, _group_blocks(layer, tile), ceil_div(layer.filter_rows, tile.rows))
    shares, programs = _shares(recorder, tile, counts, ceil_div(layer.pixels, tile.pixels))
    shape = (shares.split.radix.value, *packed_shape(layer, tile))
    partials = recorder.scratch(shape, sum_dtype(inputs))
    recorder.launch(
        deform_weight_grad,
        programs,
        tile.resources,
        **_sampling_arguments(layer, tile, inputs),
        **_gradient_arguments(gradients),
        partials=partials,
        partial_pitches=_vector_pitches(partials.flatten(1, 3), tile.width),
        shares=shares,
    )
    target = layer.as_weight(weight_grad)
    for axis, size in enumerate(target.shape, 1):
        partials = partials.slice(axis, 0, size)
    sum_axes(recorder, partials, target)


def _record_data_grad(
    recorder: Recorder, layer: DeformLayer, inputs: View, gradients: View, grads: Gradients[View]
) -> None:
    tile = data_grad_tile(layer)
    filters = pack_weight(recorder, layer, tile)
    input_sums = grads.input and sums_like(recorder, inputs, 1)
    if input_sums:
        clear(recorder, input_sums)
    offset_grads = grads.offset and layer.as_offset(grads.offset)
    mask_grads = grads.mask and layer.as_mask(grads.mask)
    tap_blocks = ceil_div(layer.taps, tile.taps)
    counts = (ceil_div(layer.pixels, tile.pixels), layer.offset_groups, tap_blocks)
    pixel_tile, offset_group, tap_block = digits(counts)
    channel_blocks = layer.segments // layer.offset_groups * layer.padded_channels // tile.width
    arguments = _sampling_arguments(layer, tile, inputs)
    if not (offset_grads or mask_grads):
        arguments["inputs"] = None
    recorder.launch(
        deform_data_grad,
        math.prod(counts),
        tile.resources,
        **arguments,
        **_gradient_arguments(gradients),
        filters=filters,
        input_sums=input_sums,
        offset_grads=offset_grads,
        mask_grads=mask_grads,
        filter_pitches=_vector_pitches(filters, tile.width),
        offset_grad_pitches=offset_grads and pitches(offset_grads, None),
        mask_grad_pitches=mask_grads and pitches(mask_grads, None),
        shares=PointShares(
            pixel_tile,
            offset_group,
            tap_block,
            channel_blocks,
            Divisor.of(layer.segments // layer.groups),
        ),
    )
    if grads.input and input_sums:
        sum_axes(recorder, input_sums.slice(-1, 0, layer.channels), layer.as_input(grads.input))


def _group_blocks(layer: DeformLayer, tile: Tile) -> int:
    channel_blocks = layer.segments // layer.groups * layer.padded_channels // tile.width
    return channel_blocks * ceil_div(layer.taps, tile.taps)


def _shares(
    recorder: Recorder, tile: Tile, counts: tuple[int, int, int], terms: int
) -> tuple[Shares, int]:
    """Split sums among as many programs as the GPU runs at once. Also gives their number.

    `counts` are those of groups, tiles and blocks of rows.
    """
    room = recorder.device.sm_count * tile.resources.blocks_per_sm // math.prod(counts)
    split_terms = max(ceil_div(terms, max(room, 1)), _FEWEST_SPLIT_TERMS)
    splits = ceil_div(terms, split_terms)
    split, group, own_tile, row_block = digits((splits, *counts))
    return Shares(split, group, own_tile, row_block, terms, split_terms), splits * math.prod(counts)


def _sampling_arguments(layer: DeformLayer, tile: Tile, inputs: View) -> dict[str, Any]:
    window, mask = layer.window, layer.operands.mask
    offsets, masks = layer.as_offset(layer.operands.offset), mask and layer.as_mask(mask)
    axes = tuple(
        SampleAxis(
            inputs.shape[1 + axis],
            Divisor.of(offsets.shape[1 + axis]),
            Divisor.of(window.kernel[axis]),
            window.stride[axis],
            window.dilation[axis],
            window.before[axis],
        )
        for axis in range(window.rank)
    )
    return {
        "inputs": inputs,
        "offsets": offsets,
        "masks": masks,
        "input_pitches": _vector_pitches(inputs, tile.width),
        "offset_pitches": pitches(offsets, None),
        "mask_pitches": masks and pitches(masks, None),
        "sampling": Sampling(
            axes,
            layer.pixels,
            layer.taps,
            Divisor.of(ceil_div(layer.taps, tile.taps)),
            Divisor.of(layer.padded_channels // tile.width),
            Divisor.of(layer.segments // layer.offset_groups),
        ),
        "ROWS": tile.rows,
        "PIXELS": tile.pixels,
        "TAPS": tile.taps,
        "WIDTH": tile.width,
        "PRECISION": "tf32" if layer.tf32 else "ieee",
        "DEPTHWISE": layer.is_depthwise,
    }


def _gradient_arguments(gradients: View) -> dict[str, Any]:
    vector = gradients.vector(-1)
    return {
        "gradients": gradients,
        "gradient_pitches": pitches(gradients, -1, vector),
        "row_count": Int(gradients.shape[-1], vector),
    }


def _vector_pitches(view: View, width: int) -> tuple[Scalar, ...]:
    """For a view whose last axis is read `width` elements at a time."""
    return pitches(view, -1, min(width, ALIGNMENT // view.dtype.itemsize))
