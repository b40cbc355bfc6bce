"""Torch's FLOP counter and profiler see our operators."""

import subprocess
import sys

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import convolt
from ecosystem.models import gradients, small_model


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_model_counts_as_it_did(context):
    model, x = small_model().eval(), torch.randn(2, 3, 12, 12)
    with context():
        expected = flops(lambda: model(x))
    convolt.accelerate(model, fuse=True, channels_last=True)
    with context():
        assert flops(lambda: model(x)) == expected > 0


def test_each_gradient_counts_as_the_forward_pass():
    model, x = convolt.accelerate(small_model()), torch.randn(2, 3, 12, 12, requires_grad=True)
    assert flops(lambda: gradients(model, x)) == 3 * flops(lambda: model(x))


def test_an_epilogue_and_deformation_add_nothing():
    x, w = torch.randn(2, 4, 6, 6), torch.randn(6, 2, 3, 3)
    offset = torch.zeros(2, 18, 4, 4, requires_grad=True)
    expected = flops(lambda: torch.conv2d(x, w, groups=2))
    assert flops(lambda: convolt.conv(x, w, groups=2, activation="gelu")) == expected
    assert flops(lambda: convolt.deform_conv(x, offset, w)) == expected
    assert flops(lambda: convolt.deform_conv(x, offset, w).sum().backward()) == 2 * expected


def test_the_counter_may_be_imported_before_or_after():
    script = """
import sys, torch, convolt
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils import flop_counter
assert torch.ops.convolt.convolution in flop_counter.flop_registry

seen = []
convolt.compat.after_import.after_import(flop_counter.__name__, "a test", seen.append)
assert seen == [flop_counter]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def events(function):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function()
    return {event.key: event.count for event in profiler.key_averages()}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_profiler_names_each_layer_and_its_algorithm(context, device):
    model = convolt.accelerate(small_model().to(device))
    x = torch.randn(2, 3, 12, 12, device=device)
    with context(), convolt.options(algorithm="vendor"):
        found = events(lambda: model(x))
    assert found["convolt.conv_forward (vendor)"] + found["convolt.conv_input_grad (vendor)"] == 5


def test_the_profiler_names_every_operator(device):
    x, weight = torch.randn(2, 4, 8, 8, device=device), torch.randn(4, 4, 3, 3, device=device)
    x, weight = x.requires_grad_(), weight.requires_grad_()

    def step():
        y = convolt.conv(convolt.to_channels_last(x), weight, padding=1)
        y = convolt.deform_conv(y, y.new_zeros(2, 18, 8, 8), weight, padding=1)
        y = convolt.gaussian_blur(y, 3, layout="NCHW")
        convolt.unfold(y, 3).sum().backward()

    with convolt.options(algorithm="vendor"):
        names = {name.removeprefix("convolt.") for name in events(step)}
    assert names >= {
        *(f"conv_{name} (vendor)" for name in ("forward", "input_grad", "weight_grad")),
        *("deform_conv", "deform_conv_backward", "separable_filter", "unfold", "fold", "reorder"),
    }


def test_the_profiler_lists_the_operators_under_a_mode():
    model, x = convolt.accelerate(small_model()), torch.randn(2, 3, 12, 12)
    with torch.no_grad(), BaseTorchFunctionMode():
        found = events(lambda: model(x))
    assert [found[f"convolt::{name}"] for name in ("convolution", "max_pool", "slide")] == [5, 1, 1]
