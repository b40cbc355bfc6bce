"""Runs a model's norm layer on our kernels, with what follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core.devices import describe, is_measured
from convolt.core.dispatch import (
    PLAIN_TYPES,
    all_run_directly,
    any_records_derivatives,
    autocast_dtype,
    hides_memory,
    is_subclass,
    taken_over,
)
from convolt.core.dtypes import FLOATS
from convolt.core.epilogue import Norm
from convolt.core.options import Options, current_options
from convolt.core.views import dense_strides, lies_last, same_addresses
from convolt.core.warm import Bound, guard_of_plans, picking
from convolt.nn.calls import wants_channels_last
from convolt.nn.guards import is_checkpointed, is_eager
from convolt.nn.memory import BOUND_NORMS, leave, note
from convolt.nn.norm_costs import is_small
from convolt.nn.probing import Form, Kind
from convolt.nn.readings import Reading, reading_of
from convolt.norm.bound import bind, needs_input
from convolt.norm.problem import Normalization, Output, Over, Terms

NORM_CLASSES: dict[type[Module], type[Module]] = {}  # that `accelerate` gives, by original class


def takes_blocks(device: torch.device, options: str) -> bool:
    """As with convolutions, the default on a GPU that has not been measured is torch."""
    if not describe(device).capability:
        return False
    chosen = Options.parse(options)
    return not chosen.vendor or (chosen.algorithm != "vendor" and is_measured(device))


def takes_norms(device: torch.device) -> bool:
    return takes_blocks(device, current_options()) and not is_checkpointed()


class Call(NamedTuple):
    """A module's norm of one input."""

    reading: Reading
    form: Form
    axis: int
    output: Output
    is_turned: bool = False  # the result is channels-last only for its reader's sake


class Setting(NamedTuple):
    """What a block's graph knows of a norm's neighbours."""

    activation: str | None = None
    is_convolved: bool = False  # only a convolution reads the result, so autocast's cast is ours
    is_private: bool = False  # no other code knows the input
    is_joined: bool = False  # to other layers' autograd node
    is_turned: bool = False  # the input is channels-last, but the module would not have got it so
    turns: bool = False  # the result may be channels-last, whatever the module would give


class BoundNorm(NamedTuple):
    call: Bound
    copies: bool  # whether that has to be given a copy of the input

    @property
    def run(self) -> Callable[..., Tensor]:
        """Takes all of `Terms`."""
        run = self.call.run
        return (lambda input, *rest: run(input.clone(), *rest)) if self.copies else run


def read_call(module: Module, input: Any, channels_last: bool | None = None) -> Call | None:
    """`channels_last` stands for the order of a dense input, which may be yet to be computed."""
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
        if found := reading_of(module, kind):
            reading, form = found
            # Torch's result may keep such strides, except from a group norm.
            if not (is_dense or (keeps_order and axis == 1) or form.norm.over is Over.GROUP):
                return None
            order = is_last if keeps_order and axis == 1 else form.output.channels_last
            return Call(reading, form, axis, Output(form.output.dtype, order))
    return None


@traced_only_inline
def call_norm(module: Module, input: Any, original: type[Module]) -> Any:
    """The module's norm, or else the `forward` of its original class."""
    result = _normalize(module, input)
    if result is not None:
        return result
    if is_subclass(input) and (ours := _beneath_subclass(module, input)):
        with taken_over(ours, input):
            return original.forward(module, input)
    if type(input) is Tensor and is_eager() and not private.in_function_mode():
        leave(module, input)
    return original.forward(module, input)


def _beneath_subclass(module: Module, input: Tensor) -> Callable[[Tensor], Tensor] | None:
    """What may stand in for torch's norm function, once a subclass of tensor has passed it down."""
    if hides_memory(input) or not _is_plainly_eager():
        return None
    with private.without_function_modes():
        plain = input.as_subclass(Tensor)
    if (found := _read_plain(module, plain)) is None or not found[0].form.is_torchs:
        return None
    call, terms = found
    # The module's own code counts the batch and applies the activation.
    norm, terms = call.form.norm._replace(activation=None), terms._replace(batches=None)
    bound = None if _is_small(call, terms, 1) else _bind(call, norm, call.output, terms, False)
    return None if bound is None else lambda same: bound.run(same, *terms[1:])


def _read_plain(
    module: Module, input: Tensor, residual: Any = None, channels_last: bool | None = None
) -> tuple[Call, Terms[Tensor]] | None:
    """Of an eager call that our kernels may take."""
    is_taken = all_run_directly([input]) and takes_norms(input.device)
    call = read_call(module, input, channels_last) if is_taken else None
    terms = call and terms_of(call.reading, module, input, residual)
    return None if call is None or terms is None else (call, terms)


def _is_plainly_eager() -> bool:
    return is_eager() and not private.in_forward_mode()


def _normalize(module: Module, input: Any) -> Tensor | None:
    """None if the module's own code had better run."""
    for reading, present, guard, run in module.__dict__.get(BOUND_NORMS, ()):
        if own := reading.tensors_of(module):
            given = input, own[0], own[1], None, own[2], own[3], own[4]
            if guard(*present(given)):
                return run and run(*given)  # type: ignore[no-any-return]
    if (found := bind_norm(module, input, None, Setting())) is None:
        return None
    call, terms, bound = found
    present = picking([place for place, each in enumerate(terms) if each is not None])
    if (guard := guard_of_plans(present(terms)))(*present(terms)):
        note(module, BOUND_NORMS, (call.reading, present, guard, bound and bound.run))
    return None if bound is None else bound.run(*terms)


def bind_norm(
    module: Module, input: Any, residual: Any, setting: Setting
) -> tuple[Call, Terms[Tensor], BoundNorm | None] | None:
    """For `activation(module(input) + residual)`. With no bound call, torch had better run it."""
    is_eager_call = isinstance(input, Tensor) and _is_plainly_eager()
    order = False if setting.is_turned else None
    if not is_eager_call or (found := _read_plain(module, input, residual, order)) is None:
        return None
    call, terms = found
    if setting.turns and call.axis == 1 and not call.output.channels_last:
        call = call._replace(output=call.output._replace(channels_last=True), is_turned=True)
    return call, terms, _bind_in(setting, call, terms)


def terms_of(
    reading: Reading, module: Module, input: Tensor, residual: Any = None
) -> Terms[Tensor] | None:
    """If a kernel can read all the tensors as they are."""
    if (own := reading.tensors_of(module)) is None:
        return None
    present = [each for each in own if each is not None]
    is_readable = (
        all_run_directly(present if residual is None else [*present, residual])
        and all(each.device == input.device and each.is_contiguous() for each in present)
        and all(each is None or each.dtype in FLOATS for each in own[:4])
        and not any(each is not None and each.requires_grad for each in own[2:])
    )
    return Terms._make((input, *own[:2], residual, *own[2:])) if is_readable else None


def epilogue_reading(module: Module, layer: Any, input: Tensor) -> tuple[Form, Norm[Tensor]] | None:
    """What the module computes and its terms, if `layer`, called on this input, can apply them."""
    weight, rank = layer._parameters["weight"], input.dim()
    if input.dtype not in FLOATS or not 3 <= rank <= 5:
        return None
    channels = weight.shape[1] * layer.groups if layer.transposed else weight.shape[0]
    # By the channels-last order, since that is the one which a norm might not keep.
    kind = Kind(1, channels, rank, rank > 3, autocast_dtype(input), input.device)
    if (found := reading_of(module, kind)) is None:
        return None
    reading, form = found
    terms = terms_of(reading, module, input)
    if terms is None or any(each is not None and each.dim() != 1 for each in terms[1:]):
        return None
    if form.norm.over is not Over.NOTHING or form.output != (kind.dtype, kind.channels_last):
        return None
    return form, Norm._make((*terms[4:6], *terms[1:3], form.norm.eps))


def _bind_in(setting: Setting, call: Call, terms: Terms[Tensor]) -> BoundNorm | None:
    activation, is_convolved, is_private, is_joined, *_ = setting
    norm, output, axis = call.form.norm, call.output, call.axis
    input, residual = terms.input, terms.residual
    if norm.activation is not None and (activation is not None or residual is not None):
        return None
    if residual is not None:
        if axis != 1 or not _is_like(residual, input, output):
            return None
        # Torch's sum does not save the residual, so the model is free to overwrite it.
        if activation not in (None, "relu") and _records(terms):
            return None
    if (
        is_convolved
        and output.dtype is torch.float32
        and torch.is_autocast_enabled(input.device.type)
    ):
        output = output._replace(dtype=torch.get_autocast_dtype(input.device.type))
    casts = (call.output.dtype is not input.dtype) + (call.output.dtype is not output.dtype)
    torch_calls = call.form.calls + casts + bool(activation) + (residual is not None)
    if not is_joined and _is_small(call, terms, torch_calls):
        return None
    norm = norm._replace(activation=norm.activation or activation)
    return _bind(call, norm, output, terms, is_private)


def _bind(
    call: Call, norm: Normalization, output: Output, terms: Terms[Tensor], is_private: bool
) -> BoundNorm | None:
    axis, input = call.axis, terms.input.movedim(call.axis, 1)
    # Where torch would not have saved the input, the model is free to overwrite it.
    is_exposed = not (is_private or call.form.saves_input) and _records(terms)
    copies = is_exposed and needs_input(
        norm, terms.weight is not None and terms.weight.requires_grad
    )
    bound = bind(norm, output, terms._replace(input=input.clone() if copies else input))
    if bound.is_torchs:
        return None
    if axis != 1:
        run = bound.run
        bound = Bound(lambda input, *rest: run(input.movedim(axis, 1), *rest).movedim(1, axis))
    return BoundNorm(bound, copies)


def _records(terms: Terms[Tensor]) -> bool:
    return any_records_derivatives([each for each in terms if each is not None])


def _is_small(call: Call, terms: Terms[Tensor], torch_calls: int) -> bool:
    """Whether so many operators of torch's would serve a training step better."""
    norm, input = call.form.norm, terms.input
    if call.output != call.form.output or not _records(terms):
        return False
    statistics = norm.statistics_in(input.shape)
    return is_small(norm.over, input, statistics, call.output.channels_last, torch_calls)


def _is_like(other: Tensor, input: Tensor, output: Output) -> bool:
    """Whether it has the result's layout, and so has their sum, in place or not."""
    strides = dense_strides(input.shape, output.channels_last)
    found = other.shape, other.stride(), other.dtype, other.device
    return found == (input.shape, strides, output.dtype, input.device)
