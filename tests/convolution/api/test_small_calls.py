"""Layers that go to torch whole, since ours would cost the host more than they save the GPU."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution.call import bind_call
from convolt.convolution.problem import Geometry, Pass
from convolt.convolution.rules import is_small
from convolt.convolution.select import preference
from convolt.core import plans
from convolt.core.options import Options
from convolution.kernels.kernel_cases import GPUS, Case

PLAIN = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1, "padding_mode": "zeros"}
PLAIN |= {"flip": False, "layout": None, "output_padding": 0, "size": None}


@pytest.fixture
def on_an_h100(monkeypatch, fresh_plans):
    """To the planners. Only calls that torch takes can run."""
    monkeypatch.setattr(plans, "describe", lambda _: GPUS["sm_90"])
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)


def bound(name="conv2d", input=(2, 4, 9, 8), weight=(4, 4, 3, 3), *, dtype=torch.bfloat16, **rest):
    options, order, trains = (rest.pop(key, None) for key in ("options", "order", "trains"))
    x, w = (torch.empty(s, dtype=dtype, memory_format=order) for s in (input, weight))
    is_joined = rest.pop("is_joined", False)
    if trains:
        x.requires_grad_(), w.requires_grad_(trains != "frozen")
    with convolt.options(**options or {}):
        return bind_call(name, x, w, None, tuple((PLAIN | rest).values()), None, is_joined)


@pytest.mark.usefixtures("on_an_h100")
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_torch_is_told_the_same_layer(name):
    x, told = torch.randn(2, 4, 8), 0
    paddings = (0, 2, "same", "causal", "valid", ((0, 1),), ((2, 1),))
    for taps, stride, dilation, padding in product((1, 2, 3), (1, 2, 3), (1, 2), paddings):
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
        if name == "conv_transpose1d" and padding == 2:
            settings["output_padding"] = stride - 1
        w, raw = torch.randn(4, 2, taps), tuple((PLAIN | settings).values())
        if (found := bind_call(name, x, w, None, raw)).plan is None:
            told += 1
            general = getattr(convolt, name[:-2])(x, w, **settings)
            torch.testing.assert_close(found.run(x, w, None), general)
    assert told > 60


@pytest.mark.usefixtures("on_an_h100")
@pytest.mark.parametrize(
    "changes",
    [
        {"name": "conv"},
        {"input": (4, 9, 8)},
        {"input": (0, 4, 9, 8)},
        {"input": (64, 4, 512, 512)},
        {"dtype": torch.complex64},
        {"options": {"vendor": False}},
        {"options": {"workspace_limit": 2**30}},
        {"options": {"exact_nonfinite": True}},
    ],
    ids=str,
)
def test_the_rest_stays_with_us(changes):
    assert bound().is_torchs
    found = bound(**changes)
    assert found is None or not found.is_torchs


@pytest.mark.usefixtures("on_an_h100")
@pytest.mark.parametrize(
    "changes",
    [
        {"padding": "causal"},
        {"padding": "same", "stride": 2},
        {"padding_mode": "reflect"},
        {"flip": True},
        {"name": "conv_transpose2d", "padding": ((0, 1), (0, 1))},
        {"trains": "frozen"},
    ],
    ids=str,
)
def test_what_only_a_layers_own_code_can_give_to_torch(changes):
    found = bound(**changes)
    assert found.is_torchs and found.plan.algorithm == "vendor"


LAST = torch.channels_last


@pytest.mark.usefixtures("on_an_h100")
@pytest.mark.parametrize(
    ("input", "weight", "groups", "order", "trains", "is_torchs"),
    [
        ((128, 96, 56, 56), (96, 1, 7, 7), 96, LAST, True, False),
        ((64, 512, 14, 14), (512, 1, 27, 27), 512, None, True, False),
        ((128, 256, 56, 56), (64, 256, 1, 1), 1, None, True, False),
        ((128, 72, 28, 28), (40, 72, 1, 1), 1, None, False, False),  # which saves the host time too
        ((128, 72, 28, 28), (40, 72, 1, 1), 1, None, True, True),
        ((128, 1024, 14, 14), (256, 1024, 1, 1), 1, LAST, True, True),  # only one pass would gain
        ((128, 256, 14, 14), (256, 256, 3, 3), 1, LAST, False, True),  # cuDNN ties
        ((512, 256, 56, 56), (256, 256, 3, 3), 1, LAST, "frozen", False),  # to drop the input
    ],
)
def test_the_choice_counts_host_time(input, weight, groups, order, trains, is_torchs):
    settings = {"groups": groups, "padding": weight[-1] // 2, "order": order, "trains": trains}
    assert bound("conv2d", input, weight, **settings).is_torchs == is_torchs


@pytest.mark.usefixtures("on_an_h100")
@pytest.mark.parametrize(
    ("changes", "is_torchs"),
    [
        ({}, False),
        ({"order": None}, False),
        ({"is_joined": False}, True),
        ({"dtype": torch.float32}, True),
        ({"input": (256, 256, 14, 14)}, True),  # long enough for the GPU's time to count
    ],
    ids=str,
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_short_layer_in_a_block_takes_our_kernels(changes, is_torchs, trains):
    layer = {"input": (8, 256, 14, 14), "weight": (256, 256, 3, 3), "order": LAST}
    found = bound(**layer | {"trains": trains, "is_joined": True} | changes)
    assert found.is_torchs == is_torchs
    assert is_torchs or (found.plan.program.launches and found.plan.may_fall_back)


def test_the_rules_give_every_pass_of_a_small_layer_to_the_vendor():
    choice, small = random.Random(0).choice, 0
    for _ in range(400):
        channels = tuple(choice((1, 1, 3, 16, 48, 64, 256)) for _ in range(2))
        size, groups = (choice((16, 64, 200)),) * 2, choice((1, 1, 32))
        batch, order = choice((1, 8, 64)), choice(("first", "last"))
        case = Case(size, channels, choice((1, 3, 7)), groups=groups, batch=batch, order=order)
        problems = [case.problem(computes, GPUS["sm_90"]) for computes in Pass]
        shapes = (problems[0].input.shape, problems[0].weight.shape, problems[0].output.shape)
        if is_small(Geometry(case.window, groups, *shapes)):
            small += 1
            assert {preference(problem, Options())[0] for problem in problems} == {"vendor"}, case
    assert 100 < small < 300


@pytest.mark.gpu
def test_torch_records_the_gradient_and_errors_stay_ours(device):
    x, w = (torch.randn(2, 2, 3, 3, device=device, requires_grad=True) for _ in range(2))
    assert type(convolt.conv2d(x, w).grad_fn) is type(F.conv2d(x, w).grad_fn)
    with convolt.options(vendor=False):
        assert type(convolt.conv2d(x, w).grad_fn) is not type(F.conv2d(x, w).grad_fn)
    with pytest.raises(ValueError, match="one value per output channel"):
        convolt.conv2d(x, w, x.new_ones(1))
    with pytest.raises(TypeError, match="weight"):
        convolt.conv2d(x, w.half())
    for others in ((w.to("meta"),), (w, torch.ones(2, device="meta"))):
        with pytest.raises(ValueError, match="meta"):
            convolt.conv2d(x, *others)


def test_a_frozen_layer_does_not_keep_its_input(device):
    leaf, w = torch.randn(2, 2, 2, 3, 3, device=device)
    x = leaf.requires_grad_().clone()
    y = convolt.conv2d(x, w)
    x.zero_()
    (grad,) = torch.autograd.grad(y.sum(), leaf)
    torch.testing.assert_close(grad, w.sum(0).expand_as(grad))
