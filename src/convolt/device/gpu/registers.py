"""Rearranging a lane's own registers, with no detour through shared memory.

`mma.sync` wants each of a warp's 8 quads of lanes to hold certain rows, and each of a quad's 4
lanes certain columns. Triton deals the rows of a [values * lanes, 1] tensor out to the lanes in
turn. So if each lane loads what `roles` gives it, the reshapes below move no data, and compile to
nothing. They are right in any layout; only their speed rests on this.

Each warp has its own product, in a batch, which is also what keeps Triton from using `wgmma`.
"""

import triton
import triton.language as tl

from convolt.compat.triton import JOIN_WIDENS_OPERANDS
from convolt.core.geometry import ceil_div
from convolt.core.views import ALIGNMENT, View
from convolt.device.gpu.epilogue import round_to_tf32
from convolt.device.gpu.indexing import Divisor, divide
from convolt.runtime.arguments import Int, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_JOINED_BITS = tl.constexpr(64 if JOIN_WIDENS_OPERANDS else 32)
_INTERLEAVED_CHANNELS = (3, 5, 6, 7)  # the other few fill the vectors of a tiled copy
_INTERLEAVE_LANES = 128


@triton.jit
def columns_of(tile: tl.tensor) -> tl.tuple:
    """Each column of a tile, of which there are a power of two."""
    parts = (tile,)
    for _ in tl.static_range(int(tile.shape[1]).bit_length() - 1):
        evens = ()
        odds = ()
        for i in tl.static_range(len(parts)):
            even, odd = parts[i].reshape(tile.shape[0], parts[i].shape[1] // 2, 2).split()
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def tile_of(parts: tl.tuple) -> tl.tensor:
    """The inverse of `columns_of`."""
    for _ in tl.static_range(len(parts).bit_length() - 1):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            pair = tl.join(parts[i], parts[i + len(parts) // 2])
            joined += (pair.reshape(pair.shape[0], pair.shape[1] * 2),)
        parts = joined
    return parts[0]


@triton.constexpr_function
def vector_width(values: int, element: tl.dtype) -> int:
    """How many of a lane's values one load brings."""
    return min(values, 128 // int(element.primitive_bitwidth))


@triton.jit
def roles(
    VALUES: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For VALUES in each lane: the value's index, its warp, its quad, and its lane in the quad."""
    index = tl.arange(0, VALUES * WARPS * 32)[:, None]
    return index // (WARPS * 32), index // 32 % WARPS, index // 4 % 8, index % 4


@triton.jit
def operand(values: tl.tensor, WARPS: tl.constexpr, JOINED: tl.constexpr) -> tl.tensor:
    """[eights * lanes, depths] as [WARPS, rows, depth]: row `8 * value + quad` of each warp.

    A lane holds 4 bytes of neighbouring depths; before Triton 3.8, 8 where `tl.join` led to either
    operand.
    """
    eights: tl.constexpr = values.shape[0] // (WARPS * 32)
    held: tl.constexpr = (_JOINED_BITS if JOINED else 32) // values.dtype.primitive_bitwidth
    tile = values.reshape(eights, WARPS, 8, 4, values.shape[1] // held, held)
    tile = tile.permute(1, 0, 2, 4, 3, 5).reshape(WARPS, eights * 8, values.shape[1] * 4)
    return round_to_tf32(tile) if values.dtype == tl.float32 else tile


@triton.jit
def by_lane(acc: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """An accumulator of [warps, rows, columns] as [values * lanes, RUN]: a lane's own runs."""
    held: tl.constexpr = max(RUN, 2)
    rest: tl.constexpr = acc.shape[2] // (4 * held)
    tile = acc.reshape(acc.shape[0], acc.shape[1] // 8, 8, rest, held // 2, 4, 2)
    if RUN == 1:
        tile = tile.permute(3, 4, 6, 1, 0, 2, 5)
    else:
        tile = tile.permute(3, 1, 0, 2, 5, 4, 6)
    return tile.reshape(acc.numel // RUN, RUN)


@triton.jit
def lane_columns(acc: tl.tensor) -> tl.tuple:
    """A [lanes, 1] tensor for each of a lane's accumulators. Its rows change fastest."""
    lanes: tl.constexpr = acc.shape[0] * 32
    return columns_of(by_lane(acc, 1).reshape(acc.numel // lanes, lanes).T)


@triton.jit
def place_in_runs(column: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where `by_lane` puts a column. A lane holds 2 of every 8, so runs over 2 reorder them."""
    held: tl.constexpr = max(RUN, 2)
    within = column % (4 * held)
    return column - within + within // 2 % 4 * held + within // 8 * 2 + within % 2


@triton.jit
def accumulator_roles(
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The warp, the row and the run that each row of `by_lane`'s result comes from."""
    value, warp, quad, member = roles(BLOCK_M * BLOCK_N // (32 * RUN), WARPS)
    runs: tl.constexpr = max(2 // RUN, 1)
    rest = value // (BLOCK_M // 8)
    return warp, value % (BLOCK_M // 8) * 8 + quad, (rest // runs * 4 + member) * runs + rest % runs


@triton.jit
def interleave_vectors(
    planes: tl.tensor,
    pixels: tl.tensor,
    plane_pitches: tl.tuple,  # of samples, and of channels
    pixel_pitch: tl.tensor,  # of samples
    vectors: tl.tensor,  # in a plane
    tiles: Divisor,  # in a sample
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    TO_PIXELS: tl.constexpr,
) -> None:
    """Copy LANES vectors of each channel between channels-first and channels-last memory.

    Layout: planes [sample, CHANNELS, pixel], and pixels [sample, pixel, CHANNELS].
    Fast because: each lane loads CHANNELS whole vectors and stores as many, where a tile of three
    channels could only move one element at a time on the pixels' side.
    """
    sample, tile = divide(tl.program_id(0), tiles)
    vector = (tile * LANES + tl.arange(0, LANES)).to(pixel_pitch.dtype)[:, None]
    inside = vector < vectors
    within = tl.arange(0, VECTOR)[None, :]
    planes += sample * plane_pitches[0] + vector * VECTOR + within
    pixels += sample * pixel_pitch + vector * (CHANNELS * VECTOR)

    loaded = ()
    for i in tl.static_range(CHANNELS):
        source = planes + i * plane_pitches[1] if TO_PIXELS else pixels + (i * VECTOR + within)
        loaded += columns_of(tl.load(source, inside))
    if TO_PIXELS:
        # As one padded tile, so that neighbouring lanes fill each sector together.
        width: tl.constexpr = triton.next_power_of_2(CHANNELS) * VECTOR
        stored = ()
        for j in tl.static_range(width):
            stored += (loaded[j % CHANNELS * VECTOR + j // CHANNELS % VECTOR],)
        places = tl.arange(0, width)[None, :]
        tl.store(pixels + places, tile_of(stored), inside & (places < CHANNELS * VECTOR))
    else:
        for i in tl.static_range(CHANNELS):
            stored = ()
            for j in tl.static_range(VECTOR):
                stored += (loaded[j * CHANNELS + i],)
            tl.store(planes + i * plane_pitches[1], tile_of(stored), inside)


def interleave(recorder: Recorder, source: View, target: View) -> bool:
    """Record a copy of three axes, if it changes the layout of few narrow, aligned channels."""
    to_pixels = target.shape[1] < target.shape[2]
    planes, pixels = (source, target) if to_pixels else (target.move(1, 2), source.move(1, 2))
    samples, channels, length = planes.shape
    run = pixels.move(1, 2).merge(1, 3)
    if planes.dtype.itemsize > 2 or channels not in _INTERLEAVED_CHANNELS or not run:
        return False
    vector = ALIGNMENT // planes.dtype.itemsize
    if min(planes.vector(-1), run.vector(-1)) < vector:
        return False
    vectors = length // vector
    tiles = ceil_div(vectors, _INTERLEAVE_LANES)
    recorder.launch(
        interleave_vectors,
        samples * tiles,
        Resources(),
        planes=planes,
        pixels=pixels,
        plane_pitches=pitches(planes, -1, vector)[:2],
        pixel_pitch=Int(run.strides[0] * (samples > 1), vector, planes.is_wide or run.is_wide),
        vectors=vectors,
        tiles=Divisor.of(tiles),
        CHANNELS=channels,
        VECTOR=vector,
        LANES=_INTERLEAVE_LANES,
        TO_PIXELS=to_pixels,
    )
    return True
