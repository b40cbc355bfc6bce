"""The depthwise kernels, in both memory orders."""

from dataclasses import replace

import pytest
import torch

from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolution.kernels.kernel_cases import Case, check, problem_on


def depthwise(size, groups, multiplier=1, **settings):
    return Case(size, (1, multiplier), groups=groups, **settings)


CASES = {
    "3x3": depthwise((6, 16), 8, before=1),
    "causal": depthwise((21,), 6, kernel=4, before=3, after=0),
    "long-rows": depthwise((1021,), 2, kernel=4, before=3),
    "strided": depthwise((7, 12), 4, kernel=(3, 5), stride=2, before=(0, 2), after=(1, 2)),
    "stride-3-dilated": depthwise((8, 20), 3, stride=(2, 3), dilation=(2, 4), before=3, flip=True),
    "3d": depthwise((3, 4, 6), 2, kernel=(2, 3, 3), before=1, bias=False, dtype=torch.float32),
    "in-time-only": depthwise((5, 2, 4), 4, kernel=(3, 1, 1), before=(1, 0, 0)),
    "multiplier": depthwise((5, 8), 2, 3, kernel=2, stride=(2, 1), dtype=torch.float64),
    "one-tap": depthwise((3, 4), 4, kernel=1),
}
passes = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)


@passes
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", CASES)
def test_layer(name, order, computes, device):
    check("depthwise", problem_on(replace(CASES[name], order=order), computes, device))


@passes
def test_misaligned_tensors_with_gaps(computes, device):
    check("depthwise", problem_on(replace(CASES["causal"], order="gaps"), computes, device))


@passes
@pytest.mark.parametrize("order", ["first", "last"])
def test_operands_in_different_orders(order, computes, device):
    first, last = (
        problem_on(replace(CASES["3x3"], order=each), computes, device)
        for each in ("first", "last")
    )
    mixed = (
        replace(first, input=last.input) if order == "last" else replace(last, input=first.input)
    )
    check("depthwise", mixed)


@passes
@pytest.mark.parametrize("order", ["first", "last"])
def test_each_configuration(order, computes, device):
    problem = problem_on(replace(CASES["3x3"], order=order), computes, device)
    check("depthwise", problem, ALGORITHMS["depthwise"].configs(problem))


@passes
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("banded", (51, 51)),
        ("banded", (5, 51)),
        ("strip_gemm", (51, 5)),
        ("strip_gemm", (33, 3)),
        ("depthwise", (51, 2)),
        ("depthwise", (2, 51)),
        ("depthwise", (1, 11)),
    ],
    ids=str,
)
def test_large_kernels_and_strips(name, kernel, order, computes, device):
    size = (56, 70) if device.type == "cuda" else (3, 6)
    before = tuple(taps // 2 for taps in kernel)
    case = depthwise(size, 2, kernel=kernel, before=before, batch=1, order=order)
    check(name, problem_on(case, computes, device))
