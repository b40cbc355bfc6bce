"""Compiling kernels for this CPU, and keeping them on disk."""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import torch
from numba.core import caching, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_jitable, register_model

from convolt.core.failures import attempting
from convolt.runtime.threads import apart_from_signals

Function = TypeVar("Function", bound=Callable[..., Any])
Dtypes = list[torch.dtype]  # of the pointers and vectors among some arguments, in their order

_TRIPLE, _MODEL, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS_AVX512, _HAS_AVX = (feature in _FEATURES.split(",") for feature in ("+avx512f", "+avx"))
REGISTER_BYTES = 64 if _HAS_AVX512 else 32 if _HAS_AVX else 16
REGISTERS = 32 if _HAS_AVX512 or _TRIPLE.startswith(("aarch64", "arm64")) else 16
HAS_MASK_REGISTERS = _HAS_AVX512

# Kernels allocate nothing and raise nothing, so they count no references and check no divisors.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


if hasattr(os, "register_at_fork"):  # a child would wait for ever on a compile that it lacks
    _lock = global_compiler_lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def subroutine(function: Function) -> Function:
    """Let kernels call a function. Unlike `njit`, this makes no copy for a constant argument."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `subroutine` that LLVM must inline. A call would pass each field of a tuple on its own."""
    options = _OPTIONS | {"no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, register_jitable(**options)(function))


def operation(returns: Any = numba.void) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call a function that emits LLVM code, without its `builder` and any `dtypes`.

    It gets every integer as an int64. `returns` is a Numba type, or the name of the parameter whose
    type the result has.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        parameters = dict(inspect.signature(emit).parameters)
        takes_dtypes = parameters.pop("dtypes", None) is not None

        @functools.wraps(emit)
        def resolve(_: Any, *given: Any) -> Any:
            kinds = [numba.int64 if isinstance(t, numba.types.Integer) else t for t in given]
            result = dict(zip(list(parameters)[1:], kinds, strict=True)).get(returns, returns)
            dtypes = [each.element_dtype for each in kinds if hasattr(each, "element_dtype")]
            bound = functools.partial(emit, dtypes=dtypes) if takes_dtypes else emit
            return result(*kinds), lambda _, builder, __, values: bound(builder, *values)

        resolve.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
        return intrinsic(resolve)

    return decorate


def held_as(llvm_type_of: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """For a class of Numba types: a value of one is a single LLVM value, of the type given."""

    def model(manager: Any, kind: Any) -> Any:
        return models.PrimitiveModel(manager, kind, llvm_type_of(kind))

    def decorate(kinds: Function) -> Function:
        register_model(kinds)(model)
        return kinds

    return decorate


@functools.cache
def entry(function: Callable[..., None], *argument_types: Any) -> Callable[..., None]:
    """A function for Python to call, which releases the GIL. It trusts its arguments' types."""
    with attempting(f"compile {function.__name__} with Numba"):
        build = _renamed(function, argument_types)
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(build)
        dispatcher._cache = _cache_for(build)
        return cast("Callable[..., None]", apart_from_signals(dispatcher.compile, argument_types))


def callback(function: Callable[..., None], *argument_types: Any) -> Any:
    """A function that kernels `call` by its `address`, and so need not be compiled for."""
    with attempting(f"compile {function.__name__} with Numba"):
        build = _renamed(function, argument_types)
        compiled = CFunc(build, (argument_types, numba.void), locals={}, options=dict(_OPTIONS))
        compiled._cache = _cache_for(build)
        apart_from_signals(compiled.compile)
    return compiled


def _renamed(function: Callable[..., Any], variant: object) -> FunctionType:
    """Numba names its cache files after the function, so each build gets a name of its own.

    Otherwise a change to a subroutine in another file would go unseen, and two processes that
    save different variants at once could leave one's code under the other's key.
    """
    build = repr((variant, _TRIPLE, _MODEL, _FEATURES)).encode() + _sources(function.__module__)
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(build).hexdigest()[:16]}"
    return renamed


@functools.cache
def _sources(name: str) -> bytes:
    """A digest of all the code that a module's kernels may call: its own, and what it imports."""
    source = inspect.getsource(sys.modules[name])
    imported = [
        module
        for package, names in re.findall(r"(?m)^from (convolt\S*) import (\([^)]*|.*)", source)
        for module in (package, *(f"{package}.{each}" for each in re.findall(r"\w+", names)))
        if module in sys.modules
    ]
    return hashlib.sha256(b"".join([source.encode(), *map(_sources, imported)])).digest()


def _cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except (RuntimeError, OSError):  # no folder is writable
        return caching.NullCache()


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Damaged machine code can unpickle well, and then crash or give wrong results."""

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, saved: tuple[bytes, bytes]) -> Any:
        checksum, payload = saved
        if hashlib.sha256(payload).digest() != checksum:
            return None
        return super().rebuild(context, pickle.loads(payload))


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Unpickling garbage can raise anything, so every exception counts as a miss."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # or a damaged index would keep the new code from being saved
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
