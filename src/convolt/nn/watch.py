"""One quick look at all that a block's graph and its bound calls rest on, short of tensors' sizes.

Nothing announces a change to a module or to its code, so every call has to look. A watch lists each
name once, and reads them all without a loop in Python. A module whose dicts nobody has written to
since the last look is not read again. Nothing here keeps a module or a weight alive.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from numbers import Number
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from convolt.compat import private
from convolt.core.warm import picking
from convolt.nn import tracing
from convolt.nn.bytecode import FOREIGN, Summary, plain_value, summarize
from convolt.nn.calls import CHANNELS_LAST, PRECISION
from convolt.nn.conv import is_plain_convolution
from convolt.nn.guards import Binding, distinct, unwrapped
from convolt.nn.memory import SETTINGS
from convolt.nn.proxies import Path, truth_of
from convolt.nn.readings import beneath, summary_of_norm

_CALLED, _OPTIONS = ("forward", "_compiled_call_impl"), (CHANNELS_LAST, PRECISION)
_MOST_DESCENDANTS = 8  # of a child that is only called; more would cost as much as a second look
_ABSENT = object()
_NO_STATE: dict[str, Any] = {}  # of a child that is None


class Sight(NamedTuple):
    """What a watch has found unchanged."""

    modules: list[Any]
    stores: list[dict[str, Any]]  # each module's attributes, then its parameters, then its buffers

    def tensors_at(self, place: int) -> Iterator[tuple[int, str]]:
        """The store and the name of each parameter and buffer of a module."""
        for store in _own_stores(place, self.stores)[1:]:
            yield from ((store, name) for name, t in self.stores[store].items() if t is not None)


class Memo:
    """Of one block: what a watch saw when it last read the attributes."""

    __slots__ = ("last",)

    def __init__(self) -> None:
        # The dicts' versions, and the lists among the values, which can change without them.
        self.last: tuple[list[object], Sequence[Any]] = [], ()


class _Expected:
    """The types of some values, and the values themselves where they are read and plain."""

    def __init__(self, found: list[Any], are_read: Iterable[bool]) -> None:
        places = [i for i, is_read in enumerate(are_read) if is_read and _is_data(found[i])]
        self._types, self._compared = [*map(type, found)], picking(places)
        self._values = [*map(_frozen, self._compared(found))]
        self.lists_in = picking([place for place in places if _holds_list(found[place])])
        self.lists = type(lists := self.lists_in(found))(map(_frozen, lists))

    def fits(self, found: list[Any]) -> bool:
        return [*map(type, found)] == self._types and [*self._compared(found)] == self._values


class Watch:
    def __init__(self, root: Module, holders: Sequence[Path]) -> None:
        """`holders` lead to the modules whose code a graph holds, the outer ones first."""
        self.places: dict[Path, int] = {(): 0}  # among a sight's modules
        self._opened: list[tuple[int, tuple[str, ...]]] = []
        modules: list[Any] = [root]
        for path in dict.fromkeys(holders):
            self._open(path, modules)
            for name in tracing.lists_in(modules[self.places[path]]):
                self._open((*path, name), modules)
        skipped = {place for place, _ in self._opened}  # whose code does not run
        # Whether a call of the block runs no code that could change what is watched.
        self.is_calm = True
        for path, place in [*self.places.items()]:
            if (child := modules[place]) is not None and place not in skipped:
                is_norm, start = summary_of_norm(child), len(modules)
                is_small = len([*child.modules()]) <= _MOST_DESCENDANTS
                if is_norm or is_small:
                    self._open_all(path, modules)
                if is_norm or tracing.is_stock_layer(child) or isinstance(child, private.ConvNd):
                    skipped |= {place, *(range(start, len(modules)) if is_norm else ())}
                self.is_calm &= is_small
        self.is_calm &= all(_is_inert(each) for each in modules[1:] if each is not None)

        # By id: a class of ours may equal its original, and a parametrized one holds its module.
        self._classes = [*map(id, map(type, modules))]
        self._sized = picking([i for i, each in enumerate(modules) if _may_be_false(type(each))])
        self._hooked = picking([place for place in range(len(modules)) for _ in private.HOOKS])
        self._hooks = private.HOOKS * len(modules)
        self._truths = self._truths_of(modules, stores := _stores_of(modules))
        self._note_attributes(modules, stores, skipped)
        self._note_code(modules, skipped)

    def look(self, root: Module, memo: Memo) -> Sight | None:
        """None if anything has changed."""
        modules = [root]
        for place, names in self._opened:
            children: Any = getattr(modules[place], "_modules", _NO_STATE)
            if tuple(children.keys()) != names:
                return None
            modules += children.values()
        if [*map(id, map(type, modules))] != self._classes:
            return None
        stores, (known, lists) = _stores_of(modules), memo.last
        written = self._written(stores)
        versions = [*map(private.dict_version, written), *map(len, written)]
        code = map(getattr, self._owners, self._bound_names, repeat(None))
        try:
            if versions != known:
                if not self._attributes.fits(found := self._attributes_in(stores)):
                    return None
                memo.last = versions, (lists := self._attributes.lists_in(found))
            if (
                lists == self._attributes.lists
                and all(map(is_, code, self._bound_values))
                and self._inherited.fits(self._inherited_in(modules))
                and self._truths_of(modules, stores) == self._truths
            ):
                return Sight(modules, stores)
        except (ValueError, RuntimeError):  # a list now holds an array
            pass
        return None

    def _open(self, path: Path, modules: list[Any]) -> None:
        place = self.places[path]
        children = modules[place]._modules
        self._opened.append((place, tuple(children.keys())))
        self.places |= {(*path, n): index for index, n in enumerate(children.keys(), len(modules))}
        modules += children.values()

    def _open_all(self, path: Path, modules: list[Any]) -> None:
        module = modules[self.places[path]]
        if module is not None and isinstance(module._modules, dict) and module._modules:
            self._open(path, modules)
            for name in module._modules:
                self._open_all((*path, name), modules)

    def _note_attributes(self, modules: list[Any], stores: list[Any], skipped: set[int]) -> None:
        entries: dict[tuple[int, str], bool] = {}  # by store and name: whether the value is read
        inherited = []
        for place, module in enumerate(modules):
            if module is not None:
                methods = (name for name, _ in tracing.stock_of(type(module)).methods)
                entries |= {(place, name): False for name in (*_CALLED, *methods)}
                for name in _read_in(module) if place in skipped else ():
                    entries |= {(store, name): True for store in _sources(name, place, stores)}
                    inherited += [(place, name)] * hasattr(_class_of(module), name)
        self._stores_in, self._names = picking([s for s, _ in entries]), [n for _, n in entries]
        self._written = picking([*dict.fromkeys(store for store, _ in entries)])
        self._heirs = picking([place for place, _ in inherited])
        self._inherited_names = [name for _, name in inherited]
        self._attributes = _Expected(self._attributes_in(stores), entries.values())
        self._inherited = _Expected(self._inherited_in(modules), [True] * len(inherited))

    def _attributes_in(self, stores: list[Any]) -> list[Any]:
        return [*map(dict.get, self._stores_in(stores), self._names, repeat(_ABSENT))]

    def _inherited_in(self, modules: list[Any]) -> list[Any]:
        classes = map(type, self._heirs(modules))
        return [*map(getattr, classes, self._inherited_names, repeat(_ABSENT))]

    def _note_code(self, modules: list[Any], skipped: set[int]) -> None:
        bindings: list[Binding] = [*tracing.SKIPPED]
        for place, module in enumerate(modules):
            if module is not None:
                bindings += _bindings_of(module, is_skipped=place in skipped)
        self._owners, self._bound_names, _ = zip(*distinct(bindings), strict=True)
        self._bound_values = [*map(getattr, self._owners, self._bound_names, repeat(None))]

    def _truths_of(self, modules: list[Any], stores: list[Any]) -> list[bool | None]:
        """Whether each module has hooks, and what an `if` makes of it."""
        hooks = map(dict.get, self._hooked(stores), self._hooks)
        return [*map(bool, hooks), *map(truth_of, self._sized(modules))]


_WATCHES: dict[object, Watch] = {}


def watch_over(root: Module, holders: Sequence[Path], kind: object) -> Watch:
    """Blocks of one `kind` share a watch if it suits them, which keeps it in the CPU's caches."""
    watch = _WATCHES.get(kind)
    if watch is None or not watch.look(root, Memo()):
        if len(_WATCHES) >= tracing.CAPACITY:
            _WATCHES.clear()
        watch = _WATCHES[kind] = Watch(root, holders)
    return watch


def _stores_of(modules: list[Any]) -> list[Any]:
    states = [*map(getattr, modules, repeat("__dict__"), repeat(_NO_STATE))]
    return [
        *states,
        *map(dict.get, states, repeat("_parameters")),
        *map(dict.get, states, repeat("_buffers")),
    ]


def _own_stores(place: int, stores: list[Any]) -> range:
    return range(place, len(stores), len(stores) // 3)


def _class_of(module: Module) -> type[Module]:
    cls: type[Module] = type_before_parametrizations(module)
    return cls


def _summary_of(module: Module) -> Summary:
    return summarize(unwrapped(_class_of(module)))


def _may_be_false(cls: type) -> bool:
    return issubclass(cls, Module) and (hasattr(cls, "__len__") or hasattr(cls, "__bool__"))


def _is_inert(module: Module) -> bool:
    """Whether a call of the module can change no attribute."""
    summary = _summary_of(module)
    is_layer = is_plain_convolution(module) or bool(summary_of_norm(module))
    is_layer |= tracing.is_stock_layer(module)
    is_plain = is_layer or (summary.is_plain and not summary.leaks)
    is_computed = _class_of(module) is not type(module)
    return is_plain and not (summary.writes or is_computed) and tracing.is_as_shipped(module)


def _read_in(module: Module) -> list[str]:
    """The attributes that a graph or a bound call has taken for constant."""
    if isinstance(module, private.ConvNd):
        return [*SETTINGS, "weight", "bias", *_OPTIONS]
    attributes = _summary_of(module).attributes
    return (
        attributes if tracing.is_stock_layer(module) else [*attributes, "training", CHANNELS_LAST]
    )


def _sources(name: str, place: int, stores: list[Any]) -> Iterable[int]:
    """The stores in which a module's name is looked up. An attribute would hide the others'."""
    own = _own_stores(place, stores)
    if name in stores[place]["_modules"] or name in _OPTIONS:
        return own[:1]
    holding = [store for store in own if name in stores[store]]
    return {place, *holding} if holding else own


def _bindings_of(module: Module, *, is_skipped: bool) -> list[Binding]:
    """The functions of a child that is only called count too: it may be a norm that is patched."""
    cls, own = _class_of(module), _summary_of(module).bindings
    stock = tracing.stock_of(cls)
    names = [name for name, _ in stock.methods] + ["forward"] * (unwrapped(cls) is not cls)
    if not is_skipped or isinstance(module, private.ConvNd):
        own = [binding for binding in own if type(binding[2]) is FunctionType]
    return [*((cls, name, None) for name in names), *stock.bindings, *own, *beneath(own)]


def _is_data(value: object) -> bool:
    """Of anything else, only the type counts."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_data, value))
    return isinstance(value, Number) or plain_value(value) not in (FOREIGN, Tensor)


def _holds_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(map(_holds_list, value)))


def _frozen(value: Any) -> Any:
    """Safe from a later change in place."""
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_frozen, value))
    return value
