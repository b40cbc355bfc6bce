"""Calls of the two causal functions beside their float64 references."""

import torch

import convolt
from convolt.causal import reference
from convolt.causal.problem import StepTerms, Terms
from norm.norm_checks import assert_near, ordered

# With empty sequences at both ends and within, and some that are shorter than any state.
LENGTHS = (0, 1, 2, 0, 13, 1, 0)


def packing_of(kind, length, device, batch=1):
    """The keyword, and the number of sequences."""
    if kind is None:
        return {}, batch
    lengths = torch.tensor([*LENGTHS[:-1], length - sum(LENGTHS), 0], device=device)
    if kind == "cu_seqlens":
        return {kind: torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()}, len(lengths)
    seq_idx = torch.repeat_interleave(lengths).int()
    seq_idx[5:7] = -1
    seq_idx[7:16] = 3  # so that 4 does not come twice
    return {kind: torch.stack([seq_idx.roll(row) for row in range(batch)])}, len(lengths)


def make_terms(device, shape, width, order="last", packing=None, states=False, dtype=torch.float32):
    """Weights and states are float32, or as wide as the input."""
    batch, channels, length = shape
    if packing == "cu_seqlens" or (packing and states):
        batch = 1
    named, sequences = packing_of(packing, length, device, batch)
    wide = {"device": device, "dtype": torch.promote_types(dtype, torch.float32)}
    x = ordered(torch.randn(batch, channels, length, device=device).to(dtype), order)
    weight, bias = torch.randn(channels, width, **wide) / width**0.5, torch.randn(channels, **wide)
    initial = torch.randn(sequences, channels, width - 1, **wide) if states else None
    return Terms(x, weight, bias, initial, **named)


def convolve(terms, activation="silu", function=convolt.causal_conv1d_fn):
    """The output and, with initial states, the final ones."""
    x, weight, bias, initial, seq_idx, cu_seqlens = terms
    rest = initial, initial is not None, None, activation
    results = function(x, weight, bias, seq_idx, *rest, cu_seqlens=cu_seqlens)
    return [results] if initial is None else [*results]


def check(terms, activation="silu", function=convolt.causal_conv1d_fn, grads=None):
    """The results and every gradient."""

    def as_leaves(convert):
        leaves = [t if t is None else convert(t.detach()).requires_grad_() for t in terms[:4]]
        return Terms(*leaves, *terms[4:]), [each for each in leaves if each is not None]

    (ours, leaves), (wide, wide_leaves) = as_leaves(lambda t: t), as_leaves(torch.Tensor.double)
    results = convolve(ours, activation, function)
    expected = reference.convolved(wide, activation, len(results[-1]))[: len(results)]
    grads = grads or [torch.randn_like(each) for each in results]
    found = [*results, *torch.autograd.grad(results, leaves, grads)]
    expected += torch.autograd.grad(expected, wide_leaves, [each.double() for each in grads])
    assert results[0].dtype == terms.x.dtype
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        if other.numel():
            assert_near(one.detach(), other.detach(), terms.x.dtype)
    return found


def step(terms, activation="silu", function=convolt.causal_conv1d_update):
    return function(*terms[:4], activation, *terms[4:])


def make_step(device, width, held, tokens, ring=False, slots=False, dtype=torch.float32):
    """Three sequences, of which slots skip the second. `tokens` may be None."""
    x = torch.randn(3, *(() if tokens is None else (tokens,)), 5, device=device).to(dtype)
    return StepTerms(
        x.transpose(1, -1),
        torch.randn(6 if slots else 3, 5, held, device=device),
        torch.randn(5, width, device=device) / width**0.5,
        torch.randn(5, device=device),
        torch.tensor([0, 7, 1001], device=device, dtype=torch.int32) if ring else None,
        torch.tensor([4, -1, 2], device=device, dtype=torch.int32) if slots else None,
    )


def check_step(terms, activation="silu", function=convolt.causal_conv1d_update):
    expected, state = reference.updated(terms, activation)
    output = step(terms, activation, function)
    assert output.shape == terms.x.shape and output.dtype == terms.x.dtype
    assert_near(output.detach(), expected.detach(), output.dtype)
    assert torch.equal(terms.conv_state.double(), state)
