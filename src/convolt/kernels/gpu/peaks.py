"""The scale that quantises a tensor, found without the host."""

import triton
import triton.language as tl

from convolt.kernels.gpu.copy import CopyAxis, target_offsets, tile_cells
from convolt.kernels.gpu.hardware import admit_next, await_previous
from convolt.problems.epilogue import SMALLEST_PEAK

_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other, tl.PropagateNan.ALL)


@triton.jit
def _peak(magnitudes: tl.tensor) -> tl.tensor:
    """Their bits order them as their values do, with NaN above all."""
    bits = tl.max(magnitudes.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def find_peaks(
    source: tl.tensor,
    peaks: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Store the largest magnitude in each program's share of the tiles.

    The last tiles go first: their producer left them in the L2 cache, and the copy that follows
    then finds the first ones there.
    """
    admit_next(CHAINED)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, inside = target_offsets(axes, tile_cells(tiles - 1 - tile, axes, ROWS, COLUMNS))
        largest = _larger(largest, tl.abs(tl.load(source + offsets, inside, 0.0).to(tl.float32)))
    tl.store(peaks + tl.program_id(0), _peak(largest))


@triton.jit
def derive_scales(
    peaks: tl.tensor,
    weight_scale: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    weight_pitch: tl.tensor,
    BLOCK: tl.constexpr,  # no fewer than the peaks
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Store the factor that takes the peak to LARGEST, and what undoes it in each channel."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    lane = tl.arange(0, BLOCK)
    peak = _larger(_peak(tl.load(peaks + lane, lane < count, 0.0)), _SMALLEST_PEAK)
    tl.store(factor, LARGEST / peak)
    step = tl.where(peak == float("inf"), float("nan"), peak / LARGEST)
    for first in range(0, channels, BLOCK):
        channel = first + lane
        own = tl.load(weight_scale + channel * weight_pitch, channel < channels)
        tl.store(scale + channel, step * own, channel < channels)
