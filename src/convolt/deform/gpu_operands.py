"""The operands as the GPU's kernels read them: their layouts, their staging, and their loads.

A *sample* blends the input pixels at the corners around a position, and a corner's *share* is its
weight in that blend. A *segment* is a run of input channels in one weight group and one offset
group, so one position serves them all. *Rows* are the output channels of a weight group.

    inputs     (batch, *pixel, segment, channel); channels are contiguous, and padded with zeros
    offsets    (batch, *pixel, offset group, tap, axis)
    masks      (batch, *pixel, offset group, tap)
    weight     (segment, row, tap, channel), padded with zeros to whole tiles
    gradients  (flat pixel, group, row), of the output; rows are contiguous, and padded with zeros

A DEPTHWISE layer has each segment as a group, whose channels are also its rows. Its weight has a
single row, its blocks a single tap, and it multiplies elementwise.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, LINE_BYTES, View
from convolt.deform.algorithms import DeformProblem
from convolt.device.gpu.copy import staged
from convolt.device.gpu.epilogue import round_to_tf32
from convolt.device.gpu.indexing import Divisor, divide, is_within
from convolt.runtime.arguments import Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_CHANNEL_MULTIPLES = (64, 32, 16, 8, 4, 2, 1)
_MOST_PADDING = 4 / 3
_SECTOR_BYTES = 32  # the least that a cache moves

_SHORTEST_SIDE = 16  # of a `tl.dot`
_SAMPLING_ROWS = 256  # making a sample takes about as long as multiplying it with this many rows
_LOADS_IN_FLIGHT = 8  # vectors for each lane
_WIDE = Resources(warps=8, blocks_per_sm=2)
_NARROW = Resources(warps=4, blocks_per_sm=4)

# An offset this long leaves every image, and a shorter one cannot overflow a 32-bit coordinate.
_FARTHEST = tl.constexpr(2**30)


class DeformViews:
    """A problem's operands with their channels divided as above. An absent one is None."""

    def __init__(self, problem: DeformProblem) -> None:
        self.problem, self.itemsize = problem, problem.dtype.itemsize
        channels, (outputs, group_channels) = problem.input.shape[1], problem.weight.shape[:2]
        self.groups = problem.offset_groups if problem.is_depthwise else channels // group_channels
        self.rows = outputs // self.groups
        self.weight_rows = 1 if problem.is_depthwise else self.rows  # that meet each sample
        self.segments = math.lcm(self.groups, problem.offset_groups)
        self.channels = channels // self.segments
        # A multiple of every tile's channels, so that no access needs a mask for them.
        padded = (round_up(self.channels, multiple) for multiple in _CHANNEL_MULTIPLES)
        self.padded_channels = next(n for n in padded if n <= _MOST_PADDING * self.channels)

        def by_pixel(name: str, *inner: int) -> Any:
            if (operand := getattr(problem, name)) is None:
                return None
            outer = operand.shape[1] // math.prod(inner)
            return View.of(name, operand).move(1, -1).unflatten(-1, (outer, *inner))

        self.input = by_pixel("input", self.channels)
        self.input_grad = by_pixel("input_grad", self.channels)
        self.offset = by_pixel("offset", problem.taps, problem.window.rank)
        self.offset_grad = by_pixel("offset_grad", problem.taps, problem.window.rank)
        self.mask = by_pixel("mask", problem.taps)
        self.mask_grad = by_pixel("mask_grad", problem.taps)
        self.output = by_pixel("output", self.rows)
        self.grad_output = by_pixel("grad_output", self.rows)

    def as_weight(self, view: View) -> View:
        """(group, segment in it, row, tap, channel), of a view whose taps make one axis."""
        by_tap = view.flatten(2, view.rank)
        if self.problem.is_depthwise:
            return by_tap.split(0, self.channels).move(1, -1).expand(1)
        return by_tap.split(1, self.channels).split(0, self.rows).permute((0, 2, 1, 4, 3))


class Tile(NamedTuple):
    rows: int
    pixels: int
    taps: int
    channels: int
    resources: Resources


def sampling_tile(views: DeformViews) -> Tile:
    """For the forward pass and the weight gradient."""
    is_16_bit = views.itemsize == 2
    # Without tensor cores, the operands take registers too.
    most_rows = 256 if views.problem.tf32 or is_16_bit else {4: 128, 8: 32}[views.itemsize]
    return _tile(views, most_rows, stages=2 if is_16_bit else 1)


def data_grad_tile(views: DeformViews) -> Tile:
    """Its rows are the steps of a loop."""
    return _tile(views, LINE_BYTES // views.itemsize, stages=3)


def _tile(views: DeformViews, most_rows: int, stages: int) -> Tile:
    """Only wide tiles gain from loads that run `stages` ahead; narrow ones lose up to half."""
    problem, rows, taps = views.problem, 1, 1
    channels = math.gcd(views.padded_channels, LINE_BYTES // views.itemsize)
    if not problem.is_depthwise:
        # Each block of rows makes the samples again, so a half-empty tile may beat two full ones.
        sides = (1 << n for n in range(_SHORTEST_SIDE.bit_length() - 1, most_rows.bit_length()))
        rows = min(sides, key=lambda side: ceil_div(views.rows, side) * (side + _SAMPLING_ROWS))
        taps = ceil_div(_SHORTEST_SIDE, channels)
    vectors = taps * ceil_div(channels * views.itemsize, ALIGNMENT)  # in one corner of a pixel
    is_wide = rows > 64 or (rows == 64 and vectors == 8)
    resources = _WIDE._replace(stages=stages) if is_wide else _NARROW
    loads = 32 * resources.warps * _LOADS_IN_FLIGHT // 2**problem.window.rank
    pixels = max(loads // vectors, _SHORTEST_SIDE)
    pixels = pixels if problem.is_depthwise else min(pixels, 64)
    return Tile(rows, pixels, taps, channels, resources)


def stage_input(recorder: Recorder, views: DeformViews) -> View:
    """The input with each corner's channels together, in a tensor that has no gaps."""
    source: View = views.input
    whole = source.merge(0, source.rank)
    is_dense = whole is not None and whole.strides == (1,) and source.aligned
    if is_dense and _fills_sectors(source) and views.channels == views.padded_channels:
        return source
    # Each segment is an image of its own, so that neighbouring corners share a cache line.
    return staged(recorder, source.move(-2, 1), [views.padded_channels]).move(1, -2)


def stage_gradient(recorder: Recorder, views: DeformViews) -> View:
    """The output's gradient as (flat pixel, group, row), with rows in whole vectors."""
    source: View = views.grad_output
    vector = min(ALIGNMENT // views.itemsize, next_power_of_2(views.rows))
    flat = source.merge(0, source.rank - 2)
    if flat and flat.vector(-1) >= vector and _fills_sectors(flat):
        return flat
    by_group = staged(recorder, source.move(-2, 0), [round_up(views.rows, vector)])
    return by_group.move(0, -2).flatten(0, source.rank - 2)


def _fills_sectors(view: View) -> bool:
    """Whether reading one of the runs that lie side by side in a pixel fetches little else."""
    runs, length = view.shape[-2:]
    return runs == 1 or length * view.dtype.itemsize >= _SECTOR_BYTES


def pack_weight(recorder: Recorder, views: DeformViews, tile: Tile) -> View:
    """The weight as (segment, row, tap, channel), in whole tiles."""
    weight = View.of("weight", views.problem.weight)
    if not weight.merge(2, weight.rank):
        weight = staged(recorder, weight)
    return staged(recorder, views.as_weight(weight), packed_shape(views, tile)).flatten(0, 2)


def packed_shape(views: DeformViews, tile: Tile) -> tuple[int, ...]:
    """That of `DeformViews.as_weight`, in whole tiles."""
    rows, taps = round_up(views.weight_rows, tile.rows), round_up(views.problem.taps, tile.taps)
    return views.groups, views.segments // views.groups, rows, taps, views.padded_channels


def sampling_arguments(views: DeformViews, tile: Tile, inputs: View) -> dict[str, Any]:
    """Those that every kernel takes."""
    problem, window = views.problem, views.problem.window
    output_size, kernel = map(Divisor.of, problem.offset.shape[2:]), map(Divisor.of, window.kernel)
    geometry = output_size, kernel, window.stride, window.dilation, window.before
    return {
        "inputs": inputs,
        "offsets": views.offset,
        "masks": views.mask,
        "input_pitches": vector_pitches(inputs, tile),
        "offset_pitches": pitches(views.offset, None),
        "mask_pitches": views.mask and pitches(views.mask, None),
        "sampling": Sampling(
            tuple(map(SampleAxis, problem.input.shape[2:], *geometry)),
            problem.pixels,
            problem.taps,
            Divisor.of(ceil_div(problem.taps, tile.taps)),
            Divisor.of(views.padded_channels // tile.channels),
            Divisor.of(views.segments // problem.offset_groups),
        ),
        "BLOCK_TAPS": tile.taps,
        "BLOCK_C": tile.channels,
        "PRECISION": "tf32" if problem.tf32 else "ieee",
        "DEPTHWISE": problem.is_depthwise,
    }


def gradient_arguments(gradients: View) -> dict[str, Any]:
    vector = gradients.vector(-1)
    return {
        "gradients": gradients,
        "gradient_pitches": pitches(gradients, -1, vector),
        "row_count": Int(gradients.shape[-1], vector),
    }


def vector_pitches(view: View, tile: Tile) -> tuple[Scalar, ...]:
    """For a view whose last axis is read a tile's channels at a time."""
    return pitches(view, -1, min(tile.channels, ALIGNMENT // view.dtype.itemsize))


# What the kernels call. Tiles of samples are [output pixels, BLOCK_TAPS, BLOCK_C].


class SampleAxis(NamedTuple):
    size: int
    output_size: Divisor
    taps: Divisor
    stride: int
    dilation: int
    before: int


class Sampling(NamedTuple):
    axes: tuple[SampleAxis, ...]
    pixels: int  # of the whole batch
    taps: int
    tap_blocks: Divisor
    channel_blocks: Divisor  # in a segment
    segments: Divisor  # in an offset group


class Pixels(NamedTuple):
    flat: tl.tensor  # [pixels, 1]
    exists: tl.tensor  # [pixels, 1]
    indices: tl.tuple  # (batch, *pixel), each [pixels, 1, 1]


class Block(NamedTuple):
    """Some taps of some channels. Blocks are counted by taps, then channels, then segments."""

    segment: tl.tensor
    offset_group: tl.tensor
    taps: tl.tensor  # [1, BLOCK_TAPS, 1]
    channels: tl.tensor  # [1, 1, BLOCK_C]
    columns: tl.tuple  # (tap, channel), each [BLOCK_TAPS * BLOCK_C]


class Points(NamedTuple):
    """The positions of some samples. Each tensor is [pixels, BLOCK_TAPS, 1]."""

    floors: tl.tuple  # on each axis, the last coordinate that is not past the position
    fractions: tl.tuple  # of the way from there to the next
    scale: tl.tensor
    exists: tl.tensor


@triton.jit
def flat_index(indices: tl.tuple, pitches: tl.tuple) -> tl.tensor:
    """Indices that are left out at the end count as zero."""
    flat = 0
    for i in tl.static_range(len(indices)):
        flat += indices[i] * pitches[i]
    return flat


@triton.jit
def pixel_indices(flat: tl.tensor, sampling: Sampling) -> tl.tuple:
    """(batch, *pixel)"""
    indices = ()
    for i in tl.static_range(len(sampling.axes) - 1, -1, -1):
        flat, index = divide(flat, sampling.axes[i].output_size)
        indices = (index,) + indices
    return (flat,) + indices


@triton.jit
def pixels_of(tile: tl.tensor, sampling: Sampling, COUNT: tl.constexpr) -> Pixels:
    """A run of pixels, which may pass from one image to the next."""
    flat = (tile * COUNT + tl.arange(0, COUNT))[:, None]
    return Pixels(flat, flat < sampling.pixels, pixel_indices(flat[:, :, None], sampling))


@triton.jit
def block_of(
    index: tl.tensor, sampling: Sampling, BLOCK_TAPS: tl.constexpr, BLOCK_C: tl.constexpr
) -> Block:
    rest, tap_block = divide(index, sampling.tap_blocks)
    segment, channel_block = divide(rest, sampling.channel_blocks)
    tap, channel = tap_block * BLOCK_TAPS, channel_block * BLOCK_C
    columns = tl.arange(0, BLOCK_TAPS * BLOCK_C)
    return Block(
        segment,
        divide(segment, sampling.segments)[0],
        (tap + tl.arange(0, BLOCK_TAPS))[None, :, None],
        (channel + tl.arange(0, BLOCK_C))[None, None, :],
        (tap + columns // BLOCK_C, channel + columns % BLOCK_C),
    )


@triton.jit
def _exists(sampling: Sampling, pixels: Pixels, block: Block) -> tl.tensor:
    return pixels.exists[:, :, None] & (block.taps < sampling.taps)


@triton.jit
def load_shifts(
    offsets: tl.tensor,
    masks: tl.tensor,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    sampling: Sampling,
    pixels: Pixels,
    block: Block,
) -> tl.tuple:
    """The offset on each axis, then any mask. Nothing waits for them before `points_of`."""
    exists = _exists(sampling, pixels, block)
    indices = pixels.indices + (block.offset_group, block.taps)
    offsets += flat_index(indices, offset_pitches)
    shifts = ()
    for i in tl.static_range(len(sampling.axes)):
        shifts += (tl.load(offsets + i * offset_pitches[len(indices)], exists, 0),)
    if masks is not None:
        shifts += (tl.load(masks + flat_index(indices, mask_pitches), exists, 0),)
    return shifts


@triton.jit
def points_of(
    shifts: tl.tuple, sampling: Sampling, pixels: Pixels, block: Block, REAL: tl.constexpr
) -> Points:
    """An offset is split before it is added, so no image is too large for its fraction."""
    rank: tl.constexpr = len(sampling.axes)
    rest = block.taps
    floors = ()
    fractions = ()
    for i in tl.static_range(rank - 1, -1, -1):
        rest, tap = divide(rest, sampling.axes[i].taps)
        shift = shifts[i].to(REAL)
        # NaN fails both tests: its floor is outside, and its fraction carries it into the result.
        whole = tl.where(tl.abs(shift) < _FARTHEST, tl.floor(shift), -_FARTHEST)
        fractions = (tl.where(tl.abs(shift) >= _FARTHEST, 0, shift - whole),) + fractions
        origin = pixels.indices[i + 1] * sampling.axes[i].stride - sampling.axes[i].before
        floors = (origin + tap * sampling.axes[i].dilation + whole.to(tl.int32),) + floors
    if len(shifts) > rank:
        scale = shifts[rank].to(REAL)
    else:
        scale = tl.full(shifts[0].shape, 1, REAL)
    return Points(floors, fractions, scale, _exists(sampling, pixels, block))


@triton.jit
def locate_corner(
    input_pitches: tl.tuple,
    sampling: Sampling,
    pixels: Pixels,
    block: Block,
    points: Points,
    CORNER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its index in the input, and whether it is inside. Bit i of CORNER steps along axis i."""
    start = flat_index((pixels.indices[0],) + points.floors + (block.segment,), input_pitches)
    inside = points.exists
    for i in tl.static_range(len(points.floors)):
        coordinate = points.floors[i] + (CORNER >> i & 1)
        inside &= is_within(coordinate, sampling.axes[i].size)
        if CORNER >> i & 1:
            start += input_pitches[i + 1]
    return start + block.channels, inside


@triton.jit
def has_share(points: Points, CORNER: tl.constexpr) -> tl.tensor:
    """Whether the corner counts. One past a whole position does not, nor does a NaN in it."""
    counts = points.exists
    for i in tl.static_range(len(points.fractions)):
        if CORNER >> i & 1:
            counts &= points.fractions[i] != 0
    return counts


@triton.jit
def times_share(
    value: tl.tensor, points: Points, CORNER: tl.constexpr, SLOPE: tl.constexpr = None
) -> tl.tensor:
    """Times the corner's weight in the interpolation, or its derivative along axis SLOPE."""
    for i in tl.static_range(len(points.fractions)):
        if i == SLOPE:
            value = value if CORNER >> i & 1 else -value
        else:
            value *= points.fractions[i] if CORNER >> i & 1 else 1 - points.fractions[i]
    return value


@triton.jit
def load_samples(
    inputs: tl.tensor,
    input_pitches: tl.tuple,
    sampling: Sampling,
    pixels: Pixels,
    block: Block,
    points: Points,
) -> tl.tensor:
    """[pixels, BLOCK_TAPS * BLOCK_C], interpolated and scaled in float32 or wider."""
    samples = 0
    for corner in tl.static_range(2 ** len(points.floors)):
        index, inside = locate_corner(input_pitches, sampling, pixels, block, points, corner)
        values = tl.load(inputs + index, inside & has_share(points, corner), 0)
        term = values * times_share(points.scale, points, corner)
        samples = term if corner == 0 else samples + term
    return samples.reshape(samples.shape[0], samples.shape[1] * samples.shape[2])


@triton.jit
def load_weights(weight: tl.tensor, pitches: tl.tuple, rows: tl.tensor, block: Block) -> tl.tensor:
    """[rows, BLOCK_TAPS * BLOCK_C], for a column of rows; None stands for the only one."""
    if rows is None:
        rows = tl.zeros((1, 1), tl.int32)
    index = flat_index((block.segment, rows) + block.columns, pitches)
    return tl.load(weight + index, cache_modifier=".cg")  # leaves the L1 cache to the corners


@triton.jit
def load_gradients(
    gradients: tl.tensor,
    pitches: tl.tuple,
    row_count: tl.tensor,
    pixels: Pixels,
    group: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """[pixels, rows]"""
    index = flat_index((pixels.flat, group, rows), pitches)
    return tl.load(gradients + index, pixels.exists & (rows < row_count), 0)


@triton.jit
def multiply_add(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = round_to_tf32(left), round_to_tf32(right)
    return tl.dot(left, right, acc, PRECISION, out_dtype=acc.dtype)
