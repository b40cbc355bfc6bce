"""The kernel that multiplies short terms out, and so filters up to three axes in one launch."""

import triton
import triton.language as tl

from convolt.filters.gpu import ptx, tiles
from convolt.filters.gpu import table as tb
from convolt.filters.gpu.tiles import Source, Taps


@triton.jit
def filter_by_stencil(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    LANES: tl.constexpr,
    DOWN: tl.constexpr,  # the padding mode, or None if that axis is not filtered
    ACROSS: tl.constexpr,
    DEEP: tl.constexpr,
    STEP: tl.constexpr,  # taps that slide down a strip between two loads
    WIDE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For each tap across and in depth, a lane loads that column and slides the other taps down it.

    Layout: as for `filter_tiles`. The axis in depth is the first outer one.
    Tiles: [rows of a strip, LANES columns of pixels and channels], with no halo.
    Fast because: neighbouring columns meet in the L1 cache, so nothing waits at a barrier.
    """
    work, lane = tb.own_work(table, sources, targets, WIDE), tl.arange(0, LANES)
    entry, pixels = work.entry, work.pixels.length
    channel, pixel = tb.own_column(table, work, lane, pixels)
    target = tb.own_target(work, channel, pixel, lane < work.channels.length * pixels)
    top, left = tb.own_corner(work, ACROSS, WIDE)
    origin = tb.own_source(work, channel, 0, target.exists, top, WIDE)
    width = tb.size(entry, tb.SOURCE_SIZES + tb.PIXEL, WIDE)
    depth = tb.size(entry, tb.SOURCE_SIZES + tb.OUTER, WIDE)
    pixel_pitch = tb.field(entry, tb.SOURCE_PITCHES + tb.PIXEL)
    plane_pitch = tb.field(entry, tb.SOURCE_PITCHES + tb.OUTER)

    for row in range(0, target.rows, len(tiles.zero_strip(lane, taps.dtype.element_ty))):
        acc = tiles.zero_strip(lane, taps.dtype.element_ty)
        for term in range(tb.common(table, tb.TERMS)):
            down = tb.own_taps(table, spans, taps, work, term, tb.DOWN_AXIS, DOWN)
            across = tb.own_taps(table, spans, taps, work, term, tb.ACROSS_AXIS, ACROSS)
            deep = tb.own_taps(table, spans, taps, work, term, tb.DEEP_AXIS, DEEP)
            for z in range(deep.length):
                plane, has_plane = tiles.readable_run(
                    work.plane - deep.before + z, 0, 1, depth, DEEP
                )
                columns = origin.columns + (plane - work.plane) * plane_pitch
                for x in range(across.length):
                    first = left - across.before + x
                    read, exists = tiles.readable_run(first, pixel, pixels, width, ACROSS)
                    source = Source(
                        columns + read * pixel_pitch,
                        exists & has_plane,
                        top - down.before,
                        origin.height,
                        origin.pitch,
                    )
                    scale = _tap(deep, z, DEEP) * _tap(across, x, ACROSS)
                    acc = _add_column(acc, source, row, down, scale, DOWN, STEP)
        tiles.store_rows(target, row, acc)


@triton.jit
def _tap(taps: Taps, tap: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE is None:
        weight = tl.full((), 1, taps.weights.dtype.element_ty)
    else:
        weight = tl.load(taps.weights + tap)
    return weight


@triton.jit
def _add_column(
    acc: tl.tuple,
    source: Source,
    row: tl.tensor,
    down: Taps,
    scale: tl.tensor,
    DOWN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    for done in range(0, down.length, STEP):
        loaded = tiles.load_rows(source, row + done, len(acc) + STEP - 1, acc[0].dtype, DOWN)
        values = ()
        for i in tl.static_range(len(loaded)):
            values += (tl.where(source.exists, loaded[i], 0),)
        for tap in tl.static_range(STEP):
            if tap == 0 or done + tap < down.length:  # a tap past the end would spread a NaN
                weight = _tap(down, done + tap, DOWN) * scale
                updated = ()
                for i in tl.static_range(len(acc)):
                    updated += (ptx.multiply_add(weight, values[tap + i], acc[i]),)
                acc = updated
    return acc
