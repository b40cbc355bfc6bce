"""Where a deformable convolution samples its input, and the values that it finds there.

Tiles of samples are [PIXELS, TAPS, WIDTH]: output pixels, kernel taps, and input channels. The
channels are those of a *segment*, which share a weight group and an offset group, so one position
serves them all. Tensors are indexed as follows, each with a pitch for every index:

    inputs   (batch, *cell, segment, channel); channels are contiguous, and padded with zeros
    offsets  (batch, *pixel, offset group, tap, axis)
    masks    (batch, *pixel, offset group, tap)

Rows are the output channels of a weight group. Tensors are indexed as follows:

    filters    (segment, row, tap, channel), padded with zeros to whole tiles
    gradients  (flat pixel, group, row), of the result; rows are contiguous, and padded with zeros

A DEPTHWISE layer has each segment as a group, whose channels are also its rows. Its filters have a
single row, its blocks a single tap, and its products are elementwise.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.device.gpu.epilogue import round_to_tf32
from convolt.device.gpu.indexing import Divisor, divide

# An offset this long leaves every image, and a shorter one cannot overflow a 32-bit coordinate.
FARTHEST = tl.constexpr(2**30)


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
    flat: tl.tensor  # [PIXELS, 1]
    exists: tl.tensor  # [PIXELS, 1]
    indices: tl.tuple  # (batch, *pixel), each [PIXELS, 1, 1]


class Block(NamedTuple):
    """TAPS taps of WIDTH channels. Blocks are counted by taps, then channels, then segments."""

    segment: tl.tensor
    offset_group: tl.tensor
    taps: tl.tensor  # [1, TAPS, 1]
    channels: tl.tensor  # [1, 1, WIDTH]
    columns: tl.tuple  # (tap, channel), each [TAPS * WIDTH]


class Points(NamedTuple):
    """The positions of some samples. Each tensor is [PIXELS, TAPS, 1]."""

    cells: tl.tuple  # on each axis, the last one that is not past the position
    fractions: tl.tuple  # of the way from there to the next cell
    scale: tl.tensor
    exists: tl.tensor


@triton.jit
def offsets_of(indices: tl.tuple, pitches: tl.tuple) -> tl.tensor:
    """Indices that are left out at the end count as zero."""
    offsets = 0
    for i in tl.static_range(len(indices)):
        offsets += indices[i] * pitches[i]
    return offsets


@triton.jit
def pixel_indices(flat: tl.tensor, sampling: Sampling) -> tl.tuple:
    """(batch, *pixel)"""
    indices = ()
    for i in tl.static_range(len(sampling.axes) - 1, -1, -1):
        flat, index = divide(flat, sampling.axes[i].output_size)
        indices = (index,) + indices
    return (flat,) + indices


@triton.jit
def pixels_of(tile: tl.tensor, sampling: Sampling, PIXELS: tl.constexpr) -> Pixels:
    """A run of pixels, which may pass from one image to the next."""
    flat = (tile * PIXELS + tl.arange(0, PIXELS))[:, None]
    return Pixels(flat, flat < sampling.pixels, pixel_indices(flat[:, :, None], sampling))


@triton.jit
def block_of(
    index: tl.tensor, sampling: Sampling, TAPS: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    rest, tap_block = divide(index, sampling.tap_blocks)
    segment, channel_block = divide(rest, sampling.channel_blocks)
    tap, channel = tap_block * TAPS, channel_block * WIDTH
    columns = tl.arange(0, TAPS * WIDTH)
    return Block(
        segment,
        divide(segment, sampling.segments)[0],
        (tap + tl.arange(0, TAPS))[None, :, None],
        (channel + tl.arange(0, WIDTH))[None, None, :],
        (tap + columns // WIDTH, channel + columns % WIDTH),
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
    offsets += offsets_of(indices, offset_pitches)
    shifts = ()
    for i in tl.static_range(len(sampling.axes)):
        shifts += (tl.load(offsets + i * offset_pitches[len(indices)], exists, 0),)
    if masks is not None:
        shifts += (tl.load(masks + offsets_of(indices, mask_pitches), exists, 0),)
    return shifts


@triton.jit
def points_of(
    shifts: tl.tuple, sampling: Sampling, pixels: Pixels, block: Block, REAL: tl.constexpr
) -> Points:
    """An offset is split before its tap's cell is added, so no image is too large for fractions."""
    rank: tl.constexpr = len(sampling.axes)
    rest = block.taps
    cells = ()
    fractions = ()
    for i in tl.static_range(rank - 1, -1, -1):
        rest, tap = divide(rest, sampling.axes[i].taps)
        shift = shifts[i].to(REAL)
        # NaN fails both tests: its cell is outside, and its fraction carries it into the result.
        whole = tl.where(tl.abs(shift) < FARTHEST, tl.floor(shift), -FARTHEST)
        fractions = (tl.where(tl.abs(shift) >= FARTHEST, 0, shift - whole),) + fractions
        cell = pixels.indices[i + 1] * sampling.axes[i].stride - sampling.axes[i].before
        cells = (cell + tap * sampling.axes[i].dilation + whole.to(tl.int32),) + cells
    if len(shifts) > rank:
        scale = shifts[rank].to(REAL)
    else:
        scale = tl.full(shifts[0].shape, 1, REAL)
    return Points(cells, fractions, scale, _exists(sampling, pixels, block))


@triton.jit
def locate_corner(
    input_pitches: tl.tuple,
    sampling: Sampling,
    pixels: Pixels,
    block: Block,
    points: Points,
    CORNER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its offsets in the input, and whether it is inside. Bit i of CORNER steps along axis i."""
    start = offsets_of((pixels.indices[0],) + points.cells + (block.segment,), input_pitches)
    inside = points.exists
    for i in tl.static_range(len(points.cells)):
        cell = points.cells[i] + (CORNER >> i & 1)
        inside &= cell.to(tl.uint32) < sampling.axes[i].size.to(tl.uint32)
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
    """[PIXELS, TAPS * WIDTH], interpolated and scaled in float32 or wider."""
    samples = 0
    for corner in tl.static_range(2 ** len(points.cells)):
        cells, inside = locate_corner(input_pitches, sampling, pixels, block, points, corner)
        values = tl.load(inputs + cells, inside & has_share(points, corner), 0)
        term = values * times_share(points.scale, points, corner)
        samples = term if corner == 0 else samples + term
    return samples.reshape(samples.shape[0], samples.shape[1] * samples.shape[2])


@triton.jit
def load_weights(filters: tl.tensor, pitches: tl.tuple, rows: tl.tensor, block: Block) -> tl.tensor:
    """[rows, TAPS * WIDTH], for a column of rows; None stands for the only one."""
    if rows is None:
        rows = tl.zeros((1, 1), tl.int32)
    cells = offsets_of((block.segment, rows) + block.columns, pitches)
    return tl.load(filters + cells, cache_modifier=".cg")  # leaves the L1 cache to the corners


@triton.jit
def load_gradients(
    gradients: tl.tensor,
    pitches: tl.tuple,
    row_count: tl.tensor,
    pixels: Pixels,
    group: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """[PIXELS, rows]"""
    cells = offsets_of((pixels.flat, group, rows), pitches)
    return tl.load(gradients + cells, pixels.exists & (rows < row_count), 0)


@triton.jit
def multiply_add(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = round_to_tf32(left), round_to_tf32(right)
    return tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
