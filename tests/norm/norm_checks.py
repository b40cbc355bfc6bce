"""A norm's call beside its float64 reference."""

import torch

from convolt.core.views import lies_last
from convolt.norm import reference
from convolt.norm.api import normalize
from convolt.norm.bound import bind
from convolt.norm.problem import Normalization, Output, Over, Terms

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

NORMS = {
    "batch": Normalization(Over.BATCH, 1e-5, momentum=0.25),
    "running": Normalization(Over.NOTHING, 1e-3),
    "group": Normalization(Over.GROUP, 1e-6, groups=2),
    "layer": Normalization(Over.CHANNELS, 1e-6),
    "rms": Normalization(Over.CHANNELS, 1e-6, center=False),
}


def ordered(tensor, order):
    if order == "last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if order == "gaps":
        return torch.cat([tensor, tensor[..., :1]], -1)[..., :-1]
    return tensor


def make_terms(norm, shape, device, dtype=torch.float32, order="first", residual=None, affine=True):
    """`residual` is its memory order."""

    def activations(order):
        return ordered(
            (torch.randn(shape, device=device) * 2 + 1).to(dtype), order
        ).requires_grad_()

    def per_channel():
        wide = torch.promote_types(dtype, torch.float32)
        return torch.rand(shape[1], device=device, dtype=wide) + 0.5

    weight, bias = (per_channel().requires_grad_() if affine else None for _ in range(2))
    running = (per_channel(), per_channel()) if norm.over in (Over.BATCH, Over.NOTHING) else ()
    return Terms(activations(order), weight, bias, residual and activations(residual), *running)


def assert_near(found, expected, dtype):
    """Relative to the largest value, since sums cancel."""
    tolerance = TOLERANCES[dtype] * max(expected.nan_to_num(0, 0, 0).abs().max().item(), 1e-2)
    assert torch.equal(found.isfinite(), expected.isfinite())
    finite = expected.isfinite()
    torch.testing.assert_close(found.double()[finite], expected[finite], rtol=0, atol=tolerance)


def check(norm, terms, output=None, grad=None, algorithm="triton"):
    """The result, its memory order and every gradient."""
    input = terms.input
    output = output or Output(input.dtype, input.dim() > 2 and lies_last(input))
    wide = Terms(
        *(t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in terms)
    )
    expected = reference.normalized(norm, wide)
    assert bind(norm, output, terms).plan.algorithm == algorithm
    found = normalize(norm, output, terms)
    assert found.dtype == output.dtype
    assert (found.movedim(1, -1) if output.channels_last else found).is_contiguous()
    coarsest = max(input.dtype, output.dtype, key=TOLERANCES.get)
    assert_near(found, expected, coarsest)
    places = [i for i, each in enumerate(terms) if each is not None and each.requires_grad]
    if places:
        grad = torch.randn_like(found) if grad is None else grad
        ours = torch.autograd.grad(found, [terms[i] for i in places], grad)
        theirs = torch.autograd.grad(expected, [wide[i] for i in places], grad.double())
        for one, other in zip(ours, theirs, strict=True):
            assert_near(one, other, coarsest)
    return found
