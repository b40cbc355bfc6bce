"""A NaN or Inf reaches just the gradients whose terms hold it.

A corner that lies outside the input, or has no share, is no term. A sample of zeros is one, as
zero padding is in a convolution's weight gradient.
"""

from dataclasses import replace

import pytest
import torch

from convolt.deform import algorithms
from deform.deform_checks import NAMES, Case, leaves

DENSE = Case((5, 6), (4, 6), groups=2, offset_groups=4)
CASES = {
    "dense": DENSE,
    "depthwise": replace(DENSE, channels=(4, 4), groups=4, offset_groups=2, stride=2),
    "volume": Case((3, 3, 4), (2, 2), (2, 1, 2), mask=False),
}


@pytest.fixture(params=["triton", "numba", "torch", "differentiable"])
def forced(request, device, only, monkeypatch):
    """Forces each path in turn. Gives its device, and `create_graph`, which forces the last."""
    only(request.param)
    monkeypatch.setattr(algorithms, "_FEWEST_CPU_SAMPLES", 0)
    if request.param == "triton":
        return device, False
    return torch.device("cpu"), request.param == "differentiable"


def both_passes(function, tensors, grad, create_graph=False):
    tensors = leaves(tensors)
    result = function(tensors)
    given = {name: tensors[name] for name in NAMES if tensors[name] is not None}
    grads = torch.autograd.grad(result, list(given.values()), grad, create_graph=create_graph)
    return dict(zip(["result", *given], [result, *grads], strict=True))


@pytest.mark.parametrize("spoilt", ["input", "grad"])
@pytest.mark.parametrize("name", CASES)
def test_only_what_depends_on_a_value_is_spoilt(name, spoilt, forced):
    case, (device, create_graph) = CASES[name], forced
    for value in (torch.nan, -torch.inf):
        tensors = replace(case, dtype=torch.float64).tensors()
        offset = tensors["offset"]
        offset.copy_(offset.where(torch.rand_like(offset) < 0.5, offset.round()))  # no share
        grad = torch.randn_like(case.expect(tensors))
        target = (grad if spoilt == "grad" else tensors["input"]).view(-1)
        places = [0, *torch.randint(len(target), (2,)).tolist()]

        # The reference multiplies by zeros, so it is asked what changes with finite values.
        before = both_passes(case.expect, tensors, grad)
        target[places] += torch.rand(3) + 1
        after = both_passes(case.expect, tensors, grad)
        target[places] = value
        narrow = {
            key: t if t is None else t.to(device, torch.float32) for key, t in tensors.items()
        }
        results = both_passes(case.run, narrow, grad.to(device, torch.float32), create_graph)
        for key in results:
            found, is_reached = results[key].cpu(), (after[key] - before[key]).abs() > 1e-13
            if key == "weight":
                is_reached[~grad.transpose(0, 1).flatten(1).sum(1).isfinite()] = True
            assert torch.equal(~found.isfinite(), is_reached), key
            kept = found[~is_reached].double(), before[key][~is_reached]
            torch.testing.assert_close(*kept, atol=1e-4, rtol=1e-4)
