"""Reaches the code of a *borrower*: a module that convolves with a layer's weight itself.

Such code is as a rule a whole mixer, with dozens of small calls for each convolution. Under a torch
function mode, each would cost the host microseconds. So the functions that lead to a convolution
run as twins instead: the same code, which finds ours where it looks up torch's.
"""

import builtins
import dis
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from convolt.causal.api import short_conv1d
from convolt.compat.private import is_hooked, is_stateless, traced_only_inline
from convolt.core.dispatch import CONVOLUTIONS, TRANSPOSED, any_subclass, in_foreign_mode
from convolt.nn.bytecode import global_chains, is_model_code, with_globals, with_inner_code
from convolt.nn.calls import SHARED_DTYPES, convolve_in_order
from convolt.nn.namesakes import in_one_launch

# By id, since a program's values may have no hash: the rank, and whether it is transposed.
_KINDS = {
    id(function): (rank, functions is TRANSPOSED)
    for functions in (CONVOLUTIONS, TRANSPOSED)
    for rank, function in enumerate(functions, 1)
}
_MOST_FUNCTIONS = 1024
OWN_CLASS = "_convolt_own_class"


def convolving_methods(cls: type) -> list[str]:
    """The names of those that the class itself defines, and that lead to a convolution."""
    methods = ((name, each) for name, each in vars(cls).items() if not name.startswith("__"))
    return [name for name, each in methods if type(each) is FunctionType and convolves(each)]


def reads_weights(cls: type) -> bool:
    """Whether the class's code or a convolving helper names a `weight`, other than to make it."""
    methods = [each for base in cls.__mro__ for each in vars(base).values()]
    own = [each for each in methods if type(each) is FunctionType and each.__name__ != "__init__"]
    functions = _reached(own, lambda each: [*_enclosed(each), *filter(convolves, _named(each))])
    codes = (code for f in functions if is_model_code(f) for code in with_inner_code(f.__code__))
    return any("weight" in code.co_names for code in codes)


def redirected(value: Any, channels_last: bool) -> Any:
    """What a twin gets in place of the value."""
    if type(value) is FunctionType:
        return _twin(value, channels_last)
    if id(value) in _KINDS:
        return _stand_in(value, channels_last)
    if type(value) is ModuleType:
        return _proxy(value, channels_last)
    forward = _function_of(value)
    is_helper = forward is not value and redirected(forward, channels_last) is not forward
    return _proxy(value, channels_last) if is_helper else value


def call_helper(helper: Module, channels_last: bool, args: Any, kwargs: Any) -> Any:
    """A module that stands for a function. With a hook or a patch, it runs on torch."""
    if is_hooked(helper):
        return Module.__call__(helper, *args, **kwargs)
    return redirected(type(helper).forward, channels_last)(helper, *args, **kwargs)


def own_class(helper: Module) -> type[Module]:
    """The one that it had before `redirect_helpers`."""
    cls: type[Module] = vars(type(helper)).get(OWN_CLASS, type(helper))
    return cls


def _function_of(value: Any) -> Any:
    """A module that holds nothing stands for its `forward`. Decorators make such of functions."""
    if not (isinstance(value, Module) and is_stateless(value)):
        return value
    return type(value).forward if own_class(value).__call__ is Module.__call__ else value


def convolves(value: Any, visited: set[int] | None = None) -> bool:
    """Whether it is a convolution of torch's, or a function that may call one, and has a twin."""
    if type(value := _function_of(value)) is not FunctionType:
        return id(value) in _KINDS
    visited = set() if visited is None else visited
    if id(value) in visited or not _can_twin(value):
        return False
    visited.add(id(value))
    return any(convolves(each, visited) for each in (*_enclosed(value), *_named(value)))


def _named(function: FunctionType) -> list[Any]:
    return [value for _, value in global_chains(function)] if is_model_code(function) else []


def _can_twin(function: FunctionType) -> bool:
    """A twin reads the module's variables as they are at that moment, but could not write them."""
    if not is_model_code(function):  # of torch's, only a decorator that sets a mode
        return function.__code__.co_name.startswith("decorate_")
    return _only_reads_globals(function.__code__)


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _only_reads_globals(outer: CodeType) -> bool:
    codes = [*with_inner_code(outer)]
    names = {op.opname for code in codes for op in dis.get_instructions(code)}
    is_reflective = any("globals" in code.co_names for code in codes)
    return not is_reflective and names.isdisjoint(("STORE_GLOBAL", "DELETE_GLOBAL"))


def _enclosed(function: FunctionType) -> list[Any]:
    """Such as the function that a decorator wraps."""
    return [cell.cell_contents for cell in function.__closure__ or () if not _is_empty(cell)]


def _is_empty(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018 - comparing cells would compare their contents
    except ValueError:
        return True
    return False


def _reached(first: list[Any], links: Callable[[FunctionType], list[Any]]) -> list[FunctionType]:
    """These functions, and all to which the links lead from them."""
    found = [*first]
    for function in found:
        linked = map(_function_of, links(function))
        found += [each for each in linked if type(each) is FunctionType and each not in found]
    return found


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _twin(function: FunctionType, channels_last: bool) -> Callable[..., Any]:
    """The function itself if it leads to no convolution."""
    if not convolves(function):
        return function
    cells = tuple(
        CellType(redirected(cell.cell_contents, channels_last))
        if not _is_empty(cell) and _leads_on(function, cell.cell_contents)
        else cell
        for cell in function.__closure__ or ()
    )
    routes = {name for name, last in global_chains(function) if convolves(last)}
    scope = _Scope(function.__globals__, routes, channels_last) if routes else function.__globals__
    twin = with_globals(function, scope, cells)
    vars(twin).update(vars(function))
    return in_one_launch(function, twin, channels_last)


def _leads_on(function: FunctionType, enclosed: Any) -> bool:
    """Not if it leads back as well, since each of the two twins would need the other."""
    if type(enclosed) is not FunctionType:
        return convolves(enclosed)
    return function not in _reached([enclosed], _enclosed) and convolves(enclosed)


class _Scope(dict[str, Any]):
    """A twin's globals. Nothing is copied, so it follows a patch made at any time."""

    def __init__(self, real: dict[str, Any], routes: set[str], channels_last: bool) -> None:
        # Imports and warnings read these without `__missing__`.
        super().__init__({name: real[name] for name in real if name.startswith("__")})
        self._real, self._routes, self._channels_last = real, routes, channels_last

    def __missing__(self, name: str) -> Any:
        value = self._real[name] if name in self._real else vars(builtins)[name]
        return redirected(value, self._channels_last) if name in self._routes else value


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _proxy(real: Any, channels_last: bool) -> Any:
    """For a namespace such as `torch.nn.functional`, or a module that stands for a function."""

    class Proxy:
        def __getattribute__(self, name: str) -> Any:
            return redirected(getattr(real, name), channels_last)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(real, name, value)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return call_helper(real, channels_last, args, kwargs)

    return Proxy()


@functools.cache
def _stand_in(torchs: Callable[..., Tensor], channels_last: bool) -> Callable[..., Tensor]:
    rank, transposed = _KINDS[id(torchs)]

    @traced_only_inline
    def convolve(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = isinstance(input, Tensor) and input.dtype in SHARED_DTYPES
        if (
            not is_ours
            or any_subclass(input, weight, *args[:1], kwargs.get("bias"))
            or in_foreign_mode()
        ):
            return torchs(input, weight, *args, **kwargs)
        return convolve_in_order(rank, transposed, channels_last, input, weight, *args, **kwargs)

    @traced_only_inline
    def conv1d(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Tensor:
        settings = stride, padding, dilation, groups
        result: Tensor | None = short_conv1d(input, weight, bias, settings, channels_last)
        return convolve(input, weight, bias, *settings) if result is None else result

    return conv1d if (rank, transposed) == (1, False) else convolve
