"""Subroutines for inner loops."""

from typing import cast

from numba.extending import register_jitable

from convolt.kernels.cpu.compiler import Function


def inlined(function: Function) -> Function:
    """A `subroutine` that LLVM must inline. A call would pass each field of a tuple on its own."""
    options = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(Function, register_jitable(forceinline=True, **options)(function))
