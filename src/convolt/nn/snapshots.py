"""Keeps tensors that are derived from a layer's weights, and notices when they are out of date.

They are no buffers, since tools such as weight averaging pair those between copies of a model.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from convolt.nn.eager import is_eager, is_plain_tensor

Tensors = Sequence[Tensor | None]

_PREFIX = "_convolt_snapshot"  # of a layer's attributes. Pickles hold this name.


class _Snapshot:
    def __init__(self, tensors: Tensors, sources: Tensors, stamp: list[Any]) -> None:
        self.tensors = tensors
        self.sources = sources  # held so that no other tensor takes an id in the stamp
        self.stamp = stamp

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the stamp says nothing about a copy of the layer


_ALIVE: weakref.WeakValueDictionary[int, _Snapshot] = weakref.WeakValueDictionary()


def snapshot(
    layer: Module, label: str, sources: Tensors, setting: object, derive: Callable[[], Tensors]
) -> Tensors:
    """What `derive` returns, computed again only once `sources` or `setting` have changed."""
    if not (is_eager() and all(s is None or is_plain_tensor(s) for s in sources)):
        return derive()
    key, stamp = f"{_PREFIX}_{label}", _stamp(sources, setting)
    kept: _Snapshot | None = layer.__dict__.get(key)
    if not kept or kept.stamp != stamp:
        # FSDP refills a gathered weight without a trace, and a whole copy would undo its saving.
        if layer.__dict__.get("_is_fsdp_managed_module"):
            return derive()
        # An inference tensor could not be saved for a later call's backward pass.
        with torch.inference_mode(False), torch.no_grad():
            kept = _Snapshot(derive(), sources, stamp)
        layer.__dict__[key] = _ALIVE[id(kept)] = kept
        _watch_optimizers()
    return kept.tensors


def forget_snapshots(layer: Module) -> None:
    for name in [name for name in vars(layer) if name.startswith(_PREFIX)]:
        del vars(layer)[name]


def _stamp(sources: Tensors, setting: object) -> list[Any]:
    stamp = [setting]
    for source in sources:
        if source is not None:
            stamp += id(source), source.data_ptr(), source.is_inference() or source._version
    return stamp


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimisers, and those that write through `.data`, change no tensor's version."""

    def expire(optimizer: Optimizer, *_: Any) -> None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for reference in _ALIVE.valuerefs():
            if (kept := reference()) and not stepped.isdisjoint(map(id, kept.sources)):
                kept.stamp.clear()

    register_optimizer_step_post_hook(expire)


class KeepsSnapshots(Module):
    """Drops a layer's snapshots before the writes that a tensor's version may not show."""

    def train(self, mode: bool = True) -> Self:
        if mode:  # hand-written training loops write through `.data`
            forget_snapshots(self)
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        forget_snapshots(self)  # there and back, `to` may give a parameter its old address
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        forget_snapshots(self)  # inference tensors have no version
        super()._load_from_state_dict(*args, **kwargs)
