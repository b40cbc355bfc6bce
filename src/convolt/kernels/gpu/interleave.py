"""Layout changes of a few channels of one or two bytes, shuffled in registers."""

import triton
import triton.language as tl

from convolt.kernels.gpu.digits import Divisor, divide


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
    """Copy between separate planes and pixels whose CHANNELS values lie together.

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
