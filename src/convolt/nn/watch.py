"""One quick look at all that a block's graph and its bound calls rest on, short of tensors' sizes.

Nothing announces a change to a module or to its code, so every call has to look. A watch lists each
name once, and reads them all without a loop in Python. It holds no module and no tensor.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from numbers import Number
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from convolt.compat import private
from convolt.core.warm import picking
from convolt.nn import tracing
from convolt.nn.bytecode import FOREIGN, plain_value, summarize
from convolt.nn.calls import CHANNELS_LAST, PRECISION
from convolt.nn.guards import Binding, distinct, unwrapped
from convolt.nn.memory import SETTINGS
from convolt.nn.readings import BENEATH, summary_of_norm
from convolt.nn.tracing import Path

_STORES = ("_parameters", "_buffers")
_CALLED, _OPTIONS = ("forward", "_compiled_call_impl"), (CHANNELS_LAST, PRECISION)
_ABSENT = object()
_NO_STATE: dict[str, Any] = {}  # of a child that is None


class Sight(NamedTuple):
    """What a watch has found unchanged."""

    modules: list[Any]
    stores: list[dict[str, Any]]  # each module's attributes, then its parameters, then its buffers


class Watch:
    def __init__(self, root: Module, holders: Sequence[Path]) -> None:
        """`holders` lead to the modules whose code a graph holds, the outer ones first."""
        self.places: dict[Path, int] = {(): 0}  # among a sight's modules
        self._opened: list[tuple[int, tuple[str, ...]]] = []
        modules: list[Any] = [root]
        for path in dict.fromkeys(holders):
            self._open(path, modules)
        held = {self.places[path] for path in holders}
        norms: set[int] = set()  # and their children, whose code a bound call skips too
        for path, place in [*self.places.items()]:
            if (module := modules[place]) is not None and summary_of_norm(module):
                norms |= {place, *(self._open(path, modules) if module._modules else ())}
        self._classes = [*map(type, modules)]
        self._sized = picking([i for i, cls in enumerate(self._classes) if _may_be_false(cls)])

        stores = _stores_of(modules)
        entries: dict[tuple[int, str], bool] = {}  # by store and name: whether the value counts
        bindings: list[Binding] = [*tracing.SKIPPED]
        for place, module in enumerate(modules):
            if module is not None:
                read = _read_in(module, is_held=place in held, is_norm=place in norms)
                entries |= {(place, name): False for name in _hiding_in(module)}
                for name in read:
                    entries |= {(store, name): True for store in _sources(name, place, stores)}
                bindings += _bindings_of(type_before_parametrizations(module), read)
        bindings = [*distinct(bindings)]
        self._stores_in, self._names = picking([s for s, _ in entries]), [n for _, n in entries]
        self._owners, self._bound_names = [b[0] for b in bindings], [b[1] for b in bindings]
        self._hooked = picking([place for place in range(len(modules)) for _ in private.HOOKS])
        self._hooks = private.HOOKS * len(modules)

        found = self._read(stores)
        counts = zip(found, chain(entries.values(), repeat(None)), strict=False)
        self._compared = picking([i for i, each in enumerate(counts) if _is_compared(*each)])
        self._types, self._values = [*map(type, found)], [*map(_frozen, self._compared(found))]
        self._truths = self._truths_of(modules, stores)

    def look(self, root: Module) -> Sight | None:
        """None if anything has changed."""
        modules = [root]
        try:
            for place, names in self._opened:
                children: Any = modules[place]._modules
                if tuple(children) != names:
                    return None
                modules += children.values()
            # By identity, since a class of ours may equal its original.
            if not all(map(is_, map(type, modules), self._classes)):
                return None
            found = self._read(stores := _stores_of(modules))
            if (
                [*map(type, found)] == self._types
                and [*self._compared(found)] == self._values
                and self._truths_of(modules, stores) == self._truths
            ):
                return Sight(modules, stores)
        except (
            AttributeError,
            ValueError,
            RuntimeError,
        ):  # a child is None, or has an array
            pass
        return None

    def tensors_at(self, place: int, sight: Sight) -> Iterator[tuple[int, str]]:
        """The store and the name of each parameter and buffer of a module."""
        for store in range(place + len(sight.modules), len(sight.stores), len(sight.modules)):
            yield from ((store, name) for name, t in sight.stores[store].items() if t is not None)

    def _open(self, path: Path, modules: list[Any]) -> range:
        """Add a module's children, and give their places."""
        place, start = self.places[path], len(modules)
        children = modules[place]._modules
        self._opened.append((place, tuple(children)))
        self.places |= {(*path, name): index for index, name in enumerate(children, start)}
        modules += children.values()
        return range(start, len(modules))

    def _read(self, stores: list[Any]) -> list[Any]:
        return [
            *map(dict.get, self._stores_in(stores), self._names, repeat(_ABSENT)),
            *map(getattr, self._owners, self._bound_names, repeat(None)),
        ]

    def _truths_of(self, modules: list[Any], stores: list[Any]) -> list[bool | None]:
        """Whether each module has hooks, and what an `if` makes of it."""
        hooks = map(dict.get, self._hooked(stores), self._hooks)
        return [*map(bool, hooks), *map(tracing.truth_of, self._sized(modules))]


def _stores_of(modules: list[Any]) -> list[Any]:
    states = [*map(getattr, modules, repeat("__dict__"), repeat(_NO_STATE))]
    return [
        *states,
        *map(dict.get, states, repeat(_STORES[0])),
        *map(dict.get, states, repeat(_STORES[1])),
    ]


def _may_be_false(cls: type) -> bool:
    return issubclass(cls, Module) and (hasattr(cls, "__len__") or hasattr(cls, "__bool__"))


def _hiding_in(module: Module) -> list[str]:
    """The attributes that would take the place of the module's code."""
    return [*_CALLED, *(name for name, _ in tracing.stock_of(type(module)).methods)]


def _read_in(module: Module, *, is_held: bool, is_norm: bool) -> list[str]:
    """The attributes that a graph or a bound call has taken for constant."""
    if isinstance(module, private.ConvNd):
        return [*SETTINGS, "weight", "bias", *_OPTIONS]
    if not (is_held or is_norm or tracing.is_stock_layer(module)):
        return []
    attributes = summarize(unwrapped(type_before_parametrizations(module))).attributes
    return [*attributes, "training", CHANNELS_LAST] if is_norm else attributes


def _sources(name: str, place: int, stores: list[Any]) -> Iterable[int]:
    """The stores in which a module's name is looked up. An attribute would hide the others'."""
    own = range(place, len(stores), len(stores) // 3)
    if name in stores[place]["_modules"] or name in _OPTIONS:
        return own[:1]
    holding = [store for store in own if name in stores[store]]
    return {place, *holding} if holding else own


def _bindings_of(cls: type[Module], read: list[str]) -> list[Binding]:
    """Those of a child that is only called count too, since it may be a norm that is patched."""
    stock, own = tracing.stock_of(cls), summarize(unwrapped(cls)).bindings
    names = [*(name for name, _ in stock.methods), *(n for n in read if hasattr(cls, n))]
    names += ["forward"] * (unwrapped(cls) is not cls)
    beneath = (each for *_, value in own if callable(value) for each in BENEATH.get(value, ()))
    looked_up = [(cls, name, None) for name in names]
    return [*looked_up, *stock.bindings, *own, *beneath]


def _is_compared(value: object, is_read: bool | None) -> bool:
    """Of the others, only the type counts. `is_read` is None for a name in a class or library."""
    if is_read is None:
        return not isinstance(value, Tensor)
    if isinstance(value, (tuple, list)):
        return is_read and all(_is_compared(each, True) for each in value)
    return is_read and (isinstance(value, Number) or plain_value(value) not in (FOREIGN, Tensor))


def _frozen(value: object) -> object:
    """Safe from a later change in place."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_frozen, value))
    return copy.copy(value) if isinstance(value, list) else value
