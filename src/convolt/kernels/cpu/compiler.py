"""Compiling kernels for this processor, and keeping them on disk."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from importlib import resources
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_TRIPLE, _MODEL, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS_AVX512, _HAS_AVX = (feature in _FEATURES.split(",") for feature in ("+avx512f", "+avx"))
REGISTER_BYTES = 64 if _HAS_AVX512 else 32 if _HAS_AVX else 16
REGISTERS = 32 if _HAS_AVX512 or _TRIPLE.startswith(("aarch64", "arm64")) else 16
HAS_MASK_REGISTERS = _HAS_AVX512

# Kernels allocate nothing and raise nothing, so they count no references and check no divisors.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def subroutine(function: Function) -> Function:
    """Let kernels call a function. Unlike `njit`, this makes no copy for a constant argument."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `subroutine` that LLVM must inline. A call would pass each field of a tuple on its own."""
    options = _OPTIONS | {"no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, register_jitable(**options)(function))


@functools.cache
def kernel(function: Callable[..., None], variant: Hashable) -> Callable[..., None]:
    """Compiled at its first call; it releases the GIL. `variant` names its arguments' types."""
    jit = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True)
    return cast("Callable[..., None]", _cached_on_disk(jit, function, variant))


def callback(function: Callable[..., None], *argument_types: Any) -> Any:
    """A function that kernels `call` by its `address`, and so need not be compiled for."""
    jit = functools.partial(numba.cfunc, numba.void(*argument_types))
    return _cached_on_disk(jit, function, argument_types)


def _cached_on_disk(jit: Any, function: Callable[..., Any], variant: object) -> Any:
    """Numba names its cache files after the function, so each build gets a name of its own.

    Otherwise a change to a subroutine in another file would go unseen, and two processes that
    save different variants at once could leave one's code under the other's key.
    """
    build = repr((variant, _TRIPLE, _MODEL, _FEATURES)).encode() + _sources()
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(build).hexdigest()[:16]}"
    return jit(cache=_can_cache(renamed), **_OPTIONS)(renamed)


def _can_cache(function: Callable[..., Any]) -> bool:
    try:
        numba.njit(cache=True)(function)
    except RuntimeError:  # no folder is writable
        return False
    return True


@functools.cache
def _sources() -> bytes:
    """All the code that a kernel may call."""
    packages = map(resources.files, ("convolt.kernels.cpu", "convolt.problems"))
    files = [file for package in packages for file in package.iterdir()]
    return b"".join(sorted(file.read_bytes() for file in files if file.name.endswith(".py")))
