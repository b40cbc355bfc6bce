"""Separable filters: one or two axes of every sample of a batch, in one launch."""

import triton
import triton.language as tl

from convolt.kernels.gpu import filter_table as fields
from convolt.kernels.gpu import shared
from convolt.kernels.gpu.filter_bands import filter_by_bands, weigh
from convolt.kernels.gpu.filter_columns import Source, Target, readable_cell, small_divmod
from convolt.kernels.gpu.filter_strips import Stage, filter_by_strips
from convolt.kernels.gpu.filter_table import (
    column_offset,
    common,
    field,
    own_entry,
    own_part,
    own_plane,
    own_window,
    size,
)


@triton.jit
def filter_tiles(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,  # each window's length, and its taps before the centre
    taps: tl.tensor,
    stand_in: tl.tensor,
    LANES: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    DOWN: tl.constexpr,  # the padding mode, or None if that axis has no window
    ACROSS: tl.constexpr,
    BANDS: tl.constexpr,  # whether the dtypes allow the tensor cores
    WIDE: tl.constexpr,  # whether a size needs 64 bits
    CHAINED: tl.constexpr,
) -> None:
    """Filter a run of rows, of as many pixels and channels as give each lane one column.

    Fast because: memory is read and written once, and what lies between the axes stays on chip.
    """
    entry, item, index = own_entry(table)
    index, pixels = own_part(index, common(table, fields.TILE_PIXELS), entry, fields.PIXEL, WIDE)
    length = common(table, fields.TILE_CHANNELS)
    index, channels = own_part(index, length, entry, fields.CHANNEL, WIDE)
    index, rows = own_part(index, common(table, fields.RUN_ROWS), entry, fields.ROW, WIDE)
    sources, targets, last = own_plane(index, entry, sources, targets)
    # Samples with windows of their own are either the entries or the last outer axis.
    down = own_window(table, spans, taps, item + last, fields.DOWN_WINDOW, DOWN)
    across = own_window(table, spans, taps, item + last, fields.ACROSS_WINDOW, ACROSS)

    lane = tl.arange(0, LANES)
    staged = pixels.cells + across.length - 1
    columns = channels.cells * staged
    is_interleaved = common(table, fields.INTERLEAVED) != 0
    column = tl.minimum(lane, columns - 1)  # spare lanes repeat the last one's work
    slow, fast = small_divmod(column, tl.where(is_interleaved, channels.cells, staged))
    channel, pixel = tl.where(is_interleaved, fast, slow), tl.where(is_interleaved, slow, fast)

    width = size(entry, fields.SOURCE_SIZES + fields.PIXEL, WIDE)
    read, exists = readable_cell(pixels.first + pixel - across.before, width, ACROSS)
    source = Source(
        sources + column_offset(entry, fields.SOURCE_PITCHES, read, channels.first + channel),
        exists,
        rows.first - down.before,
        size(entry, fields.SOURCE_SIZES + fields.ROW, WIDE),
        field(entry, fields.SOURCE_PITCHES + fields.ROW),
    )
    pitch = field(entry, fields.TARGET_PITCHES + fields.ROW)
    targets += rows.first * pitch
    written = pixels.first + pixel
    target = Target(
        targets + column_offset(entry, fields.TARGET_PITCHES, written, channels.first + channel),
        (lane < columns) & (pixel < pixels.cells),
        rows.cells,
        pitch,
    )

    memory = shared.reserve(stand_in, SHARED_BYTES)
    if BANDS:
        suits_bands, losses = weigh(down, across, lane)
    if BANDS and suits_bands:
        dilation = tl.where(is_interleaved, channels.cells, 1)
        filter_by_bands(source, target, down, across, losses, memory, columns, dilation, DOWN)
    else:
        slots = common(table, fields.CHANNEL_SLOTS)
        stage = Stage(memory, channels.cells, pixels.cells, slots, channel * slots + pixel)
        filter_by_strips(source, target, down, across, stage, columns, DOWN, ACROSS)
