"""Keeping int8 products in flight on Hopper.

Triton lets only products with float32 sums run on while a loop starts its next step, so int8
ones leave the tensor cores idle in between. But Hopper's int8 and fp8 instructions take the same
operands and registers. A kernel can therefore be compiled for fp8, and have that one instruction
replaced; its float32 sums then hold the bits of int32 ones.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

MARK = "int8_products"  # in a compiled kernel's metadata: how many were replaced

# The int8 form lacks the last two operands, which could negate the factors.
_FP8_PRODUCT = re.compile(r"(wgmma\.mma_async[\w.]+)\.f32\.e4m3\.e4m3( [^;]+), 1, 1;")


class _Hook:
    """Triton has one hook for the whole process, which the compiling threads share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._outer: Any = None

    def __call__(self, *arguments: Any) -> Any:
        """Without arguments, Triton asks what to add to its cache's key.

        That is nothing, since a kernel that poses has a constant that says so.
        """
        answer = ("", "") if self._outer is None else self._outer(*arguments)
        if arguments and threading.get_ident() in self._threads:
            self._replace_products(stages=arguments[1])
        return answer

    @staticmethod
    def _replace_products(stages: dict[str, Any]) -> None:
        make_ptx = stages["ptx"]

        def replacing(source: str, metadata: dict[str, Any]) -> str:
            ptx, metadata[MARK] = _FP8_PRODUCT.subn(r"\1.s32.s8.s8\2;", make_ptx(source, metadata))
            return ptx

        stages["ptx"] = replacing

    @contextlib.contextmanager
    def for_this_thread(self) -> Iterator[None]:
        from convolt.compat.triton import knobs

        with self._lock:
            if not self._threads:
                self._outer = knobs.runtime.add_stages_inspection_hook
                knobs.runtime.add_stages_inspection_hook = self
            self._threads.add(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                if not self._threads:
                    knobs.runtime.add_stages_inspection_hook = self._outer


fp8_products_as_int8 = _Hook().for_this_thread
