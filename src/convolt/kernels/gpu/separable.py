"""Separable filters: one or two axes of every sample of a batch, in one launch.

A pass gives a sample's axes these roles: *rows*, which the first window slides down; *pixels*,
which the second slides across; *channels*, some of which share a tile; and three outer axes. All
sizes, strides and window lengths are read from memory, so none of them causes a compile.
"""

import triton
import triton.language as tl

from convolt.kernels.gpu import shared
from convolt.kernels.gpu.borders import ZEROS, repeated_cell
from convolt.kernels.gpu.hardware import opaque
from convolt.kernels.gpu.rounding import rounded

# A pass's table of int64 starts with what its tiles have in common.
(
    ENTRIES,
    TILE_CHANNELS,
    TILE_PIXELS,
    RUN_ROWS,  # that one program takes, tile after tile
    INTERLEAVED,  # whether channels lie closer than pixels
    CHANNEL_SLOTS,  # of a row of the stage
    DOWN_WINDOW,  # among a sample's windows
    ACROSS_WINDOW,
    SAMPLE_WINDOWS,  # 0 if all samples share theirs
    WINDOW_TAPS,  # from one window to the next
    COMMON_FIELDS,
) = map(tl.constexpr, range(11))

# An entry for each tensor follows. Sizes and pitches are in the order of the roles below.
ROW, PIXEL, CHANNEL, OUTER, ROLES = map(tl.constexpr, (0, 1, 2, 3, 6))
FIRST_PROGRAM, SOURCE_START, TARGET_START, SOURCE_SIZES = map(tl.constexpr, range(4))
TARGET_SIZES = SOURCE_SIZES + ROLES
SOURCE_PITCHES = TARGET_SIZES + ROLES
TARGET_PITCHES = SOURCE_PITCHES + ROLES
ENTRY_FIELDS = TARGET_PITCHES + ROLES

STEP_TAPS = tl.constexpr(8)  # that a loop unrolls; windows lie a multiple of this apart
SPARE_SLOTS = tl.constexpr(97)  # of a row of the stage, which thus starts one bank after the last


@triton.jit
def filter_tiles(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,  # each window's length, and its taps before the centre
    taps: tl.tensor,
    stand_in: tl.tensor,
    LANES: tl.constexpr,
    CELLS: tl.constexpr,  # of a strip, and so the rows of a tile
    DOWN: tl.constexpr,  # the padding mode, or None if that axis has no window
    ACROSS: tl.constexpr,
    WIDE: tl.constexpr,  # whether a size needs 64 bits
    CHAINED: tl.constexpr,
) -> None:
    """Filter a run of tiles, each of CELLS rows by up to LANES pixels and channels.

    Each lane filters one column of the tile and its halo, and leaves it on a *stage* in shared
    memory. It then filters CELLS pixels of one row there, and stores its column of the result.
    Fast because: in both directions a lane slides over a strip in its registers, so a load serves
    up to CELLS products; and memory is read and written once, along rows, at any alignment.
    """
    wide: tl.constexpr = taps.dtype.element_ty
    entry, item = _entry(table)
    rest = (tl.program_id(0) - _field(entry, FIRST_PROGRAM, False)).to(tl.uint32)
    rest, first_channel, channels = _part(rest, table, TILE_CHANNELS, entry, CHANNEL, WIDE)
    rest, first_pixel, pixels = _part(rest, table, TILE_PIXELS, entry, PIXEL, WIDE)
    rest, first_row, rows = _part(rest, table, RUN_ROWS, entry, ROW, WIDE)
    sources += tl.load(entry + SOURCE_START)
    targets += tl.load(entry + TARGET_START)
    for role in tl.static_range(OUTER, ROLES):
        size = _field(entry, TARGET_SIZES + role, False).to(tl.uint32)
        index = rest % size if role < ROLES - 1 else rest
        rest //= size
        sources += index.to(tl.int64) * tl.load(entry + SOURCE_PITCHES + role)
        targets += index.to(tl.int64) * tl.load(entry + TARGET_PITCHES + role)
    # Samples with windows of their own are either the entries or the last outer axis.
    windows = (item + index.to(tl.int64)) * tl.load(table + SAMPLE_WINDOWS)
    down_taps, down_length, above = _window(table, spans, taps, windows, DOWN_WINDOW, DOWN)
    across_taps, across_length, left = _window(table, spans, taps, windows, ACROSS_WINDOW, ACROSS)

    lane = tl.arange(0, LANES)
    staged = pixels + across_length - 1
    column = tl.minimum(lane, channels * staged - 1)  # spare lanes repeat the last one's work
    is_interleaved = _field(table, INTERLEAVED, False) != 0
    slow, fast = _divmod(column, tl.where(is_interleaved, channels, staged))
    channel, pixel = tl.where(is_interleaved, fast, slow), tl.where(is_interleaved, slow, fast)
    read, exists = _cell(
        first_pixel + pixel - left, _field(entry, SOURCE_SIZES + PIXEL, WIDE), ACROSS
    )
    sources += _offset(entry + SOURCE_PITCHES, read, first_channel + channel)
    targets += _offset(entry + TARGET_PITCHES, first_pixel + pixel, first_channel + channel)
    is_stored = (lane == column) & (pixel < pixels)
    height = _field(entry, SOURCE_SIZES + ROW, WIDE)
    source_pitch = tl.load(entry + SOURCE_PITCHES + ROW)
    target_pitch = tl.load(entry + TARGET_PITCHES + ROW)
    has_columns = shared.first_lane(stand_in) < channels * staged

    if ACROSS is not None:
        row_slots: tl.constexpr = LANES + SPARE_SLOTS
        stage = shared.reserve(stand_in, CELLS * row_slots, wide)
        channel_slots = _field(table, CHANNEL_SLOTS, False)
        own_column = shared.advanced(stage, channel * channel_slots + pixel, wide)
        strips = tl.cdiv(pixels, CELLS)  # of each row and channel
        channel, strip = _divmod(tl.minimum(lane // CELLS, channels * strips - 1), strips)
        slot = lane % CELLS * row_slots + channel * channel_slots + strip * CELLS
        own_strip = shared.advanced(stage, slot, wide)
        has_strips = shared.first_lane(stand_in) < channels * strips * CELLS

    for done in range(0, rows, CELLS):
        sums = _zeros(lane, CELLS, wide)
        if has_columns:
            source = (sources, first_row + done - above, height, source_pitch)
            if DOWN is None:
                sums = _load_rows(source, 0, CELLS, wide, DOWN)
            else:
                sums = _correlate(sums, _load_rows, source, down_taps, down_length, DOWN)
            if ACROSS is not None:
                for i in tl.static_range(CELLS):
                    place = shared.advanced(own_column, i * row_slots, wide)
                    shared.write(place, tl.where(exists, sums[i], 0))
        if ACROSS is not None:
            tl.debug_barrier()
            sums = _zeros(lane, CELLS, wide)
            if has_strips:
                sums = _correlate(sums, _read_strip, own_strip, across_taps, across_length, None)
            tl.debug_barrier()
            if has_strips:
                for i in tl.static_range(CELLS):
                    shared.write(shared.advanced(own_strip, i, wide), sums[i])
            tl.debug_barrier()  # and none after, since a lane next writes the slots that it reads
        if has_columns:
            if ACROSS is not None:
                sums = ()
                for i in tl.static_range(CELLS):
                    sums += (shared.read(shared.advanced(own_column, i * row_slots, wide), wide),)
            target = targets + (first_row + done).to(tl.int64) * target_pitch
            if rows - done >= CELLS:
                _store_rows(target, target_pitch, sums, is_stored, CELLS)
            else:
                _store_rows(target, target_pitch, sums, is_stored, rows - done)


@triton.jit
def _correlate(
    sums: tl.tuple,
    LOAD: tl.constexpr,
    source: "tl.tuple | tl.tensor",
    taps: tl.tensor,
    length: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Slide a window over a strip. No tap past its end is applied, lest it spread a NaN."""
    wide: tl.constexpr = taps.dtype.element_ty
    held: tl.constexpr = len(sums) + STEP_TAPS - 1
    values = LOAD(source, 0, held, wide, MODE)
    done = 0
    while done + STEP_TAPS < length:
        weights = _load_taps(taps + done)
        for tap in tl.static_range(STEP_TAPS):
            sums = _add_tap(sums, weights[tap], values, tap)
        values = values[STEP_TAPS:] + LOAD(source, done + held, STEP_TAPS, wide, MODE)
        done += STEP_TAPS
    return _add_taps(sums, _load_taps(taps + done), values, length - done, 0)


@triton.jit
def _add_taps(
    sums: tl.tuple, weights: tl.tuple, values: tl.tuple, count: tl.tensor, TAP: tl.constexpr
) -> tl.tuple:
    """Those from TAP up to `count`. Nested branches skip the rest, where predicates would not."""
    sums = _add_tap(sums, weights[TAP], values, TAP)
    if TAP + 1 < STEP_TAPS:
        if count > TAP + 1:
            sums = _add_taps(sums, weights, values, count, TAP + 1)
    return sums


@triton.jit
def _add_tap(sums: tl.tuple, weight: tl.tensor, values: tl.tuple, TAP: tl.constexpr) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (tl.fma(weight, values[TAP + i], sums[i]),)
    return updated


@triton.jit
def _load_taps(taps: tl.tensor) -> tl.tuple:
    weights = ()
    for tap in tl.static_range(STEP_TAPS):
        weights += (opaque(tl.load(taps + tap)),)
    return weights


@triton.jit
def _load_rows(
    source: tl.tuple, first: tl.tensor, COUNT: tl.constexpr, WIDE: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    column, top, height, pitch = source
    top += first
    if (top >= 0) & (top + COUNT <= height):
        values = ()
        pointers = column + top.to(tl.int64) * pitch
        for _ in tl.static_range(COUNT):
            values += (opaque(tl.load(pointers).to(WIDE)),)
            pointers += pitch
    else:
        values = ()
        for i in tl.static_range(COUNT):
            row, exists = _cell(top + i, height, MODE)
            value = tl.load(column + row.to(tl.int64) * pitch).to(WIDE)
            values += (opaque(tl.where(exists, value, 0)),)
    return values


@triton.jit
def _read_strip(
    strip: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, WIDE: tl.constexpr, _: tl.constexpr
) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (shared.read(shared.advanced(strip, first + i, WIDE), WIDE),)
    return values


@triton.jit
def _store_rows(
    column: tl.tensor, pitch: tl.tensor, sums: tl.tuple, live: tl.tensor, rows: tl.tensor
) -> None:
    for i in tl.static_range(len(sums)):
        tl.store(column, rounded(sums[i], column.dtype.element_ty), live & (i < rows))
        column += pitch


@triton.jit
def _cell(cell: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A cell that is safe to read, and whether it holds the padded axis's value."""
    if MODE is None or MODE == ZEROS:
        inside = tl.minimum(tl.maximum(cell, 0), size - 1)
        exists = inside == cell
    else:
        inside = repeated_cell(cell, size, MODE)
        exists = tl.full((), 1, tl.int1)
    return inside, exists


@triton.jit
def _zeros(lane: tl.tensor, COUNT: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tuple:
    zeros = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros(lane.shape, ELEMENT),)
    return zeros


@triton.jit
def _field(fields: tl.tensor, INDEX: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    return tl.load(fields + INDEX).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def _entry(table: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last entry that starts no later than this program, and its index."""
    entries = table + COMMON_FIELDS
    low = 0
    count = _field(table, ENTRIES, False)
    while count > 1:
        middle = low + count // 2
        has_started = _field(
            entries + middle * ENTRY_FIELDS, FIRST_PROGRAM, False
        ) <= tl.program_id(0)
        low = tl.where(has_started, middle, low)
        count -= count // 2
    return entries + low * ENTRY_FIELDS, low


@triton.jit
def _part(
    index: tl.tensor,
    table: tl.tensor,
    LENGTH: tl.constexpr,
    entry: tl.tensor,
    ROLE: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take a digit off a program's index: what is left, and that part's first cell and cells."""
    length, size = _field(table, LENGTH, WIDE), _field(entry, TARGET_SIZES + ROLE, WIDE)
    parts = tl.cdiv(size, length).to(tl.uint32)
    first = (index % parts).to(size.dtype) * length
    return index // parts, first, tl.minimum(size - first, length).to(tl.int32)


@triton.jit
def _window(
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    WHICH: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A window's taps, its length, and the cells that it reads before its own."""
    index = first + tl.load(table + WHICH)
    length = tl.full((), 1, tl.int32) if MODE is None else tl.load(spans + 2 * index)
    before = tl.zeros((), tl.int32) if MODE is None else tl.load(spans + 2 * index + 1)
    return taps + index * tl.load(table + WINDOW_TAPS), length, before


@triton.jit
def _offset(pitches: tl.tensor, pixel: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return pixel * tl.load(pitches + PIXEL) + channel * tl.load(pitches + CHANNEL)


@triton.jit
def _divmod(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a lane's index, which is small enough for float32 to divide."""
    quotient = ((number + 0.5) / divisor).to(tl.int32)
    return quotient, number - quotient * divisor
