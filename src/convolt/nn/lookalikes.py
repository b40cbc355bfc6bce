"""Subclasses that pass for their original in all but `is`, since tools pick layers by class."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

_ORIGINAL = "_convolt_original"  # a lookalike's attribute


def lookalike(
    original: type[Module],
    bases: tuple[type[Module], ...],
    namespace: dict[str, Any],
    new: Callable[[type[Module]], Module],
) -> type[Module]:
    """When a pickle is opened, `new(original)` makes an empty module of this class."""

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find the class by name.
        return new, (original,), self.__getstate__()

    # Sharding policies go by its name. By its module `torch.fx` tells a leaf, and a pipeline the
    # library with which to load it.
    own = {"__module__": original.__module__, "__reduce_ex__": __reduce_ex__, _ORIGINAL: original}
    metaclass: Any = type(original)
    derived: type[Module] = _equalling(metaclass)(original.__name__, bases, namespace | own)
    return derived


def original_class(cls: type[Module]) -> type[Module]:
    """The class itself, unless it is a lookalike."""
    original: type[Module] = vars(cls).get(_ORIGINAL, cls)
    return original


def extends_lookalike(cls: type[Module]) -> bool:
    """Or is one. `issubclass` would not do: an abstract class caches its answers by equality."""
    return hasattr(cls, _ORIGINAL)


class _Lineage(tuple[type, ...]):
    """Dynamo resolves `super()` by `__mro__.index`, and must not stop at a class that is equal."""

    def index(self, cls: Any, *bounds: Any) -> int:
        return [*map(id, self)].index(id(cls), *bounds)


@functools.cache
def _equalling(metaclass: type) -> Any:
    """Programs pick layers to initialise, freeze or decay by `type(m) == nn.Conv2d`."""

    def __eq__(cls: Any, other: object) -> bool:
        return isinstance(other, type) and original_class(cls) is original_class(other)

    methods = {
        "__eq__": __eq__,
        "__hash__": lambda cls: type.__hash__(original_class(cls)),
        "__mro__": property(lambda cls: _Lineage(vars(type)["__mro__"].__get__(cls))),
    }
    return type(metaclass.__name__, (metaclass,), methods)
