"""Handing a lane's own registers to the tensor cores, with no detour through shared memory.

`mma.sync` wants each of a warp's 8 quads of lanes to hold certain rows, and each of a quad's 4
lanes certain columns. Triton deals the rows of a [values * lanes, 1] tensor out to the lanes in
turn. So if each lane loads what `roles` gives it, the reshapes below move no data, and compile to
nothing. They are right in any layout; only their speed rests on this.

Each warp has its own product, in a batch, which is also what keeps Triton from using `wgmma`.
"""

import triton
import triton.language as tl

from convolt.compat.triton import JOIN_WIDENS_OPERANDS
from convolt.kernels.gpu.interleave import columns_of
from convolt.kernels.gpu.sources import round_to_tf32

_JOINED_BITS = tl.constexpr(64 if JOIN_WIDENS_OPERANDS else 32)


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
def by_lane(sums: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Sums of [warps, rows, columns] as [values * lanes, RUN]: runs of a lane's own columns."""
    held: tl.constexpr = max(RUN, 2)
    rest: tl.constexpr = sums.shape[2] // (4 * held)
    tile = sums.reshape(sums.shape[0], sums.shape[1] // 8, 8, rest, held // 2, 4, 2)
    if RUN == 1:
        tile = tile.permute(3, 4, 6, 1, 0, 2, 5)
    else:
        tile = tile.permute(3, 1, 0, 2, 5, 4, 6)
    return tile.reshape(sums.numel // RUN, RUN)


@triton.jit
def lane_columns(sums: tl.tensor) -> tl.tuple:
    """A [lanes, 1] tensor for each of a lane's sums. Its rows change fastest."""
    lanes: tl.constexpr = sums.shape[0] * 32
    return columns_of(by_lane(sums, 1).reshape(sums.numel // lanes, lanes).T)


@triton.jit
def place_in_runs(column: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where `by_lane` puts a column. A lane holds 2 of every 8, so runs over 2 reorder them."""
    held: tl.constexpr = max(RUN, 2)
    within = column % (4 * held)
    return column - within + within // 2 % 4 * held + within // 8 * 2 + within % 2


@triton.jit
def sum_roles(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The warp, the row and the run that each row of `by_lane`'s result comes from."""
    value, warp, quad, member = roles(ROWS * COLUMNS // (32 * RUN), WARPS)
    runs: tl.constexpr = max(2 // RUN, 1)
    rest = value // (ROWS // 8)
    return warp, value % (ROWS // 8) * 8 + quad, (rest // runs * 4 + member) * runs + rest % runs
