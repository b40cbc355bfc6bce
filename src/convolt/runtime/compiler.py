"""Compiling kernels."""

from collections.abc import Callable, Iterable


class KernelBuild:
    """One variant of a kernel for one GPU."""


def compile_in_parallel(
    builds: Iterable[KernelBuild], on_progress: Callable[[int, int], None] | None = None
) -> None:
    """Compile on all cores; `on_progress(done, total)` is called as builds finish."""
