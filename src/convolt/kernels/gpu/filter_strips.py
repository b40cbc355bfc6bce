"""A filter's sums in float32 or float64, with each tap applied as the definition says.

A lane filters CELLS rows of its column, and leaves them on a *stage* in shared memory. It then
filters CELLS pixels of one row there, and takes its column of the result back.
Fast because: in both directions a lane slides over a strip in its registers, so that a load serves
up to CELLS products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu import shared
from convolt.kernels.gpu.cells import load_four, multiply_add
from convolt.kernels.gpu.filter_columns import (
    Source,
    Target,
    filled,
    load_rows,
    small_divmod,
    store_rows,
)
from convolt.kernels.gpu.filter_table import Window
from convolt.kernels.gpu.warps import first_lane

STEP_TAPS = tl.constexpr(8)  # that a loop unrolls; windows lie a multiple of this apart
SPARE_SLOTS = tl.constexpr(97)  # of a row of the stage, which thus starts one bank after the last
STRIP_BYTES = tl.constexpr(64)
_PART_TAPS = tl.constexpr(96)  # a longer sum in float32 could drift by a level of a uint16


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
                    shared.write(
                        own_column + i * row_bytes, tl.where(source.exists, sums[i], 0), wide
                    )
        if ACROSS is not None:
            tl.debug_barrier()
            sums = zeros
            if has_strips:
                sums = SUM(zeros, _read_strip, own_strip, 0, across, None)
            tl.debug_barrier()
            if has_strips:
                for i in tl.static_range(cells):
                    shared.write(own_strip + i * slot, sums[i], wide)
            tl.debug_barrier()  # and none after, since a lane next writes the slots that it reads
        if has_columns:
            if ACROSS is not None:
                sums = ()
                for i in tl.static_range(cells):
                    sums += (shared.read(own_column + i * row_bytes, wide),)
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
        values += (shared.read(strip + (first + i) * (DTYPE.primitive_bitwidth // 8), DTYPE),)
    return values
