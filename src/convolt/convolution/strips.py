"""Loading and storing strips, for the depthwise kernels and the strip GEMMs.

A *lane* is one GPU thread. A *strip* is a run of neighbouring pixels along the last axis, which one
lane keeps in its registers. In a kernel it is a tuple with a tensor for each pixel, so a tap's
shift is only a choice of register. The host works the last axis's geometry out as two tables:

    CHUNKS  (first pixel, pixels) of each load, counted from the strip's origin
    MACS    for each accumulator, the two factors of each multiply-add, as indices into two tuples

The batch and the other *outer* axes follow `device.gpu.walks`. An argument named `where` holds, for
each lane, (its channel, its pixel on each outer axis, its strip in that row, its mask).
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.convolution.layer import ungrouped
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import ceil_div
from convolt.core.views import CHANNEL, View
from convolt.device.gpu.copy import staged
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import (
    ZEROS,
    Digit,
    digit,
    is_within,
    mode_argument,
    repeated_pixel,
)
from convolt.device.gpu.registers import columns_of, tile_of
from convolt.device.gpu.walks import Walk, WalkAxis
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
from convolt.runtime.recorder import Recorder

_FEWEST_CHANNELS = 16  # that fill a sector
_FEWEST_IN_A_VECTOR = 4  # as a lane gives the tensor cores at each step


class Layout(NamedTuple):
    """Where the strips lie in an activation of (channel, *outer axes, last axis)."""

    fanout: Const  # lanes' channels that share one of its own
    step: Const  # pixels from one strip to the next
    channel_pitch: Scalar
    sizes: tuple[Scalar, ...]
    pitches: tuple[Scalar, ...]
    modes: tuple[Const, ...]  # of the padding; on the last axis, zeros unless pixels load singly

    @classmethod
    def of(
        cls, view: View, step: int, vector: int = 0, fanout: int = 1, modes: Sequence[str] = ()
    ) -> "Layout":
        """Lanes load a `vector` of channels, or without one a vector of pixels."""
        run = 1 if vector else view.vector(-1)
        channel_pitch, *others = pitches(view, 0 if vector else -1, vector or run)
        sizes: tuple[Scalar, ...] = (*view.shape[1:-1], Int(view.shape[-1], run))
        numbers = tuple(map(mode_argument, modes or ["zeros"] * len(sizes)))
        return cls(Const(fanout), Const(step), channel_pitch, sizes, tuple(others), numbers)

    def chunks(self, pixels: Iterable[int]) -> Table:
        """A load must suit the alignment of every row, and of every strip in it."""
        step: Any = self.step.value
        return chunks_of(pixels, math.gcd(self.sizes[-1].multiple, step))

    def tables(self, reads: list[list[tuple[int, int]]]) -> tuple[Table, Table]:
        """CHUNKS and MACS, from each accumulator's pairs of (the other factor's index, pixel)."""
        chunks = self.chunks({pixel for pairs in reads for _, pixel in pairs})
        loaded = (pixel for first, width in chunks.rows for pixel in range(first, first + width))
        indices = {pixel: index for index, pixel in enumerate(loaded)}
        macs = tuple(tuple((other, indices[pixel]) for other, pixel in pairs) for pairs in reads)
        return chunks, Table(macs)


def wgrad_arguments(source: Layout, gradient: Layout, walk: Walk, length: int) -> dict[str, Any]:
    """For a weight gradient, which has an accumulator for each tap of the last axis's `walk`."""
    strip = range(length)
    by_tap = zip(*map(walk.pixels_read, strip), strict=True)
    chunks, macs = source.tables([list(enumerate(pixels)) for pixels in by_tap])
    tables = {"CHUNKS": chunks, "GRADIENT_CHUNKS": gradient.chunks(strip), "MACS": macs}
    return {"source": source, "gradient": gradient, **tables}


def count_strips(walks: Sequence[Walk], length: int) -> tuple[int, ...]:
    """On each axis."""
    return (*(walk.pixels for walk in walks[:-1]), ceil_div(walks[-1].pixels, length))


def chunks_of(pixels: Iterable[int], widest: int) -> Table:
    """The narrowest aligned loads that fetch the pixels."""
    chunks = []
    for _, neighbours in itertools.groupby(sorted(pixels), lambda pixel: pixel // widest):
        run = list(neighbours)
        width = 1 << (run[0] ^ run[-1]).bit_length()
        chunks.append((run[0] // width * width, width))
    return Table(tuple(chunks))


def pixels_are_inner(view: View) -> bool:
    """Whether a view of (channel, ..., pixel) is channels-first: its pixels lie closer."""
    return view.shape[0] == 1 or (view.shape[-1] > 1 and view.strides[-1] < view.strides[0])


def channel_vector(view: View) -> int:
    """Channels in the widest access to (group, channel, ...), or 0 if channels-first is better."""
    is_wide = view.shape[CHANNEL] >= _FEWEST_CHANNELS and not pixels_are_inner(ungrouped(view))
    vector = view.vector(CHANNEL)
    return vector if is_wide and vector >= _FEWEST_IN_A_VECTOR else 0


def in_order(recorder: Recorder, view: View, *, channels_first: bool) -> View:
    """The activation, transposed if its memory order is the other one."""
    if pixels_are_inner(view) == channels_first or 1 in (view.shape[0], view.shape[-1]):
        return view
    return dense_copy(recorder, view, channels_first=channels_first)


def dense_copy(recorder: Recorder, view: View, *, channels_first: bool) -> View:
    """A copy in scratch memory, of a view whose first axis holds the channels."""
    place = 0 if channels_first else -1
    return staged(recorder, view.move(0, place)).move(place, 0)


@triton.jit
def split_index(index: tl.tensor, places: "tuple[Digit, ...]") -> tuple[tl.tuple, tl.tensor]:
    """From a strip's index to its pixel on each outer axis, and its place in that row."""
    pixels = ()
    for i in tl.static_range(len(places) - 1):
        pixels += (digit(index, places[i]),)
    return pixels, digit(index, places[len(pixels)])


@triton.jit
def shifted(pixels: tl.tuple, shifts: tl.tuple, walk: "tuple[WalkAxis, ...]") -> tl.tuple:
    """The row that some pixels read at a row of taps."""
    row = ()
    for i in tl.static_range(len(walk)):
        row += ((pixels[i] + walk[i].base) * walk[i].stride + shifts[i],)
    return row


@triton.jit
def _locate(layout: Layout, where: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offset of a strip's origin, its place in its row, and whether that row exists."""
    channel, row, strip, live = where
    offsets = channel // layout.fanout * layout.channel_pitch
    for i in tl.static_range(len(row)):
        offsets += repeated_pixel(row[i], layout.sizes[i], layout.modes[i]) * layout.pitches[i]
        if layout.modes[i] == ZEROS:
            live &= is_within(row[i], layout.sizes[i])
    return offsets + strip * layout.step * layout.pitches[len(row)], strip, live


@triton.jit
def load(
    data: tl.tensor, layout: Layout, where: tl.tuple, CHUNKS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    offsets, strip, live = _locate(layout, where)
    last: tl.constexpr = len(layout.sizes) - 1
    size = layout.sizes[last].to(tl.uint32)
    values = ()
    for i in tl.static_range(len(CHUNKS)):
        if layout.modes[last] == ZEROS:
            pointers = data + offsets + CHUNKS[i][0] * layout.pitches[last]
            inside = live & ((strip * layout.step + CHUNKS[i][0]).to(tl.uint32) < size)
        else:
            pixel = strip * layout.step + CHUNKS[i][0]
            pixel = repeated_pixel(pixel, layout.sizes[last], layout.modes[last])
            pointers = data + offsets + (pixel - strip * layout.step) * layout.pitches[last]
            inside = live
        if CHUNKS[i][1] > 1:
            pointers += tl.arange(0, CHUNKS[i][1])[None, :]
        chunk = tl.load(pointers, inside, 0.0).to(DTYPE)
        values += columns_of(chunk) if CHUNKS[i][1] > 1 else (chunk,)
    return values


@triton.jit
def store(
    data: tl.tensor, layout: Layout, where: tl.tuple, values: tl.tuple, CHANNELS_FIRST: tl.constexpr
) -> None:
    offsets, strip, live = _locate(layout, where)
    last: tl.constexpr = len(layout.sizes) - 1
    room = layout.sizes[last] - strip * layout.step
    if CHANNELS_FIRST:
        width: tl.constexpr = triton.next_power_of_2(len(values))
        rounded = ()
        for i in tl.static_range(width):
            rounded += (values[i % len(values)].to(data.dtype.element_ty),)
        pixel = tl.arange(0, width)[None, :]
        live &= (pixel < room) & (pixel < len(values))
        tl.store(data + offsets + pixel * layout.pitches[last], tile_of(rounded), live)
    else:
        for i in tl.static_range(len(values)):
            tl.store(data + offsets + i * layout.pitches[last], values[i], live & (i < room))


@triton.jit
def with_epilogue(
    acc: tl.tuple,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,
    layout: Layout,  # of the residual, as are the chunks
    where: tl.tuple,
    CHUNKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    channel, live = where[0], where[3]
    if residual is not None:
        added = load(residual, layout, where, CHUNKS, residual.dtype.element_ty)
    results = ()
    for i in tl.static_range(len(acc)):
        own = None if residual is None else added[i]
        results += (apply_epilogue(acc[i], bias, scale, own, epilogue, channel, live, DTYPE),)
    return results


def arguments_of_epilogue(
    recorder: Recorder, epilogue: Epilogue[View], length: int, vector: int
) -> dict[str, Any]:
    """For strips of this `length`, and a `vector` as in `Layout.of`."""
    residual, layout, chunks = epilogue.residual, None, None
    if residual:
        if 0 not in residual.strides:  # one that is broadcast stays in the cache in any order
            residual = in_order(recorder, residual, channels_first=not vector)
        layout = Layout.of(residual, length, vector and math.gcd(vector, residual.vector(0)))
        chunks = layout.chunks(range(length))
    arguments = epilogue_arguments(epilogue._replace(residual=residual))
    return arguments | {"residual_layout": layout, "RESIDUAL_CHUNKS": chunks}
