"""Each way through the kernels: loaders, staging, interleaving, split-K and borders."""

from dataclasses import replace

import pytest
import torch

from convolt.convolution.gemm import forward
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.core.views import Operand
from convolution.kernels.kernel_cases import Case, check, problem_on

CASES = {
    "1d": Case((70,), before=1),
    "2d-uneven-channels": Case((7, 9), (24, 72), before=(1, 2), dilation=(1, 2), bias=False),
    "3d-causal": Case((3, 4, 5), kernel=(3, 2, 3), before=(2, 0, 1), after=(0, 1, 1)),
    "channels-need-padding": Case((6, 5), (20, 17), kernel=2, flip=True),
    "strided-even-size": Case((8, 10), (32, 16), stride=2, before=1),
    "strided-odd-size": Case((7, 9), (24, 16), stride=2, before=1),
    "strided-unpadded": Case((23,), stride=2),
    "stride-shares-a-factor-with-dilation": Case((31,), stride=4, dilation=6, before=5),
    "stride-past-the-kernel": Case((11, 9), kernel=(2, 1), stride=(3, 2), after=(0, -1)),
    "kernel-twice-the-stride": Case((6, 16), kernel=(4, 8), stride=(2, 4), before=(1, 2)),
    "taps-in-padding": Case((2, 3, 4), (16, 16), (3, 3, 1), (1, 2, 1), (1, 4, 1), (2, 9, 0)),
    "boxes-in-padding": Case((300,), dilation=280, before=560, batch=1),
    "grouped": Case((5, 6), (24, 16), before=1, groups=3),
    "thin": Case((9, 10), (3, 20), kernel=(3, 4), stride=2, before=1, groups=2),
    "thin-output": Case((9, 10), (16, 3), before=1, flip=True),
    "in-time-only": Case((4, 8, 16), (32, 16), kernel=(3, 1, 1), before=(1, 0, 0)),
    "mixed-modes": Case((3, 6), before=(4, 2), stride=(1, 2), mode=("reflect", "replicate")),
    "thin-modes": Case((2, 3), (2, 3), before=(3, 4), mode=("symmetric", "circular"), groups=2),
}
POINTWISE = {
    "1x1": Case((8, 16), (40, 24), kernel=1),
    "1x1-grouped": Case((128,), (16, 24), kernel=1, groups=2),
    "1x1-strided": Case((7, 8), kernel=1, stride=2),
    "patches": Case((4, 5, 9), (16, 24), kernel=2, stride=2, flip=True),
    "thin-patches": Case((8, 12), (3, 16), kernel=4, stride=4),
    "one-window": Case((2, 3, 4), (3, 24), kernel=(2, 3, 4), stride=(2, 3, 4), bias=False, batch=5),
    "one-window-grouped": Case((2, 4), (4, 8), (2, 4), (2, 4), groups=2, bias=False, flip=True),
    "whole-rows": Case((6, 8), (1, 16), kernel=(2, 8), stride=(2, 8), bias=False),
    "frames": Case((13,), (8, 16), kernel=3, stride=3, bias=False),
}
LAYERS = [
    pytest.param(algorithm, case, id=f"{algorithm}-{name}")
    for algorithm, cases in (("implicit_gemm", CASES), ("direct", CASES), ("pointwise", POINTWISE))
    for name, case in cases.items()
    if algorithm != "direct" or case.channels[0] < 20
]
passes = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
orders = pytest.mark.parametrize("order", ["first", "last"])


@passes
@orders
@pytest.mark.parametrize(("algorithm", "case"), LAYERS)
def test_layer(algorithm, case, order, computes, device):
    if algorithm == "direct":  # it takes one channel at a time, which the interpreter feels
        case = replace(case, channels=(2, 3))
    check(algorithm, problem_on(replace(case, order=order), computes, device))


@passes
@pytest.mark.parametrize(
    "name", ["2d-uneven-channels", "strided-odd-size", "channels-need-padding"]
)
def test_gpu_without_tma(name, computes, device):
    check("implicit_gemm", problem_on(CASES[name], computes, device, tma=False))


@passes
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct"])
@pytest.mark.parametrize("name", ["1d", "thin"])
def test_misaligned_tensors_with_gaps(name, algorithm, computes, device):
    check(algorithm, problem_on(replace(CASES[name], order="gaps"), computes, device))


@passes
@pytest.mark.parametrize("name", ["strided-even-size", "thin"])
@pytest.mark.parametrize(
    ("dtype", "tf32"),
    [
        (torch.float32, False),
        (torch.float32, True),
        (torch.float64, False),
        (torch.bfloat16, False),
    ],
)
def test_dtype(dtype, tf32, name, computes, device):
    problem = problem_on(replace(CASES[name], dtype=dtype, tf32=tf32), computes, device)
    if reason := ALGORITHMS["implicit_gemm"].why_not(problem):
        pytest.skip(reason)
    check("implicit_gemm", problem)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("strided-odd-size", "first"),
        ("kernel-twice-the-stride", "first"),
        ("kernel-twice-the-stride", "last"),
        ("thin", "first"),
        ("thin", "last"),
    ],
)
def test_each_way_to_interleave_phases(name, order, device):
    problem = problem_on(replace(CASES[name], order=order), Pass.INPUT_GRAD, device)
    ways = {each.interleave: each for each in ALGORITHMS["implicit_gemm"].configs(problem)[::-1]}
    assert len(ways) > 1
    check("implicit_gemm", problem, ways.values())


@orders
def test_weight_gradient_with_any_number_of_splits(order, device):
    case = Case((20, 24), before=1, order=order)
    problem = problem_on(case, Pass.WEIGHT_GRAD, device)
    config = ALGORITHMS["implicit_gemm"].configs(problem)[0]
    check("implicit_gemm", problem, [replace(config, split_k=split_k) for split_k in (1, 2, 11)])


@orders
@pytest.mark.parametrize(
    "case",
    [
        Case((3, 11), before=(2, 1), stride=(1, 2), mode=("replicate", "zeros")),
        Case((4, 5), (50, 16), kernel=2, before=1, mode="reflect", batch=1),
        Case((6,), before=2, mode="circular", batch=7, groups=2),
    ],
    ids=["along-a-strided-axis", "along-the-channels", "along-the-batch"],
)
def test_input_gradient_folded_in_pieces(case, order, device, monkeypatch):
    monkeypatch.setattr(forward, "_SMALL_BUFFER_BYTES", 0)
    check("implicit_gemm", problem_on(replace(case, order=order), Pass.INPUT_GRAD, device))


@pytest.mark.parametrize("channels", [36, 40])
def test_a_slice_of_the_channels_keeps_its_neighbours(channels, device):
    """TMA would write on to the next multiple of 16 bytes, which the interpreter does not show."""
    problem = problem_on(Case((4, 8), (16, channels), kernel=(1, 3)), Pass.FORWARD, device)
    wide = Operand.dense((2, 128, *problem.output.shape[2:]), problem.dtype, True)
    problem = replace(problem, output=replace(wide, shape=problem.output.shape))
    configs = ALGORITHMS["implicit_gemm"].configs(problem)
    stored_by_tma = [config for config in configs if config.tma_store]
    assert bool(stored_by_tma) == (channels % 8 == 0)
    check("implicit_gemm", problem, (stored_by_tma or configs)[:1])
