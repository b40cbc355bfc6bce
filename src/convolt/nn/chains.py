"""Runs a chain of convolution, norm, addition and activation in as few calls as it allows.

A tensor is *turned* if it lies channels-last where the block's own code would have left it
channels-first. Only our bound calls and activations ever read one.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from convolt.convolution.call import call as call_conv
from convolt.convolution.problem import TILE_CHANNELS
from convolt.core.dispatch import any_subclass, autocast_dtype, runs_directly
from convolt.core.dtypes import HALVES
from convolt.core.epilogue import Epilogue
from convolt.core.stages import activating, adding, alone
from convolt.core.views import lies_last
from convolt.core.warm import Bound
from convolt.memory_order.api import to_channels_first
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
from convolt.nn.proxies import Path, module_at
from convolt.nn.tapes import ABSENT, Slot, Tape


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
    reader: Path | None = None  # the layer whose input an inner result is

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
        self, tape: Tape, modules: list[Any], places: dict[Path, int], infers: bool, is_whole: bool
    ) -> None:
        """Unless the call `infers`, a convolution takes nothing in.

        If the group `is_whole`, each inner result's reader runs on this tape too.
        """
        self._tape, self._modules, self._places, self._infers = tape, modules, places, infers
        self._is_whole, self._turned = is_whole, set[Slot]()
        self.has_gained = False  # over the block's own code

    def run(self, chain: Chain, input: Slot, other: Slot = ABSENT) -> Slot:
        """What one call cannot take in is left to the next, and in the end to torch."""
        tape, norm, addition = self._tape, chain.norm, chain.addition
        fits = addition is None or isinstance(tape[other], Tensor)
        activation = chain.activation and chain.activation.name
        turns = self._gains_by_turning(chain, input)
        if (layer := chain.layer) is not None:
            output = None
            if self._infers and fits and (norm or addition or activation):
                output = self._with_epilogue(layer, input, norm, other, activation, turns)
                if output is not None:
                    return output
            if self._infers and addition and norm:
                output = self._with_epilogue(layer, input, norm, ABSENT, None, False)
            if output is None:
                input = self._convolve(layer, input, chain.is_joined, turns)
            else:
                input, norm = output, None
            turns = input in self._turned
        if norm is not None:
            output = self._normalize(chain, norm, input, other, activation, turns) if fits else None
            if output is not None:
                return output
            input = self._call_module(norm, input)
        if chain.activation and chain.is_inner and not addition and tape.has_stage(input):
            stage = activating(*chain.activation)
            output = tape.call_bound(Bound(alone(stage, 1), stage=stage), [tape[input]], input)
        elif not norm and self._can_stage_sum(chain, input, other):
            term = tape[other]
            stage = adding(chain.other_is_left, tuple(term.shape), term.requires_grad)
            bound = Bound(alone(stage, 2), stage=stage)
            output = tape.call_bound(bound, [tape[input], term], input, other)
        else:
            output = tape.call(chain.finish, input, other) if addition or activation else input
        return self._noted(output, input in self._turned)

    def _can_stage_sum(self, chain: Chain, input: Slot, other: Slot) -> bool:
        """Whether all that is left is an inner sum that is like a stage's result."""
        result, term = self._tape[input], self._tape[other]
        is_bare = chain.is_inner and chain.addition == "add" and not chain.activation
        if not (is_bare and type(term) is Tensor and self._tape.has_stage(input)):
            return False
        if (term.dtype, term.device, term.dim()) != (result.dtype, result.device, result.dim()):
            return False
        sizes = zip(term.shape, result.shape, strict=True)
        return runs_directly(term) and all(own in (1, whole) for own, whole in sizes)

    def _module(self, path: Path) -> Any:
        return self._modules[self._places[path]]

    def _gains_by_turning(self, chain: Chain, input: Slot) -> bool:
        """Whether its result had better be channels-last, which a GEMM reads without a copy."""
        if not self._is_whole or chain.reader is None or chain.addition:
            return False
        tensor = self._tape[input]
        layers = [self._module(path) for path in (chain.reader, chain.layer) if path is not None]
        if not (_can_turn(tensor) and all(map(_is_wide_gemm, layers))):
            return False
        if chain.layer is None:  # a norm is slower across orders, and a 1x1 layer may read either
            return bool(layers[0].weight.shape[2:].numel() > 1)
        return input in self._turned or not lies_last(tensor)

    def _noted(self, result: Slot, is_turned: bool) -> Slot:
        if is_turned:
            self._turned.add(result)
        return result

    def _turned_back(self, slot: Slot) -> Slot:
        return self._tape.call(to_channels_first, slot) if slot in self._turned else slot

    def _call_module(self, path: Path, input: Slot) -> Slot:
        return self._tape.call_module(self._places[path], self._turned_back(input))

    def _bind(
        self, bind: Callable[[bool | None], Bound | None], input: Slot, turns: bool
    ) -> tuple[Bound | None, bool]:
        """A convolution, and whether its result is turned. Only our kernels turn it for free.

        `bind` takes whether the result is channels-last, or None for torch's order.
        """
        is_turned = input in self._turned
        if turns and (bound := bind(True)):
            is_ours = bound.plan and bound.plan.algorithm != "vendor" and not bound.is_torchs
            if is_turned or is_ours:
                return bound, True
        return bind(False if is_turned else None), False

    def _convolve(self, path: Path, input: Slot, is_joined: bool, turns: bool) -> Slot:
        layer, bound = self._module(path), None
        given = self._tape[input], *_weight_and_bias(layer)
        if type(given[0]) is Tensor and given[0].dtype in SHARED_DTYPES and given[1] is not None:
            is_joined &= norm_calls.takes_norms(given[0].device)
            bind = partial(bind_convolution, layer, given, None, is_joined)
            bound, turns = self._bind(bind, input, turns)
        # Where `torch.convolution` cannot state a small layer, its own code is the quickest.
        if bound is None or (bound.is_torchs and bound.plan and not is_joined):
            return self._call_module(path, input)
        self.has_gained |= not bound.is_torchs
        return self._noted(self._call_bound(layer, bound, given, input), turns)

    def _with_epilogue(
        self,
        path: Path,
        input: Slot,
        norm: Path | None,
        residual: Slot,
        activation: str | None,
        turns: bool,
    ) -> Slot | None:
        """None if the layer's kernel cannot apply all that, or if the vendor would get it."""
        tape, layer = self._tape, self._module(path)
        weight, bias = _weight_and_bias(layer)
        if not _can_fuse(layer, tape[input], weight, bias, tape[residual], input in self._turned):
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
        bind = partial(bind_convolution, layer, given, epilogue, False)
        bound, turns = self._bind(bind, input, turns)
        if bound is None:
            self.has_gained, input = True, self._turned_back(input)
            return tape.call_once(partial(_unbound, layer, epilogue), input, residual)
        if bound.plan.algorithm == "vendor" and _may_decline(layer, tape[input]):
            return None  # it would save no pass over memory, and work nowhere in place
        self.has_gained = True
        return self._noted(self._call_bound(layer, bound, given, input, residual), turns)

    def _call_bound(self, layer: Module, bound: Bound, given: Any, *flowing: Slot) -> Slot:
        self._tape.can_replay &= has_plain_settings(layer)
        return self._tape.call_bound(bound, given, *flowing)

    def _normalize(
        self,
        chain: Chain,
        path: Path,
        input: Slot,
        residual: Slot,
        activation: str | None,
        turns: bool,
    ) -> Slot | None:
        tape, is_turned = self._tape, input in self._turned
        setting = norm_calls.Setting(
            activation, chain.is_convolved, chain.is_private, chain.is_joined, is_turned, turns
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
        result = tape.call_bound(bound.call, terms, input, residual)
        return self._noted(result, call.is_turned)


def _can_turn(input: Any) -> bool:
    """In float32 most dense layers go to cuDNN, which gives a result its input's order."""
    if type(input) is not Tensor or input.is_nested or input.shape[2:].numel() < 2:
        return False
    return autocast_dtype(input) in HALVES and norm_calls.takes_norms(input.device)


def _is_wide_gemm(layer: Any) -> bool:
    """Whether it is one, and its result would be channels-first if its input were."""
    weight = _weight_and_bias(layer)[0]
    if weight is None or any_subclass(weight) or PRECISION in layer.__dict__:
        return False
    is_wide = not layer.transposed and layer.groups == 1 and min(weight.shape[:2]) >= TILE_CHANNELS
    return is_wide and not (wants_channels_last(layer) or lies_last(weight))


def _weight_and_bias(layer: Module) -> tuple[Any, Any]:
    """No weight if one of them is computed, or hidden."""
    own = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (None, None)


def _may_decline(layer: Module, input: Tensor) -> bool:
    return (input.is_cpu or may_leave(input)) and PRECISION not in layer.__dict__


def _unbound(layer: Any, epilogue: Epilogue[Tensor], input: Tensor, residual: Any) -> Any:
    (weight, bias), (activation, norm) = _weight_and_bias(layer), epilogue[3:5]
    if layer.transposed:
        return call_conv(*own_call(layer, input, weight, bias), None, epilogue)
    call = layer._layer_call(input, weight, bias)
    order = result_is_channels_last(layer, call, lies_last(input))
    return convolve_batch(layer, call, order, norm=norm, residual=residual, activation=activation)


def _can_fuse(
    layer: Any, input: Tensor, weight: Any, bias: Any, other: Tensor | None, is_turned: bool
) -> bool:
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
    is_last = result_is_channels_last(layer, call, lies_last(input) and not is_turned)
    return is_like_result(other, call, is_last)
