"""Changes between channels-first and channels-last on the CPU, by a Numba kernel."""

from torch import Tensor

from convolt.kernels.cpu import transpose
from convolt.kernels.cpu.launch import launch
from convolt.problems.integers import ceil_div
from convolt.problems.operand import BITS
from convolt.runtime.pages import prefer_huge_pages
from convolt.runtime.threads import threads_for

_TILE_ROWS, _TILE_COLUMNS = 64, 256
_CLAIM_BYTES = 2 << 20  # a huge page, which two threads would wait for together
_CLAIMS_PER_THREAD = 8
_BYTE_COST = 2  # in multiply-adds


def applies(source: Tensor, target: Tensor) -> bool:
    """Whether the tensors are dense in opposite orders, and the kernel's squares fit them."""
    if source.dim() < 3 or source.itemsize not in BITS:
        return False
    if min(source.shape[1], source.shape[2:].numel()) < transpose.square_side(source.itemsize):
        return False
    first, last = (source, target) if source.is_contiguous() else (target, source)
    return first.is_contiguous() and last.movedim(1, -1).is_contiguous()


def reorder(source: Tensor, target: Tensor) -> None:
    matrices, channels, cells = len(source), source.shape[1], source.shape[2:].numel()
    rows, columns = (channels, cells) if source.is_contiguous() else (cells, channels)
    square = transpose.square_side(source.itemsize)
    threads = threads_for(source.nbytes * _BYTE_COST)
    tile = min(rows, _TILE_ROWS), min(columns, _TILE_COLUMNS)
    claim_bytes = min(_CLAIM_BYTES, source.nbytes // (threads * _CLAIMS_PER_THREAD))
    per_claim = ceil_div(claim_bytes + 1, tile[0] * tile[1] * source.itemsize)
    job = transpose.Job(matrices, rows, columns, square, *tile, per_claim)
    bits = BITS[source.itemsize]
    prefer_huge_pages(target, target.nbytes)
    launch(transpose.transpose, threads, job, source.view(bits), target.view(bits))
