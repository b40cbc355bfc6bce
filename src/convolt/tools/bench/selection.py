"""Choosing among layers, or among their results."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar


class _Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def family(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def select(
    layers: Sequence[Named],
    families: Sequence[str] = (),
    names: Sequence[str] = (),
    excluded: Sequence[str] = (),
) -> list[Named]:
    """The layers that pass every filter. Each filter lists names or shell-style patterns."""
    all_names = [layer.name for layer in layers]
    all_families = list(dict.fromkeys(layer.family for layer in layers))
    kept_families = _matches("family", all_families, families) or all_families
    kept_names = _matches("layer", all_names, names) or set(all_names)
    kept_names -= _matches("layer", all_names, excluded)
    chosen = [each for each in layers if each.family in kept_families and each.name in kept_names]
    if not chosen:
        raise ValueError("No layer passes all the filters together.")
    return chosen


def first_of_each_family(layers: Sequence[Named]) -> list[Named]:
    firsts: dict[str, Named] = {}
    for layer in layers:
        firsts.setdefault(layer.family, layer)
    return list(firsts.values())


def _matches(kind: str, known: list[str], patterns: Sequence[str]) -> set[str]:
    """A pattern that matches nothing is an error: a typo would quietly change the means."""
    found = set()
    for pattern in patterns:
        hits = [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]
        if not hits:
            raise ValueError(f"No {kind} matches {pattern!r}. Choose from: {', '.join(known)}.")
        found.update(hits)
    return found
