"""A tile, and what every way to filter one is made of: reading rows, and summing shifted ones.

An `origin` is the offset of a source row, plane or volume, and a `start` that of the tile's part
of it in a target.
"""

from typing import NamedTuple

from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import PADDING_MODES
from convolt.device.cpu.compiler import REGISTERS, inlined, subroutine
from convolt.device.cpu.pointers import Pointer, call, clear, prefetch
from convolt.device.cpu.vectors import Vector, add, lanes, load, multiply_add, reverse, store, zeros

ROWS_AT_ONCE = 4
NO_PIXEL = -1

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
    taps: Pointer  # of the first term
    length: int  # that all the terms span
    before: int
    mode: int


class Windows(NamedTuple):
    """Those of all the terms, along one axis of a sample."""

    taps: Pointer
    spans: Pointer
    terms: int
    pitch: int  # windows from one term to the next
    longest: int  # taps from one window to the next; 0 if the axis is not filtered


AllWindows = tuple[Windows, Windows, Windows]  # along the depth, the height and the width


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
    pitch: int  # of a row in scratch memory
    line: Pointer
    shifts: Pointer  # of each tap along the line, or in a stencil
    weights: Pointer  # of a stencil's taps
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
NOTHING_AHEAD = Upcoming(0, 0), Upcoming(0, 0)


@subroutine
def span_of(windows: Windows, term: int) -> tuple[int, int]:
    """Its length, and how many of its taps lie before the pixel that is computed."""
    if not windows.longest:
        return 1, 0
    span = windows.spans + 2 * term * windows.pitch
    return int(span[0]), int(span[1])


@inlined
def read_rows(tile: Tile, origin: int, plane: Pointer, first: int, end: int) -> Upcoming:
    """Those of the padded plane that the tile's windows reach. Returns the row that follows."""
    height, width = tile.height, tile.width
    pixel = 0
    for row in range(first, end):
        position = height.first - height.before + row
        pixel = _repeated_run(position, height.source_size, height.mode)[0]
        if pixel == NO_PIXEL:
            clear(plane + row * tile.pitch, tile.pitch)
        else:
            read_line(tile, origin + pixel * height.source_stride, plane + row * tile.pitch)
    origin += (pixel + 1) * height.source_stride + (
        width.first - width.before
    ) * width.source_stride
    return row_at(tile.source, origin)


@subroutine
def read_line(tile: Tile, origin: int, line: Pointer) -> None:
    axis, channels, source = tile.width, tile.channels, tile.source
    position = axis.first - axis.before
    end = position + axis.extent + axis.length - 1
    while position < end:
        pixel, step, pixels = _repeated_run(position, axis.source_size, axis.mode)
        pixels = min(pixels, end - position)
        if pixel == NO_PIXEL:
            for zero in range(pixels * channels.extent):
                line[zero] = 0
        elif source.holds_acc and channels.extent == 1:
            _copy_run(line, source.base + origin + pixel, step, pixels)
        else:
            run = pixels, step * axis.source_stride, channels.extent, channels.source_stride
            call(source.copy, (line, source.base, origin + pixel * axis.source_stride, *run))
        position += pixels
        line = line + pixels * channels.extent


@inlined
def _copy_run(line: Pointer, first: Pointer, step: int, count: int) -> None:
    """Borders are short, so a callback would take longer than their pixels."""
    vector = zeros(line, 1)
    if step == 0 or count < lanes(vector):
        for pixel in range(count):
            line[pixel] = first[pixel * step]
    else:
        for pixel in range(0, count, lanes(vector)):
            pixel = min(pixel, count - lanes(vector))
            if step > 0:
                store(line + pixel, load(first + pixel, vector))
            else:
                store(line + pixel, reverse(load(first + (1 - lanes(vector) - pixel), vector)))


@inlined
def _repeated_run(position: int, size: int, mode: int) -> tuple[int, int, int]:
    """(pixel, step, count): `count` positions from this one hold `pixel`, `pixel + step` and so on.

    Zeros are NO_PIXEL.
    """
    if 0 <= position < size:
        return position, 1, size - position
    if mode in (_ZEROS, _REPLICATE) or size == 1:
        pixel, count = (0, -position) if position < 0 else (size - 1, _ENDLESS)
        return NO_PIXEL if mode == _ZEROS else pixel, 0, count
    period = size if mode == _CIRCULAR else 2 * size - 2 if mode == _REFLECT else 2 * size
    phase = position % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (mode != _REFLECT), -1, period - phase


@subroutine
def admit(ring: Ring, axis: Axis, position: int) -> int:
    """Give the next position a slot. Returns the source pixel to filter into it, if any."""
    if position == 0:
        for slot in range(ring.capacity + 1):
            ring.pixels[slot] = NO_PIXEL
    pixel, _, _ = _repeated_run(axis.first - axis.before + position, axis.source_size, axis.mode)
    # A ring that can hold the whole axis filters each pixel once, however long the window.
    is_by_pixel = pixel == NO_PIXEL or axis.source_size <= ring.capacity
    slot = 1 + (pixel if is_by_pixel else position % ring.capacity)
    ring.offsets[position] = slot * ring.pitch
    is_held = ring.pixels[slot] == pixel
    ring.pixels[slot] = pixel
    return NO_PIXEL if is_held else pixel


@subroutine
def row_at(memory: Memory, offset: int) -> Upcoming:
    return Upcoming(memory.address + offset * memory.element_bytes, memory.element_bytes)


@subroutine
def slide(
    tile: Tile,
    window: tuple[Pointer, int],
    rows: Pointer,
    offsets: Pointer,
    target: Memory,
    start: int,
    pitch: int,
    count: int,
    ahead: Ahead,
) -> None:
    """Slide so many taps over `rows`, for `count` rows of the target."""
    width, channels = tile.width, tile.channels
    elements = width.extent * channels.extent
    acc = target.base + start if target.holds_acc else tile.results
    acc_pitch = pitch if target.holds_acc else tile.pitch
    sum_rows(acc, acc_pitch, count, elements, rows, offsets, window[0], window[1], ahead)
    if not target.holds_acc:
        run = width.extent, width.target_stride, channels.extent, channels.target_stride
        for row in range(count):
            call(target.copy, (acc + row * acc_pitch, target.base, start + row * pitch, *run))


@subroutine
def sum_rows(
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
