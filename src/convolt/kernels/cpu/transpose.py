"""Transposing a stack of contiguous matrices, by squares that turn in registers."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.kernels.cpu.compiler import REGISTER_BYTES, inlined
from convolt.kernels.cpu.pointers import Pointer, address_of, claim, prefetch

_PREFETCHED_BYTES = 128  # along each row: a tile has more rows than the processor follows


class Job(NamedTuple):
    matrices: int
    rows: int  # of a source
    columns: int
    square: int  # no side of a matrix or a tile is shorter
    tile_rows: int
    tile_columns: int
    tiles_per_claim: int


def square_side(itemsize: int) -> int:
    return min(REGISTER_BYTES // itemsize, 16)


def transpose(job: Job, unclaimed: Pointer, source: Pointer, target: Pointer) -> None:
    """Tiles follow the target's order. The last along each side takes the remainder too."""
    down, across = job.rows // job.tile_rows, job.columns // job.tile_columns
    tiles = job.matrices * down * across
    first = claim(unclaimed, job.tiles_per_claim)
    while first < tiles:
        for number in range(first, min(first + job.tiles_per_claim, tiles)):
            rest, top = divmod(number, down)
            matrix, left = divmod(rest, across)
            bottom = job.rows if top == down - 1 else (top + 1) * job.tile_rows
            right = job.columns if left == across - 1 else (left + 1) * job.tile_columns
            start = matrix * job.rows * job.columns
            for column in range(left * job.tile_columns, right, job.square):
                for row in range(top * job.tile_rows, bottom, job.square):
                    # At an edge, a square steps back over its neighbour.
                    y, x = min(row, bottom - job.square), min(column, right - job.square)
                    _move_square(job, source + start, target + start, y, x)
        first = claim(unclaimed, job.tiles_per_claim)


@inlined
def _move_square(job: Job, source: Pointer, target: Pointer, y: int, x: int) -> None:
    for row in range(y, y + job.square):
        prefetch(address_of(source + (row * job.columns + x)) + _PREFETCHED_BYTES)
    _turn(source + (y * job.columns + x), job.columns, target + (x * job.rows + y), job.rows)


@intrinsic
def _turn(_: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
    """Interleaving the upper rows with the lower, log2(side) times, transposes a square."""
    side = square_side(source.cell_dtype.itemsize)
    half, numbers = side // 2, ir.VectorType(ir.IntType(32), side)
    interleaved = [lane + side * other for lane in range(side) for other in (0, 1)]
    halves = numbers(interleaved[:side]), numbers(interleaved[side:])

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        vector = ir.VectorType(ir.IntType(8 * source.cell_dtype.itemsize), side)

        def rows_at(start: ir.Value, pitch: ir.Value) -> list[ir.Value]:
            offsets = [builder.mul(pitch, pitch.type(row)) for row in range(side)]
            return [builder.bitcast(builder.gep(start, [n]), vector.as_pointer()) for n in offsets]

        rows = [builder.load(row, align=1) for row in rows_at(*values[:2])]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in halves]
        for row, place in zip(rows, rows_at(*values[2:]), strict=True):
            builder.store(row, place, align=1)

    return types.void(source, types.int64, target, types.int64), emit
