"""Checks of the two functions' arguments. All come before anything is written."""

from typing import Any

import torch
from torch import Tensor

from convolt.causal.problem import StepTerms, Terms
from convolt.core import arguments
from convolt.core.activations import read_activation
from convolt.core.dispatch import can_read
from convolt.core.dtypes import FLOATS

_INDICES = (torch.int32, torch.int64)
_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def activation_of(value: Any) -> str | None:
    return read_activation("silu" if isinstance(value, str) and value == "swish" else value)


def count_states(terms: Terms[Tensor], final_out: Any, wants_final: bool) -> int | None:
    """Checks a call on whole sequences, and gives its number of states, if it has any."""
    x, _, _, initial, seq_idx, cu_seqlens = terms
    _check_filter(x, terms.weight, terms.bias, (3,), "(batch, channels, tokens)")
    (batch, channels, length), held = x.shape, terms.weight.shape[1] - 1
    states = {"initial_states": initial, "final_states_out": final_out}
    states = {name: each for name, each in states.items() if each is not None}
    for name, each in states.items():
        _check_state(name, each, x)
    sequences = batch
    if cu_seqlens is not None:
        if seq_idx is not None:
            raise ValueError(
                "seq_idx and cu_seqlens both say where sequences start; pass only one."
            )
        check_indices("cu_seqlens", cu_seqlens, x, None)
        if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < (2 if length else 1):
            raise ValueError(
                f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; pass each sequence's first "
                "token and then the total, as in [0, 3, 8]."
            )
        _check_one_row("cu_seqlens", x)
        sequences = cu_seqlens.shape[0] - 1
    elif seq_idx is not None:
        check_indices("seq_idx", seq_idx, x, (batch, length))
        if wants_final and not states:
            raise ValueError(
                "return_final_states=True needs the number of sequences, which only the values of "
                "seq_idx hold; pass final_states_out or initial_states, or cu_seqlens instead."
            )
        for each in states.values():
            _check_one_row("seq_idx with states", x)
            sequences = each.shape[0]
    for name, each in states.items():
        _check_shape(name, each, (sequences, channels, held), "(sequences, channels, width - 1)")
    return sequences if states or wants_final else None


def check_boundaries(terms: Terms[Tensor], sequences: int | None) -> None:
    """Only where the host can read them without waiting."""
    seq_idx, cu_seqlens, length = terms.seq_idx, terms.cu_seqlens, terms.x.shape[2]
    if cu_seqlens is not None and can_read(cu_seqlens):
        first, last = int(cu_seqlens[0]), int(cu_seqlens[-1])
        if (first, last) != (0, length):
            raise ValueError(
                f"cu_seqlens runs from {first} to {last}; pass one from 0 to x's {length} tokens."
            )
        if (falls := cu_seqlens.diff() < 0).any():
            raise ValueError(
                f"cu_seqlens falls after entry {int(falls.nonzero()[0])}; pass the running total "
                "of the sequences' lengths."
            )
    if seq_idx is not None and sequences is not None and can_read(seq_idx):
        _check_rows("seq_idx", torch.unique_consecutive(seq_idx), sequences, "sequence")


def check_step(terms: StepTerms[Tensor]) -> None:
    x, state, weight, bias, _, slots = terms
    _check_filter(x, weight, bias, (2, 3), "(batch, channels) or (batch, channels, tokens)")
    _check_state("conv_state", state, x)
    (batch, channels), least = x.shape[:2], weight.shape[1] - 1
    if state.shape[1] != channels or state.shape[2] < least:
        raise ValueError(
            f"conv_state has shape {tuple(state.shape)}; pass one with x's {channels} channels, "
            f"and {least} tokens or more."
        )
    if slots is None and state.shape[0] != batch:
        raise ValueError(
            f"conv_state holds {state.shape[0]} sequences but x has {batch}; pass as many, or "
            "choose among them with conv_state_indices."
        )
    for name, indices in zip(StepTerms._fields[4:], terms[4:], strict=True):
        if indices is not None:
            check_indices(name, indices, x, (batch,))


def check_slots(terms: StepTerms[Tensor]) -> None:
    """Only where the host can read them without waiting."""
    if (slots := terms.conv_state_indices) is not None and can_read(slots):
        _check_rows("conv_state_indices", slots, len(terms.conv_state), "slot")


def check_indices(name: str, indices: Tensor, x: Tensor, shape: tuple[int, ...] | None) -> None:
    arguments.check_tensor(name, indices)
    arguments.check_device(name, indices, "x", x)
    if indices.dtype not in _INDICES:
        raise TypeError(f"{name} is {indices.dtype}; pass int32 or int64.")
    if shape is not None:
        _check_shape(name, indices, shape, "(batch, tokens)" if len(shape) == 2 else "(batch,)")


def _check_filter(
    x: Tensor, weight: Tensor, bias: Tensor | None, ranks: tuple[int, ...], axes: str
) -> None:
    arguments.check_tensor("x", x)
    if x.dim() not in ranks:
        raise ValueError(f"x has shape {tuple(x.shape)}; pass one of {axes}.")
    if x.dtype not in FLOATS:
        raise TypeError(f"x is {x.dtype}; convert it, as in x.float().")
    dtypes = _NARROW_FLOATS if x.dtype in _NARROW_FLOATS else (x.dtype,)
    _check_beside("weight", weight, x, dtypes)
    if weight.dim() != 2 or weight.shape[0] != x.shape[1] or not weight.shape[1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but x has {tuple(x.shape)}; pass one of "
            f"({x.shape[1]}, width), such as a depthwise layer's weight.squeeze(1)."
        )
    if bias is not None:
        _check_beside("bias", bias, x, dtypes)
        arguments.check_bias(bias.shape, x.shape[1])


def _check_state(name: str, state: Tensor, x: Tensor) -> None:
    """It has to hold a token exactly."""
    _check_beside(name, state, x, (x.dtype, torch.float32 if x.dtype.itemsize == 2 else x.dtype))
    if state.dim() != 3:
        raise ValueError(
            f"{name} has shape {tuple(state.shape)}; pass one of (sequences, channels, tokens)."
        )


def _check_beside(name: str, tensor: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    arguments.check_tensor(name, tensor)
    arguments.check_device(name, tensor, "x", x)
    if tensor.dtype not in dtypes:
        arguments.check_alike(name, tensor, "x", x)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass one of {axes}, {shape}.")


def _check_one_row(subject: str, x: Tensor) -> None:
    if x.shape[0] != 1:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but {subject} needs a batch of one; join the rows, as "
            "in x.mT.flatten(0, 1).T[None]."
        )


def _check_rows(name: str, rows: Tensor, count: int, kind: str) -> None:
    """Each names a state of its own, unless it is negative."""
    named, uses = torch.unique(rows[rows >= 0], return_counts=True)
    if len(named) and named[-1] >= count:
        raise ValueError(
            f"{name} names {kind} {int(named[-1])}, but there are {count} states; pass numbers "
            "below that, or a negative one to skip."
        )
    if len(repeated := named[uses > 1]):
        raise ValueError(
            f"{name} names {kind} {int(repeated[0])} in two places; give each its own number."
        )
