"""The blocks of pixels that the deformable kernels work on, and a thread's memory for one."""

from typing import NamedTuple

from convolt.kernels.cpu.compiler import inlined, subroutine
from convolt.kernels.cpu.lanes import LANES
from convolt.kernels.cpu.pointers import Pointer, clear
from convolt.kernels.cpu.window_tiles import Axis, Span, cell_under

BLOCK = 96  # pixels: whole vectors, and whole tiles of a product
_MOST_AXES, _MOST_CORNERS = 3, 8
INDEX_CELLS = (_MOST_AXES + 2 * _MOST_CORNERS) * BLOCK
_TABLE_CELLS = (2 * _MOST_AXES + 2 * _MOST_CORNERS + 1) * BLOCK


class Layer(NamedTuple):
    axes: tuple[Axis, Axis, Axis]  # the first `rank` count
    rank: int
    batch: int
    cells: int  # of one input
    pixels: int  # of one output
    taps: int
    channels: int
    outputs: int
    group_channels: int
    group_outputs: int
    offset_channels: int  # in an offset group
    is_depthwise: bool
    has_mask: bool


class Block(NamedTuple):
    """Up to `BLOCK` neighbouring pixels of one output."""

    sample: int
    first: int
    pixels: int


class Scratch(NamedTuple):
    """The tables have rows of `BLOCK` pixels, and describe one tap of one offset group.

    A corner's number has a bit for each axis, the first highest, that is set on the upper side.
    """

    origins: Pointer  # int32 [axis]: the cell under the first tap
    cells: Pointer  # int32 [corner]: within the sample, or -1 outside it
    sharing: Pointer  # the same, with -1 also where the corner has no share
    sides: Pointer  # [axis, side]: the shares of the lower and the upper cell
    shares: Pointer  # [corner], times the mask
    dots: Pointer  # [corner]: its channels times the gradient of the samples
    masks: Pointer
    blank: Pointer  # the channels of a cell outside the input
    discard: Pointer  # their gradient
    columns: Pointer  # [pixel, channel]: the samples of one tap, or their gradient
    pitch: int  # of the columns


@inlined
def _columns_pitch(channels: int) -> int:
    """An odd number of vectors, so that rows spread over the cache's sets."""
    return ((channels + LANES - 1) // LANES | 1) * LANES


def float_cells(channels: int) -> int:
    """Of the scratch memory, for a task of so many channels."""
    return _TABLE_CELLS + (2 + BLOCK) * _columns_pitch(channels)


@subroutine
def divide_scratch(indices: Pointer, floats: Pointer, channels: int) -> Scratch:
    pitch = _columns_pitch(channels)
    shares = floats + 2 * _MOST_AXES * BLOCK
    dots = shares + _MOST_CORNERS * BLOCK
    masks = dots + _MOST_CORNERS * BLOCK
    blank = masks + BLOCK
    discard, columns = blank + pitch, blank + 2 * pitch
    clear(blank, 2 * pitch)
    cells = indices + _MOST_AXES * BLOCK
    tables = indices, cells, cells + _MOST_CORNERS * BLOCK, floats, shares, dots, masks
    return Scratch(*tables, blank, discard, columns, pitch)


@inlined
def blocks_per_sample(layer: Layer) -> int:
    return (layer.pixels + BLOCK - 1) // BLOCK


@subroutine
def enter_block(layer: Layer, origins: Pointer, number: int) -> Block:
    """Blocks are numbered through the batch. Fills in the origins."""
    sample, index = divmod(number, blocks_per_sample(layer))
    first, pitch = index * BLOCK, layer.pixels
    for row in range(layer.rank):
        axis = layer.axes[row]
        pitch //= axis.windows
        window, inner = first // pitch % axis.windows, first % pitch
        for pixel in range(BLOCK):
            origins[row * BLOCK + pixel] = cell_under(axis, window, 0)
            inner += 1
            if inner == pitch:
                window, inner = (window + 1 if window + 1 < axis.windows else 0), 0
    return Block(sample, first, min(BLOCK, layer.pixels - first))


@inlined
def groups_over(channels: Span, group_channels: int) -> Span:
    """The groups that hold some of the channels."""
    return Span(channels.start // group_channels, (channels.stop - 1) // group_channels + 1)


@inlined
def within_group(channels: Span, group: int, group_channels: int) -> Span:
    first = group * group_channels
    return Span(max(channels.start, first), min(channels.stop, first + group_channels))
