"""The kernel that filters one or two axes of a whole batch, for one term or for several."""

import triton
import triton.language as tl

from convolt.filters.gpu import ptx, tiles
from convolt.filters.gpu import table as tb
from convolt.filters.gpu.table import Work
from convolt.filters.gpu.tiles import Source, Stage, Taps, Target

# What becomes of the terms. EACH has a target of its own, for a later launch to combine.
ONE, EACH, SUM, MAGNITUDE = map(tl.constexpr, range(4))


@triton.jit
def filter_tiles(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,  # each axis's number of taps, and how many lie before the centre
    taps: tl.tensor,
    stand_in: tl.tensor,
    LANES: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    DOWN: tl.constexpr,  # the padding mode, or None if that axis is not filtered
    ACROSS: tl.constexpr,
    COMBINE: tl.constexpr,
    BANDS: tl.constexpr,  # whether the dtypes allow the tensor cores
    WIDE: tl.constexpr,  # whether a size needs 64 bits
    CHAINED: tl.constexpr,
) -> None:
    """Filter a run of rows, of as many pixels and channels as give each lane one column.

    Layout: any strides, with a size and a pitch for each role of each tensor in the table.
    Tiles: [rows of a strip or a band's block, LANES columns of pixels and channels, halo included].
    Fast because: memory is read and written once, and what lies between the axes stays on chip.
    """
    work = tb.own_work(table, sources, targets, WIDE)
    down = _span(table, spans, taps, work, tb.DOWN_AXIS, DOWN, COMBINE)
    across = _span(table, spans, taps, work, tb.ACROSS_AXIS, ACROSS, COMBINE)

    lane, channels, pixels = tl.arange(0, LANES), work.channels.length, work.pixels.length
    staged = pixels + across.length - 1
    columns = channels * staged
    channel, pixel = tb.own_column(table, work, lane, staged)
    top, left = tb.own_corner(work, ACROSS, WIDE)
    width = tb.size(work.entry, tb.SOURCE_SIZES + tb.PIXEL, WIDE)
    read, exists = tiles.readable_pixel(left + pixel - across.before, width, ACROSS)
    source = tb.own_source(work, channel, read, exists, top - down.before, WIDE)
    target = tb.own_target(work, channel, pixel, (lane < columns) & (pixel < pixels))

    memory = ptx.reserve(stand_in, SHARED_BYTES)
    if BANDS:
        suits_bands, losses = tiles.weigh(down, across, lane)
    if BANDS and suits_bands:
        dilation = tl.where(tb.common(table, tb.INTERLEAVED) != 0, channels, 1)
        tiles.filter_by_bands(source, target, down, across, losses, memory, columns, dilation, DOWN)
    else:
        slots = tb.common(table, tb.CHANNEL_SLOTS)
        stage = Stage(memory, channels, pixels, slots, channel * slots + pixel)
        if COMBINE == ONE:
            tiles.filter_by_strips(source, target, down, across, stage, columns, DOWN, ACROSS)
        else:
            strips = tiles.own_strips(stage, columns, lane, taps.dtype.element_ty)
            all_taps = table, spans, taps, work
            _filter_terms(source, target, down, across, strips, all_taps, DOWN, ACROSS, COMBINE)


@triton.jit
def _span(
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    work: Work,
    WHICH: tl.constexpr,
    MODE: tl.constexpr,
    COMBINE: tl.constexpr,
) -> Taps:
    """The first term's taps, over the pixels that all the terms read."""
    first = tb.own_taps(table, spans, taps, work, 0, WHICH, MODE)
    before, after = first.before, first.length - first.before
    if COMBINE != ONE and MODE is not None:
        for term in range(1, tb.common(table, tb.TERMS)):
            own = tb.own_taps(table, spans, taps, work, term, WHICH, MODE)
            before = tl.maximum(before, own.before)
            after = tl.maximum(after, own.length - own.before)
    return Taps(first.weights, before + after, before)


@triton.jit
def _filter_terms(
    source: Source,
    target: Target,
    all_down: Taps,
    all_across: Taps,
    strips: tiles.Strips,
    all_taps: tl.tuple,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    COMBINE: tl.constexpr,
) -> None:
    """Each strip goes through every term while its source is still in the cache."""
    table, spans, taps, work = all_taps
    zeros = tiles.zero_strip(source.columns, taps.dtype.element_ty)
    for row in range(0, target.rows, len(zeros)):
        total = zeros
        for term in range(tb.common(table, tb.TERMS)):
            down = tb.own_taps(table, spans, taps, work, term, tb.DOWN_AXIS, DOWN)
            across = tb.own_taps(table, spans, taps, work, term, tb.ACROSS_AXIS, ACROSS)
            read = source.columns + term * tl.load(table + tb.SOURCE_TERM_PITCH)
            own = Source(read, source.exists, source.top, source.height, source.pitch)
            first = row + all_down.before - down.before, all_across.before - across.before
            acc = tiles.filtered_strip(
                zeros, own, first, down, across, strips, DOWN, ACROSS, tiles.short_sum
            )
            if strips.has_columns:
                acc = tiles.taken_back(acc, strips, ACROSS)
                if COMBINE == EACH:
                    written = target.columns + term * tl.load(table + tb.TARGET_TERM_PITCH)
                    part = Target(written, target.exists, target.rows, target.pitch)
                    tiles.store_rows(part, row, acc)
                else:
                    added = ()
                    for i in tl.static_range(len(acc)):
                        added += (total[i] + (acc[i] if COMBINE == SUM else acc[i] * acc[i]),)
                    total = added
        if COMBINE == MAGNITUDE:
            roots = ()
            for i in tl.static_range(len(total)):
                roots += (tl.sqrt(total[i]),)
            total = roots
        if COMBINE != EACH:
            tiles.store_rows(target, row, total)
