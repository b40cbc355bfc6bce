"""Huge pages for large results on the CPU.

Torch does not ask for them, and faulting a fresh tensor in 4 KiB at a time can take several times
as long as the kernel that fills it.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

from torch import Tensor

_LEAST_BYTES = 4 << 20  # holds a whole huge page, wherever it starts


def prefer_huge_pages(tensor: Tensor, written_bytes: int) -> None:
    """Advise the system on the tensor's storage, if most of that is about to be written."""
    if written_bytes < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    storage = tensor.untyped_storage()
    if _LEAST_BYTES <= storage.nbytes() < 2 * written_bytes:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() + skipped, storage.nbytes() - skipped, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
