"""The table from which a filter's programs read all their sizes, so that none causes a compile.

A pass gives a sample's axes these roles: *rows*, which the first window slides down; *pixels*,
which the second slides across; *channels*, some of which share a tile; and three outer axes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# The table, of int64, starts with what all programs have in common.
(
    ENTRIES,
    TILE_CHANNELS,
    TILE_PIXELS,
    RUN_ROWS,  # that one program takes, tile after tile
    INTERLEAVED,  # whether channels lie closer than pixels
    CHANNEL_SLOTS,  # of a row in shared memory
    DOWN_WINDOW,  # among a sample's windows
    ACROSS_WINDOW,
    SAMPLE_WINDOWS,  # 0 if all samples share theirs
    WINDOW_TAPS,  # from one window to the next
    COMMON_FIELDS,
) = map(tl.constexpr, range(11))

# Each further field has an entry for each tensor. Sizes and pitches follow these roles.
ROW, PIXEL, CHANNEL, OUTER, ROLES = map(tl.constexpr, (0, 1, 2, 3, 6))
# The starts are in bytes from the first tensor.
PROGRAMS_END, SOURCE_START, TARGET_START, SOURCE_SIZES = map(tl.constexpr, range(4))
TARGET_SIZES = SOURCE_SIZES + ROLES
SOURCE_PITCHES = TARGET_SIZES + ROLES
TARGET_PITCHES = SOURCE_PITCHES + ROLES
ENTRY_FIELDS = TARGET_PITCHES + ROLES


class Entry(NamedTuple):
    fields: tl.tensor
    pitch: tl.tensor


class Part(NamedTuple):
    """A program's cells of one axis of a target."""

    first: tl.tensor
    cells: tl.tensor


class Window(NamedTuple):
    taps: tl.tensor
    length: tl.tensor
    before: tl.tensor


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
def own_entry(table: tl.tensor) -> tuple[Entry, tl.tensor, tl.tensor]:
    """This program's entry, that entry's index, and the program's own among those of the entry."""
    entries = common(table, ENTRIES)
    ends = table + COMMON_FIELDS + PROGRAMS_END * entries
    index = 0
    first = 0
    count = entries
    while count > 1:
        middle = index + count // 2
        start = tl.load(ends + middle - 1).to(tl.int32)
        index = tl.where(start <= tl.program_id(0), middle, index)
        first = tl.where(start <= tl.program_id(0), start, first)
        count -= count // 2
    program = (tl.program_id(0) - first).to(tl.uint32)
    return Entry(table + COMMON_FIELDS + index, entries), index, program


@triton.jit
def own_part(
    index: tl.tensor, length: tl.tensor, entry: Entry, ROLE: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, Part]:
    """Take one digit off a program's index."""
    whole = size(entry, TARGET_SIZES + ROLE, WIDE)
    parts = tl.cdiv(whole, length).to(tl.uint32)
    first = (index % parts).to(whole.dtype) * length
    return index // parts, Part(first, tl.minimum(whole - first, length).to(tl.int32))


@triton.jit
def own_plane(
    index: tl.tensor, entry: Entry, sources: tl.tensor, targets: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the remaining digits: pointers into the source and the target, and the last digit."""
    sources += field(entry, SOURCE_START) // (sources.dtype.element_ty.primitive_bitwidth // 8)
    targets += field(entry, TARGET_START) // (targets.dtype.element_ty.primitive_bitwidth // 8)
    for role in tl.static_range(OUTER, ROLES):
        count = field(entry, TARGET_SIZES + role).to(tl.uint32)
        digit = (index % count if role < ROLES - 1 else index).to(tl.int64)
        index //= count
        sources += digit * field(entry, SOURCE_PITCHES + role)
        targets += digit * field(entry, TARGET_PITCHES + role)
    return sources, targets, digit


@triton.jit
def own_window(
    table: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    sample: tl.tensor,
    WHICH: tl.constexpr,
    MODE: tl.constexpr,
) -> Window:
    """Without a MODE, the span of the identity."""
    index = sample * tl.load(table + SAMPLE_WINDOWS) + tl.load(table + WHICH)
    length = tl.full((), 1, tl.int32) if MODE is None else tl.load(spans + 2 * index)
    before = tl.zeros((), tl.int32) if MODE is None else tl.load(spans + 2 * index + 1)
    return Window(taps + index * tl.load(table + WINDOW_TAPS), length, before)


@triton.jit
def column_offset(
    entry: Entry, PITCHES: tl.constexpr, pixel: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    return pixel * field(entry, PITCHES + PIXEL) + channel * field(entry, PITCHES + CHANNEL)
