"""Loading [rows, depth] tiles of one tap's weights.

Weights are views of (group, tap, row, depth): rows are the result's channels, and depth is the
channels that are summed over. There are three loaders:

    depth    TMA, from memory that is contiguous along the depth
    row      TMA, from memory that is contiguous along the rows, as an input gradient finds it
    gather   pointers, any layout
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.sources import describable, round_to_tf32
from convolt.runtime.arguments import Const, Descriptor, Int, Scalar, pitches
from convolt.runtime.view import View

TAP, ROW, DEPTH = 1, 2, 3


class Weights(NamedTuple):
    loader: Const
    round_to_tf32: Const
    last_tap: Const  # where memory holds the taps in reverse; otherwise 0
    rows: Scalar
    depth: Scalar
    pitches: tuple[Scalar, ...]


@triton.jit
def load_weights(
    data: "tl.tensor | tl.tensor_descriptor",
    weights: Weights,
    group: tl.tensor,
    tap: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The tile from `row` and `depth` on. A gather also takes a vector of depths, and of taps."""
    if weights.last_tap > 0:
        tap = weights.last_tap - tap
    if weights.loader == "depth":
        tile = data.load([group, tap, row, depth]).reshape(ROWS, DEPTH)
    elif weights.loader == "row":
        tile = data.load([group, tap, depth, row]).reshape(DEPTH, ROWS).T
    else:
        if len(depth.shape) == 0:
            depth += tl.arange(0, DEPTH)
        rows = row + tl.arange(0, ROWS)
        row_offsets = group * weights.pitches[0] + rows * weights.pitches[2]
        depth_offsets = tap * weights.pitches[1] + depth * weights.pitches[3]
        inside = (rows < weights.rows)[:, None] & (depth < weights.depth)[None, :]
        tile = tl.load(data + (row_offsets[:, None] + depth_offsets[None, :]), inside, 0.0)
        if weights.round_to_tf32:
            tile = round_to_tf32(tile)
    return tile


def weight_view(view: View, loader: str) -> View | None:
    """The weights as a TMA loader's descriptor sees them, if it can read them in place."""
    if view.strides[TAP] < 0:
        view = view.flip([TAP])
    return describable(view if loader == "depth" else view.move(ROW, DEPTH))


def weight_arguments(
    view: View, loader: str, rows: int, depth: int, *, tf32: bool
) -> tuple[View | Descriptor, Weights]:
    """`load_weights`' first two arguments, for [rows, depth] tiles."""
    unused = Const(0)
    if loader == "gather":
        unit = ROW if view.strides[ROW] == 1 and view.strides[DEPTH] != 1 else DEPTH
        vector = view.vector(unit)
        sizes = [Int(view.shape[axis], vector if axis == unit else 1) for axis in (ROW, DEPTH)]
        strides = pitches(view, unit, vector)
        return view, Weights(Const(loader), Const(tf32), unused, sizes[0], sizes[1], strides)
    described = weight_view(view, loader)
    assert described is not None
    tile = (rows, depth) if loader == "depth" else (depth, rows)
    last_tap = Const(view.shape[TAP] - 1 if view.strides[TAP] < 0 else 0)
    weights = Weights(Const(loader), unused, last_tap, unused, unused, ())
    return Descriptor(described, (1, 1, *tile), tile, tf32), weights
