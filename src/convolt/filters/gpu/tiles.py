"""Filtering one CTA's tiles: by strips in registers, or a uint8 image by bands on tensor cores.

Either way each lane loads and stores one column of a tile, halo included. A warp thus touches
neighbouring elements of one row, at any alignment and with any strides.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.device.gpu.epilogue import rounded, rounded_bytes
from convolt.device.gpu.indexing import CIRCULAR, REPLICATE, SYMMETRIC, ZEROS, repeated_pixel
from convolt.filters.gpu import ptx

STEP_TAPS = tl.constexpr(8)  # that a loop unrolls; an axis's taps are padded to a multiple
SPARE_SLOTS = tl.constexpr(97)  # of a row of the stage, which thus starts one bank after the last
STRIP_BYTES = tl.constexpr(64)
_PART_TAPS = tl.constexpr(96)  # a longer sum in float32 could drift by a level of a uint16

_BLOCK = tl.constexpr(16)
_OLD_BLOCKS = tl.constexpr(3)  # in shared memory; two newer ones are in registers
_BAND_BYTES = tl.constexpr(512)  # of a [16, 16] piece
_SPARE_BYTES = tl.constexpr(16)  # of a row, which thus starts four banks after the last

# A byte reads as 2**-24 times its value. These undo that, and keep all halves between them normal.
_ACROSS_SCALE = tl.constexpr(2.0**14)
_DOWN_SCALE = tl.constexpr(2.0**10)

# With taps of up to this gain, the roundings to float16 err by under one level in all.
_MOST_GAIN = tl.constexpr(1.125)


class Taps(NamedTuple):
    """Those of one axis."""

    weights: tl.tensor
    length: tl.tensor
    before: tl.tensor


class Source(NamedTuple):
    columns: tl.tensor
    exists: tl.tensor  # false where a column is zero padding
    top: tl.tensor  # the first row that the CTA reads, which may be padding
    height: tl.tensor
    pitch: tl.tensor


class Target(NamedTuple):
    columns: tl.tensor  # at the CTA's first row
    exists: tl.tensor  # false in the halo
    rows: tl.tensor
    pitch: tl.tensor


class Stage(NamedTuple):
    """Shared memory between the two axes. Each of its rows has a run of slots for every channel."""

    start: tl.tensor
    channels: tl.tensor
    pixels: tl.tensor  # of the result
    channel_slots: tl.tensor
    own_slot: tl.tensor  # of a lane's column


class Strips(NamedTuple):
    """A lane's two places on the stage, and whether its warp has work at each."""

    column: tl.tensor
    strip: tl.tensor
    has_columns: tl.tensor
    has_strips: tl.tensor


@triton.jit
def load_rows(
    source: Source, first: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    top = source.top + first
    if (top >= 0) & (top + COUNT <= source.height):
        values = ()
        pointers = source.columns + top * source.pitch
        for _ in tl.static_range(COUNT):
            values += (ptx.load_element(pointers, DTYPE),)
            pointers = ptx.advanced(pointers, source.pitch)
    else:
        values = ()
        # Padding modes divide, so the lanes of a warp each work out one row.
        rows = readable_pixel(top + tl.arange(0, source.columns.numel) % 32, source.height, MODE)[0]
        for i in tl.static_range(COUNT):
            value = ptx.load_element(source.columns + ptx.of_lane(rows, i) * source.pitch, DTYPE)
            values += (tl.where(readable_pixel(top + i, source.height, MODE)[1], value, 0),)
    return values


@triton.jit
def store_rows(target: Target, first: tl.tensor, values: tl.tuple) -> None:
    if target.rows - first >= len(values):
        _store(target, first, values, len(values))
    else:
        _store(target, first, values, target.rows - first)


@triton.jit
def _store(target: Target, first: tl.tensor, values: tl.tuple, count: tl.tensor) -> None:
    pointers = target.columns + first * target.pitch
    for i in tl.static_range(len(values)):
        value = rounded(values[i], pointers.dtype.element_ty)
        ptx.store_element(pointers, value, target.exists & (i < count))
        pointers = ptx.advanced(pointers, target.pitch)


@triton.jit
def readable_pixel(
    pixel: tl.tensor, size: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A pixel that is safe to read, and whether it holds the padded axis's value."""
    if MODE is None or MODE == ZEROS:
        inside = tl.minimum(tl.maximum(pixel, 0), size - 1)
        exists = inside == pixel
    else:
        inside = repeated_pixel(pixel, size, MODE)
        exists = tl.full((), 1, tl.int1)
    return inside, exists


@triton.jit
def readable_run(
    first: tl.tensor, offset: tl.tensor, count: tl.tensor, size: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`readable_pixel` for offsets under `count`, with no division near the axis."""
    pixel, exists = first + offset, tl.full((), 1, tl.int1)
    if MODE is not None:  # or else it is inside
        if MODE == ZEROS:
            pixel, exists = readable_pixel(pixel, size, MODE)
        elif MODE == REPLICATE or (first <= -size) | (first + count - size >= size):
            pixel = repeated_pixel(pixel, size, MODE)
        elif MODE == CIRCULAR:
            pixel += tl.where(pixel < 0, size, 0) - tl.where(pixel < size, 0, size)
        else:
            edge: tl.constexpr = 1 if MODE == SYMMETRIC else 0
            pixel = tl.maximum(pixel, -edge - pixel)
            pixel = tl.minimum(pixel, 2 * size - 2 + edge - pixel)
    return pixel, exists


@triton.jit
def small_divmod(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of numbers up to a few thousand, which float32 divides in fewer instructions."""
    quotient = ((number + 0.5) / divisor).to(tl.int32)
    return quotient, number - quotient * divisor


# By strips.


@triton.constexpr_function
def stage_bytes(lanes: int) -> int:
    return int(STRIP_BYTES.value * (lanes + SPARE_SLOTS.value))


@triton.jit
def filter_by_strips(
    source: Source,
    target: Target,
    down: Taps,
    across: Taps,
    stage: Stage,
    columns: tl.tensor,  # that lanes load
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """A lane filters a strip of its column, and leaves that on the stage, in shared memory. It then
    filters a strip of one row there, and takes its column of the result back.

    Tiles: [STRIP_BYTES of accumulators, a column for each lane].
    Fast because: a lane slides over a strip in its registers, so that a load serves many MACs.
    """
    # Long windows get a copy of the code, as summing in parts leaves too few registers.
    element: tl.constexpr = target.columns.dtype.element_ty
    is_fine: tl.constexpr = element == tl.float32 or element == tl.int16 or element == tl.uint16
    if is_fine and tl.maximum(down.length, across.length) > _PART_TAPS:
        _filter_strips(source, target, down, across, stage, columns, DOWN, ACROSS, _sum_in_parts)
    else:
        _filter_strips(source, target, down, across, stage, columns, DOWN, ACROSS, short_sum)


@triton.jit
def _filter_strips(
    source: Source,
    target: Target,
    down: Taps,
    across: Taps,
    stage: Stage,
    columns: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    acc_type: tl.constexpr = down.weights.dtype.element_ty
    strips = own_strips(stage, columns, tl.arange(0, source.columns.numel), acc_type)
    zeros = zero_strip(source.columns, acc_type)
    for row in range(0, target.rows, len(zeros)):
        acc = filtered_strip(zeros, source, (row, 0), down, across, strips, DOWN, ACROSS, SUM)
        if strips.has_columns:
            store_rows(target, row, taken_back(acc, strips, ACROSS))


@triton.jit
def zero_strip(lanes: tl.tensor, ACC: tl.constexpr) -> tl.tuple:
    return (tl.zeros(lanes.shape, ACC),) * int(STRIP_BYTES * 8 // ACC.primitive_bitwidth)


@triton.constexpr_function
def _row_bytes(lanes: int, acc: tl.dtype) -> int:
    """Of the stage."""
    return int((lanes + SPARE_SLOTS.value) * acc.primitive_bitwidth // 8)


@triton.jit
def own_strips(stage: Stage, columns: tl.tensor, lane: tl.tensor, ACC: tl.constexpr) -> Strips:
    slot: tl.constexpr = ACC.primitive_bitwidth // 8
    length: tl.constexpr = STRIP_BYTES // slot
    strips = tl.cdiv(stage.pixels, length)  # of each row and channel
    channel, strip = small_divmod(tl.minimum(lane // length, stage.channels * strips - 1), strips)
    own_strip = stage.start + lane % length * _row_bytes(lane.numel, ACC)
    own_strip += (channel * stage.channel_slots + strip * length) * slot
    has_columns = ptx.first_lane() < columns
    has_strips = ptx.first_lane() < stage.channels * strips * length
    return Strips(stage.start + stage.own_slot * slot, own_strip, has_columns, has_strips)


@triton.jit
def filtered_strip(
    zeros: tl.tuple,
    source: Source,
    first: tl.tuple,  # the row and the pixel of the tile on which the first taps lie
    down: Taps,
    across: Taps,
    strips: Strips,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tuple:
    """With taps across, the result stays on the stage until it is `taken_back`."""
    acc_type: tl.constexpr = zeros[0].dtype
    acc = zeros
    if strips.has_columns:
        if DOWN is None:
            acc = load_rows(source, first[0], len(zeros), acc_type, DOWN)
        else:
            acc = SUM(zeros, load_rows, source, first[0], down, DOWN)
        if ACROSS is not None:
            for i in tl.static_range(len(zeros)):
                place = strips.column + i * _row_bytes(strips.column.numel, acc_type)
                ptx.write(place, tl.where(source.exists, acc[i], 0), acc_type)
    if ACROSS is not None:
        tl.debug_barrier()
        acc = zeros
        if strips.has_strips:
            acc = SUM(zeros, _read_strip, strips.strip, first[1], across, None)
        tl.debug_barrier()
        if strips.has_strips:
            for i in tl.static_range(len(zeros)):
                ptx.write(strips.strip + i * (acc_type.primitive_bitwidth // 8), acc[i], acc_type)
        tl.debug_barrier()  # and none after, since a lane next writes the slots that it reads
    return acc


@triton.jit
def taken_back(acc: tl.tuple, strips: Strips, ACROSS: tl.constexpr) -> tl.tuple:
    if ACROSS is not None:
        acc_type: tl.constexpr = acc[0].dtype
        column = ()
        for i in tl.static_range(len(acc)):
            place = strips.column + i * _row_bytes(strips.column.numel, acc_type)
            column += (ptx.read(place, acc_type),)
        acc = column
    return acc


@triton.jit
def short_sum(
    acc: tl.tuple,
    LOAD: tl.constexpr,
    source: "Source | tl.tensor",
    first: tl.tensor,
    taps: Taps,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Slide taps over a strip. None past their end is applied, lest it spread a NaN."""
    held: tl.constexpr = len(acc) + STEP_TAPS - 1
    values = LOAD(source, first, held, acc[0].dtype, MODE)
    done = 0
    while done + STEP_TAPS < taps.length:
        acc = _add_taps(acc, taps.weights + done, values, STEP_TAPS, 0, ())
        fresh = LOAD(source, first + done + held, STEP_TAPS, acc[0].dtype, MODE)
        values = values[STEP_TAPS:] + fresh
        done += STEP_TAPS
    return _add_taps(acc, taps.weights + done, values, taps.length - done, 0, ())


@triton.jit
def _sum_in_parts(
    zeros: tl.tuple,
    LOAD: tl.constexpr,
    source: "Source | tl.tensor",
    first: tl.tensor,
    taps: Taps,
    MODE: tl.constexpr,
) -> tl.tuple:
    acc = zeros
    for done in range(0, taps.length, _PART_TAPS):
        length = tl.minimum(taps.length - done, _PART_TAPS)
        part = short_sum(
            zeros, LOAD, source, first + done, Taps(taps.weights + done, length, 0), MODE
        )
        added = ()
        for i in tl.static_range(len(acc)):
            added += (acc[i] + part[i],)
        acc = added
    return acc


@triton.jit
def _add_taps(
    acc: tl.tuple,
    taps: tl.tensor,
    values: tl.tuple,
    count: tl.tensor,
    TAP: tl.constexpr,
    weights: tl.tuple,  # the four taps that were loaded last
) -> tl.tuple:
    """Those from TAP up to `count`. Nested branches skip the rest, where predicates would not."""
    if TAP % 4 == 0:
        weights = ptx.load_four(taps + TAP)
    updated = ()
    for i in tl.static_range(len(acc)):
        updated += (ptx.multiply_add(weights[TAP % 4], values[TAP + i], acc[i]),)
    if TAP + 1 < STEP_TAPS:
        if count > TAP + 1:
            updated = _add_taps(updated, taps, values, count, TAP + 1, weights)
    return updated


@triton.jit
def _read_strip(
    strip: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, _: tl.constexpr
) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (ptx.read(strip + (first + i) * (DTYPE.primitive_bitwidth // 8), DTYPE),)
    return values


# By bands.


@triton.constexpr_function
def band_bytes(lanes: int) -> int:
    """Two blocks of bytes, one of results, the old blocks of halves, and both bands."""
    block, old = _BLOCK.value, _OLD_BLOCKS.value
    pieces = lanes // block + 1 + old + 2
    return int(
        block * ((3 + 2 * old) * lanes + 2 * _SPARE_BYTES.value) + pieces * _BAND_BYTES.value
    )


@triton.jit
def weigh(down: Taps, across: Taps, lane: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """Whether the taps suit bands, and what rounding takes from each axis's later ones."""
    exact = tl.join(_load_taps(down, lane), _load_taps(across, lane))
    scaled = exact * tl.where(tl.arange(0, 2) == 0, _DOWN_SCALE, _ACROSS_SCALE)
    lost = tl.where(lane[:, None] > 0, scaled - scaled.to(tl.float16), 0)
    gains, losses = tl.sum(tl.join(tl.abs(exact), lost), 0).split()
    down_gain, across_gain = gains.split()
    is_short = down.length <= (_OLD_BLOCKS + 1) * _BLOCK + 1
    is_mild = (down_gain <= _MOST_GAIN) & (across_gain <= _MOST_GAIN)
    return is_short & ptx.uniform(is_mild), losses.split()


@triton.jit
def filter_by_bands(
    source: Source,
    target: Target,
    down: Taps,
    across: Taps,
    losses: tl.tuple,
    memory: tl.tensor,
    columns: tl.tensor,  # that lanes load
    dilation: tl.tensor,  # columns from one pixel to the next
    DOWN: tl.constexpr,
) -> None:
    """Two banded matrix products, with float16 between them. A warp filters 32 columns of each
    block across, keeps the last few results, and filters those down.

    Tiles: blocks of 16 rows, which pass through shared memory. In both products, a lane's four
    depths stand for the neighbouring elements from `4 * member`; see `ptx.multiply`.
    Fast because: every byte is loaded once, and is a subnormal float16 as it stands; and the first
    product's accumulators are already in the lanes where the second one wants them.
    """
    lane = tl.arange(0, source.columns.numel)
    row_bytes: tl.constexpr = lane.numel + _SPARE_BYTES
    results = memory + 2 * _BLOCK * row_bytes
    old = results + _BLOCK * lane.numel
    down_band = old + _OLD_BLOCKS * 2 * _BLOCK * lane.numel
    across_band = down_band + (_OLD_BLOCKS + 2) * _BAND_BYTES
    down_pieces = _write_band(down_band, down, losses[0], 1, _DOWN_SCALE, lane)
    across_pieces = _write_band(across_band, across, losses[1], dilation, _ACROSS_SCALE, lane)
    has_results = ptx.first_lane() < columns - (across.length - 1) * dilation

    own_words = lane // 4 % 8 * row_bytes + lane // 32 * 32 + lane % 4 * 4
    previous = (tl.zeros(lane.shape, tl.int32),) * 8
    blocks = tl.cdiv(target.rows, _BLOCK) + down_pieces - 1
    elements = load_rows(source, 0, _BLOCK, tl.int32, DOWN)
    for block in range(blocks):
        stage = memory + block % 2 * (_BLOCK * row_bytes)
        for row in tl.static_range(_BLOCK):
            place = stage + lane + (row // 2 % 2 * 8 + row // 4 * 2 + row % 2) * row_bytes
            ptx.write(place, tl.where(source.exists, elements[row], 0), tl.uint8)
        if block + 1 < blocks:  # these loads run while the block is summed
            elements = load_rows(source, (block + 1) * _BLOCK, _BLOCK, tl.int32, DOWN)
        tl.debug_barrier()
        if has_results:
            band = across_band + lane % 32 * 16
            newest = _sum_across(stage + own_words, band, across_pieces, 8 * row_bytes)
            band = down_band + lane % 32 * 16
            acc = _sum_down(newest, previous, old + lane * 16, block, band, down_pieces)
            previous = newest
            if block + 1 >= down_pieces:
                first = (block + 1 - down_pieces) * _BLOCK
                store_rows(target, first, _own_column(acc, results, lane))


@triton.jit
def _load_taps(taps: Taps, tap: tl.tensor) -> tl.tensor:
    return tl.load(taps.weights + tap, (tap >= 0) & (tap < taps.length), 0.0)


@triton.jit
def _write_band(
    band: tl.tensor,
    taps: Taps,
    lost: tl.tensor,
    dilation: tl.tensor,
    SCALE: tl.constexpr,
    lane: tl.tensor,
) -> tl.tensor:
    """Write the left operands that 16 results meet, 16 elements after another, and count them.

    The first tap takes up what rounding has `lost`, or the image would gain a bias.
    """
    pieces = tl.maximum(tl.cdiv((taps.length - 1) * dilation, _BLOCK), 1) + 1
    words = pieces * (_BAND_BYTES // 4)
    for first in range(0, words, lane.numel):
        word = tl.minimum(first + lane, words - 1)
        element = word // 128 * _BLOCK + word // 4 % 4 * 4 + word // 2 % 2 * 2
        reach = element - (word // 16 % 8 + word % 2 * 8)
        weights = ()
        for i in tl.static_range(2):
            tap, gap = small_divmod(reach + i, dilation)
            tap = tl.where(gap == 0, tap, -1)
            weights += (_load_taps(taps, tap) * SCALE + tl.where(tap == 0, lost, 0),)
        ptx.write(band + word * 4, ptx.halves(weights[0], weights[1]), tl.int32)
    return pieces


@triton.jit
def _sum_across(
    words: tl.tensor, band: tl.tensor, pieces: tl.tensor, HALF_BYTES: tl.constexpr
) -> tl.tuple:
    """A warp's block, as the right operands of each eight columns.

    Tiles: band [16 columns, 16 elements] @ block [16 elements, 8 rows], for two of each.
    """
    acc = ((tl.zeros(words.shape, tl.float32),) * 4,) * 4
    near = _read_elements(words, HALF_BYTES)
    tl.assume(pieces > 1)
    for piece in range(pieces):
        weights = ptx.read_words(band + piece * _BAND_BYTES)
        far = _read_elements(words + (piece + 1) * _BLOCK, HALF_BYTES)
        elements = near + far
        updated = ()
        for i in tl.static_range(4):
            updated += (ptx.multiply(weights, elements[i], acc[i]),)
        acc, near = updated, far
    block = ()
    for eight in tl.static_range(4):
        for half in tl.static_range(2):
            tile = acc[eight // 2 * 2 + half]
            block += (ptx.halves(tile[eight % 2 * 2], tile[eight % 2 * 2 + 1]),)
    return block


@triton.jit
def _read_elements(words: tl.tensor, HALF_BYTES: tl.constexpr) -> tl.tuple:
    """16 elements of each row, as the right operands of both halves of a block."""
    operands = ()
    for half in tl.static_range(2):
        word = ptx.read(words + half * HALF_BYTES, tl.int32)
        operands += ((ptx.spread_bytes(word, 0), ptx.spread_bytes(word, 2)),)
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
    """Accumulate the oldest block in reach. Each lane keeps its part of the `old` ones in a ring.

    Tiles: band [16 rows, 16 rows] @ block [16 rows, 8 columns], for four of those.
    """
    half: tl.constexpr = 16 * old.numel
    acc = ((tl.zeros(band.shape, tl.float32),) * 4,) * 4
    acc = _add_block(acc, band + (pieces - 1) * _BAND_BYTES, newest)
    acc = _add_block(acc, band + (pieces - 2) * _BAND_BYTES, previous)
    if pieces > 2:
        for age in range(2, pieces):
            kept = old + (block + 2 * _OLD_BLOCKS - age) % _OLD_BLOCKS * (2 * half)
            words = ptx.read_words(kept) + ptx.read_words(kept + half)
            acc = _add_block(acc, band + (pieces - 1 - age) * _BAND_BYTES, words)
        kept = old + (block + 2 * _OLD_BLOCKS - 1) % _OLD_BLOCKS * (2 * half)
        ptx.write_words(kept, previous[:4])
        ptx.write_words(kept + half, previous[4:])
    return acc


@triton.jit
def _add_block(acc: tl.tuple, piece: tl.tensor, block: tl.tuple) -> tl.tuple:
    weights = ptx.read_words(piece)
    updated = ()
    for i in tl.static_range(4):
        updated += (ptx.multiply(weights, (block[2 * i], block[2 * i + 1]), acc[i]),)
    return updated


@triton.jit
def _own_column(acc: tl.tuple, results: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """Round the accumulators, and hand each lane the 16 rows of its column."""
    own = results + (lane // 32 * 32 + lane % 4 * 2) * _BLOCK + lane // 4 % 8 * 2
    for eight in tl.static_range(4):
        for i in tl.static_range(2):
            pair = rounded_bytes(acc[eight][i], acc[eight][i + 2])
            ptx.write(own + (eight * 8 + i) * _BLOCK, pair, tl.uint16)
    ptx.await_warp()
    words = ptx.read_words(results + lane * _BLOCK)
    rows = ()
    for row in tl.static_range(_BLOCK):
        rows += (words[row % 8 // 2] >> (row % 2 * 16 + row // 8 * 8),)
    return rows
