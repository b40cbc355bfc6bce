"""Strips: runs of cells along the last axis, which one lane holds in its registers.

A strip is a tuple with a tensor for each cell, so a tap's shift is only a choice of register. The
last axis's geometry is a table that the host has worked out:

    CHUNKS  (first cell, cells) of each load, counted from the strip's origin
    TERMS   for each result, its pairs of factors, as places in two tuples

The batch and the other axes follow `walks`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.epilogue import Epilogue
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.copy import copy
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import ZEROS, Digit, digit, mode_argument, repeated_pixel
from convolt.device.gpu.registers import columns_of, tile_of
from convolt.device.gpu.walks import WalkAxis
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
from convolt.runtime.recorder import Recorder

_FEWEST_CHANNELS = 16  # that fill a sector
_FEWEST_IN_A_VECTOR = 4  # as a lane gives the tensor cores at each step


class Field(NamedTuple):
    """An activation, as (channel, *outer axes, last axis)."""

    fanout: Const  # lanes' channels that share one of its own
    step: Const  # cells from one strip to the next
    channel_pitch: Scalar
    sizes: tuple[Scalar, ...]
    pitches: tuple[Scalar, ...]
    modes: tuple[Const, ...]  # of the padding; on the last axis, zeros unless cells load singly

    @classmethod
    def of(
        cls, view: View, step: int, vector: int = 0, fanout: int = 1, modes: Sequence[str] = ()
    ) -> "Field":
        """Lanes load a `vector` of channels, or without one a vector of cells."""
        run = 1 if vector else view.vector(-1)
        channel_pitch, *cell_pitches = pitches(view, 0 if vector else -1, vector or run)
        sizes: tuple[Scalar, ...] = (*view.shape[1:-1], Int(view.shape[-1], run))
        numbers = tuple(map(mode_argument, modes or ["zeros"] * len(sizes)))
        return cls(Const(fanout), Const(step), channel_pitch, sizes, tuple(cell_pitches), numbers)


def chunks_of(cells: Iterable[int], widest: int) -> tuple[Table, dict[int, int]]:
    """The narrowest aligned loads that fetch the cells, and each cell's place in their values."""
    blocks: dict[int, list[int]] = {}
    for cell in sorted(cells):
        blocks.setdefault(cell // widest, []).append(cell)
    chunks = []
    for block in blocks.values():
        width = 1 << (block[0] ^ block[-1]).bit_length()
        chunks.append((block[0] // width * width, width))
    loaded = (cell for first, width in chunks for cell in range(first, first + width))
    return Table(tuple(chunks)), {cell: place for place, cell in enumerate(loaded)}


def tables(reads: list[list[tuple[int, int]]], widest: int) -> tuple[Table, Table]:
    """CHUNKS and TERMS, from each result's pairs of (the other factor's place, cell)."""
    chunks, place = chunks_of({cell for pairs in reads for _, cell in pairs}, widest)
    terms = tuple(tuple((other, place[cell]) for other, cell in pairs) for pairs in reads)
    return chunks, Table(terms)


@triton.jit
def place_of(index: tl.tensor, places: "tuple[Digit, ...]") -> tuple[tl.tuple, tl.tensor]:
    """From a strip's index to its pixel on each outer axis, and its place in the row."""
    pixels = ()
    for i in tl.static_range(len(places) - 1):
        pixels += (digit(index, places[i]),)
    return pixels, digit(index, places[len(pixels)])


@triton.jit
def _locate(
    field: Field, channel: tl.tensor, cells: tl.tuple, strip: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The offset of a strip's origin, and whether its row exists."""
    offsets = channel // field.fanout * field.channel_pitch
    for i in tl.static_range(len(cells)):
        offsets += repeated_pixel(cells[i], field.sizes[i], field.modes[i]) * field.pitches[i]
        if field.modes[i] == ZEROS:
            live &= cells[i].to(tl.uint32) < field.sizes[i].to(tl.uint32)
    return offsets + strip * field.step * field.pitches[len(cells)], live


@triton.jit
def load_strip(
    data: tl.tensor,
    field: Field,
    channel: tl.tensor,
    cells: tl.tuple,
    strip: tl.tensor,
    live: tl.tensor,
    CHUNKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    offsets, live = _locate(field, channel, cells, strip, live)
    size = field.sizes[len(cells)].to(tl.uint32)
    values = ()
    for i in tl.static_range(len(CHUNKS)):
        if field.modes[len(cells)] == ZEROS:
            pointers = data + offsets + CHUNKS[i][0] * field.pitches[len(cells)]
            inside = live & ((strip * field.step + CHUNKS[i][0]).to(tl.uint32) < size)
        else:
            cell = strip * field.step + CHUNKS[i][0]
            cell = repeated_pixel(cell, field.sizes[len(cells)], field.modes[len(cells)])
            pointers = data + offsets + (cell - strip * field.step) * field.pitches[len(cells)]
            inside = live
        if CHUNKS[i][1] > 1:
            pointers += tl.arange(0, CHUNKS[i][1])[None, :]
        chunk = tl.load(pointers, inside, 0.0).to(DTYPE)
        values += columns_of(chunk) if CHUNKS[i][1] > 1 else (chunk,)
    return values


@triton.jit
def store_strip(
    data: tl.tensor,
    field: Field,
    channel: tl.tensor,
    cells: tl.tuple,
    strip: tl.tensor,
    live: tl.tensor,
    values: tl.tuple,
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    offsets, live = _locate(field, channel, cells, strip, live)
    room = field.sizes[len(cells)] - strip * field.step
    if CHANNELS_FIRST:
        width: tl.constexpr = triton.next_power_of_2(len(values))
        rounded = ()
        for i in tl.static_range(width):
            rounded += (values[i % len(values)].to(data.dtype.element_ty),)
        cell = tl.arange(0, width)[None, :]
        live &= (cell < room) & (cell < len(values))
        tl.store(data + offsets + cell * field.pitches[len(cells)], tile_of(rounded), live)
    else:
        for i in tl.static_range(len(values)):
            tl.store(data + offsets + i * field.pitches[len(cells)], values[i], live & (i < room))


@triton.jit
def finished_strip(
    sums: tl.tuple,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,
    field: Field,  # of the residual, as are the chunks
    channel: tl.tensor,
    cells: tl.tuple,
    strip: tl.tensor,
    live: tl.tensor,
    CHUNKS: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tuple:
    if residual is not None:
        dtype: tl.constexpr = residual.dtype.element_ty
        added = load_strip(residual, field, channel, cells, strip, live, CHUNKS, dtype)
    results = ()
    for i in tl.static_range(len(sums)):
        own = None if residual is None else added[i]
        results += (apply_epilogue(sums[i], bias, scale, own, epilogue, channel, live, ELEMENT),)
    return results


@triton.jit
def shifted(pixels: tl.tuple, shifts: tl.tuple, walk: "tuple[WalkAxis, ...]") -> tl.tuple:
    """The row that some pixels read at a row of taps."""
    cells = ()
    for i in tl.static_range(len(walk)):
        cells += ((pixels[i] + walk[i].base) * walk[i].stride + shifts[i],)
    return cells


def has_planes(view: View) -> bool:
    """Whether a view of (channel, ..., cell) holds its cells closer than its channels."""
    return view.shape[0] == 1 or (view.shape[-1] > 1 and view.strides[-1] < view.strides[0])


def channels_first_vector(view: View) -> int:
    """Cells in the widest access to an activation of (group, channel, ...), once it has planes."""
    if has_planes(view.flatten(0, BATCH)):
        return view.vector(-1)
    return math.gcd(view.shape[-1], ALIGNMENT // view.dtype.itemsize)


def widest_load(view: View, step: int, *, channels_first: bool = True) -> int:
    """Cells that one load can bring, to strips that start `step` apart."""
    return math.gcd(view.vector(-1), step) if channels_first else 1


def channel_vector(view: View) -> int:
    """Channels in the widest access to such an activation, or 0 if it is better off with planes."""
    is_wide = view.shape[CHANNEL] >= _FEWEST_CHANNELS and not has_planes(view.flatten(0, BATCH))
    vector = view.vector(CHANNEL)
    return vector if is_wide and vector >= _FEWEST_IN_A_VECTOR else 0


def in_planes(recorder: Recorder, view: View, *, channels_first: bool = True) -> View:
    """The activation, transposed if its memory order is the other one."""
    if has_planes(view) == channels_first or 1 in (view.shape[0], view.shape[-1]):
        return view
    return dense_copy(recorder, view, channels_first=channels_first)


def dense_copy(recorder: Recorder, view: View, *, channels_first: bool) -> View:
    """A copy in scratch memory, with its channels outermost if `planar`, else innermost."""
    if channels_first:
        staged = recorder.scratch(view.shape, view.dtype)
    else:
        staged = recorder.scratch(view.move(0, -1).shape, view.dtype).move(-1, 0)
    copy(recorder, view, staged)
    return staged


def strip_epilogue(
    recorder: Recorder, epilogue: Epilogue[View], cells: int, vector: int
) -> dict[str, Any]:
    """`finished_strip`'s arguments, for lanes that hold a `vector` of channels, or else planes."""
    residual, field, chunks = epilogue.residual, None, None
    if residual:
        if 0 not in residual.strides:  # one that is broadcast stays in the cache in any order
            residual = in_planes(recorder, residual, channels_first=not vector)
        field = Field.of(residual, cells, vector and math.gcd(vector, residual.vector(0)))
        chunks = chunks_of(range(cells), widest_load(residual, cells, channels_first=not vector))[0]
    arguments = epilogue_arguments(epilogue._replace(residual=residual))
    return arguments | {"residual_cells": field, "RESIDUAL_CHUNKS": chunks}
