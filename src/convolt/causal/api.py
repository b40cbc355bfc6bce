"""`causal_conv1d_fn` and `causal_conv1d_update`, as the causal-conv1d package has them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.causal import checks, op, torch_ops
from convolt.causal.algorithms import Output
from convolt.causal.problem import StepTerms, Terms, has_channels_last
from convolt.compat import private
from convolt.core import arguments, warm
from convolt.core.activations import Activation
from convolt.core.devices import describe, is_measured, why_no_triton
from convolt.core.dispatch import (
    all_run_directly,
    any_records_derivatives,
    any_subclass,
    autocast_dtype,
    is_transformed,
    tensors_among,
)
from convolt.core.dtypes import FLOATS
from convolt.core.foreign import check_updatable, run_on_others
from convolt.core.options import Options, current_options
from convolt.memory_order.api import in_order

CAUSAL = ("causal_conv1d_fn", "causal_conv1d_update")
SHORT = 8  # taps of an `F.conv1d` that we take. For more, the tensor cores may serve better.


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Convolve each channel of each sequence with its own taps, of which the last is the newest.

    Args:
        x: `(batch, channels, tokens)`, with any strides. The result has its dtype and order.
        weight: `(channels, width)`.
        bias: `(channels,)`.
        seq_idx: `(batch, tokens)`. Each run of one number is a sequence. Tokens with a negative
            number are padding, and give zeros. With states, the number is the sequence's place
            among them, and the batch is one.
        initial_states: `(sequences, channels, width - 1)`: what came before, in place of zeros.
        return_final_states: Also return each sequence's last `width - 1` tokens.
        final_states_out: Receives those. It may be `initial_states`.
        activation: `"silu"` or `"swish"`, or any that `conv` takes.
        cu_seqlens: In place of `seq_idx`, for a batch of one: each sequence's first token, and
            then the number of tokens.
    """
    given = x, weight, bias, initial_states, seq_idx, cu_seqlens
    key = present = None
    if final_states_out is None and not is_dynamo_compiling():
        present = [each for each in given if each is not None]
        key = "causal_conv1d_fn", activation, return_final_states, [t is None for t in given]
        if present and (bound := warm.recall(key, present)):
            results = bound.run(*given)
            return tuple(results) if return_final_states else results[0]
    operands, settings = (*given, final_states_out), (return_final_states, activation)
    if not _are_tensors(operands):
        check_updatable("final_states_out", final_states_out)
        names = (*Terms._fields, "final_states_out")
        if (found := run_on_others(_unpacked, names, operands, *settings)) is not None:
            return found

    if not isinstance(return_final_states, bool):
        raise TypeError(f"return_final_states={return_final_states!r} is not a bool.")
    terms, name = Terms(*given), checks.activation_of(activation)
    sequences = checks.count_states(terms, final_states_out, return_final_states)
    checks.check_boundaries(terms, sequences)
    gives_final = return_final_states or final_states_out is not None
    output = op.output_of(x, name, (sequences or 0) if gives_final else 0)
    if final_states_out is not None:
        _check_writable("final_states_out", final_states_out)
        if initial_states is not None and any_records_derivatives(tensors_among(terms)):
            terms = terms._replace(initial_states=initial_states.clone())  # it may be overwritten
    tensors = tensors_among(terms)
    if _needs_torch(tensors) or (gives_final and 0 in (sequences, weight.shape[1] - 1)):
        result, final = _by_torch(terms, output, gives_final)
    elif not all_run_directly(tensors):
        results = op.FORWARD(*terms, name, output.sequences)
        result, final = results[0], results[-1]
    else:
        bound = op.bind(output, terms)
        if key and present and not _has_values_to_check(terms):
            warm.remember(key, present, bound)
        result, final = bound.run(*terms)
    if final_states_out is not None:
        final = final_states_out.copy_(final)
    return (result, final) if return_final_states else result


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` of each sequence's next tokens, which then enter its state in place.

    Args:
        x: `(batch, channels)`, or `(batch, channels, tokens)`. The result is like it.
        conv_state: `(batch, channels, length)`, with a length of `width - 1` or more. The newest
            token is last. No gradient flows through it.
        weight: `(channels, width)`.
        bias: `(channels,)`.
        activation: As in `causal_conv1d_fn`.
        cache_seqlens: `(batch,)`: each sequence's tokens so far, which the call does not advance.
            The state is then a circular buffer, with token `t` at `t % length`.
        conv_state_indices: `(batch,)`: each sequence's own slot on the state's first axis. One
            with a negative slot is skipped, and gives zeros.
    """
    given = x, conv_state, weight, bias, cache_seqlens, conv_state_indices
    key = present = None
    if not is_dynamo_compiling():
        present = [each for each in given if each is not None]
        key = "causal_conv1d_update", activation, [each is None for each in given]
        if present and (bound := warm.recall(key, present)):
            return bound.run(*given)
    if not _are_tensors(given):
        check_updatable("conv_state", conv_state)
        found = run_on_others(_step_unpacked, StepTerms._fields, given, activation)
        if found is not None:
            return found

    terms, name = StepTerms(*given), checks.activation_of(activation)
    checks.check_step(terms)
    checks.check_slots(terms)
    _check_writable("conv_state", conv_state)
    tensors = tensors_among(terms)
    if _needs_torch(tensors) or any_records_derivatives(tensors_among((x, weight, bias))):
        with _without_autocast(x):
            return _ordered(torch_ops.updated(terms, name), has_channels_last(x.stride()))
    if not all_run_directly(tensors):
        return op.UPDATE(x, conv_state.detach(), *terms[2:], name)
    bound = op.bind_update(name, terms)
    if key and present and not _has_values_to_check(terms):
        warm.remember(key, present, bound)
    return bound.run(*terms)


def short_conv1d(
    input: Any, weight: Any, bias: Any, settings: tuple[Any, ...], channels_last: bool
) -> Any:
    """`F.conv1d` if it is short, depthwise and suits our kernels, and otherwise None.

    The settings are the stride, the padding, the dilation and the groups.
    """
    present = (input, weight) if bias is None else (input, weight, bias)
    key = "short_conv1d", settings, channels_last
    if not (bound := warm.recall(key, present)):
        if not (output := _short_output(present, *settings)):
            return None
        bound = op.bind(output._replace(channels_last=channels_last), Terms(input, weight, bias))
        warm.remember(key, present, bound)
    return bound.run(input, weight, bias, None, None, None)[0]


def _short_output(
    tensors: Sequence[Tensor], stride: Any, padding: Any, dilation: Any, groups: Any
) -> Output | None:
    """None for a call that torch refuses, too."""
    if not all_run_directly(tensors) or _needs_torch(tensors):
        return None
    x, weight, *bias = tensors
    numbers = [
        each[0] if type(each) in (tuple, list) and len(each) == 1 else each
        for each in (stride, padding, dilation)
    ]
    if {*map(type, (*numbers, groups))} != {int} or x.dim() != 3 or weight.dim() != 3:
        return None
    (stride, padding, dilation), width, dtype = numbers, weight.shape[2], autocast_dtype(x)
    added = 2 * padding - (width - 1)
    is_depthwise = groups == x.shape[1] and weight.shape[:2] == (groups, 1)
    is_short = stride == dilation == 1 and 0 <= padding < width <= SHORT and x.shape[2] + added > 0
    is_alike = all(autocast_dtype(each) is dtype and each.device == x.device for each in tensors)
    is_valid = dtype in FLOATS and is_alike and all(each.shape == (groups,) for each in bias)
    if is_depthwise and is_short and is_valid and is_wanted(x.device, dtype, x.dtype, weight.dtype):
        return Output(None, dtype, False, 0, width - 1 - padding, added)
    return None


def is_wanted(device: torch.device, *dtypes: torch.dtype) -> bool:
    """Whether our kernels are to take a call that a model makes with torch's functions."""
    options, is_chosen = Options.parse(current_options()), is_measured(device)
    if private.saving_hooks(True) is None:  # a checkpoint may be recomputed under other options
        is_chosen = options.algorithm is None and (is_chosen or not options.vendor)
    return is_chosen and why_no_triton(describe(device), *dtypes) is None


def plan_call(name: str, given: dict[str, Any]) -> tuple[Any, tuple[int, ...]]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    activation = checks.activation_of(given["activation"])
    if name == "causal_conv1d_update":
        checks.check_step(step := StepTerms(*map(given.__getitem__, StepTerms._fields)))
        bound = op.bind_update(activation, step)
    else:
        terms, out = Terms(*map(given.__getitem__, Terms._fields)), given["final_states_out"]
        sequences = checks.count_states(terms, out, given["return_final_states"]) or 0
        gives_final = given["return_final_states"] or out is not None
        bound = op.bind(op.output_of(terms.x, activation, sequences * gives_final), terms)
    return bound.plan, tuple(given["x"].shape)


def _unpacked(*given: Any) -> Any:
    x, weight, bias, initial, seq_idx, cu_seqlens, out, wants_final, activation = given
    rest = initial, wants_final, out, activation
    return causal_conv1d_fn(x, weight, bias, seq_idx, *rest, cu_seqlens=cu_seqlens)


def _step_unpacked(*given: Any) -> Any:
    x, conv_state, weight, bias, cache_seqlens, slots, activation = given
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, slots)


def _are_tensors(operands: Sequence[Any]) -> bool:
    return all(each is None or isinstance(each, Tensor) for each in operands)


def _has_values_to_check(terms: tuple[Any, ...]) -> bool:
    """A warm call would skip the checks of the last two terms, which only a CPU makes."""
    return terms[0].is_cpu and bool(tensors_among(terms[4:]))


def _check_writable(name: str, tensor: Tensor) -> None:
    if all_run_directly([tensor]):
        arguments.check_writable(tensor, name)


def _needs_torch(tensors: Sequence[Tensor]) -> bool:
    """Whether the call is transformed or exported, or has a subclass or no elements."""
    is_empty = any(each.numel() == 0 for each in tensors)
    return is_empty or is_transformed() or private.is_exporting() or any_subclass(*tensors)


def _by_torch(terms: Terms[Tensor], output: Output, gives_final: bool) -> tuple[Tensor, Any]:
    with _without_autocast(terms.x):
        result = torch_ops.convolved(terms, output.activation, 0, terms.x.shape[2])
    final = _ordered(torch_ops.final_states(terms, output.sequences), True) if gives_final else None
    return _ordered(result.to(output.dtype), output.channels_last), final


def _ordered(result: Tensor, channels_last: bool) -> Tensor:
    return in_order(result, True) if channels_last and result.dim() == 3 else result.contiguous()


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if private.autocast_enabled() and not x.is_meta:
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()
