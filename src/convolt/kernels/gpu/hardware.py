"""What kernels tell the compiler and the GPU, apart from their arithmetic."""

import triton
import triton.language as tl

from convolt.compat.triton import gdc_launch_dependents, gdc_wait, knobs

INTERPRETED = tl.constexpr(knobs.runtime.interpret)


@triton.constexpr_function
def sum_type(element: tl.dtype) -> tl.dtype:
    return tl.float64 if element == tl.float64 else tl.float32


@triton.constexpr_function
def product_sum_type(operand: tl.dtype) -> tl.dtype:
    """Products of int8 sum exactly."""
    return tl.int32 if operand == tl.int8 else sum_type(operand)


@triton.jit
def tile_offsets(rows: tl.tensor, columns: tl.tensor, ALONG_COLUMNS: tl.constexpr) -> tl.tensor:
    """`rows + columns`, where ALONG_COLUMNS says that columns lie closer, if not contiguous.

    Triton lays a warp along the most contiguous axis, and else the first. With no alignment beside
    it, the claim of contiguity widens no access.
    """
    offsets = rows + columns
    if ALONG_COLUMNS:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 1]), [1, 2])
    return offsets


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Wait for the kernel before. A CHAINED kernel may start while that one still runs."""
    if CHAINED:
        gdc_wait()


@triton.jit
def admit_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel take processors as they come free, which hides its launch."""
    if CHAINED:
        gdc_launch_dependents()
