"""A uint8 image's filter as two banded products on tensor cores, with float16 between them.

Blocks of 16 rows pass through shared memory. A warp filters 32 columns of each block across, keeps
the last few results, and filters those down.
Fast because: every byte is loaded once, and is a subnormal float16 as it stands; and the sums of
the first product are already in the lanes where the second one wants them.

In both products, a lane's four depths stand for the neighbouring cells from `4 * member`.
"""

import triton
import triton.language as tl

from convolt.device.gpu.epilogue import rounded_bytes
from convolt.filters.gpu import ptx
from convolt.filters.gpu.ptx import await_warp, first_lane, halves, multiply, spread_bytes, uniform
from convolt.filters.gpu.strips import Source, Target, filled, load_rows, small_divmod, store_rows
from convolt.filters.gpu.table import Window

_BLOCK = tl.constexpr(16)
_OLD_BLOCKS = tl.constexpr(3)  # in shared memory; two newer ones are in registers
_BAND_BYTES = tl.constexpr(512)  # of a [16, 16] piece
_SPARE_BYTES = tl.constexpr(16)  # of a row, which thus starts four banks after the last

# A byte reads as 2**-24 times its value. These undo that, and keep all halves between them normal.
_ACROSS_SCALE = tl.constexpr(2.0**14)
_DOWN_SCALE = tl.constexpr(2.0**10)

# With windows of up to this gain, the roundings to float16 err by under one level in all.
_MOST_GAIN = tl.constexpr(1.125)


@triton.constexpr_function
def band_bytes(lanes: int) -> int:
    """Two blocks of bytes, one of results, the old blocks of halves, and both bands."""
    block, old = _BLOCK.value, _OLD_BLOCKS.value
    pieces = lanes // block + 1 + old + 2
    return int(
        block * ((3 + 2 * old) * lanes + 2 * _SPARE_BYTES.value) + pieces * _BAND_BYTES.value
    )


@triton.jit
def weigh(down: Window, across: Window, lane: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """Whether the windows suit bands, and what rounding takes from the later taps of each."""
    exact = tl.join(_taps(down, lane), _taps(across, lane))
    scaled = exact * tl.where(tl.arange(0, 2) == 0, _DOWN_SCALE, _ACROSS_SCALE)
    lost = tl.where(lane[:, None] > 0, scaled - scaled.to(tl.float16), 0)
    gains, losses = tl.sum(tl.join(tl.abs(exact), lost), 0).split()
    down_gain, across_gain = gains.split()
    is_short = down.length <= (_OLD_BLOCKS + 1) * _BLOCK + 1
    is_mild = (down_gain <= _MOST_GAIN) & (across_gain <= _MOST_GAIN)
    return is_short & uniform(is_mild), losses.split()


@triton.jit
def filter_by_bands(
    source: Source,
    target: Target,
    down: Window,
    across: Window,
    losses: tl.tuple,
    memory: tl.tensor,
    columns: tl.tensor,  # that lanes load
    dilation: tl.tensor,  # columns from one pixel to the next
    DOWN: tl.constexpr,
) -> None:
    lane = tl.arange(0, source.columns.numel)
    row_bytes: tl.constexpr = lane.numel + _SPARE_BYTES
    results = memory + 2 * _BLOCK * row_bytes
    old = results + _BLOCK * lane.numel
    down_band = old + _OLD_BLOCKS * 2 * _BLOCK * lane.numel
    across_band = down_band + (_OLD_BLOCKS + 2) * _BAND_BYTES
    down_pieces = _write_band(down_band, down, losses[0], 1, _DOWN_SCALE, lane)
    across_pieces = _write_band(across_band, across, losses[1], dilation, _ACROSS_SCALE, lane)
    has_results = first_lane() < columns - (across.length - 1) * dilation

    own_words = lane // 4 % 8 * row_bytes + lane // 32 * 32 + lane % 4 * 4
    previous = filled(tl.zeros(lane.shape, tl.int32), 8)
    blocks = tl.cdiv(target.rows, _BLOCK) + down_pieces - 1
    cells = load_rows(source, 0, _BLOCK, tl.int32, DOWN)
    for block in range(blocks):
        stage = memory + block % 2 * (_BLOCK * row_bytes)
        for row in tl.static_range(_BLOCK):
            place = stage + lane + (row // 2 % 2 * 8 + row // 4 * 2 + row % 2) * row_bytes
            ptx.write(place, tl.where(source.exists, cells[row], 0), tl.uint8)
        if block + 1 < blocks:  # these loads run while the block is summed
            cells = load_rows(source, (block + 1) * _BLOCK, _BLOCK, tl.int32, DOWN)
        tl.debug_barrier()
        if has_results:
            band = across_band + lane % 32 * 16
            newest = _sum_across(stage + own_words, band, across_pieces, 8 * row_bytes)
            band = down_band + lane % 32 * 16
            sums = _sum_down(newest, previous, old + lane * 16, block, band, down_pieces)
            previous = newest
            if block + 1 >= down_pieces:
                first = (block + 1 - down_pieces) * _BLOCK
                store_rows(target, first, _own_column(sums, results, lane))


@triton.jit
def _taps(window: Window, tap: tl.tensor) -> tl.tensor:
    return tl.load(window.taps + tap, (tap >= 0) & (tap < window.length), 0.0)


@triton.jit
def _write_band(
    band: tl.tensor,
    window: Window,
    lost: tl.tensor,
    dilation: tl.tensor,
    SCALE: tl.constexpr,
    lane: tl.tensor,
) -> tl.tensor:
    """Write the left operands that 16 results meet, 16 cells after another, and count them.

    The first tap takes up what rounding has `lost`, or the image would gain a bias.
    """
    pieces = tl.maximum(tl.cdiv((window.length - 1) * dilation, _BLOCK), 1) + 1
    words = pieces * (_BAND_BYTES // 4)
    for first in range(0, words, lane.numel):
        word = tl.minimum(first + lane, words - 1)
        cell = word // 128 * _BLOCK + word // 4 % 4 * 4 + word // 2 % 2 * 2
        reach = cell - (word // 16 % 8 + word % 2 * 8)
        weights = ()
        for i in tl.static_range(2):
            tap, gap = small_divmod(reach + i, dilation)
            tap = tl.where(gap == 0, tap, -1)
            weights += (_taps(window, tap) * SCALE + tl.where(tap == 0, lost, 0),)
        ptx.write(band + word * 4, halves(weights[0], weights[1]), tl.int32)
    return pieces


@triton.jit
def _sum_across(
    words: tl.tensor, band: tl.tensor, pieces: tl.tensor, HALF_BYTES: tl.constexpr
) -> tl.tuple:
    """A warp's block, as the right operands of each eight columns.

    Tiles: band [16 columns, 16 cells] @ block [16 cells, 8 rows], for two of each.
    """
    sums = filled(filled(tl.zeros(words.shape, tl.float32), 4), 4)
    near = _read_cells(words, HALF_BYTES)
    tl.assume(pieces > 1)
    for piece in range(pieces):
        weights = ptx.read_words(band + piece * _BAND_BYTES)
        far = _read_cells(words + (piece + 1) * _BLOCK, HALF_BYTES)
        cells = near + far
        updated = ()
        for i in tl.static_range(4):
            updated += (multiply(weights, cells[i], sums[i]),)
        sums, near = updated, far
    block = ()
    for eight in tl.static_range(4):
        for half in tl.static_range(2):
            tile = sums[eight // 2 * 2 + half]
            block += (halves(tile[eight % 2 * 2], tile[eight % 2 * 2 + 1]),)
    return block


@triton.jit
def _read_cells(words: tl.tensor, HALF_BYTES: tl.constexpr) -> tl.tuple:
    """16 cells of each row, as the right operands of both halves of a block."""
    operands = ()
    for half in tl.static_range(2):
        word = ptx.read(words + half * HALF_BYTES, tl.int32)
        operands += ((spread_bytes(word, 0), spread_bytes(word, 2)),)
    return operands


@triton.jit
def _sum_down(
    newest: tl.tuple,
    previous: tl.tuple,
    old: tl.tensor,
    block: tl.tensor,
    band: tl.tensor,
    pieces: tl.tensor,
) -> tl.tuple:
    """The sums of the oldest block in reach. Each lane keeps its part of the `old` ones in a ring.

    Tiles: band [16 rows, 16 rows] @ block [16 rows, 8 columns], for four of those.
    """
    half: tl.constexpr = 16 * old.numel
    sums = filled(filled(tl.zeros(band.shape, tl.float32), 4), 4)
    sums = _add_block(sums, band + (pieces - 1) * _BAND_BYTES, newest)
    sums = _add_block(sums, band + (pieces - 2) * _BAND_BYTES, previous)
    if pieces > 2:
        for age in range(2, pieces):
            kept = old + (block + 2 * _OLD_BLOCKS - age) % _OLD_BLOCKS * (2 * half)
            words = ptx.read_words(kept) + ptx.read_words(kept + half)
            sums = _add_block(sums, band + (pieces - 1 - age) * _BAND_BYTES, words)
        kept = old + (block + 2 * _OLD_BLOCKS - 1) % _OLD_BLOCKS * (2 * half)
        ptx.write_words(kept, previous[:4])
        ptx.write_words(kept + half, previous[4:])
    return sums


@triton.jit
def _add_block(sums: tl.tuple, piece: tl.tensor, block: tl.tuple) -> tl.tuple:
    weights = ptx.read_words(piece)
    updated = ()
    for i in tl.static_range(4):
        updated += (multiply(weights, (block[2 * i], block[2 * i + 1]), sums[i]),)
    return updated


@triton.jit
def _own_column(sums: tl.tuple, results: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """Round the sums, and hand each lane the 16 rows of its column."""
    own = results + (lane // 32 * 32 + lane % 4 * 2) * _BLOCK + lane // 4 % 8 * 2
    for eight in tl.static_range(4):
        for i in tl.static_range(2):
            pair = rounded_bytes(sums[eight][i], sums[eight][i + 2])
            ptx.write(own + (eight * 8 + i) * _BLOCK, pair, tl.uint16)
    await_warp()
    words = ptx.read_words(results + lane * _BLOCK)
    rows = ()
    for row in tl.static_range(_BLOCK):
        rows += (words[row % 8 // 2] >> (row % 2 * 16 + row // 8 * 8),)
    return rows
