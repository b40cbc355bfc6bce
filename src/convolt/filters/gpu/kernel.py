"""The kernel that filters one or two axes of a whole batch, and the table of its sizes.

CTAs read every size and stride from that table, so that none causes a compile. A launch gives a
sample's axes these roles: *rows*, which one axis's taps slide down; *pixels*, which another's slide
across; *channels*, some of which share a tile; and three outer axes.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.core.devices import Device
from convolt.core.views import View
from convolt.device.gpu.indexing import mode_argument
from convolt.filters.gpu import ptx, tiles
from convolt.filters.gpu.tiles import Source, Stage, Taps, Target
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

# The table, of int64, starts with what all CTAs have in common.
(
    ENTRIES,
    TILE_CHANNELS,
    TILE_PIXELS,
    RUN_ROWS,  # that one CTA takes, tile after tile
    INTERLEAVED,  # whether channels lie closer than pixels
    CHANNEL_SLOTS,  # of a row in shared memory
    DOWN_AXIS,  # among the filtered ones
    ACROSS_AXIS,
    SAMPLE_AXES,  # from one sample's taps to the next's; 0 if all share theirs
    AXIS_TAPS,  # from one axis's taps to the next's
    COMMON_FIELDS,
) = map(tl.constexpr, range(11))

# Each further field has an entry for each tensor. Sizes and pitches follow these roles.
ROW, PIXEL, CHANNEL, OUTER, ROLES = map(tl.constexpr, (0, 1, 2, 3, 6))
# The starts are in bytes from the batch's anchor.
CTAS_END, SOURCE_START, TARGET_START, SOURCE_SIZES = map(tl.constexpr, range(4))
TARGET_SIZES = SOURCE_SIZES + ROLES
SOURCE_PITCHES = TARGET_SIZES + ROLES
TARGET_PITCHES = SOURCE_PITCHES + ROLES
ENTRY_FIELDS = TARGET_PITCHES + ROLES


class Entry(NamedTuple):
    fields: tl.tensor
    pitch: tl.tensor


class Part(NamedTuple):
    """A CTA's part of one axis of a target."""

    first: tl.tensor
    length: tl.tensor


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
    BANDS: tl.constexpr,  # whether the dtypes allow the tensor cores
    WIDE: tl.constexpr,  # whether a size needs 64 bits
    CHAINED: tl.constexpr,
) -> None:
    """Filter a run of rows, of as many pixels and channels as give each lane one column.

    Layout: any strides, with a size and a pitch for each role of each tensor in the table.
    Tiles: [rows of a strip or a band's block, LANES columns of pixels and channels, halo included].
    Fast because: memory is read and written once, and what lies between the axes stays on chip.
    """
    entry, item, index = _own_entry(table)
    index, pixels = _own_part(index, _common(table, TILE_PIXELS), entry, PIXEL, WIDE)
    length = _common(table, TILE_CHANNELS)
    index, channels = _own_part(index, length, entry, CHANNEL, WIDE)
    index, rows = _own_part(index, _common(table, RUN_ROWS), entry, ROW, WIDE)
    sources, targets, last = _own_plane(index, entry, sources, targets)
    # Samples with taps of their own are either the entries or the last outer axis.
    down = _own_taps(table, spans, taps, item + last, DOWN_AXIS, DOWN)
    across = _own_taps(table, spans, taps, item + last, ACROSS_AXIS, ACROSS)

    lane = tl.arange(0, LANES)
    staged = pixels.length + across.length - 1
    columns = channels.length * staged
    is_interleaved = _common(table, INTERLEAVED) != 0
    column = tl.minimum(lane, columns - 1)  # spare lanes repeat the last one's work
    slow, fast = tiles.small_divmod(column, tl.where(is_interleaved, channels.length, staged))
    channel, pixel = tl.where(is_interleaved, fast, slow), tl.where(is_interleaved, slow, fast)

    width = _size(entry, SOURCE_SIZES + PIXEL, WIDE)
    read, exists = tiles.readable_pixel(pixels.first + pixel - across.before, width, ACROSS)
    source = Source(
        sources + _column_offset(entry, SOURCE_PITCHES, read, channels.first + channel),
        exists,
        rows.first - down.before,
        _size(entry, SOURCE_SIZES + ROW, WIDE),
        _field(entry, SOURCE_PITCHES + ROW),
    )
    pitch = _field(entry, TARGET_PITCHES + ROW)
    targets += rows.first * pitch
    written = pixels.first + pixel
    target = Target(
        targets + _column_offset(entry, TARGET_PITCHES, written, channels.first + channel),
        (lane < columns) & (pixel < pixels.length),
        rows.length,
        pitch,
    )

    memory = ptx.reserve(stand_in, SHARED_BYTES)
    if BANDS:
        suits_bands, losses = tiles.weigh(down, across, lane)
    if BANDS and suits_bands:
        dilation = tl.where(is_interleaved, channels.length, 1)
        tiles.filter_by_bands(source, target, down, across, losses, memory, columns, dilation, DOWN)
    else:
        slots = _common(table, CHANNEL_SLOTS)
        stage = Stage(memory, channels.length, pixels.length, slots, channel * slots + pixel)
        tiles.filter_by_strips(source, target, down, across, stage, columns, DOWN, ACROSS)


@functools.cache
def recorded_launch(
    device: Device,
    source: torch.dtype,
    target: torch.dtype,
    acc: torch.dtype,
    down: str | None,
    across: str | None,
    resources: Resources,
    is_wide: bool,
) -> Recorder:
    """One launch, whose grid and sizes each run brings."""
    recorder = Recorder(device, ("sources", "targets", "table", "spans", "taps"))
    lanes = 32 * resources.warps
    bands = allows_bands(source, target, 2 - (down, across).count(None))
    shared_bytes = max(tiles.stage_bytes(lanes), tiles.band_bytes(lanes) if bands else 0)
    recorder.launch(
        filter_tiles,
        0,
        resources,
        sources=View("sources", source, (), (), aligned=False),
        targets=View("targets", target, (), (), aligned=False),
        table=View("table", torch.int64, (), (), aligned=False),
        spans=View("spans", torch.int32, (), (), aligned=False),
        taps=View("taps", acc, (), ()),
        stand_in=recorder.scratch((shared_bytes,), torch.uint8) if device.interpreted else None,
        LANES=lanes,
        SHARED_BYTES=shared_bytes,
        DOWN=down and mode_argument(down).value,
        ACROSS=across and mode_argument(across).value,
        BANDS=bands,
        WIDE=is_wide,
    )
    return recorder


def allows_bands(source: torch.dtype, target: torch.dtype, axes: int) -> bool:
    return source == target == torch.uint8 and axes == 2


@triton.jit
def _common(table: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(table + FIELD).to(tl.int32)


@triton.jit
def _field(entry: Entry, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(entry.fields + FIELD * entry.pitch)


@triton.jit
def _size(entry: Entry, FIELD: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    return _field(entry, FIELD).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def _own_entry(table: tl.tensor) -> tuple[Entry, tl.tensor, tl.tensor]:
    """This CTA's entry, that entry's index, and the CTA's own among those of the entry."""
    entries = _common(table, ENTRIES)
    ends = table + COMMON_FIELDS + CTAS_END * entries
    index = 0
    first = 0
    count = entries
    while count > 1:
        middle = index + count // 2
        start = tl.load(ends + middle - 1).to(tl.int32)
        index = tl.where(start <= tl.program_id(0), middle, index)
        first = tl.where(start <= tl.program_id(0), start, first)
        count -= count // 2
    cta = (tl.program_id(0) - first).to(tl.uint32)
    return Entry(table + COMMON_FIELDS + index, entries), index, cta


@triton.jit
def _own_part(
    index: tl.tensor, length: tl.tensor, entry: Entry, ROLE: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, Part]:
    """Take one digit off a CTA's index."""
    whole = _size(entry, TARGET_SIZES + ROLE, WIDE)
    parts = tl.cdiv(whole, length).to(tl.uint32)
    first = (index % parts).to(whole.dtype) * length
    return index // parts, Part(first, tl.minimum(whole - first, length).to(tl.int32))


@triton.jit
def _own_plane(
    index: tl.tensor, entry: Entry, sources: tl.tensor, targets: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the remaining digits: pointers into the source and the target, and the last digit."""
    sources += _field(entry, SOURCE_START) // (sources.dtype.element_ty.primitive_bitwidth // 8)
    targets += _field(entry, TARGET_START) // (targets.dtype.element_ty.primitive_bitwidth // 8)
    for role in tl.static_range(OUTER, ROLES):
        count = _field(entry, TARGET_SIZES + role).to(tl.uint32)
        digit = (index % count if role < ROLES - 1 else index).to(tl.int64)
        index //= count
        sources += digit * _field(entry, SOURCE_PITCHES + role)
        targets += digit * _field(entry, TARGET_PITCHES + role)
    return sources, targets, digit


@triton.jit
def _own_taps(
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    sample: tl.tensor,
    WHICH: tl.constexpr,
    MODE: tl.constexpr,
) -> Taps:
    """Without a MODE, the span of the identity."""
    index = sample * tl.load(table + SAMPLE_AXES) + tl.load(table + WHICH)
    length = tl.full((), 1, tl.int32) if MODE is None else tl.load(spans + 2 * index)
    before = tl.zeros((), tl.int32) if MODE is None else tl.load(spans + 2 * index + 1)
    return Taps(taps + index * tl.load(table + AXIS_TAPS), length, before)


@triton.jit
def _column_offset(
    entry: Entry, PITCHES: tl.constexpr, pixel: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    return pixel * _field(entry, PITCHES + PIXEL) + channel * _field(entry, PITCHES + CHANNEL)
