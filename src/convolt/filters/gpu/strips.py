"""How a filter reads and writes memory: each lane has one column of a tile, halo included.

A warp thus touches neighbouring cells of one row, at any alignment and with any strides.

A lane filters CELLS rows of its column, and leaves them on a *stage* in shared memory. It then
filters CELLS pixels of one row there, and takes its column of the result back.
Fast because: in both directions a lane slides over a strip in its registers, so that a load serves
up to CELLS products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.device.gpu.epilogue import rounded
from convolt.device.gpu.indexing import ZEROS, repeated_pixel
from convolt.filters.gpu import ptx
from convolt.filters.gpu.ptx import (
    advanced,
    first_lane,
    load_cell,
    load_four,
    multiply_add,
    of_lane,
    store_cell,
)
from convolt.filters.gpu.table import Window

STEP_TAPS = tl.constexpr(8)  # that a loop unrolls; windows lie a multiple of this apart
SPARE_SLOTS = tl.constexpr(97)  # of a row of the stage, which thus starts one bank after the last
STRIP_BYTES = tl.constexpr(64)
_PART_TAPS = tl.constexpr(96)  # a longer sum in float32 could drift by a level of a uint16


class Source(NamedTuple):
    columns: tl.tensor
    exists: tl.tensor  # false where a column is zero padding
    top: tl.tensor  # the first row that the program reads, which may be padding
    height: tl.tensor
    pitch: tl.tensor


class Target(NamedTuple):
    columns: tl.tensor  # at the program's first row
    exists: tl.tensor  # false in the halo
    rows: tl.tensor
    pitch: tl.tensor


@triton.jit
def load_rows(
    source: Source, first: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    top = source.top + first
    if (top >= 0) & (top + COUNT <= source.height):
        values = ()
        pointers = source.columns + top * source.pitch
        for _ in tl.static_range(COUNT):
            values += (load_cell(pointers, DTYPE),)
            pointers = advanced(pointers, source.pitch)
    else:
        values = ()
        # Padding modes divide, so the lanes of a warp each work out one row.
        rows = readable_cell(top + tl.arange(0, source.columns.numel) % 32, source.height, MODE)[0]
        for i in tl.static_range(COUNT):
            value = load_cell(source.columns + of_lane(rows, i) * source.pitch, DTYPE)
            values += (tl.where(readable_cell(top + i, source.height, MODE)[1], value, 0),)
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
        store_cell(pointers, value, target.exists & (i < count))
        pointers = advanced(pointers, target.pitch)


@triton.jit
def readable_cell(
    cell: tl.tensor, size: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A cell that is safe to read, and whether it holds the padded axis's value."""
    if MODE is None or MODE == ZEROS:
        inside = tl.minimum(tl.maximum(cell, 0), size - 1)
        exists = inside == cell
    else:
        inside = repeated_pixel(cell, size, MODE)
        exists = tl.full((), 1, tl.int1)
    return inside, exists


@triton.jit
def small_divmod(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of numbers up to a few thousand, which float32 divides in fewer instructions."""
    quotient = ((number + 0.5) / divisor).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def filled(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


class Stage(NamedTuple):
    """Each of its rows has a run of slots for every channel."""

    start: tl.tensor
    channels: tl.tensor
    pixels: tl.tensor  # of the result
    channel_slots: tl.tensor
    own_slot: tl.tensor  # of a lane's column


@triton.constexpr_function
def stage_bytes(lanes: int) -> int:
    return int(STRIP_BYTES.value * (lanes + SPARE_SLOTS.value))


@triton.jit
def filter_by_strips(
    source: Source,
    target: Target,
    down: Window,
    across: Window,
    stage: Stage,
    columns: tl.tensor,  # that lanes load
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Long windows get a copy of the code, as summing in parts leaves too few registers."""
    element: tl.constexpr = target.columns.dtype.element_ty
    is_fine: tl.constexpr = element == tl.float32 or element == tl.int16 or element == tl.uint16
    if is_fine and tl.maximum(down.length, across.length) > _PART_TAPS:
        _filter(source, target, down, across, stage, columns, DOWN, ACROSS, _sum_in_parts)
    else:
        _filter(source, target, down, across, stage, columns, DOWN, ACROSS, _sum)


@triton.jit
def _filter(
    source: Source,
    target: Target,
    down: Window,
    across: Window,
    stage: Stage,
    columns: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    wide: tl.constexpr = down.taps.dtype.element_ty
    slot: tl.constexpr = wide.primitive_bitwidth // 8
    cells: tl.constexpr = STRIP_BYTES // slot
    lane = tl.arange(0, source.columns.numel)
    row_bytes: tl.constexpr = (lane.numel + SPARE_SLOTS) * slot
    own_column = stage.start + stage.own_slot * slot
    strips = tl.cdiv(stage.pixels, cells)  # of each row and channel
    channel, strip = small_divmod(tl.minimum(lane // cells, stage.channels * strips - 1), strips)
    own_strip = stage.start + lane % cells * row_bytes
    own_strip += (channel * stage.channel_slots + strip * cells) * slot
    has_columns = first_lane() < columns
    has_strips = first_lane() < stage.channels * strips * cells
    zeros = filled(tl.zeros(lane.shape, wide), cells)

    for row in range(0, target.rows, cells):
        sums = zeros
        if has_columns:
            if DOWN is None:
                sums = load_rows(source, row, cells, wide, DOWN)
            else:
                sums = SUM(zeros, load_rows, source, row, down, DOWN)
            if ACROSS is not None:
                for i in tl.static_range(cells):
                    ptx.write(own_column + i * row_bytes, tl.where(source.exists, sums[i], 0), wide)
        if ACROSS is not None:
            tl.debug_barrier()
            sums = zeros
            if has_strips:
                sums = SUM(zeros, _read_strip, own_strip, 0, across, None)
            tl.debug_barrier()
            if has_strips:
                for i in tl.static_range(cells):
                    ptx.write(own_strip + i * slot, sums[i], wide)
            tl.debug_barrier()  # and none after, since a lane next writes the slots that it reads
        if has_columns:
            if ACROSS is not None:
                sums = ()
                for i in tl.static_range(cells):
                    sums += (ptx.read(own_column + i * row_bytes, wide),)
            store_rows(target, row, sums)


@triton.jit
def _sum(
    sums: tl.tuple,
    LOAD: tl.constexpr,
    source: "Source | tl.tensor",
    first: tl.tensor,
    window: Window,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Slide a window over a strip. No tap past its end is applied, lest it spread a NaN."""
    held: tl.constexpr = len(sums) + STEP_TAPS - 1
    values = LOAD(source, first, held, sums[0].dtype, MODE)
    done = 0
    while done + STEP_TAPS < window.length:
        sums = _add_taps(sums, window.taps + done, values, STEP_TAPS, 0, ())
        fresh = LOAD(source, first + done + held, STEP_TAPS, sums[0].dtype, MODE)
        values = values[STEP_TAPS:] + fresh
        done += STEP_TAPS
    return _add_taps(sums, window.taps + done, values, window.length - done, 0, ())


@triton.jit
def _sum_in_parts(
    zeros: tl.tuple,
    LOAD: tl.constexpr,
    source: "Source | tl.tensor",
    first: tl.tensor,
    window: Window,
    MODE: tl.constexpr,
) -> tl.tuple:
    sums = zeros
    for done in range(0, window.length, _PART_TAPS):
        length = tl.minimum(window.length - done, _PART_TAPS)
        part = _sum(zeros, LOAD, source, first + done, Window(window.taps + done, length, 0), MODE)
        added = ()
        for i in tl.static_range(len(sums)):
            added += (sums[i] + part[i],)
        sums = added
    return sums


@triton.jit
def _add_taps(
    sums: tl.tuple,
    taps: tl.tensor,
    values: tl.tuple,
    count: tl.tensor,
    TAP: tl.constexpr,
    weights: tl.tuple,  # the four taps that were loaded last
) -> tl.tuple:
    """Those from TAP up to `count`. Nested branches skip the rest, where predicates would not."""
    if TAP % 4 == 0:
        weights = load_four(taps + TAP)
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (multiply_add(weights[TAP % 4], values[TAP + i], sums[i]),)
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
