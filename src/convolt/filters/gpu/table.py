"""The table from which a filter's CTAs read every size and stride, so that none causes a compile.

A launch gives a sample's axes these roles: *rows*, which one axis's taps slide down; *pixels*,
which another's slide across; *channels*, some of which share a tile; and three outer axes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.filters.gpu.tiles import Source, Taps, Target, small_divmod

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
    DEEP_AXIS,  # the first outer one
    SAMPLE_AXES,  # from one sample's taps to the next's; 0 if all share theirs
    TERM_AXES,  # from one term's taps to the next's
    AXIS_TAPS,  # from one axis's taps to the next's
    TERMS,
    SOURCE_TERM_PITCH,  # 0 if all terms share it
    TARGET_TERM_PITCH,
    COMMON_FIELDS,
) = map(tl.constexpr, range(16))

# Each further field has an entry for each tensor. Sizes and pitches follow these roles.
ROW, PIXEL, CHANNEL, OUTER, ROLES = map(tl.constexpr, (0, 1, 2, 3, 6))
# The starts are in bytes from the batch's anchor. The shift is that of a piece of a signal.
CTAS_END, SOURCE_START, TARGET_START, SHIFT, SOURCE_SIZES = map(tl.constexpr, range(5))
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


class Work(NamedTuple):
    """A CTA's."""

    entry: Entry
    sample: tl.tensor  # if each has taps of its own
    rows: Part
    pixels: Part
    channels: Part
    plane: tl.tensor  # on the first outer axis
    sources: tl.tensor  # at its place on the outer axes
    targets: tl.tensor


@triton.jit
def common(table: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(table + FIELD).to(tl.int32)


@triton.jit
def field(entry: Entry, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(entry.fields + FIELD * entry.pitch)


@triton.jit
def size(entry: Entry, FIELD: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    return field(entry, FIELD).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def own_work(table: tl.tensor, sources: tl.tensor, targets: tl.tensor, WIDE: tl.constexpr) -> Work:
    entry, item, index = _own_entry(table)
    index, pixels = _own_part(index, common(table, TILE_PIXELS), entry, PIXEL, WIDE)
    index, channels = _own_part(index, common(table, TILE_CHANNELS), entry, CHANNEL, WIDE)
    index, rows = _own_part(index, common(table, RUN_ROWS), entry, ROW, WIDE)
    sources += field(entry, SOURCE_START) // (sources.dtype.element_ty.primitive_bitwidth // 8)
    targets += field(entry, TARGET_START) // (targets.dtype.element_ty.primitive_bitwidth // 8)
    digits = ()
    for role in tl.static_range(OUTER, ROLES):
        count = field(entry, TARGET_SIZES + role).to(tl.uint32)
        digit = (index % count if role < ROLES - 1 else index).to(tl.int64)
        index //= count
        sources += digit * field(entry, SOURCE_PITCHES + role)
        targets += digit * field(entry, TARGET_PITCHES + role)
        digits += (digit,)
    # Samples with taps of their own are either the entries or the last outer axis.
    plane = digits[0].to(rows.first.dtype)
    return Work(entry, item + digit, rows, pixels, channels, plane, sources, targets)


@triton.jit
def own_column(
    table: tl.tensor, work: Work, lane: tl.tensor, pixels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A lane's channel and pixel, in a tile that is so wide. Spare lanes repeat the last one's."""
    is_interleaved, channels = common(table, INTERLEAVED) != 0, work.channels.length
    column = tl.minimum(lane, channels * pixels - 1)
    slow, fast = small_divmod(column, tl.where(is_interleaved, channels, pixels))
    return tl.where(is_interleaved, fast, slow), tl.where(is_interleaved, slow, fast)


@triton.jit
def own_taps(
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    work: Work,
    term: tl.tensor,
    WHICH: tl.constexpr,
    MODE: tl.constexpr,
) -> Taps:
    """Without a MODE, the span of the identity."""
    index = work.sample * tl.load(table + SAMPLE_AXES) + tl.load(table + WHICH)
    index += term * tl.load(table + TERM_AXES)
    length = tl.full((), 1, tl.int32) if MODE is None else tl.load(spans + 2 * index)
    before = tl.zeros((), tl.int32) if MODE is None else tl.load(spans + 2 * index + 1)
    return Taps(taps + index * tl.load(table + AXIS_TAPS), length, before)


@triton.jit
def own_source(
    work: Work,
    channel: tl.tensor,
    pixel: tl.tensor,  # in the whole source
    exists: tl.tensor,
    top: tl.tensor,
    WIDE: tl.constexpr,
) -> Source:
    entry = work.entry
    offset = _column_offset(entry, SOURCE_PITCHES, pixel, work.channels.first + channel)
    height, pitch = size(entry, SOURCE_SIZES + ROW, WIDE), field(entry, SOURCE_PITCHES + ROW)
    return Source(work.sources + offset, exists, top, height, pitch)


@triton.jit
def own_target(work: Work, channel: tl.tensor, pixel: tl.tensor, exists: tl.tensor) -> Target:
    entry, pitch = work.entry, field(work.entry, TARGET_PITCHES + ROW)
    pixel += work.pixels.first
    offset = _column_offset(entry, TARGET_PITCHES, pixel, work.channels.first + channel)
    return Target(work.targets + work.rows.first * pitch + offset, exists, work.rows.length, pitch)


@triton.jit
def own_corner(work: Work, ACROSS: tl.constexpr, WIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The source's row and pixel that lie under the CTA's first. A signal has one filtered axis."""
    row, pixel, shift = work.rows.first, work.pixels.first, size(work.entry, SHIFT, WIDE)
    if ACROSS is None:
        row += shift
    else:
        pixel += shift
    return row, pixel


@triton.jit
def _own_entry(table: tl.tensor) -> tuple[Entry, tl.tensor, tl.tensor]:
    """This CTA's entry, that entry's index, and the CTA's own among those of the entry."""
    entries = common(table, ENTRIES)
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
    whole = size(entry, TARGET_SIZES + ROLE, WIDE)
    parts = tl.cdiv(whole, length).to(tl.uint32)
    first = (index % parts).to(whole.dtype) * length
    return index // parts, Part(first, tl.minimum(whole - first, length).to(tl.int32))


@triton.jit
def _column_offset(
    entry: Entry, PITCHES: tl.constexpr, pixel: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    return pixel * field(entry, PITCHES + PIXEL) + channel * field(entry, PITCHES + CHANNEL)
