"""Wild offsets, NaN and Inf."""

from dataclasses import replace

import pytest
import torch

from deform.deform_checks import NAMES, SMALL, assert_near, leaves

DEPTHWISE = replace(SMALL, channels=(6, 6), groups=6, offset_groups=2)
WILD = [torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**30 - 64, 1e6, -1e6]


def test_wild_offsets_sample_zeros(algorithm, device):
    tensors = SMALL.tensors(device)
    places = torch.randperm(tensors["offset"].numel())[: 4 * len(WILD)].to(device)
    ours, exact = leaves(tensors), leaves(tensors, dtype=torch.float64)
    ours["offset"].data.view(-1)[places] = torch.tensor(4 * WILD, device=device)
    exact["offset"].data.view(-1)[places] = 100
    result, expected = SMALL.run(ours), SMALL.expect(exact)
    (result.square().sum() + expected.square().sum()).backward()
    assert_near(result, expected, 1e-5)
    for name in NAMES:
        assert_near(ours[name].grad, exact[name].grad, 1e-5, name)


@pytest.mark.parametrize("name", ["offset", "mask"])
def test_a_nan_position_reaches_its_own_pixel_only(name, algorithm, device):
    tensors = SMALL.tensors(device)
    tensors[name][1, 3, 2, 1] = torch.nan
    ours = leaves(tensors)
    result = SMALL.run(ours)
    expected = torch.zeros_like(result, dtype=torch.bool)
    expected[1, :, 2, 1] = True
    assert torch.equal(result.isnan(), expected)
    result.backward(torch.ones_like(result))
    assert ours["weight"].grad.isnan().any()
    assert all(ours[key].grad[0].isfinite().all() for key in ("input", "offset", "mask"))


@pytest.mark.parametrize("case", [SMALL, DEPTHWISE], ids=["dense", "depthwise"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_pixel_keeps_to_its_footprint(value, case, algorithm, device):
    tensors = case.tensors(device)
    tensors["offset"][0].zero_()  # where a neighbour has a share of exactly nothing
    impulses = torch.zeros_like(tensors["input"])
    impulses[:, 1, 1, 1] = 1
    ones = torch.ones_like(tensors["weight"])
    reach = case.expect(tensors | {"input": impulses, "weight": ones, "bias": None, "mask": None})
    tensors["input"][:, 1, 1, 1] = value
    assert torch.equal(case.run(tensors).isfinite(), reach == 0)
