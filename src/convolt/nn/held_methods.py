"""Finds a module's own methods within what has been set in their place.

Offloading hooks keep the bound `forward` that a module had, and set one that calls it. A new class
does not reach that one, so it is replaced wherever it is kept.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

_NAMES = ("forward", "_conv_forward")
_DEPTH = 16  # a hook takes about three steps, and its state may lead on to those of all others

_Place = tuple[Any, Callable[[Any], None]]  # a value, and a way to put another there


def rebind(module: Module, old: type[Module], new: type[Module]) -> None:
    for name in _NAMES:
        before, after = getattr(old, name, None), getattr(new, name, None)
        if name in vars(module) and before is not after and after is not None:
            for put in list(_holders(module, before)):
                put(MethodType(after, module))


def is_hidden(module: Module) -> bool:
    """Whether an attribute takes a method's place, and does not seem to call it."""
    names = [name for name in _NAMES if name in vars(module)]
    return not all(any(_holders(module, getattr(type(module), name, None))) for name in names)


def _holders(module: Module, function: object) -> Iterator[Callable[[Any], None]]:
    places, seen = _attributes(module), set[int]()
    for _ in range(_DEPTH):
        inner: list[_Place] = []
        for value, put in places:
            is_own = isinstance(value, MethodType) and value.__self__ is module
            if is_own and value.__func__ is function:
                yield put
            elif id(value) not in seen:
                seen.add(id(value))
                inner += _places_in(value)
        places = inner


def _places_in(value: Any) -> list[_Place]:
    if isinstance(value, (Module, Tensor, ModuleType, type)):
        return []
    if type(value) is MethodType:
        return _places_in(value.__func__) + _places_in(value.__self__)
    places = _attributes(value)
    if type(value) is FunctionType:
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                places.append(
                    (cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
                )
    elif type(value) is functools.partial:
        places.append((value.func, functools.partial(_set_function, value)))
    return places


def _attributes(value: object) -> list[_Place]:
    state = getattr(value, "__dict__", None)
    if type(state) is not dict:
        return []
    return [(each, functools.partial(state.__setitem__, name)) for name, each in state.items()]


def _set_function(partial: Any, function: Any) -> None:
    partial.__setstate__((function, partial.args, partial.keywords, vars(partial)))
