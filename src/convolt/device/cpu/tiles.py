"""Axes that a window slides along, and the tiles that threads claim from them.

Tensors are contiguous planes of three axes, and vectors lie along the last. A tile is a contiguous
box of one written plane, so each element has one writer whatever the number of threads.
"""

from typing import NamedTuple

from convolt.device.cpu.compiler import inlined
from convolt.device.cpu.lanes import LANES, filled, store_up_to
from convolt.device.cpu.pointers import Pointer
from convolt.device.cpu.vectors import load, store

PREFETCHED_BYTES = 4096  # ahead of a load, since the CPU's prefetcher stops at each page's end


class Axis(NamedTuple):
    """Tap `t` of window `w` reads pixel `w * stride - before + t * dilation`."""

    size: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int
    written: int  # `size` or `windows`
    tile: int  # a tile's length on this axis


class Job(NamedTuple):
    depth: Axis
    height: Axis
    width: Axis
    planes: int
    tiles: int  # in all planes
    tiles_per_claim: int


class Span(NamedTuple):
    start: int
    stop: int


class Tile(NamedTuple):
    plane: int
    depth: Span
    height: Span
    width: Span
    first: int  # the offset of its first element, within the plane
    numel: int


@inlined
def numbered_tile(job: Job, number: int) -> Tile:
    rest, width = _cut(job.width, number)
    rest, height = _cut(job.height, rest)
    plane, depth = _cut(job.depth, rest)
    first = (depth.start * job.height.written + height.start) * job.width.written + width.start
    return Tile(plane, depth, height, width, first, length(depth) * length(height) * length(width))


@inlined
def _cut(axis: Axis, number: int) -> tuple[int, Span]:
    if axis.tile == axis.written:  # which spares small planes the divisions
        return number, Span(0, axis.written)
    rest, index = divmod(number, (axis.written + axis.tile - 1) // axis.tile)
    return rest, Span(index * axis.tile, min((index + 1) * axis.tile, axis.written))


@inlined
def length(span: Span) -> int:
    return span.stop - span.start


@inlined
def pixel_under(axis: Axis, window: int, tap: int) -> int:
    return window * axis.stride - axis.before + tap * axis.dilation


@inlined
def windows_over(axis: Axis, pixels: Span, tap: int) -> Span:
    """The windows in which the tap lies on one of the pixels."""
    first, last = pixel_under(axis, 0, tap), pixel_under(axis, axis.windows - 1, tap)
    start = 0 if first >= pixels.start else _steps_over(pixels.start - first, axis.stride)
    stop = axis.windows if last < pixels.stop else _steps_over(pixels.stop - first, axis.stride)
    return Span(start, stop)


@inlined
def _steps_over(pixels: int, stride: int) -> int:
    return pixels if stride == 1 else (pixels + stride - 1) // stride


@inlined
def accumulator_pitch(width: int) -> int:
    """Of a tile's rows. A vector that starts in one row never reaches the next, since a load that
    overlaps a recent store would wait for it."""
    return (width + 2 * LANES - 2) // LANES * LANES


@inlined
def move_accumulators(acc: Pointer, target: Pointer, rows: int, width: int) -> None:
    """Write rows of accumulators side by side, and leave zeros for the next tile."""
    zero = filled(acc, 0)
    for row in range(rows):
        for column in range(0, width, LANES):
            own, offset = acc + (row * accumulator_pitch(width) + column), row * width + column
            store_up_to(target + offset, load(own, zero), rows * width - offset)
            store(own, zero)
