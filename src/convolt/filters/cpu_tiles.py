"""Filtering one tile of a sample along all its axes, in one pass over memory.

Layout: a row is a strip of pixels with their channels interleaved, in the accumulator's dtype.
    source -> padded line -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.

An `origin` is the offset of a source row, plane or volume, and a `start` that of the tile's part
of it in a target. `upcoming` is the start of the next part of the tensor to be written.
"""

from typing import NamedTuple

from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import PADDING_MODES
from convolt.device.cpu.compiler import REGISTERS, subroutine
from convolt.device.cpu.pointers import Pointer, call, prefetch
from convolt.device.cpu.vectors import Vector, add, lanes, load, multiply_add, store, zeros

ROWS_AT_ONCE = 4
_NO_PIXEL = -1

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR = map(
    PADDING_MODES.index, ("zeros", "reflect", "replicate", "circular")
)
_ENDLESS = 1 << 62

_ONE_ROW_REGISTERS = 8  # independent accumulators, which hide the latency of two FMA units
_FOUR_ROW_REGISTERS = REGISTERS // 8  # four accumulators and three rows are live at a time
# More are summed in parts: over 300 equal taps, one float32 sum drifts by a 16-bit level.
_TAPS_AT_ONCE = 96


class Memory(NamedTuple):
    address: int
    base: Pointer  # the same, as a pointer to the accumulator's dtype
    copy: int  # the address of the callback that reads or writes its pixels
    holds_acc: bool  # whether it has that dtype and dense rows, which need no copy
    element_bytes: int  # 0 unless its rows are dense, and worth fetching ahead


class Axis(NamedTuple):
    """A tile's part of one axis, and the taps that slide along it."""

    first: int  # of its target pixels
    extent: int
    target_stride: int
    source_size: int
    source_stride: int
    taps: Pointer
    length: int
    before: int
    mode: int


class Ring(NamedTuple):
    """The filtered rows, or planes, that lie under a window. Slot 0 holds zeros."""

    slots: Memory
    capacity: int
    pitch: int
    offsets: Pointer  # of the slot for each position along the padded axis
    pixels: Pointer  # the source pixel that each slot holds


class Tile(NamedTuple):
    source: Memory
    target: Memory
    depth: Axis
    height: Axis
    width: Axis
    channels: Axis
    line: Pointer
    shifts: Pointer  # of each tap along the line
    results: Pointer  # on their way to the target
    rows: Ring
    planes: Ring


class Upcoming(NamedTuple):
    """A dense row of a tensor that is needed soon.

    It is fetched a little at each vector, so that waiting for memory overlaps arithmetic.
    """

    address: int
    element_bytes: int  # 0 fetches nothing


Ahead = tuple[Upcoming, Upcoming]  # a row to read, and one to write
_NOTHING_AHEAD = Upcoming(0, 0), Upcoming(0, 0)


@subroutine
def filter_tile(tile: Tile, rank: int, origin: int, start: int) -> None:
    for tap in range(tile.width.length):
        tile.shifts[tap] = tap * tile.channels.extent
    if rank == 1:
        _filter_row(tile, origin, tile.target, start, start)
    elif rank == 2:
        _filter_plane(tile, origin, tile.target, start, tile.height.target_stride, start)
    else:
        _filter_volume(tile, origin, start)


@subroutine
def _filter_volume(tile: Tile, origin: int, start: int) -> None:
    axis, ring, pitch = tile.depth, tile.planes, tile.depth.target_stride
    admitted = 0
    for plane in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - plane, ROWS_AT_ONCE)
        while admitted < plane + count + axis.length - 1:
            pixel = _admit(ring, axis, admitted)
            if pixel != _NO_PIXEL:
                source, slot = origin + pixel * axis.source_stride, ring.offsets[admitted]
                upcoming = start + _completed(axis, admitted) * pitch
                _filter_plane(tile, source, ring.slots, slot, tile.rows.pitch, upcoming)
            admitted += 1
        for row in range(tile.height.extent):
            rows, offsets = ring.slots.base + row * tile.rows.pitch, ring.offsets + plane
            first = start + plane * pitch + row * tile.height.target_stride
            _slide(tile, axis, rows, offsets, tile.target, first, pitch, count, _NOTHING_AHEAD)


@subroutine
def _filter_plane(
    tile: Tile, origin: int, target: Memory, start: int, pitch: int, upcoming: int
) -> None:
    axis, ring = tile.height, tile.rows
    admitted = 0
    for row in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - row, ROWS_AT_ONCE)
        while admitted < row + count + axis.length - 1:
            pixel = _admit(ring, axis, admitted)
            if pixel != _NO_PIXEL:
                source, slot = origin + pixel * axis.source_stride, ring.offsets[admitted]
                upcoming_row = upcoming + _completed(axis, admitted) * axis.target_stride
                _filter_row(tile, source, ring.slots, slot, upcoming_row)
            admitted += 1
        offsets, first = ring.offsets + row, start + row * pitch
        _slide(tile, axis, ring.slots.base, offsets, target, first, pitch, count, _NOTHING_AHEAD)


@subroutine
def _filter_row(tile: Tile, origin: int, target: Memory, start: int, upcoming: int) -> None:
    axis = tile.width
    position = axis.first - axis.before
    _read_line(tile, origin, position, position + axis.extent + axis.length - 1)
    next_row = origin + tile.height.source_stride + position * axis.source_stride
    ahead = _row_at(tile.source, next_row), _row_at(tile.target, upcoming)
    _slide(tile, axis, tile.line, tile.shifts, target, start, 0, 1, ahead)


@subroutine
def _read_line(tile: Tile, origin: int, position: int, end: int) -> None:
    axis, channels, source, line = tile.width, tile.channels, tile.source, tile.line
    while position < end:
        pixel, step, pixels = _repeated_run(position, axis.source_size, axis.mode)
        pixels = min(pixels, end - position)
        if pixel == _NO_PIXEL:
            for zero in range(pixels * channels.extent):
                line[zero] = 0
        else:
            run = pixels, step * axis.source_stride, channels.extent, channels.source_stride
            call(source.copy, (line, source.base, origin + pixel * axis.source_stride, *run))
        position += pixels
        line = line + pixels * channels.extent


@subroutine
def _repeated_run(position: int, size: int, mode: int) -> tuple[int, int, int]:
    """(pixel, step, count): `count` positions from this one hold `pixel`, `pixel + step` and so on.

    Zeros are _NO_PIXEL.
    """
    if 0 <= position < size:
        return position, 1, size - position
    if mode in (_ZEROS, _REPLICATE) or size == 1:
        pixel, count = (0, -position) if position < 0 else (size - 1, _ENDLESS)
        return _NO_PIXEL if mode == _ZEROS else pixel, 0, count
    period = size if mode == _CIRCULAR else 2 * size - 2 if mode == _REFLECT else 2 * size
    phase = position % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (mode != _REFLECT), -1, period - phase


@subroutine
def _admit(ring: Ring, axis: Axis, position: int) -> int:
    """Give the next position a slot. Returns the source pixel to filter into it, if any."""
    if position == 0:
        for slot in range(ring.capacity + 1):
            ring.pixels[slot] = _NO_PIXEL
    pixel, _, _ = _repeated_run(axis.first - axis.before + position, axis.source_size, axis.mode)
    # A ring that can hold the whole axis filters each pixel once, however long the window.
    is_by_pixel = pixel == _NO_PIXEL or axis.source_size <= ring.capacity
    slot = 1 + (pixel if is_by_pixel else position % ring.capacity)
    ring.offsets[position] = slot * ring.pitch
    is_held = ring.pixels[slot] == pixel
    ring.pixels[slot] = pixel
    return _NO_PIXEL if is_held else pixel


@subroutine
def _completed(axis: Axis, position: int) -> int:
    """The target pixel whose window ends at this position, or else the first."""
    return max(position - axis.length + 1, 0)


@subroutine
def _row_at(memory: Memory, offset: int) -> Upcoming:
    return Upcoming(memory.address + offset * memory.element_bytes, memory.element_bytes)


@subroutine
def _slide(
    tile: Tile,
    axis: Axis,
    rows: Pointer,
    offsets: Pointer,
    target: Memory,
    start: int,
    pitch: int,
    count: int,
    ahead: Ahead,
) -> None:
    """Slide the axis's taps over `rows`, for `count` rows of the target."""
    width, channels = tile.width, tile.channels
    elements = width.extent * channels.extent
    acc = target.base + start if target.holds_acc else tile.results
    acc_pitch = pitch if target.holds_acc else tile.rows.pitch
    _sum_rows(acc, acc_pitch, count, elements, rows, offsets, axis.taps, axis.length, ahead)
    if not target.holds_acc:
        run = width.extent, width.target_stride, channels.extent, channels.target_stride
        for row in range(count):
            call(target.copy, (acc + row * acc_pitch, target.base, start + row * pitch, *run))


@subroutine
def _sum_rows(
    target: Pointer,
    pitch: int,
    count: int,
    elements: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    ahead: Ahead,
) -> None:
    """Fill `count` rows of `elements` elements, which start `pitch` apart.

    Row `r` is the sum over `t` of `taps[t]` times the row at `rows + offsets[r + t]`. Every path
    adds the taps in order, so an element's bits do not depend on how the work was cut. In each, the
    last vector overlaps the one before it rather than run past the end.
    """
    block, wide = zeros(taps, _FOUR_ROW_REGISTERS), zeros(taps, _ONE_ROW_REGISTERS)
    narrow, scalar = zeros(taps, 1), zeros(taps, 0)
    if count == ROWS_AT_ONCE and elements >= lanes(block):
        _sum_four_rows(target, pitch, elements, rows, offsets, taps, length, block)
    elif count == ROWS_AT_ONCE and elements >= lanes(narrow):
        _sum_four_rows(target, pitch, elements, rows, offsets, taps, length, narrow)
    else:
        for row in range(count):
            acc = target + row * pitch
            if elements >= lanes(wide):
                _sum_row(acc, elements, rows, offsets + row, taps, length, ahead, wide)
            elif elements >= lanes(narrow):
                _sum_row(acc, elements, rows, offsets + row, taps, length, ahead, narrow)
            else:
                _sum_row(acc, elements, rows, offsets + row, taps, length, ahead, scalar)


@subroutine
def _sum_row(
    target: Pointer,
    elements: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    ahead: Ahead,
    zero: Vector,
) -> None:
    for element in range(0, elements, lanes(zero)):
        element = min(element, elements - lanes(zero))
        _fetch(ahead[0], element, lanes(zero))
        _fetch(ahead[1], element, lanes(zero))
        for first in range(0, length, _TAPS_AT_ONCE):
            acc = zero
            for tap in range(first, min(first + _TAPS_AT_ONCE, length)):
                acc = multiply_add(load(rows + element + offsets[tap], zero), taps[tap], acc)
            _store_part(target + element, acc, first)


@subroutine
def _sum_four_rows(
    target: Pointer,
    pitch: int,
    elements: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    zero: Vector,
) -> None:
    """Each row is loaded once for four accumulators, which lets the rows lie in the L2 cache."""
    for element in range(0, elements, lanes(zero)):
        element = min(element, elements - lanes(zero))
        column = rows + element
        row0 = load(column + offsets[0], zero)
        row1 = load(column + offsets[1], zero)
        row2 = load(column + offsets[2], zero)
        for first in range(0, length, _TAPS_AT_ONCE):
            acc0 = acc1 = acc2 = acc3 = zero
            for tap in range(first, min(first + _TAPS_AT_ONCE, length)):
                weight = taps[tap]
                acc0 = multiply_add(row0, weight, acc0)
                acc1 = multiply_add(row1, weight, acc1)
                acc2 = multiply_add(row2, weight, acc2)
                row0, row1, row2 = row1, row2, load(column + offsets[tap + 3], zero)
                acc3 = multiply_add(row2, weight, acc3)
            _store_part(target + element, acc0, first)
            _store_part(target + element + pitch, acc1, first)
            _store_part(target + element + 2 * pitch, acc2, first)
            _store_part(target + element + 3 * pitch, acc3, first)


@subroutine
def _store_part(target: Pointer, part: Vector, first_tap: int) -> None:
    store(target, add(load(target, part), part) if first_tap else part)


@subroutine
def _fetch(row: Upcoming, element: int, elements: int) -> None:
    address = row.address + element * row.element_bytes
    end = address + elements * row.element_bytes
    while address < end:
        prefetch(address)
        address += CPU_LINE_BYTES
