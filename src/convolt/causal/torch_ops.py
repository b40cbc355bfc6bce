"""The same calls by torch's operators: for a CPU, and for whatever transforms or exports them.

None of them reads a tensor's values, so they can be traced, and never wait for a GPU.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.causal.problem import StepTerms, Terms
from convolt.core.activations import activated
from convolt.core.dtypes import sum_dtype
from convolt.core.torch_ops import pulled_back


class Packing(NamedTuple):
    """Both are (batch, tokens)."""

    owners: Tensor  # each token's sequence
    positions: Tensor  # within it; -1 for padding

    @classmethod
    def of(cls, length: int, seq_idx: Tensor | None, cu_seqlens: Any) -> "Packing":
        if seq_idx is None:
            tokens = torch.arange(length, device=cu_seqlens.device)[None]
            seq_idx = (cu_seqlens[:, None] <= tokens).sum(0, keepdim=True) - 1
            seq_idx = seq_idx.where(tokens < cu_seqlens[-1], -1)
        tokens = torch.arange(length, device=seq_idx.device)
        is_first = seq_idx != seq_idx.roll(1, 1)
        starts = (tokens * is_first).cummax(1).values
        return cls(seq_idx.long(), (tokens - starts).where(seq_idx >= 0, -1))


def taps_of(
    x: Tensor, packing: Packing, width: int, dilation: int = 1, states: Tensor | None = None
) -> Iterator[Tensor]:
    """What each tap reads of packed sequences. Selecting, unlike a product, stops a NaN."""
    owners, positions = packing
    if states is not None:  # as rows of channels, with a last one of zeros
        rows = F.pad(states.transpose(1, 2).flatten(0, 1), (0, 0, 0, 1))
        has_state = (positions >= 0) & (owners < len(states))
    for back in range((width - 1) * dilation, -1, -dilation):
        earlier: Any = 0
        if states is not None:
            row = (owners + 1) * (width - 1) + positions - back
            earlier = rows[row.where(has_state & (positions < back), -1)].transpose(1, 2)
        yield torch.where(
            (positions >= back)[:, None], F.pad(x, (back, 0))[..., : x.shape[2]], earlier
        )


def convolved(terms: Terms[Tensor], activation: str | None, skipped: int, length: int) -> Tensor:
    """So many outputs, in the dtype of the sums."""
    dtype = sum_dtype(terms.x.dtype)
    x, weight, bias, states = (each if each is None else each.to(dtype) for each in terms[:4])
    assert x is not None and weight is not None
    weight, width = weight.flatten(1), weight.shape[-1]
    if terms.seq_idx is None and terms.cu_seqlens is None:
        x = _after(states, x, width)
        x = F.pad(x, (-skipped, skipped + length - terms.x.shape[2]))
        return activated(_slid(x, weight, bias), activation)
    packing = Packing.of(length, terms.seq_idx, terms.cu_seqlens)
    total: Any = 0 if bias is None else bias[:, None]
    for tap, values in enumerate(taps_of(x, packing, width, states=states)):
        total = total + weight[:, tap, None] * values
    return activated(total, activation).where((packing.positions >= 0)[:, None], 0)


def _after(states: Tensor | None, x: Tensor, width: int) -> Tensor:
    return F.pad(x, (width - 1, 0)) if states is None else torch.cat([states, x], 2)


def _slid(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv1d` refuses a result without tokens or channels."""
    channels, width = weight.shape
    if channels and x.shape[2] >= width:
        return F.conv1d(x, weight[:, None], bias, groups=channels)
    empty = x[..., width - 1 :] * weight[:, :1]
    return empty if bias is None else empty + bias[:, None]


def final_states(terms: Terms[Tensor], sequences: int) -> Tensor:
    x, held, initial = terms.x, terms.weight.shape[-1] - 1, terms.initial_states
    if initial is None:
        initial = x.new_zeros(sequences, x.shape[1], held)
    length = x.shape[2]
    if terms.seq_idx is None and terms.cu_seqlens is None:
        newest = x[..., max(length - held, 0) :].to(initial.dtype)
        return torch.cat([initial[..., length:], newest], 2)
    owners = Packing.of(length, terms.seq_idx, terms.cu_seqlens).owners[0]
    owners = owners.where((owners >= 0) & (owners < sequences), sequences)
    ends, zeros = torch.arange(1, length + 1, device=x.device), owners.new_zeros(sequences + 1)
    stops = zeros.scatter_reduce(0, owners, ends, "amax")[:-1, None]
    lengths = zeros.scatter_add(0, owners, torch.ones_like(owners))[:-1, None]
    # Each element comes from a row of channels: one of the initial states', or a token.
    rows = torch.cat([initial.transpose(1, 2).flatten(0, 1), x[0].T.to(initial.dtype)])
    back = torch.arange(held, 0, -1, device=x.device)
    older = torch.arange(1, sequences + 1, device=x.device)[:, None] * held + lengths - back
    return rows[torch.where(back <= lengths, sequences * held + stops - back, older)].transpose(
        1, 2
    )


def gradients(
    terms: Terms[Tensor],
    activation: str | None,
    skipped: int,
    grad: Tensor,
    final_grad: Tensor | None,
) -> list[Tensor | None]:
    """Of the first four terms. They can be differentiated again."""
    names = [name for name, each in zip(Terms._fields[:4], terms, strict=False) if each is not None]

    def call(*sources: Tensor) -> Any:
        given = terms._replace(**dict(zip(names, sources, strict=True)))
        output = convolved(given, activation, skipped, grad.shape[2]).to(grad.dtype)
        return output if final_grad is None else (output, final_states(given, len(final_grad)))

    grads: Any = grad if final_grad is None else (grad, final_grad)
    found = pulled_back(call, [getattr(terms, name) for name in names], grads)
    return [*map(dict(zip(names, found, strict=True)).get, Terms._fields[:4])]


def updated(terms: StepTerms[Tensor], activation: str | None) -> Tensor:
    """Writes the state, which records no gradient, and gives the output."""
    x, state, weight, bias, seen, slots = terms
    tokens = x if x.dim() == 3 else x[..., None]
    length, held, device = tokens.shape[2], state.shape[2], x.device
    old = state.detach()
    if slots is not None:  # one that is skipped reads zeros
        has_slot = (slots >= 0) & (slots < len(state))
        slots = slots.long().where(has_slot, len(state))
        old = F.pad(old, (0, 0, 0, 0, 0, 1))[slots]
    if seen is not None:  # so that the oldest token comes first
        order = (seen[:, None] + torch.arange(held, device=device)) % max(held, 1)
        old = old.gather(2, order[:, None].expand_as(old))
    initial = old[..., held - (weight.shape[1] - 1) :]
    output = convolved(Terms(tokens, weight, bias, initial), activation, 0, length).to(x.dtype)

    new = torch.cat([old, tokens.detach().to(state.dtype)], 2)[..., length:]
    if seen is not None:
        order = (torch.arange(held, device=device) - seen[:, None] - length) % max(held, 1)
        new = new.gather(2, order[:, None].expand_as(new))
    if slots is not None:
        output = output.where(has_slot[:, None, None], 0)
        new = F.pad(state.detach(), (0, 0, 0, 0, 0, 1)).index_copy(0, slots, new)[:-1]
    state.detach().copy_(new)
    return output if x.dim() == 3 else output[..., 0]
