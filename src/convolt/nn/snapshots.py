"""Keeps tensors that are derived from a layer's weights, and notices when they are out of date.

They are non-persistent buffers, so they stay out of the layer's `state_dict`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from convolt.nn.eager import is_eager, is_plain_tensor

Tensors = Sequence[Tensor | None]

_PREFIX = "_convolt_snapshot"  # of the buffers and their records. Pickles hold this name.


class _Record:
    """What a snapshot was derived from."""

    def __init__(self, names: list[str], stamp: list[Any], sources: Tensors) -> None:
        self.names = names
        self.stamp = stamp
        self.sources = sources  # held so that no other tensor takes an id in the stamp

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the stamp says nothing about a copy of the layer


def snapshot(
    layer: Module, label: str, sources: Tensors, setting: object, derive: Callable[[], Tensors]
) -> Tensors:
    """What `derive` returns, computed again only once `sources` or `setting` have changed."""
    if not (is_eager() and all(s is None or is_plain_tensor(s) for s in sources)):
        return derive()
    key = f"{_PREFIX}_{label}"
    record = layer.__dict__.get(key)
    if record:
        kept = list(map(layer._buffers.get, record.names))
        if record.stamp == _stamp(sources, setting, kept):
            return kept

    # An inference tensor could not be saved for a later call's backward pass.
    with torch.inference_mode(False), torch.no_grad():
        derived = derive()
    names = [f"{key}_{index}" for index in range(len(derived))]
    layer._non_persistent_buffers_set.update(names)
    layer._buffers.update(zip(names, derived, strict=True))
    layer.__dict__[key] = _Record(names, _stamp(sources, setting, derived), sources)
    return derived


def forget_snapshots(layer: Module) -> None:
    for table in (layer.__dict__, layer._buffers):
        for name in [name for name in table if name.startswith(_PREFIX)]:
            del table[name]
            layer._non_persistent_buffers_set.discard(name)


def _stamp(sources: Tensors, setting: object, buffers: Tensors) -> list[Any]:
    stamp = [setting, *map(id, buffers)]
    for source in sources:
        if source is not None:
            stamp += id(source), source.data_ptr(), source.is_inference() or source._version
    return stamp


class KeepsSnapshots(Module):
    """Drops a layer's snapshots before the writes that a tensor's version may not show."""

    def train(self, mode: bool = True) -> Self:
        if mode:  # some optimisers write through `.data`
            forget_snapshots(self)
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        forget_snapshots(self)  # there and back, `to` may give a parameter its old address
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        forget_snapshots(self)  # inference tensors have no version
        super()._load_from_state_dict(*args, **kwargs)
