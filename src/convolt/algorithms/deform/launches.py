"""Recording the launches of a deformable convolution and of its gradients."""

import math
from typing import Any

from convolt.algorithms.deform import staging, tiles
from convolt.algorithms.deform.layer import DeformLayer
from convolt.algorithms.deform.operands import Gradients
from convolt.algorithms.deform.tiles import Tile
from convolt.algorithms.lowering.copies import sum_axes
from convolt.kernels.gpu.deform import Shares, deform_gemm, deform_weight_grad
from convolt.kernels.gpu.deform_data_grad import PointShares, deform_data_grad
from convolt.kernels.gpu.deform_samples import SampleAxis, Sampling
from convolt.kernels.gpu.digits import Divisor, digits
from convolt.problems.integers import ceil_div
from convolt.problems.operand import ALIGNMENT
from convolt.runtime.arguments import Int, Scalar, pitches
from convolt.runtime.program import Program
from convolt.runtime.view import View

_FEWEST_SPLIT_TERMS = 4  # that repay the storing and adding of partial sums


def record_forward(program: Program, layer: DeformLayer, bias: View | None, output: View) -> None:
    """`output` has no gaps."""
    tile = tiles.sampling_tile(layer)
    inputs = staging.stage_input(program, layer)
    filters = staging.pack_weight(program, layer, tile)
    result, bias = layer.as_output(output), bias and bias.split(0, layer.rows)
    if layer.is_depthwise:  # a tile's rows are its channels
        tile, terms = tile._replace(rows=tile.width), layer.taps
    else:
        terms = _group_blocks(layer, tile)
    counts = (layer.groups, ceil_div(layer.pixels, tile.pixels), ceil_div(layer.rows, tile.rows))
    shares, programs = _shares(program, tile, counts, terms)
    splits = shares.split.radix.value
    partials = staging.sums_like(program, result, splits if splits > 1 else 0)
    is_planar = layer.rows == 1 or result.strides[-1] != 1
    vector = 1 if is_planar else result.vector(-1)
    program.launch(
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
        result_pitches=pitches(result, None if is_planar else -1, vector),
        partial_pitch=Int(result.numel if splits > 1 else 0, vector),
        row_count=Int(layer.rows, vector),
        shares=shares,
        PLANAR=is_planar,
    )
    if splits > 1:
        sum_axes(program, partials, result)


def record_backward(
    program: Program, layer: DeformLayer, grad_output: View, grads: Gradients[View]
) -> None:
    """The gradients have no gaps."""
    inputs = staging.stage_input(program, layer)
    gradients = staging.stage_gradient(program, layer, grad_output)
    if grads.weight:
        _record_weight_grad(program, layer, inputs, gradients, grads.weight)
    if grads.input or grads.offset or grads.mask:
        _record_data_grad(program, layer, inputs, gradients, grads)


def _record_weight_grad(
    program: Program, layer: DeformLayer, inputs: View, gradients: View, weight_grad: View
) -> None:
    tile = tiles.sampling_tile(layer)
    counts = (layer.groups, _group_blocks(layer, tile), ceil_div(layer.filter_rows, tile.rows))
    shares, programs = _shares(program, tile, counts, ceil_div(layer.pixels, tile.pixels))
    shape = (shares.split.radix.value, *staging.packed_shape(layer, tile))
    partials = program.scratch(shape, staging.sum_dtype(inputs))
    program.launch(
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
    sum_axes(program, partials, target)


def _record_data_grad(
    program: Program, layer: DeformLayer, inputs: View, gradients: View, grads: Gradients[View]
) -> None:
    tile = tiles.data_grad_tile(layer)
    filters = staging.pack_weight(program, layer, tile)
    input_sums = grads.input and staging.sums_like(program, inputs, 1)
    if input_sums:
        staging.clear(program, input_sums)
    offset_grads = grads.offset and layer.as_offset(grads.offset)
    mask_grads = grads.mask and layer.as_mask(grads.mask)
    tap_blocks = ceil_div(layer.taps, tile.taps)
    counts = (ceil_div(layer.pixels, tile.pixels), layer.offset_groups, tap_blocks)
    pixel_tile, offset_group, tap_block = digits(counts)
    channel_blocks = layer.segments // layer.offset_groups * layer.padded_channels // tile.width
    arguments = _sampling_arguments(layer, tile, inputs)
    if not (offset_grads or mask_grads):
        arguments["inputs"] = None
    program.launch(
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
        sum_axes(program, input_sums.slice(-1, 0, layer.channels), layer.as_input(grads.input))


def _group_blocks(layer: DeformLayer, tile: Tile) -> int:
    channel_blocks = layer.segments // layer.groups * layer.padded_channels // tile.width
    return channel_blocks * ceil_div(layer.taps, tile.taps)


def _shares(
    program: Program, tile: Tile, counts: tuple[int, int, int], terms: int
) -> tuple[Shares, int]:
    """Split sums among as many programs as the GPU runs at once. Also gives their number.

    `counts` are those of groups, tiles and blocks of rows.
    """
    room = program.device.processors * tile.resources.resident // math.prod(counts)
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
