"""What norm modules have been found to compute, and the checks that this still holds.

Nothing announces a change to a module, so each call looks at all that its code reads. Modules in
the same state share one reading, which keeps those checks in the CPU's caches.
"""

import copy
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from convolt.compat import private
from convolt.nn.bytecode import Summary, attribute_values, read_forward
from convolt.nn.guards import (
    MODULE_CALL,
    Binding,
    all_hold,
    distinct,
    read_names,
    unwrapped,
)
from convolt.nn.probing import Form, Kind, read_form

_MOST_KEYS, _MOST_STATES = 1024, 16

# By the id of each of torch's functions: what it runs, which no `forward` names.
_BENEATH = {
    id(getattr(functional, name)): read_names(torch, name, *others)
    for name, *others in (
        ["batch_norm"],
        ["group_norm"],
        ["instance_norm"],
        ["layer_norm"],
        ["relu", "relu_"],
    )
}
_hooks_in = itemgetter(*private.HOOKS)


class _Watch(NamedTuple):
    """All in a module, apart from its tensors, that a reading rests on."""

    cls: type[Module]
    read: Callable[[dict[str, Any]], object]  # from the module's attributes
    values: object
    absent: frozenset[str]  # attributes that would hide a method, a child or a tensor
    children: tuple[tuple[str, "_Watch"], ...]


class Reading:
    """What a module computes from one kind of input. Without a form, that is no norm of ours."""

    __slots__ = (
        "_bindings",
        "_buffers",
        "_kinds",
        "_order",
        "_parameters",
        "_types",
        "_watch",
        "form",
    )

    def __init__(
        self, module: Module, summary: Summary, watch: _Watch, bindings: list[Binding], kind: Kind
    ) -> None:
        self._watch = watch
        self._bindings = distinct(bindings)
        self._parameters = [name for name in summary.attributes if name in module._parameters]
        self._buffers = [name for name in summary.attributes if name in module._buffers]
        names, tensors = self._parameters + self._buffers, self._tensors(module) or []
        self._types, self._kinds = [*map(type, tensors)], [*map(_kind_of, tensors)]
        present = {n: each for n, each in zip(names, tensors, strict=False) if each is not None}
        self.form = read_form(module, unwrapped(type(module)), summary, present, kind)
        used = (*self.form.names[1:3], *self.form.names[4:]) if self.form else (None, None)
        self._order = itemgetter(*(-1 if name is None else names.index(name) for name in used))

    def serves(self, module: Module) -> bool:
        tensors = self._tensors(module)
        return tensors is not None and [*map(_kind_of, tensors)] == self._kinds

    def tensors_of(self, module: Module) -> tuple[Any, ...] | None:
        """Weight, bias, running mean and variance, and count of batches; None if it has changed.

        A guard of the caller's has to check the tensors' shapes and dtypes.
        """
        tensors, form = self._tensors(module), self.form
        if tensors is None or form is None or [*map(type, tensors)] != self._types:
            return None
        for function, answer in form.questions:
            if function() is not answer:
                return None
        return self._order(tensors)  # type: ignore[no-any-return]

    def _tensors(self, module: Module) -> list[Any] | None:
        """Those that the code names, and then a None."""
        cls, read, values, absent, children = self._watch
        state = module.__dict__
        try:
            if type(module) is not cls or read(state) != values:
                return None
            if not (state.keys().isdisjoint(absent) and all_hold(self._bindings)):
                return None
            for name, (cls, read, values, absent, _) in children:
                inner = (child := state["_modules"][name]).__dict__
                if type(child) is not cls or read(inner) != values or any(_hooks_in(inner)):
                    return None
                if not inner.keys().isdisjoint(absent) or private.has_global_hooks():
                    return None
            return [
                *map(state["_parameters"].__getitem__, self._parameters),
                *map(state["_buffers"].__getitem__, self._buffers),
                None,
            ]
        except (KeyError, AttributeError, ValueError, RuntimeError):  # gone, or now an array
            return None


_READINGS: dict[tuple[Any, ...], tuple[Reading, ...]] = {}


def summary_of_norm(module: Module) -> Summary | None:
    """If the module's code may be a norm's. Only a call can tell."""
    if any(
        child is None or child._modules or child._parameters for child in module._modules.values()
    ):
        return None  # so for a parametrization, whose class would keep its weights alive here
    summary = read_forward(unwrapped(type(module)))
    is_possible = summary and summary.normalizes and not (summary.writes or summary.reads_layers)
    return summary if is_possible else None


def reading_of(module: Module, kind: Kind) -> tuple[Reading, Form] | None:
    """If the module computes one of our norms from such an input."""
    device = kind.device.type
    autocast = (
        device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    )
    key = type(module), kind, autocast
    # The axis may well be a sequence's length, so a module that has been refused with some number
    # of channels is not read again with others, unless its own tensors have that many.
    is_suited = any(kind.channels == each.numel() for each in module.parameters(recurse=False))
    refusals = key if is_suited else (key[0], kind._replace(channels=0), autocast)
    known = (*_READINGS.get(key, ()), *_READINGS.get(refusals, ()))
    reading = next((each for each in known if each.serves(module)), None)
    if reading is None and (reading := _read(module, kind)):
        if len(_READINGS) >= _MOST_KEYS:
            _READINGS.clear()
        key = key if reading.form else refusals
        _READINGS[key] = reading, *_READINGS.get(key, ())[: _MOST_STATES - 1]
    return (reading, reading.form) if reading and reading.form else None


def beneath(bindings: list[Binding]) -> list[Binding]:
    """What the functions among them run."""
    return [each for _, _, value in bindings for each in _BENEATH.get(id(value), ())]


def _kind_of(tensor: Any) -> object:
    return None if tensor is None else (type(tensor), tensor.shape, tensor.dtype, tensor.device)


def _read(module: Module, kind: Kind) -> Reading | None:
    cls, summary = type(module), summary_of_norm(module)
    bindings: list[Binding] = [(cls, "forward", cls.forward)] if summary else []
    watch = None if summary is None else _watch(module, summary, bindings, is_child=False)
    bindings += beneath(bindings)
    if summary is None or watch is None or not all_hold(bindings):
        return None
    return Reading(module, summary, watch, bindings, kind)


def _watch(
    module: Module, summary: Summary, bindings: list[Binding], *, is_child: bool
) -> _Watch | None:
    """None if the code may use anything that cannot be watched. It adds to `bindings`."""
    cls, state = type(module), module.__dict__
    values = attribute_values(module, summary)
    if values is None:
        return None
    bindings += summary.bindings
    watched, absent, children = ["training"], set(summary.attributes), []
    for name, value in zip(summary.attributes, values, strict=True):
        if name in state:
            watched.append(name)
            absent.remove(name)
            if not _is_constant(state[name]):
                return None
        elif value is Module:
            child: Any = state["_modules"][name]
            if child is None or (inner := _watch_child(child, bindings)) is None:
                return None
            children.append((name, inner))
        elif hasattr(cls, name):
            bindings.append((cls, name, getattr(cls, name)))
            if value is Tensor:
                return None
        elif is_child:  # a tensor, as in a `PReLU`
            return None
    if is_child:
        absent |= {"forward", "_compiled_call_impl", *private.CALL_METHODS}
    read = itemgetter(*watched)
    return _Watch(cls, read, copy.deepcopy(read(state)), frozenset(absent), tuple(children))


def _watch_child(child: Module, bindings: list[Binding]) -> _Watch | None:
    cls = type(child)
    summary = read_forward(cls)
    if summary is None or summary.foreign or summary.writes or summary.reads_layers:
        return None
    if private.is_hooked(child) or not MODULE_CALL.is_intact(child):
        return None
    bindings += [(cls, name, method) for name, method in MODULE_CALL.methods]
    return _watch(child, summary, bindings, is_child=True)


def _is_constant(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_constant, value))
    return not isinstance(value, Tensor)
