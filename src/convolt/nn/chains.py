"""Runs a chain of convolution, norm, addition and activation in as few calls as it allows."""

import functools
import operator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from convolt.convolution.call import call as call_conv
from convolt.core.dispatch import any_subclass
from convolt.core.epilogue import Epilogue
from convolt.core.stages import activating, alone
from convolt.core.views import lies_last
from convolt.core.warm import Bound
from convolt.nn import norm_calls
from convolt.nn.calls import (
    PRECISION,
    SHARED_DTYPES,
    convolve_batch,
    is_batch,
    is_like_result,
    own_call,
    result_is_channels_last,
    wants_channels_last,
)
from convolt.nn.memory import bind_convolution, has_plain_settings, may_leave
from convolt.nn.patterns import Activation
from convolt.nn.tapes import ABSENT, Slot, Tape
from convolt.nn.tracing import Path, module_at


class Chain(NamedTuple):
    """`activation(norm(layer(input)) + other)`, less the absent parts."""

    layer: Path | None = None
    norm: Path | None = None
    addition: str | None = None  # as `operator` names it
    other_is_left: bool = False
    activation: Activation | None = None
    divides: bool = False  # the sum by 1, which only changes a tensor that is not of floats
    is_private: bool = False  # whether no other code knows the norm's input
    is_convolved: bool = False  # whether only a convolution reads the norm's result
    is_inner: bool = False  # whether only a chain of its group gets its result, and only to read
    is_joined: bool = False  # whether a convolution can share its autograd node here

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.layer, self.norm) if path is not None]

    @property
    def overwrites_other(self) -> bool:
        return self.addition == "iadd" and self.other_is_left

    def run_as_written(self, block: Module, input: Any, other: Any = None) -> Any:
        for path in self.paths:
            input = module_at(block, path)(input)
        return self.finish(input, other)

    def finish(self, input: Any, other: Any) -> Any:
        """What follows the layers, by torch. It broadcasts, promotes and picks an order itself."""
        if self.addition is not None:
            terms = (other, input) if self.other_is_left else (input, other)
            input = getattr(operator, self.addition)(*terms)
        if self.divides and not (type(input) is Tensor and input.is_floating_point()):
            input = input / 1
        return input if self.activation is None else self.activation.apply(input)


class Runner:
    """Runs chains of one call of a block, on a tape."""

    def __init__(
        self, tape: Tape, modules: list[Any], places: dict[Path, int], infers: bool
    ) -> None:
        """Unless the call `infers`, a convolution takes nothing in."""
        self._tape, self._modules, self._places, self._infers = tape, modules, places, infers
        self.has_gained = False  # over the block's own code

    def run(self, chain: Chain, input: Slot, other: Slot = ABSENT) -> Slot:
        """What one call cannot take in is left to the next, and in the end to torch."""
        tape, norm, addition = self._tape, chain.norm, chain.addition
        fits = addition is None or isinstance(tape[other], Tensor)
        activation = chain.activation and chain.activation.name
        if (layer := chain.layer) is not None:
            output = None
            if self._infers and fits and (norm or addition or activation):
                output = self._with_epilogue(layer, input, norm, other, activation)
                if output is not None:
                    return output
            if self._infers and addition and norm:
                output = self._with_epilogue(layer, input, norm, ABSENT, None)
            if output is None:
                input = self._convolve(layer, input, chain.is_joined)
            else:
                input, norm = output, None
        if norm is not None:
            output = self._normalize(chain, norm, input, other, activation) if fits else None
            if output is not None:
                return output
            input = tape.call_module(self._places[norm], input)
        if chain.activation and chain.is_inner and not addition and tape.has_stage(input):
            stage = activating(*chain.activation)
            return tape.call_bound(Bound(alone(stage, 1), stage=stage), [tape[input]], input)
        return tape.call(chain.finish, input, other) if addition or activation else input

    def _module(self, path: Path) -> Any:
        return self._modules[self._places[path]]

    def _convolve(self, path: Path, input: Slot, is_joined: bool) -> Slot:
        layer, bound = self._module(path), None
        given = self._tape[input], *_weight_and_bias(layer)
        if type(given[0]) is Tensor and given[0].dtype in SHARED_DTYPES and given[1] is not None:
            is_joined &= norm_calls.takes_norms(given[0].device)
            bound = bind_convolution(layer, given, None, is_joined)
        # Where `torch.convolution` cannot state a small layer, its own code is the quickest.
        if bound is None or (bound.is_torchs and bound.plan and not is_joined):
            return self._tape.call_module(self._places[path], input)
        self.has_gained |= not bound.is_torchs
        return self._call_bound(layer, bound, given, input)

    def _with_epilogue(
        self, path: Path, input: Slot, norm: Path | None, residual: Slot, activation: str | None
    ) -> Slot | None:
        """None if the layer's kernel cannot apply all that, or if the vendor would get it."""
        tape, layer = self._tape, self._module(path)
        weight, bias = _weight_and_bias(layer)
        if not _can_fuse(layer, tape[input], weight, bias, tape[residual]):
            return None
        epilogue = Epilogue(bias, None, tape[residual], activation)
        if norm is not None:
            found = norm_calls.epilogue_reading(self._module(norm), layer, tape[input])
            if found is None:
                return None
            form, terms = found
            if form.norm.activation and (activation or residual != ABSENT):
                return None
            epilogue = epilogue._replace(norm=terms, activation=form.norm.activation or activation)
            tape.questions += (question for question, _ in form.questions)
        given = tape[input], weight, bias, None, *epilogue.terms[1:]
        bound = bind_convolution(layer, given, epilogue, False)
        if bound is None:
            self.has_gained = True
            return tape.call_once(functools.partial(_unbound, layer, epilogue), input, residual)
        if bound.plan.algorithm == "vendor" and _may_decline(layer, tape[input]):
            return None  # it would save no pass over memory
        self.has_gained = True
        return self._call_bound(layer, bound, given, input, residual)

    def _call_bound(self, layer: Module, bound: Bound, given: Any, *flowing: Slot) -> Slot:
        self._tape.can_replay &= has_plain_settings(layer)
        return self._tape.call_bound(bound, given, *flowing)

    def _normalize(
        self, chain: Chain, path: Path, input: Slot, residual: Slot, activation: str | None
    ) -> Slot | None:
        tape = self._tape
        setting = norm_calls.Setting(
            activation, chain.is_convolved, chain.is_private, chain.is_joined
        )
        found = norm_calls.bind_norm(self._module(path), tape[input], tape[residual], setting)
        if found is None:
            return None
        call, terms, bound = found
        tape.questions += (question for question, _ in call.form.questions)
        if bound is None:
            return None
        self.has_gained = True
        input = tape.call(Tensor.clone, input) if bound.copies else input
        terms = terms._replace(input=tape[input])
        return tape.call_bound(bound.call, terms, input, residual)


def _weight_and_bias(layer: Module) -> tuple[Any, Any]:
    """No weight if one of them is computed, or hidden."""
    own = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (None, None)


def _may_decline(layer: Module, input: Tensor) -> bool:
    return may_leave(input) and PRECISION not in layer.__dict__


def _unbound(layer: Any, epilogue: Epilogue[Tensor], input: Tensor, residual: Any) -> Any:
    (weight, bias), (activation, norm) = _weight_and_bias(layer), epilogue[3:5]
    if layer.transposed:
        return call_conv(*own_call(layer, input, weight, bias), None, epilogue)
    call = layer._layer_call(input, weight, bias)
    order = result_is_channels_last(layer, call, lies_last(input))
    return convolve_batch(layer, call, order, norm=norm, residual=residual, activation=activation)


def _can_fuse(layer: Any, input: Tensor, weight: Any, bias: Any, other: Tensor | None) -> bool:
    # Without a batch axis, a norm would take another axis for the channels.
    if any_subclass(input, weight, bias) or not is_batch(input, layer._rank):
        return False
    if weight is None or not weight.is_floating_point():
        return False
    # Few 1-D results are channels-last, and only some of torch's norms keep them so.
    if layer._rank == 1 and not wants_channels_last(layer):
        if lies_last(weight) or (lies_last(input) and input.is_contiguous()):
            return False
    if other is None or layer.transposed:
        return other is None
    call = layer._layer_call(input, weight, bias)
    return is_like_result(other, call, result_is_channels_last(layer, call, lies_last(input)))
