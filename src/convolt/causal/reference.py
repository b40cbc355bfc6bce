"""The definitions in float64, one sequence at a time."""

import itertools

import torch
from torch import Tensor

from convolt.causal.problem import StepTerms, Terms
from convolt.core.activations import activated


def _sequence(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, activation: str | None
) -> tuple[Tensor, Tensor]:
    """The output for (channel, token), and all of the state and the tokens as one."""
    whole, (_, width), length = torch.cat([state, tokens], 1), weight.shape, tokens.shape[1]
    first = state.shape[1] - (width - 1)
    total = torch.zeros_like(tokens) if bias is None else bias[:, None].expand_as(tokens)
    for tap in range(width):
        total = total + weight[:, tap, None] * whole[:, first + tap : first + tap + length]
    return activated(total, activation), whole[:, length:]


def _runs(terms: Terms[Tensor], row: int) -> list[tuple[int, int]]:
    """The number and the length of each sequence in a row."""
    if terms.cu_seqlens is not None:
        return list(enumerate(terms.cu_seqlens.diff().tolist()))
    if terms.seq_idx is None:
        return [(row, terms.x.shape[2])]
    return [(owner, len([*run])) for owner, run in itertools.groupby(terms.seq_idx[row].tolist())]


def convolved(
    terms: Terms[Tensor], activation: str | None, sequences: int = 0
) -> tuple[Tensor, Tensor]:
    """The output, and so many final states."""
    x, weight, bias, initial = (each if each is None else each.double() for each in terms[:4])
    assert x is not None and weight is not None
    zeros = x.new_zeros(x.shape[1], weight.shape[1] - 1)
    finals = [zeros] * sequences if initial is None else [*initial]
    rows = []
    for row, tokens in enumerate(x):
        runs, outputs = _runs(terms, row), []
        for (owner, _), run in zip(runs, tokens.split([n for _, n in runs], 1), strict=True):
            state = zeros if initial is None or owner < 0 else initial[owner]
            output, state = _sequence(run, weight, bias, state, activation)
            outputs.append(output if owner >= 0 else torch.zeros_like(run))
            if 0 <= owner < sequences:
                finals[owner] = state
        rows.append(torch.cat(outputs, 1))
    return torch.stack(rows), torch.stack([*finals[:sequences], zeros])[:-1]


def updated(terms: StepTerms[Tensor], activation: str | None) -> tuple[Tensor, Tensor]:
    """The output, and what the state becomes."""
    x, weight = terms.x.double(), terms.weight.double()
    bias = None if terms.bias is None else terms.bias.double()
    states, output = terms.conv_state.double().clone(), torch.zeros_like(x)
    slots = range(len(x)) if terms.conv_state_indices is None else terms.conv_state_indices.tolist()
    for row, slot in enumerate(slots):
        if 0 <= slot < len(states):
            tokens = x[row] if x.dim() == 3 else x[row, :, None]
            seen, is_ring = 0, terms.cache_seqlens is not None
            if terms.cache_seqlens is not None:
                seen = int(terms.cache_seqlens[row])
            found, state = _sequence(tokens, weight, bias, states[slot].roll(-seen, 1), activation)
            states[slot] = state.roll(seen + tokens.shape[1] if is_ring else 0, 1)
            output[row] = found.view_as(output[row])
    return output, states
