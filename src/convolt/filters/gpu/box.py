"""The kernel that filters one axis by a long box, in a time that does not grow with its length."""

import triton
import triton.language as tl

from convolt.device.gpu.epilogue import narrowed
from convolt.device.gpu.indexing import tile_offsets
from convolt.filters.gpu import table as tb
from convolt.filters.gpu import tiles
from convolt.filters.gpu.tiles import Source


@triton.jit
def filter_by_box(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,  # rows, and no more than the box has
    DOWN: tl.constexpr,  # the padding mode
    IS_STRIDED: tl.constexpr,  # whether columns lie closer than rows
    WIDE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A block's windows each start within it, share the rows after it, and end within the next few.

    Both ends are running sums. Nothing is subtracted, so a NaN or a huge value leaves no trace
    outside the windows that hold it.

    Layout: as for `filter_tiles`, with the box's axis as the rows.
    Tiles: [BLOCK rows, LANES columns of pixels and channels].
    Fast because: a box of under two blocks takes three loads a result, two of them from the cache.
    """
    work, lane = tb.own_work(table, sources, targets, WIDE), tl.arange(0, LANES)[None, :]
    box, row = (
        tb.own_taps(table, spans, taps, work, 0, tb.DOWN_AXIS, DOWN),
        tl.arange(0, BLOCK)[:, None],
    )
    channel, pixel = tb.own_column(table, work, lane, work.pixels.length)
    exists = lane < work.channels.length * work.pixels.length
    target = tb.own_target(work, channel, pixel, exists)
    top, left = tb.own_corner(work, None, WIDE)
    source = tb.own_source(work, channel, left + pixel, exists, top - box.before, WIDE)
    weight = tl.load(box.weights)  # which comes first, lest a sum overflow
    backwards = BLOCK - 1 - row  # Triton's own reversed scan takes ten more shuffles an element

    for first in range(0, target.rows, BLOCK):
        starts = _load(source, first, backwards, row >= 0, weight, DOWN, IS_STRIDED)
        shared = tl.zeros(starts.shape, starts.dtype)
        for done in range(BLOCK, box.length, BLOCK):
            is_in_box = row < box.length - done
            shared += _load(source, first + done, row, is_in_box, weight, DOWN, IS_STRIDED)
        ends = _load(source, first + box.length - 1, row, row > 0, weight, DOWN, IS_STRIDED)
        acc = tl.gather(tl.cumsum(starts, 0), backwards.broadcast_to(starts.shape), 0)
        acc += tl.cumsum(ends, 0)
        acc += tl.sum(shared, 0, keep_dims=True)
        pointers = tile_offsets(target.columns, (first + row) * target.pitch, IS_STRIDED)
        is_live = target.exists & (first + row < target.rows)
        tl.store(pointers, narrowed(acc, targets.dtype.element_ty), is_live)


@triton.jit
def _load(
    source: Source,
    first: tl.tensor,
    row: tl.tensor,
    is_wanted: tl.tensor,
    weight: tl.tensor,
    DOWN: tl.constexpr,
    IS_STRIDED: tl.constexpr,
) -> tl.tensor:
    read, exists = tiles.readable_run(source.top + first, row, row.numel, source.height, DOWN)
    pointers = tile_offsets(source.columns, read * source.pitch, IS_STRIDED)
    return tl.load(pointers, is_wanted & exists, 0).to(weight.dtype) * weight
