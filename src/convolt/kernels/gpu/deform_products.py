"""What the samples of a deformable convolution are multiplied with.

Rows are the output channels of a weight group. Tensors are indexed as follows:

    filters    (segment, row, tap, channel), padded with zeros to whole tiles
    gradients  (flat pixel, group, row), of the result; rows are contiguous, and padded with zeros

A DEPTHWISE layer has each segment as a group, whose channels are also its rows. Its filters have a
single row, its blocks a single tap, and its products are elementwise.
"""

import triton
import triton.language as tl

from convolt.kernels.gpu.deform_samples import Block, Pixels, offsets_of
from convolt.kernels.gpu.sources import round_to_tf32


@triton.jit
def load_weights(filters: tl.tensor, pitches: tl.tuple, rows: tl.tensor, block: Block) -> tl.tensor:
    """[rows, TAPS * WIDTH], for a column of rows; None stands for the only one."""
    if rows is None:
        rows = tl.zeros((1, 1), tl.int32)
    cells = offsets_of((block.segment, rows) + block.columns, pitches)
    return tl.load(filters + cells, cache_modifier=".cg")  # leaves the L1 cache to the corners


@triton.jit
def load_gradients(
    gradients: tl.tensor,
    pitches: tl.tuple,
    row_count: tl.tensor,
    pixels: Pixels,
    group: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """[PIXELS, rows]"""
    cells = offsets_of((pixels.flat, group, rows), pitches)
    return tl.load(gradients + cells, pixels.exists & (rows < row_count), 0)


@triton.jit
def multiply_add(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = round_to_tf32(left), round_to_tf32(right)
    return tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
