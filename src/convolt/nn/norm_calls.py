"""Runs a model's norm layer on our kernels, with what follows it."""

import copy
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core.devices import describe, is_measured
from convolt.core.dispatch import (
    PLAIN_TYPES,
    all_run_directly,
    any_records_derivatives,
    autocast_dtype,
)
from convolt.core.dtypes import FLOATS
from convolt.core.epilogue import Norm
from convolt.core.options import Options, current_options
from convolt.core.views import dense_strides, lies_last, same_addresses
from convolt.core.warm import guard_of_plans
from convolt.nn.bytecode import Summary, attribute_values, read_forward
from convolt.nn.calls import wants_channels_last
from convolt.nn.guards import WRAPPED, Binding, all_hold, is_eager, read_names, read_stock
from convolt.nn.memory import BOUND_NORMS, EPILOGUES, READINGS, leave, may_leave, note
from convolt.nn.probing import Form, Kind, read_form
from convolt.norm.bound import bind
from convolt.norm.problem import Output, Over, Terms

NORM_CLASSES: dict[type[Module], type[Module]] = {}  # that `accelerate` gives, by original class

# In training, a norm with nothing to take in costs the host more than torch's, which only an input
# of so many elements makes up for.
FEWEST_ELEMENTS_ALONE = 2**22

# What torch's norm functions and `Module.__call__` run, which no `forward` names.
_BENEATH = (
    *read_names(torch, "batch_norm", "group_norm", "instance_norm", "layer_norm", "relu", "relu_"),
    *read_names(functional, "batch_norm", "group_norm", "instance_norm", "layer_norm", "normalize"),
)
_CALL = read_stock(Module, *private.CALL_METHODS)
_TENSOR_TABLES = ("_parameters", "_buffers")


class _Watch(NamedTuple):
    """All in a module, apart from its tensors, that a reading rests on."""

    cls: type[Module]
    read: Callable[[dict[str, Any]], object]  # from the module's attributes
    values: object
    absent: frozenset[str]  # attributes that would hide a method, a child or a tensor
    children: tuple[tuple[str, "_Watch"], ...]

    def holds(self, module: Any) -> bool:
        cls, read, values, absent, children = self
        state = module.__dict__
        if type(module) is not cls or read(state) != values or not state.keys().isdisjoint(absent):
            return False
        for name, child in children:
            if not child.holds(state["_modules"][name]):
                return False
        return not (children and private.has_global_hooks())


class Reading(NamedTuple):
    """What a module computes from one kind of input, for as long as its state stays the same."""

    form: Form | None
    watch: _Watch
    bindings: tuple[Binding, ...]
    places: tuple[tuple[str, str], ...]  # of each tensor that the code names: its table and name
    order: Callable[[list[Any]], Any]  # from those tensors and a None, the rest of `Terms`
    kinds: list[Any]  # of those tensors

    def tensors(self, module: Module) -> list[Any] | None:
        """Those that the code names, or None if the reading no longer holds."""
        state = module.__dict__
        try:
            if not (self.watch.holds(module) and all_hold(self.bindings)):
                return None
            return [state[table][name] for table, name in self.places]
        except (KeyError, AttributeError, ValueError, RuntimeError):  # gone, or now an array
            return None

    def terms(self, module: Module, input: Any, residual: Any = None) -> tuple[Any, ...] | None:
        """As `Terms`, or None if the reading no longer holds. Another guard checks the tensors."""
        tensors, form = self.tensors(module), self.form
        if tensors is None or form is None:
            return None
        if [each is None for each in tensors] != [each is None for each in self.kinds]:
            return None
        for function, args, kwargs, answer in form.questions:
            if function(*args, **kwargs) is not answer:
                return None
        weight, bias, *buffers = self.order([*tensors, None])
        return input, weight, bias, residual, *buffers


def summary_of_norm(cls: type[Module]) -> Summary | None:
    """If the class's code may be a norm's. Only a call can tell."""
    summary = read_forward(_unwrapped(cls))
    is_possible = summary and summary.normalizes and not (summary.writes or summary.reads_layers)
    return summary if is_possible else None


def _unwrapped(cls: type[Module]) -> type[Module]:
    return WRAPPED.get(vars(cls).get("forward"), cls)


def takes_norms(device: torch.device) -> bool:
    """As with convolutions, the default on a GPU that has not been measured is torch."""
    if not describe(device).capability:
        return False
    options = Options.parse(current_options())
    return not options.vendor or (options.algorithm != "vendor" and is_measured(device))


# Reading a module


def reading_of(module: Module, kind: Kind) -> Reading | None:
    """With a form, if the module computes one of our norms from such an input."""
    autocast = private.autocast_enabled() and (
        torch.is_autocast_enabled(kind.device.type) and torch.get_autocast_dtype(kind.device.type)
    )
    for known, known_autocast, reading in module.__dict__.get(READINGS, ()):
        # A refusal serves any number of channels, since the axis may well be a sequence's length.
        channels = kind.channels if reading.form else known.channels
        if known == kind._replace(channels=channels) and known_autocast == autocast:
            tensors = reading.tensors(module)
            if tensors is not None and [*map(_kind_of, tensors)] == reading.kinds:
                return reading if reading.form else None
    if (reading := _read(module, kind)) is not None:
        note(module, READINGS, (kind, autocast, reading))
    return reading if reading and reading.form else None


def _kind_of(tensor: Any) -> object:
    return None if tensor is None else (type(tensor), tensor.shape, tensor.dtype, tensor.device)


def _read(module: Module, kind: Kind) -> Reading | None:
    cls, state = type(module), module.__dict__
    summary = summary_of_norm(cls)
    bindings = [*_BENEATH, (cls, "forward", cls.forward)]
    watch = None if summary is None else _watch(module, summary, bindings, is_child=False)
    if summary is None or watch is None or not all_hold(bindings):
        return None
    places = tuple((t, n) for n in summary.attributes for t in _TENSOR_TABLES if n in state[t])
    tensors = {name: state[table][name] for table, name in places}
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    form = read_form(module, _unwrapped(cls), summary, present, kind)
    names = (*form.names[1:3], *form.names[4:]) if form else (None, None)
    order = itemgetter(*(-1 if name is None else [*tensors].index(name) for name in names))
    distinct = {(id(owner), name): (owner, name, value) for owner, name, value in bindings}
    return Reading(
        form, watch, (*distinct.values(),), places, order, [*map(_kind_of, tensors.values())]
    )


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
        watched += private.HOOKS
        absent |= {"forward", "_compiled_call_impl", *private.CALL_METHODS}
    read = itemgetter(*watched)
    return _Watch(cls, read, copy.deepcopy(read(state)), frozenset(absent), tuple(children))


def _watch_child(child: Module, bindings: list[Binding]) -> _Watch | None:
    cls = type(child)
    summary = read_forward(cls)
    if summary is None or summary.foreign or summary.writes or summary.reads_layers:
        return None
    if private.is_hooked(child) or child._modules or not _CALL.is_intact(child):
        return None
    bindings += [(cls, name, method) for name, method in _CALL.methods]
    return _watch(child, summary, bindings, is_child=True)


def _is_constant(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_constant, value))
    return not isinstance(value, Tensor)


# Calling it


class Call(NamedTuple):
    """A module's norm of one input."""

    reading: Reading
    form: Form
    axis: int
    output: Output


def read_call(module: Module, input: Any, channels_last: bool | None = None) -> Call | None:
    """`channels_last` is the order of a dense input that has yet to be computed."""
    if type(input) not in PLAIN_TYPES or input.dtype not in FLOATS or not 3 <= input.dim() <= 5:
        return None
    keeps_order = wants_channels_last(module)
    # In three axes, a norm over the last is a transformer's.
    for axis in (1, -1) if input.dim() > 3 and channels_last is None else (1,):
        view = input if axis == 1 else input.movedim(axis, 1)
        shape, channels = view.shape, view.shape[1]
        if channels < 2 or shape[0] < 1 or shape[2:].numel() < 2:  # the order would be in doubt
            continue
        is_last = lies_last(view) if channels_last is None else channels_last
        is_dense = channels_last is not None or same_addresses(
            shape, view.stride(), dense_strides(shape, is_last)
        )
        kind = Kind(axis, channels, len(shape), is_last, input.dtype, input.device)
        if (reading := reading_of(module, kind)) and (form := reading.form):
            # Torch's result may keep such strides, except from a group norm.
            if not (is_dense or (keeps_order and axis == 1) or form.norm.over is Over.GROUP):
                return None
            order = is_last if keeps_order and axis == 1 else form.output.channels_last
            return Call(reading, form, axis, Output(form.output.dtype, order))
    return None


@traced_only_inline
def call_norm(module: Module, input: Any, original: type[Module]) -> Any:
    """The module's norm, or else the `forward` of its original class."""
    result = normalize(module, input)
    if result is not None:
        return result
    if type(input) is Tensor and is_eager() and not private.in_function_mode():
        leave(module, input)
    return original.forward(module, input)


def normalize(
    module: Module,
    input: Any,
    residual: Any = None,
    activation: str | None = None,
    is_convolved: bool = False,
) -> Tensor | None:
    """`activation(module(input) + residual)`, or None if torch had better compute it.

    If only a convolution reads the result, it is written in the dtype to which autocast casts it.
    """
    extras = activation, is_convolved, residual is None
    for known, reading, present, guard, run in module.__dict__.get(BOUND_NORMS, ()):
        if known == extras and (terms := reading.terms(module, input, residual)):
            if guard(*present(terms)):
                return run and run(*terms)  # type: ignore[no-any-return]
    if not (isinstance(input, Tensor) and is_eager() and not private.in_forward_mode()):
        return None
    if not (all_run_directly([input]) and takes_norms(input.device)):
        return None
    call = read_call(module, input)
    terms = call and call.reading.terms(module, input, residual)
    if call is None or terms is None or not is_readable(terms):
        return None
    run = _bound(call, Terms(*terms), activation, is_convolved)
    places = [place for place, each in enumerate(terms) if each is not None]
    present = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    if (guard := guard_of_plans(present(terms)))(*present(terms)):
        note(module, BOUND_NORMS, (extras, call.reading, present, guard, run))
    return run and run(*terms)


def as_epilogue(
    module: Module, layer: Any, input: Tensor
) -> tuple[Norm[Tensor], str | None] | None:
    """The norm and the module's own activation, if the convolution `layer` can apply them."""
    weight = layer._parameters["weight"]
    if type(weight) not in PLAIN_TYPES or input.dtype not in FLOATS:
        return None
    channels = weight.shape[1] * layer.groups if layer.transposed else weight.shape[0]
    is_cast = private.autocast_enabled() and autocast_dtype(input)
    key = channels, input.dim(), input.dtype, input.device, is_cast
    for known, reading in module.__dict__.get(EPILOGUES, ()):
        if known == key and (terms := reading.terms(module, None)):
            break
    else:
        # By the channels-last order, since that is the one which a norm might not keep.
        kind = Kind(1, channels, input.dim(), input.dim() > 3, is_cast or input.dtype, input.device)
        reading = reading_of(module, kind) if 3 <= input.dim() <= 5 else None
        if not (
            reading and reading.form and reading.form.output == (kind.dtype, kind.channels_last)
        ):
            return None
        if (terms := reading.terms(module, None)) is None:
            return None
        note(module, EPILOGUES, (key, reading))
    norm = reading.form.norm
    if norm.over is not Over.NOTHING:
        return None
    return Norm(terms[4], terms[5], terms[1], terms[2], norm.eps), norm.activation


def is_readable(terms: tuple[Any, ...]) -> bool:
    """Whether a kernel can read the tensors as they are."""
    input, weight, bias, residual, *buffers = terms
    own = [each for each in (weight, bias, *buffers) if each is not None]
    return (
        all_run_directly(own if residual is None else [*own, residual])
        and all(each.device == input.device and each.is_contiguous() for each in own)
        and all(each is None or each.dtype in FLOATS for each in (weight, bias, *buffers[:2]))
        and not any(each is not None and each.requires_grad for each in buffers)
    )


def _bound(
    call: Call, terms: Terms[Tensor], activation: str | None, is_convolved: bool
) -> Callable[..., Tensor] | None:
    norm, output, axis = call.form.norm, call.output, call.axis
    input, residual = terms.input, terms.residual
    if norm.activation is not None and (activation is not None or residual is not None):
        return None
    norm = norm._replace(activation=norm.activation or activation)
    records = any_records_derivatives([each for each in terms if each is not None])
    if residual is not None:
        # Torch's sum does not save the residual, so the model is free to overwrite it.
        if axis != 1 or (records and activation not in (None, "relu")):
            return None
        if not is_like(residual, input, output):
            return None
    if is_convolved:
        output = output._replace(dtype=convolved_dtype(output.dtype, input.device))
    is_alone = norm.activation is None and residual is None and output == call.output
    if records and is_alone and input.numel() < FEWEST_ELEMENTS_ALONE:
        if output == call.form.output and may_leave(input):
            return None
    bound = bind(norm, output, terms._replace(input=input.movedim(axis, 1)))
    if bound.is_torchs:
        return None
    if axis == 1:
        return bound.run
    return lambda input, *rest: bound.run(input.movedim(axis, 1), *rest).movedim(1, axis)


def is_like(other: Tensor, input: Tensor, output: Output) -> bool:
    """Whether it has the result's layout, and so has their sum, in place or not."""
    strides = dense_strides(input.shape, output.channels_last)
    found = other.shape, other.stride(), other.dtype, other.device
    return found == (input.shape, strides, output.dtype, input.device)


def convolved_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if dtype is torch.float32 and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype
