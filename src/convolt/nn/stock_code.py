"""Whether a layer still runs the code that its library ships, which is all that we can stand for.

Models patch methods on a class or an instance, and profilers patch `torch.nn.functional`. Nothing
announces that, so it is checked at each call.
"""

import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import NamedTuple

from torch.nn import Module, functional

Binding = tuple[object, str, object]  # an owner, a name, and what that name stood for

_LIBRARIES = ("torch", "torchvision", "convolt")
_PATCHED = object()  # already when it was read


class Stock(NamedTuple):
    """The code that a call runs."""

    methods: tuple[tuple[str, object], ...]  # which the layer looks up on itself
    bindings: tuple[Binding, ...]

    def is_intact(self, layer: Module) -> bool:
        methods, bindings = self
        if methods:
            cls, state = type(layer), layer.__dict__
            for name, method in methods:
                if getattr(cls, name) is not method or name in state:
                    return False
        return all_hold(bindings)


def all_hold(bindings: Sequence[Binding]) -> bool:
    for owner, name, value in bindings:  # noqa: SIM110 - a generator takes three times as long
        if getattr(owner, name, None) is not value:
            return False
    return True


def read_stock(cls: type[Module], *entries: str) -> Stock:
    """Those methods, the methods of the class that they name, and the functions that all name."""
    methods: dict[str, object] = {}
    bindings: list[Binding] = []
    pending = list(entries)
    while pending:
        name = pending.pop(0)
        method = getattr(cls, name)
        methods[name] = _unless_patched(method)
        if methods[name] is _PATCHED or method is getattr(Module, name, None):
            continue
        names, scope = method.__code__.co_names, sys.modules[method.__globals__["__name__"]]
        if scope.__name__.startswith("convolt."):
            continue
        owners = (scope, functional) if "F" in names else (scope,)
        for used in names:
            if callable(getattr(cls, used, None)):
                if not (hasattr(Module, used) or used in methods or used in pending):
                    pending.append(used)
            elif not used.startswith("_"):
                found = [(owner, getattr(owner, used, None)) for owner in owners]
                bindings += [(o, used, _unless_patched(f)) for o, f in found if callable(f)]
    return Stock(tuple(methods.items()), tuple(dict.fromkeys(bindings)))


def read_call(cls: type[Module], *others: str) -> Stock:
    """All that `layer(input)` runs, if the layer has no hooks."""
    return read_stock(cls, "__call__", "_call_impl", "forward", *others)


def read_names(owner: object, *names: str) -> tuple[Binding, ...]:
    return tuple((owner, name, _unless_patched(getattr(owner, name))) for name in names)


def is_stock(function: object) -> bool:
    """By where its code lives, which `functools.wraps` does not copy."""
    if type(function) is FunctionType:
        home = None if hasattr(function, "__wrapped__") else function.__globals__.get("__name__")
    elif type(function) is MethodDescriptorType:
        home = function.__objclass__.__module__
    else:
        home = function.__module__ if type(function) is BuiltinFunctionType else None
    return str(home).partition(".")[0] in _LIBRARIES


def _unless_patched(function: object) -> object:
    return function if is_stock(function) else _PATCHED
