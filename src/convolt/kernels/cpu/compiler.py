"""Compiling kernels for this processor, and keeping them on disk."""

import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])

_PROCESSOR = cpu_target.target_context.codegen().magic_tuple()  # triple, name, features
_FEATURES = _PROCESSOR[2].split(",")
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTERS = 32 if "+avx512f" in _FEATURES or _PROCESSOR[0].startswith(("aarch64", "arm64")) else 16

# Kernels allocate nothing and raise nothing, so they count no references and check no divisors.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def subroutine(function: Function) -> Function:
    """A function that only kernels call."""
    jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, jit(function))


def compile_kernel(function: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """A kernel for these Numba types, which Python calls and which releases the GIL."""
    jit = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True)
    return cast(Callable[..., None], _compile(jit, function, arguments))


def compile_callback(function: Callable[..., None], *arguments: Any) -> Any:
    """A function that kernels `call` by its `address`, and so need not be compiled for."""
    return _compile(numba.cfunc, function, arguments)


def _compile(jit: Any, function: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """Numba names its cache files after the function, so each variant gets a name of its own.

    Otherwise a change to a subroutine in another file would go unseen, and two processes that
    save different variants at once could leave one's code under the other's key.
    """
    variant = hashlib.sha256(_sources() + repr((arguments, _PROCESSOR)).encode()).hexdigest()
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{variant[:16]}"
    signature = numba.void(*arguments)
    return jit(signature, cache=_can_cache(renamed), **_OPTIONS)(renamed)


def _can_cache(function: Callable[..., None]) -> bool:
    try:
        numba.njit(cache=True)(function)
    except RuntimeError:  # no folder is writable
        return False
    return True


@functools.cache
def _sources() -> bytes:
    files = resources.files(__package__).iterdir()
    return b"".join(sorted(file.read_bytes() for file in files if file.name.endswith(".py")))
