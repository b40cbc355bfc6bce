"""Launching the depthwise kernels, which keep strips of the last axis in registers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from convolt.algorithms.layer import KERNEL, Layer
from convolt.algorithms.lowering.copies import copy, sum_first_axis
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.stencil import Field, conv_strips, weight_grad_strips
from convolt.kernels.gpu.walks import Walk
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div, round_up
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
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
    planar = _is_planar(leader)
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
    if layer.computes is Pass.WEIGHT_GRAD:
        _weight_grad(program, layer, strips)
    else:
        _convolve(program, layer, strips)


def _convolve(program: Program, layer: Layer, strips: Strips) -> None:
    multiplier = layer.out_channels
    source, target = _channels(layer.input), _channels(layer.output)
    weight = _channels(layer.weight).flatten(1, KERNEL)
    walks = [Walk.forward(slide) for slide in layer.slides]
    fanout = multiplier
    if layer.computes is Pass.INPUT_GRAD:
        source, target, fanout = target, source, 1
        weight = weight.flip(range(1, weight.rank))
        walks = [Walk.backward(slide) for slide in layer.slides]
    planar = _is_planar(target)
    source = _in_order(program, source, planar=planar)
    if (layer.computes is Pass.INPUT_GRAD and multiplier > 1) or len(walks) == 1:
        # The outputs that one input channel feeds are summed like the taps of a further axis.
        members = multiplier // fanout
        source, weight = source.split(0, members), weight.split(0, members)
        target = target.expand(1)
        walks.insert(0, Walk(1, members))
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
    chunks, place = _chunks({cell for pairs in reads for _, cell in pairs}, source, step, planar)
    vector = _vector(strips, (source, target), planar or multiplier > 1)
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
        bias=layer.bias,
        result=target,
        source=_field(source, step, vector, planar, fanout),
        target=_field(target, cells, vector, planar),
        weight_pitches=pitches(weight, 2 if planar else 0, vector),
        bias_pitch=pitches(layer.bias, 0)[0] if layer.bias else 0,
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
        TERMS=_terms(reads, place),
    )


def _weight_grad(program: Program, layer: Layer, strips: Strips) -> None:
    source = _channels(layer.input)
    planar = _is_planar(source)
    gradient = _in_order(program, _channels(layer.output), planar=planar)
    walks = [Walk.forward(slide) for slide in layer.slides]
    if len(walks) == 1:
        source, gradient, walks = source.expand(1), gradient.expand(1), [Walk(1), *walks]
    *outer, walk = walks

    cells, step = strips.cells, strips.cells * walk.stride
    reads = [
        [(cell, cell * walk.stride + walk.offset + tap * walk.dilation) for cell in range(cells)]
        for tap in range(walk.taps)
    ]
    chunks, place = _chunks({cell for pairs in reads for _, cell in pairs}, source, step, planar)
    vector = _vector(strips, (source, gradient), planar or layer.out_channels > 1)
    channels, rows = gradient.shape[0], layer.taps // walk.taps
    counts = (*gradient.shape[1:-1], ceil_div(gradient.shape[-1], cells))
    owners = channels // vector * (rows // strips.rows)
    splits = max(strips.processor_lanes * program.device.processors // owners, 1)
    splits = min(round_up(splits, _WARP if planar else 1), math.prod(counts))

    weight = _channels(layer.weight)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if planar:
        partials = program.scratch((*weight.shape, splits), dtype).move(-1, 0)
    else:
        partials = program.scratch((splits, *weight.shape[1:], channels), dtype).move(-1, 1)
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
        source=_field(source, step, vector, planar, layer.out_channels),
        gradient=_field(gradient, cells, vector, planar),
        partial_pitches=pitches(matrix, 0 if planar else 1, vector),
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
        GRADIENT_CHUNKS=_chunks(range(cells), gradient, cells, planar)[0],
        TERMS=_terms(reads, place),
    )
    sum_first_axis(program, partials, weight)


def _channels(view: View) -> View:
    """With one axis for the channels of all groups."""
    return view.flatten(0, BATCH)


def _is_planar(view: View) -> bool:
    return view.shape[0] == 1 or (view.shape[-1] > 1 and view.strides[-1] < view.strides[0])


def _in_order(program: Program, view: View, *, planar: bool) -> View:
    """The activation, transposed if its memory order is the other one."""
    if _is_planar(view) == planar or 1 in (view.shape[0], view.shape[-1]):
        return view
    return _copied(program, view, planar=planar)


def _packed(program: Program, weight: View, *, planar: bool) -> View:
    """As (channel, row of taps, tap), with the channels contiguous if the lanes' are."""
    matrix = weight.merge(1, weight.rank - 1)
    if matrix and planar:
        return matrix
    return _copied(program, weight, planar=planar).flatten(1, weight.rank - 1)


def _copied(program: Program, view: View, *, planar: bool) -> View:
    """A dense copy in scratch memory, with its channels outermost if `planar`, else innermost."""
    if planar:
        staged = program.scratch(view.shape, view.dtype)
    else:
        staged = program.scratch(view.move(0, -1).shape, view.dtype).move(-1, 0)
    copy(program, view, staged)
    return staged


def _vector(strips: Strips, views: Sequence[View], single: bool) -> int:
    return 1 if single else math.gcd(strips.vector, *(view.vector(0) for view in views))


def _chunks(
    cells: Iterable[int], view: View, step: int, planar: bool
) -> tuple[Table, dict[int, int]]:
    """The narrowest aligned loads that fetch the cells, and each cell's place in their values."""
    widest = math.gcd(view.vector(-1), step) if planar else 1
    blocks: dict[int, list[int]] = {}
    for cell in sorted(cells):
        blocks.setdefault(cell // widest, []).append(cell)
    chunks = []
    for block in blocks.values():
        width = 1 << (block[0] ^ block[-1]).bit_length()
        chunks.append((block[0] // width * width, width))
    loaded = (cell for first, width in chunks for cell in range(first, first + width))
    return Table(tuple(chunks)), {cell: place for place, cell in enumerate(loaded)}


def _terms(reads: list[list[tuple[int, int]]], place: dict[int, int]) -> Table:
    return Table(tuple(tuple((left, place[cell]) for left, cell in pairs) for pairs in reads))


def _field(view: View, step: int, vector: int, planar: bool, fanout: int = 1) -> Field:
    run = view.vector(-1) if planar else 1
    channel_pitch, *cell_pitches = pitches(view, -1 if planar else 0, run * vector)
    sizes: tuple[Scalar, ...] = (*view.shape[1:-1], Int(view.shape[-1], run))
    return Field(Const(fanout), Const(step), channel_pitch, sizes, tuple(cell_pitches))


def _fastest_first(view: View, planar: bool) -> list[int]:
    """The order of the lanes. A program should hold neighbouring rows, which share their loads."""
    last = view.rank - 1
    if planar:
        return [*range(last, 1, -1), 0, 1]
    return [0, last - 1, last, *range(last - 2, 0, -1)] if last > 2 else [0, 2, 1]


def _most_taps(walk: Walk) -> int:
    """Of any one phase."""
    return ceil_div(walk.taps, walk.tap_step)
