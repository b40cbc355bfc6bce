"""Patches and max pooling on the CPU, by Numba kernels. Only `prepare` imports Numba."""

import math

import torch

from convolt.algorithms.windows import Runner
from convolt.problems.operand import BITS
from convolt.problems.slide import Slide
from convolt.problems.sliding import FLOATS, Direction, Kind, Sliding, SlidingProblem
from convolt.runtime.devices import has_numba

_WIDEST_ROW = 1 << 30  # the kernels mask a row's ends in int32
_WIDEST_STRIDE = 1 << 24
_WIDEST_VECTOR_STRIDE = 4  # beyond it, cells are loaded one by one
_FEWEST_LANES = 4  # of a row of windows, for a vector to beat torch's loop over them
# Taps times windows. Below the first, a call saves too little to be worth importing Numba; below
# the second, torch's pooling is over in about the time that our calls take to start.
_LEAST_VISITS, _LEAST_POOLED_VISITS = 1 << 15, 1 << 19
_FEW_WINDOWS = 8  # in a row; the kernels' loops over fewer cost more than they do
_FRESH_BYTES = 32 << 20  # from here on `malloc` maps new pages, and huge ones save most of the time


def applies(sliding: Sliding, direction: Direction, dtype: torch.dtype) -> bool:
    row = sliding.slides[-1]
    if not has_numba() or any(slide.repeats_cells for slide in sliding.slides):
        return False
    if row.before + row.size + row.after > _WIDEST_ROW or row.stride > _WIDEST_STRIDE:
        return False
    if _is_unfold(sliding, direction):
        return dtype.itemsize in BITS
    if sliding.kind is Kind.PICK:
        has_kernel = direction is not Direction.FORWARD and sliding.winner_dtype is torch.uint8
        return has_kernel and dtype in FLOATS and all(map(_always_meets_image, sliding.slides))
    # A mean divides the stored sums, so those of 16 bits would be rounded twice.
    return sliding.keeps_taps and dtype in (FLOATS if sliding.kind is Kind.PATCHES else FLOATS[2:])


def gains(sliding: Sliding, direction: Direction, dtype: torch.dtype) -> bool:
    """Whether the kernels beat the route of torch operations."""
    visits, stride = _visits(sliding), sliding.window.stride[-1]
    if visits < _LEAST_VISITS:
        return False
    if not _is_unfold(sliding, direction) or visits * dtype.itemsize >= _FRESH_BYTES:
        return True
    if _has_few_blocks(sliding):
        return True
    # Torch copies whole rows as fast, and far-apart cells and single bytes faster.
    has_work = stride > 1 or any(slide.is_padded for slide in sliding.slides)
    return has_work and stride <= _WIDEST_VECTOR_STRIDE and dtype.itemsize > 1


def beats_torch_pooling(sliding: Sliding, dtype: torch.dtype) -> bool:
    """For a contiguous image, in which torch searches one window at a time."""
    row = sliding.slides[-1]
    fills_vectors = row.stride <= _WIDEST_VECTOR_STRIDE and row.output_size >= _FEWEST_LANES
    is_large = _visits(sliding) >= _LEAST_POOLED_VISITS
    return fills_vectors and is_large and applies(sliding, Direction.SEARCH, dtype)


def prepare(problem: SlidingProblem) -> Runner:
    from convolt.algorithms.windows import numba_calls

    if _has_few_blocks(problem.sliding):
        return numba_calls.block_runner(problem)
    return numba_calls.runner(problem)


def _has_few_blocks(sliding: Sliding) -> bool:
    """Whether the patches are large blocks that partition the image."""
    slides = sliding.slides
    is_cut = sliding.keeps_taps and not sliding.window.flip and all(s.is_partition for s in slides)
    return is_cut and slides[-1].output_size < _FEW_WINDOWS <= slides[-1].taps


def _is_unfold(sliding: Sliding, direction: Direction) -> bool:
    return sliding.keeps_taps and direction is Direction.FORWARD


def _visits(sliding: Sliding) -> int:
    return math.prod(sliding.image[:2] + sliding.positions) * sliding.taps


def _always_meets_image(slide: Slide) -> bool:
    return max(slide.before, slide.after) < slide.span and slide.dilation <= slide.size
