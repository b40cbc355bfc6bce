"""Changes of memory order in Numba, by squares that are transposed in registers."""

from typing import NamedTuple

from llvmlite import ir
from torch import Tensor

from convolt.core.dtypes import BITS
from convolt.device.cpu.casts import element_type
from convolt.device.cpu.compiler import REGISTER_BYTES, Dtypes, inlined, operation
from convolt.device.cpu.launch import claims, launch, tiles_per_claim
from convolt.device.cpu.pointers import Pointer, address_of, prefetch
from convolt.device.cpu.vectors import int32_vector, read, spaced, write
from convolt.runtime.threads import prefer_huge_pages, threads_for

_PREFETCHED_BYTES = 128  # along each row: a tile has more rows than the prefetcher follows
_TILE_ROWS, _TILE_COLUMNS = 64, 256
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
    for number in claims(unclaimed, job.matrices * down * across, job.tiles_per_claim):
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


@inlined
def _move_square(job: Job, source: Pointer, target: Pointer, y: int, x: int) -> None:
    for row in range(y, y + job.square):
        prefetch(address_of(source + (row * job.columns + x)) + _PREFETCHED_BYTES)
    _transpose(source + (y * job.columns + x), job.columns, target + (x * job.rows + y), job.rows)


@operation()
def _transpose(
    builder: ir.IRBuilder,
    source: ir.Value,
    columns: ir.Value,
    target: ir.Value,
    rows: ir.Value,
    *,
    dtypes: Dtypes,
) -> None:
    """Interleaving the upper lines with the lower, log2(side) times, transposes a square."""
    side = square_side(dtypes[0].itemsize)
    half, kind = side // 2, ir.VectorType(element_type(dtypes[0]), side)
    interleaved = [lane + side * other for lane in range(side) for other in (0, 1)]
    halves = int32_vector(interleaved[:side]), int32_vector(interleaved[side:])
    lines = [read(builder, place, kind) for place in spaced(builder, source, columns, side)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in halves]
    for line, place in zip(lines, spaced(builder, target, rows, side), strict=True):
        write(builder, place, line)


def reorder(source: Tensor, target: Tensor) -> None:
    """Both are dense, in opposite orders, so each sample is a matrix to transpose."""
    matrices, channels, pixels = len(source), source.shape[1], source.shape[2:].numel()
    rows, columns = (channels, pixels) if source.is_contiguous() else (pixels, channels)
    square = square_side(source.itemsize)
    threads = threads_for(source.nbytes * _BYTE_MACS)
    tile = min(rows, _TILE_ROWS), min(columns, _TILE_COLUMNS)
    tile_bytes = tile[0] * tile[1] * source.itemsize
    per_claim = tiles_per_claim(source.nbytes // tile_bytes, tile_bytes, threads)
    job = Job(matrices, rows, columns, square, *tile, per_claim)
    bits = BITS[source.itemsize]
    prefer_huge_pages(target, target.nbytes)
    launch(transpose_tiles, threads, job, source.view(bits), target.view(bits))
