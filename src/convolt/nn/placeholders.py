"""Tensors whose computation is put off, so that the call which reads one can take it in.

A placeholder has the shape and dtype of the tensor that it stands for, and no memory. It is filled
before anything else can read it, or write to what it is made from.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.devices import describe
from convolt.core.dispatch import PLAIN_TYPES, records_derivatives, runs_directly
from convolt.core.views import lies_last
from convolt.norm.problem import Output


@dataclass(frozen=True)
class Deferred:
    """What a placeholder stands for."""

    channels_last: bool  # the order that torch would have given it

    @property
    def sources(self) -> Iterable[Tensor | None]:
        """All that `compute` reads."""
        raise NotImplementedError

    def compute(self) -> Tensor:
        raise NotImplementedError

    def compute_as(self, output: Output) -> Tensor | None:
        """In another dtype or order, for one reader, if that costs no more."""
        return None

    def after(self, computed: Tensor) -> "Deferred":
        """What stands for the same once `compute_as` has given this."""
        return self

    def activated(self, activation: str) -> "Deferred | None":
        return None


@dataclass(frozen=True)
class ByTorch(Deferred):
    """One tensor in another form, which torch's own calls make if it is needed after all."""

    source: Tensor
    repeat: Callable[[], Tensor]

    @property
    def sources(self) -> Iterable[Tensor | None]:
        return (self.source,)

    def compute(self) -> Tensor:
        return self.repeat()


class Placeholders:
    """Those of one `forward`."""

    def __init__(self, trains: bool) -> None:
        self.trains = trains  # whether their sources may record gradients
        self._deferred: dict[int, tuple[weakref.ref[Tensor], Deferred]] = {}

    def new(self, deferred: Deferred, like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
        # With strides of zero it takes no memory until it is filled.
        placeholder = like.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)
        return self.redefine(placeholder, deferred)

    def redefine(self, placeholder: Tensor, deferred: Deferred) -> Tensor:
        key, entries = id(placeholder), self._deferred
        # The sources are freed with the placeholder, as they would have been by then.
        entries[key] = weakref.ref(placeholder, lambda _: entries.pop(key, None)), deferred
        return placeholder

    def look_up(self, tensor: object) -> Deferred | None:
        entry = self._deferred.get(id(tensor))
        return entry and entry[1]

    def can_defer(self, tensor: Any) -> bool:
        """Whether a call on it may be put off."""
        return id(tensor) in self._deferred or (
            isinstance(tensor, Tensor)
            and runs_directly(tensor)
            and (self.trains or not records_derivatives(tensor))
            and 3 <= tensor.dim() <= 5
            and tensor.is_floating_point()
            and tensor.numel() > 0
            and bool(describe(tensor.device).capability)  # elsewhere our kernels do not run
        )

    def is_last(self, tensor: Tensor) -> bool:
        deferred = self.look_up(tensor)
        return lies_last(tensor) if deferred is None else deferred.channels_last

    def filled(self, tensor: Any) -> Any:
        if (entry := self._deferred.pop(id(tensor), None)) is not None:
            values = entry[1].compute()
            values = values if values.dtype is tensor.dtype else values.to(tensor.dtype)
            if records_derivatives(values):
                _Filling.apply(tensor, values)
            else:
                tensor.set_(values)
        return tensor

    def read_as(self, tensor: Tensor, output: Output) -> Tensor:
        """Its values for one reader, which takes any dtype and order but likes these best."""
        deferred = self.look_up(tensor)
        if deferred is None or output == (tensor.dtype, deferred.channels_last):
            return self.filled(tensor)  # type: ignore[no-any-return]
        computed = deferred.compute_as(output)
        if computed is None:
            return self.filled(tensor)  # type: ignore[no-any-return]
        self.redefine(tensor, deferred.after(computed))
        return computed

    def fill_for(self, arguments: Iterable[Any]) -> None:
        """Before an unknown call, which may read or write any of these."""
        if not self._deferred:
            return
        if self.trains:  # it may also change what autograd records
            return self.fill()
        spans = [_span(self.filled(tensor)) for tensor in _tensors_in(arguments)]
        for reference, deferred in [*self._deferred.values()]:
            theirs = [_span(each) for each in deferred.sources if each is not None]
            if any(a < d and c < b for a, b in spans for c, d in theirs):
                self.filled(reference())

    def fill(self) -> None:
        """All that are still in use."""
        for reference, _ in [*self._deferred.values()]:
            self.filled(reference())


class _Filling(library.Derivatives):
    """`set_`, with a gradient. No node has saved the values, so they may be overwritten unseen."""

    @staticmethod
    def forward(ctx: Any, placeholder: Any, values: Tensor) -> Any:
        ctx.mark_dirty(placeholder.set_(values))
        return placeholder

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors_in(value)


def _span(tensor: Tensor) -> tuple[float, float]:
    """The addresses of its storage; all of them, if it does not show any."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
        return 0, torch.inf
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
