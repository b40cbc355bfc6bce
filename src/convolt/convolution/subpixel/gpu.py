"""The kernel that folds a weight, or unfolds its gradient."""

import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution.subpixel.geometry import Folding
from convolt.convolution.subpixel.weights import FoldProblem
from convolt.core.algorithm import Program
from convolt.core.geometry import ceil_div, next_power_of_2
from convolt.core.views import Operand, View
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Divisor, divide, tile_offsets
from convolt.runtime.arguments import Table
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, record

_WARPS = 8
_WIDEST_TILE = 32
_MOST_PAIRS = 1024  # of channels in a tile
_MOST_LOADED = 2**14  # elements that a CTA holds in registers


class Pitches(NamedTuple):
    group: int
    row: int  # from one of a group's output channels to the next
    column: int  # likewise for input channels
    taps: tuple[int, ...]  # each one's offset


@triton.jit
def fold_taps(
    source: tl.tensor,
    target: tl.tensor,
    source_pitches: Pitches,
    target_pitches: Pitches,
    rows: tl.tensor,
    columns: tl.tensor,
    group_rows: Divisor,
    column_tiles: Divisor,
    TERMS: tl.constexpr,  # for each of the target's taps, those of the source that it sums
    BLOCK_M: tl.constexpr,  # output channels, of all groups
    BLOCK_N: tl.constexpr,  # input channels of a group
    READS_COLUMNS: tl.constexpr,  # whether the source's columns lie closer than its rows
    WRITES_COLUMNS: tl.constexpr,
) -> None:
    """Compute every tap of the target for [BLOCK_M, BLOCK_N] pairs of channels.

    Fast because: each tap of the source is loaded once, and the sums are unrolled over registers.
    """
    row_tile, column_tile = divide(tl.program_id(0), column_tiles)
    row = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    inside = (row < rows) & (column < columns)
    group, row = divide(row, group_rows)
    reads = group * source_pitches.group + row * source_pitches.row
    writes = group * target_pitches.group + row * target_pitches.row

    wide: tl.constexpr = accumulator_type(source.dtype.element_ty)
    taps = ()
    zero = tl.zeros((BLOCK_M, BLOCK_N), wide)  # or NaN, if any tap is not finite
    for tap in tl.static_range(len(source_pitches.taps)):
        starts = reads + source_pitches.taps[tap]
        offsets = tile_offsets(starts, column * source_pitches.column, READS_COLUMNS)
        values = tl.load(source + offsets, inside).to(wide)
        taps += (values,)
        zero += values * 0
    for tap in tl.static_range(len(target_pitches.taps)):
        acc = zero
        for term in tl.static_range(len(TERMS[tap])):
            acc += taps[TERMS[tap][term]]
        starts = writes + target_pitches.taps[tap]
        offsets = tile_offsets(starts, column * target_pitches.column, WRITES_COLUMNS)
        tl.store(target + offsets, acc.to(target.dtype.element_ty), inside)


def prepare(problem: FoldProblem) -> Program:
    return record(problem, _lower)


def _lower(recorder: Recorder, problem: FoldProblem) -> None:
    folding, adjoint = problem.folding, problem.adjoint
    rows, columns = (problem.target if adjoint else problem.source).shape[:2]
    source = _pitches(problem.source, folding.groups, is_folded=adjoint)
    target = _pitches(problem.target, folding.groups, is_folded=not adjoint)
    pairs = min(_MOST_LOADED // next_power_of_2(len(source.taps)), _MOST_PAIRS)
    block_n = 1 if columns == 1 else min(_WIDEST_TILE, next_power_of_2(math.isqrt(pairs)))
    block_m = pairs // block_n
    column_tiles = ceil_div(columns, block_n)
    recorder.launch(
        fold_taps,
        ceil_div(rows, block_m) * column_tiles,
        Resources(_WARPS),
        source=View.of("source", problem.source),
        target=View.of("target", problem.target),
        source_pitches=source,
        target_pitches=target,
        rows=rows,
        columns=columns,
        group_rows=Divisor.of(rows // folding.groups),
        column_tiles=Divisor.of(column_tiles),
        TERMS=_terms(folding, adjoint),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        READS_COLUMNS=columns > 1 and source.column < source.row,
        WRITES_COLUMNS=columns > 1 and target.column < target.row,
    )


def _pitches(weight: Operand, groups: int, *, is_folded: bool) -> Pitches:
    """A folded weight is a transposed layer's, so its first axis holds the input channels."""
    first, second, *strides = weight.strides
    places = itertools.product(*map(range, weight.shape[2:]))
    taps = tuple(sum(map(math.prod, zip(place, strides, strict=True))) for place in places)
    row, column = (second, first) if is_folded else (first, second)
    return Pitches(weight.shape[0] // groups * first if groups > 1 else 0, row, column, taps)


def _terms(folding: Folding, adjoint: bool) -> Table:
    starts = itertools.product(*map(folding.starts, range(len(folding.kernel))))
    places = list(itertools.product(*map(range, folding.folded_kernel)))

    def is_added(start: tuple[int, ...], place: tuple[int, ...]) -> bool:
        return all(a <= b < a + n for a, b, n in zip(start, place, folding.factors, strict=True))

    matrix = [[is_added(start, place) for place in places] for start in starts]
    by_target = matrix if adjoint else zip(*matrix, strict=True)
    return Table(tuple(tuple(itertools.compress(itertools.count(), each)) for each in by_target))
