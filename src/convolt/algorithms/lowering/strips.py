"""Launching the depthwise kernels, which keep strips of the last axis in registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from convolt.algorithms.layer import KERNEL, Layer
from convolt.algorithms.lowering.copies import sum_axes
from convolt.algorithms.lowering.padding import written_out
from convolt.algorithms.lowering.planes import (
    dense_copy,
    has_planes,
    in_planes,
    strip_epilogue,
    widest_load,
)
from convolt.algorithms.lowering.repair import arm_for_overhang, weight_grad_alarm
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.stencil import conv_strips, weight_grad_strips
from convolt.kernels.gpu.strips import Field, chunks_of, tables
from convolt.kernels.gpu.walks import Walk
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div, round_up
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, View

_WARP = 32
_MOST_UNROLLED = 100  # loads or sums of a lane; with more, compiling is slow and registers run out
_MOST_IDLE = 1.3  # lanes for each strip, where programs keep to one row


@dataclass(frozen=True)
class Strips:
    cells: int  # of a strip of the result, or for a weight gradient of the output
    vector: int  # channels of a lane, at most
    warps: int
    rows: int  # of taps that are unrolled, or for a weight gradient that one lane sums
    processor_lanes: int = 0  # that share a weight gradient's pixels


def candidates(layer: Layer) -> list[Strips]:
    """The likely fastest first, as fitted to `benchmarks/sweep.py` on an H100."""
    layer = layer.simplified()
    *outer, slide = layer.slides
    row_taps = outer[-1].taps if outer else 1
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    leader = _channels(layer.output if layer.computes is Pass.FORWARD else layer.input)
    planar = has_planes(leader)
    width = layer.input.vector(-1) if planar else 1

    def strips(cells: int, vector: int, lanes: int = 0) -> Strips:
        loads = row_taps * ((cells - 1) * slide.stride + slide.span) // width
        sums = row_taps * slide.taps * (vector if sums_pixels else 4)
        rows = row_taps if max(loads, sums) <= _MOST_UNROLLED else 1
        is_one_row = planar and layer.taps == slide.taps and not sums_pixels
        return Strips(cells, vector, 2 if is_one_row else 4, rows, lanes)

    # Longer strips share more of their loads, which pays where arithmetic is the limit.
    if planar and sums_pixels:
        shapes = [strips(8, 1, 1024), strips(16, 1, 2048)]
        is_second = layer.taps > row_taps * slide.taps and slide.stride == 1
    elif planar:
        shapes = [strips(8, 1), strips(16, 1)]
        is_second = min(row_taps, slide.taps) > 4
        if slide.stride > 1:
            is_second = layer.computes is Pass.INPUT_GRAD
    elif sums_pixels:
        shapes = [strips(8, 2, 512), strips(4, 4, 512)]
        fits = row_taps * slide.taps * 4 <= _MOST_UNROLLED and leader.vector(0) >= 4
        is_second = fits and slide.taps <= 4 * slide.stride
    else:
        skips_cells = slide.stride > 1 and layer.computes is Pass.FORWARD
        shapes = [strips(4 if skips_cells else 8, 4), strips(14, 2)]
        is_second = slide.taps > 16
    return shapes[::-1] if is_second else shapes


def lower(program: Program, layer: Layer, strips: Strips) -> None:
    layer = layer.simplified()
    leader = layer.output if layer.computes is Pass.FORWARD else layer.input
    if layer.slides[-1].repeats_cells and has_planes(_channels(leader)):
        layer = written_out(program, layer)  # a vector of cells cannot follow such padding
    if layer.computes is Pass.WEIGHT_GRAD:
        _weight_grad(program, layer, strips)
    else:
        _convolve(program, layer, strips)


def _convolve(program: Program, layer: Layer, strips: Strips) -> None:
    multiplier = layer.out_channels
    source, target = _channels(layer.input), _channels(layer.output)
    weight = _channels(layer.weight).flatten(1, KERNEL)
    walks = [Walk.forward(slide) for slide in layer.slides]
    fanout, epilogue = multiplier, layer.epilogue.reshaped(_channels)
    modes = [slide.effective_mode for slide in layer.slides]
    if layer.computes is Pass.INPUT_GRAD:
        source, target, fanout = target, source, 1
        weight = weight.flip(range(1, weight.rank))
        walks = [Walk.backward(slide) for slide in layer.slides]
    planar = has_planes(target)
    source = in_planes(program, source, planar=planar)
    if (layer.computes is Pass.INPUT_GRAD and multiplier > 1) or len(walks) == 1:
        # The outputs that one input channel feeds are summed like the taps of a further axis.
        members = multiplier // fanout
        source, weight = source.split(0, members), weight.split(0, members)
        target, epilogue = target.expand(1), epilogue.reshaped(lambda view: view.expand(1))
        walks.insert(0, Walk(1, members))
        modes.insert(0, "zeros")
    *outer, walk = walks
    weight = _packed(program, weight, planar=planar)

    cells = round_up(strips.cells, walk.phases)
    step = cells * walk.stride // walk.phases
    reads = [
        [
            (tap, reach // walk.phases)
            for tap in range(walk.taps)
            if (reach := cell * walk.stride + walk.offset + tap * walk.dilation) % walk.phases == 0
        ]
        for cell in range(cells)
    ]
    chunks, terms = tables(reads, widest_load(source, step, planar=planar))
    history = layer.history and _channels(layer.history)
    vector = _vector(strips, (source, target, history or source), planar or multiplier > 1)
    past = past_chunks = past_terms = None
    if history:
        past = Field.of(history, step, 0 if planar else vector, fanout, modes)
        if len(outer) == 1:  # it lies before the last axis, where few of a strip's taps reach
            frames = history.shape[-1]
            reads = [[(tap, cell + frames) for tap, cell in own if cell < 0] for own in reads]
        past_chunks, past_terms = tables(reads, widest_load(history, step, planar=planar))
    lanes, row = strips.warps * _WARP, ceil_div(target.shape[-1], cells)
    one_row = planar and round_up(row, lanes) <= _MOST_IDLE * row
    counts = (
        target.shape[0] // vector,
        *target.shape[1:-1],
        round_up(row, lanes if one_row else 1),
    )
    program.launch(
        conv_strips,
        ceil_div(math.prod(counts), lanes),
        Resources(strips.warps),
        early=True,
        activations=source,
        filters=weight,
        history=history,
        result=target,
        source=Field.of(source, step, 0 if planar else vector, fanout, modes),
        past=past,
        target=Field.of(target, cells, 0 if planar else vector),
        weight_pitches=pitches(weight, 2 if planar else 0, vector),
        walk=tuple(each.axis() for each in outer),
        places=digits(counts, _fastest_first(target, planar)),
        lanes=math.prod(counts),
        LANES=lanes,
        VECTOR=vector,
        PLANAR=planar,
        ONE_ROW=one_row,
        ROWS=math.prod(_most_taps(each) for each in outer),
        UNROLL=min(strips.rows, _most_taps(outer[-1])),
        TAPS=walk.taps,
        CHUNKS=chunks,
        TERMS=terms,
        PAST_CHUNKS=past_chunks,
        PAST_TERMS=past_terms,
        **strip_epilogue(program, epilogue, cells, 0 if planar else vector),
    )


def _weight_grad(program: Program, layer: Layer, strips: Strips) -> None:
    source = _channels(layer.input)
    planar = has_planes(source)
    gradient = in_planes(program, _channels(layer.output), planar=planar)
    walks = [Walk.forward(slide) for slide in layer.slides]
    modes = [slide.effective_mode for slide in layer.slides]
    if len(walks) == 1:
        source, gradient = source.expand(1), gradient.expand(1)
        walks, modes = [Walk(1), *walks], ["zeros", *modes]
    *outer, walk = walks

    cells, step = strips.cells, strips.cells * walk.stride
    reads = [
        [(cell, cell * walk.stride + walk.offset + tap * walk.dilation) for cell in range(cells)]
        for tap in range(walk.taps)
    ]
    chunks, terms = tables(reads, widest_load(source, step, planar=planar))
    vector = _vector(strips, (source, gradient), planar or layer.out_channels > 1)
    channels, rows = gradient.shape[0], layer.taps // walk.taps
    counts = (*gradient.shape[1:-1], ceil_div(gradient.shape[-1], cells))
    owners = channels // vector * (rows // strips.rows)
    splits = max(strips.processor_lanes * program.device.processors // owners, 1)
    splits = min(round_up(splits, _WARP if planar else 1), math.prod(counts))

    arm_for_overhang(program, layer, (1,) * (len(layer.slides) - 1) + (cells,))
    weight = _channels(layer.weight)
    partials = _partial_sums(program, weight, splits, planar)
    bias_partials = layer.bias_grad and _partial_sums(program, layer.bias_grad, splits, planar)
    matrix = partials.flatten(2, partials.rank - 1)
    lanes = strips.warps * _WARP
    order = [axis - 1 for axis in _fastest_first(gradient, planar) if axis > 0]
    program.launch(
        weight_grad_strips,
        ceil_div(owners * splits, lanes),
        Resources(strips.warps),
        inputs=source,
        gradients=gradient,
        partials=matrix,
        bias_partials=bias_partials,
        source=Field.of(source, step, 0 if planar else vector, layer.out_channels, modes),
        gradient=Field.of(gradient, cells, 0 if planar else vector),
        partial_pitches=pitches(matrix, 0 if planar else 1, vector),
        bias_pitches=pitches(bias_partials, None) if bias_partials else None,
        walk=tuple(each.axis() for each in outer),
        shares=digits(
            (splits, channels // vector, rows // strips.rows), (0, 2, 1) if planar else (1, 2, 0)
        ),
        places=digits(counts, order),
        lanes=owners * splits,
        strips=math.prod(counts),
        splits=splits,
        LANES=lanes,
        VECTOR=vector,
        ROWS=strips.rows,
        CHUNKS=chunks,
        GRADIENT_CHUNKS=chunks_of(range(cells), widest_load(gradient, cells, planar=planar))[0],
        TERMS=terms,
        **weight_grad_alarm(program, layer),
    )
    sum_axes(program, partials, weight)
    if layer.bias_grad and bias_partials:
        sum_axes(program, bias_partials, layer.bias_grad)


def _partial_sums(program: Program, result: View, splits: int, planar: bool) -> View:
    """As (split, channel, ...), with neighbouring lanes' sums together."""
    dtype = torch.promote_types(result.dtype, torch.float32)
    if planar:
        return program.scratch((*result.shape, splits), dtype).move(-1, 0)
    return program.scratch((splits, *result.move(0, -1).shape), dtype).move(-1, 1)


def _channels(view: View) -> View:
    """With one axis for the channels of all groups."""
    return view.flatten(0, BATCH)


def _packed(program: Program, weight: View, *, planar: bool) -> View:
    """As (channel, row of taps, tap), with the channels contiguous if the lanes' are."""
    matrix = weight.merge(1, weight.rank - 1)
    if matrix and planar:
        return matrix
    return dense_copy(program, weight, planar=planar).flatten(1, weight.rank - 1)


def _vector(strips: Strips, views: Sequence[View], single: bool) -> int:
    return 1 if single else math.gcd(strips.vector, *(view.vector(0) for view in views))


def _fastest_first(view: View, planar: bool) -> list[int]:
    """The order of the lanes. A program should hold neighbouring rows, which share their loads."""
    last = view.rank - 1
    if planar:
        return [*range(last, 1, -1), 0, 1]
    return [0, last - 1, last, *range(last - 2, 0, -1)] if last > 2 else [0, 2, 1]


def _most_taps(walk: Walk) -> int:
    """Of any one phase."""
    return ceil_div(walk.taps, walk.tap_step)
