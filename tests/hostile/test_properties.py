"""Seeded properties over shapes, strides and parameters. Every tensor lies between bands of NaN."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import convolt
from convolt.core.devices import describe
from convolt.core.reference import Guarded
from convolt.tools.check import draws
from convolt.tools.check.convolutions import convolution
from convolt.tools.check.draws import padding_of
from convolt.tools.check.operators import OPERATORS


def as_dice(random):
    random.turn, random.sizing = 0, random
    return random


RANDOMS = st.randoms(use_true_random=False).map(as_dice)


def examples(count):
    """The fixtures here only choose an algorithm, so examples may share them."""
    unchecked = list(HealthCheck)
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=unchecked,
    )


def guarded(random, shape, device, *, written=False):
    operand = draws.operand(
        random, tuple(shape), torch.float64, last=random.random() < 0.5, written=written
    )
    return Guarded(operand, device)


def filled(random, shape, device):
    holder = guarded(random, shape, device)
    holder.elements.copy_(torch.randn(holder.elements.shape))
    return holder.tensor


def written(random, shape, device, function, *args, **keywords):
    out = guarded(random, shape, device, written=True)
    result = function(*args, **keywords, out=out.tensor).clone()
    assert out.wipe(), "wrote outside its result"
    return result


def inner(a, b):
    return pytest.approx((a * b).sum().item(), abs=1e-8)


def geometry(random):
    window = replace(draws.window(random, random.randint(1, 3)), flip=random.random() < 0.5)
    keywords = {"stride": window.stride, "dilation": window.dilation, "flip": window.flip}
    keywords |= {"padding": padding_of(window), "padding_mode": window.mode}
    return window, draws.size(random, window, 30), keywords


@examples(40)
@given(random=RANDOMS)
def test_the_three_passes_are_adjoint(random, device):
    window, size, keywords = geometry(random)
    batch, groups, inputs, outputs = (random.randint(1, 3) for _ in range(4))
    x = filled(random, (batch, groups * inputs, *size), device)
    w = filled(random, (groups * outputs, inputs, *window.kernel), device)
    g = filled(random, (batch, groups * outputs, *window.output_size(size)), device)
    keywords["groups"] = groups
    with convolt.options(vendor=device.type == "cpu"):
        y = written(random, g.shape, device, convolt.conv, x, w, **keywords)
        dx = written(random, x.shape, device, convolt.grad.conv_input, x.shape, w, g, **keywords)
        dw = written(random, w.shape, device, convolt.grad.conv_weight, x, w.shape, g, **keywords)
    assert inner(x, dx) == (y * g).sum().item() == inner(w, dw)


@pytest.mark.usefixtures("without_interpreter")
@examples(40)
@given(random=RANDOMS)
def test_fold_is_the_adjoint_of_unfold(random, device):
    window, size, keywords = geometry(random)
    x = filled(random, (random.randint(1, 3), random.randint(1, 3), *size), device)
    columns = convolt.unfold(x, window.kernel, **keywords)
    g = filled(random, columns.shape, device)
    assert (columns * g).sum().item() == inner(x, convolt.fold(g, size, window.kernel, **keywords))


def assert_no_fault(case):
    for probe in case.probes:
        assert probe.fault() is None, f"{probe.name} {probe.config}: {case.title}"


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
@examples(8)
@given(random=RANDOMS)
def test_an_operator_and_its_gradients_match_the_reference(operator, random, device):
    assert_no_fault(operator(random, describe(device)))


@examples(8)
@given(random=RANDOMS)
def test_a_convolution_matches_the_reference(random, device):
    def wanted(algorithm, use, place):
        is_quick = device.type == "cuda" or algorithm in ("implicit_gemm", "depthwise", "vendor")
        return place == 0 and is_quick

    assert_no_fault(convolution(random, describe(device), wanted))
