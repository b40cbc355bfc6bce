"""The checks, made at each call, that a module may be computed in another way than as written.

We can stand in only for the stock code that a library ships. Models patch methods on a class or an
instance, profilers patch `torch.nn.functional`, and nothing announces either.
"""

import sys
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.core.dispatch import in_foreign_mode

Binding = tuple[object, str, object]  # an owner, a name, and what that name stood for

# Each `forward` of ours that runs the one of a model's own class in its own way, with that class.
WRAPPED: dict[object, type[Module]] = {}

_LIBRARIES = ("torch", "torchvision", "convolt")
_PATCHED = object()  # equals nothing: the code had been patched before it was read


def is_eager() -> bool:
    """Whether nothing traces or transforms calls. A mode such as a default device does neither."""
    return not (
        torch.compiler.is_compiling()
        or private.dispatch_modes()
        or private.in_transform()
        or private.in_jit_trace()
        or in_foreign_mode()
    )


def is_checkpointed() -> bool:
    """Whether the call may be repeated in backward, and has to save the same tensors then.

    By then a hook, a mode or an option may have come or gone, so norms and blocks run as written.
    """
    return private.may_recompute() and torch.is_grad_enabled()


def unwrapped(cls: type[Module]) -> type[Module]:
    """The class whose `forward` a call runs, in our way or its own."""
    return WRAPPED.get(vars(cls).get("forward"), cls)


def is_inference(module: Module, arguments: Iterable[Any]) -> bool:
    """Whether the module is called eagerly, with no derivative to record."""
    return is_eager() and not in_forward_mode() and needs_no_gradient(module, arguments)


def needs_no_gradient(module: Module, arguments: Iterable[Any]) -> bool:
    return not torch.is_grad_enabled() or not (
        any(isinstance(value, Tensor) and value.requires_grad for value in arguments)
        or any(parameter.requires_grad for parameter in module.parameters())
    )


class Stock(NamedTuple):
    """The unpatched code that a call runs."""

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


def distinct(bindings: Iterable[Binding]) -> tuple[Binding, ...]:
    """By identity, since a class of ours may equal its original, and a value may have no hash."""
    return tuple({(id(each[0]), each[1]): each for each in bindings}.values())


def read_stock(cls: type[Module], *entries: str) -> Stock:
    """The `entries`, the class's other methods that they use, and the functions that all use."""
    methods: dict[str, object] = {}
    bindings: list[Binding] = []
    pending = list(entries)
    while pending:
        name = pending.pop(0)
        method: Any = getattr(cls, name, None)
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
    return read_stock(cls, *private.CALL_METHODS, "forward", *others)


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


MODULE_CALL = read_stock(Module, *private.CALL_METHODS)  # all that runs before a `forward`
