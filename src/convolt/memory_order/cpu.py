"""Changes of memory order in Numba, by squares that are transposed in registers."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from convolt.core.dtypes import BITS
from convolt.core.geometry import ceil_div
from convolt.device.cpu.compiler import REGISTER_BYTES, inlined
from convolt.device.cpu.launch import launch
from convolt.device.cpu.pointers import Pointer, address_of, claim, prefetch
from convolt.runtime.threads import prefer_huge_pages, threads_for

_PREFETCHED_BYTES = 128  # along each row: a tile has more rows than the prefetcher follows
_TILE_ROWS, _TILE_COLUMNS = 64, 256
_CLAIM_BYTES = 2 << 20  # a huge page, which two threads would wait for together
_CLAIMS_PER_THREAD = 8
_BYTE_MACS = 2  # that take as long as moving one byte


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


def transpose_tiles(job: Job, unclaimed: Pointer, source: Pointer, target: Pointer) -> None:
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
    _transpose(source + (y * job.columns + x), job.columns, target + (x * job.rows + y), job.rows)


@intrinsic
def _transpose(_: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
    """Interleaving the upper rows with the lower, log2(side) times, transposes a square."""
    side = square_side(source.element_dtype.itemsize)
    half, numbers = side // 2, ir.VectorType(ir.IntType(32), side)
    interleaved = [lane + side * other for lane in range(side) for other in (0, 1)]
    halves = numbers(interleaved[:side]), numbers(interleaved[side:])

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        vector = ir.VectorType(ir.IntType(8 * source.element_dtype.itemsize), side)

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


def reorder(source: Tensor, target: Tensor) -> None:
    """Both are dense, in opposite orders, so each sample is a matrix to transpose."""
    matrices, channels, pixels = len(source), source.shape[1], source.shape[2:].numel()
    rows, columns = (channels, pixels) if source.is_contiguous() else (pixels, channels)
    square = square_side(source.itemsize)
    threads = threads_for(source.nbytes * _BYTE_MACS)
    tile = min(rows, _TILE_ROWS), min(columns, _TILE_COLUMNS)
    claim_bytes = min(_CLAIM_BYTES, source.nbytes // (threads * _CLAIMS_PER_THREAD))
    per_claim = ceil_div(claim_bytes + 1, tile[0] * tile[1] * source.itemsize)
    job = Job(matrices, rows, columns, square, *tile, per_claim)
    bits = BITS[source.itemsize]
    prefer_huge_pages(target, target.nbytes)
    launch(transpose_tiles, threads, job, source.view(bits), target.view(bits))
