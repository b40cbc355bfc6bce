"""Long 1-D kernels as products of spectra."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolution.kernels.kernel_cases import (
    GPUS,
    Case,
    check,
    expected,
    problem_on,
    random_tensor,
    with_epilogue,
)

FFT = ALGORITHMS["fft"]
CASES = {
    "causal": Case((40,), (1, 1), 40, before=39, after=0, groups=3, dtype=torch.float32),
    "strided": Case((50,), (2, 3), 7, 3, 2, before=4, after=1, groups=2, order="first", flip=True),
    "unread": Case((23,), (3, 2), 4, 5, dtype=torch.float64, order="gaps"),
    "reflect": Case((9,), (2, 2), 12, before=11, after=3, mode="reflect"),
}


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("name", CASES)
def test_every_pass(name, computes, device):
    check("fft", problem_on(CASES[name], computes, device))


def test_a_stream_with_an_epilogue(device):
    case = Case((10,), (2, 3), 6, before=5, after=0)
    problem, past = problem_on(case, Pass.FORWARD, device), case.operand((2, 2, 5))
    operands = (*problem.inputs, past, problem.bias, problem.output)
    x, w, history, bias, residual = (random_tensor(each, device) for each in operands)
    history[0, 1, 2] = torch.nan
    fused = with_epilogue(
        replace(problem, history=past), residual=problem.output, activation="relu"
    )
    found = FFT.prepare(fused, None).run(x, w, None, history, bias, None, residual)
    whole = problem_on(replace(case, size=(15,), before=0), Pass.FORWARD, device)
    want = (expected(whole, torch.cat([history, x], 2), w, bias) + residual).relu()
    torch.testing.assert_close(found, want.half(), equal_nan=True)


def test_it_refuses_images_and_integers():
    assert "1-D" in FFT.why_not(Case((9, 9)).problem(Pass.FORWARD, GPUS["sm_90"]))
    integers = Case((9,), dtype=torch.int8).problem(Pass.FORWARD, GPUS["sm_90"])
    assert "real floats" in FFT.why_not(integers)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_long_kernel_errs_as_rounding_does(dtype, device):
    x, w = (torch.randn(2, 1, n, device=device).to(dtype) for n in (30_000, 20_001))
    want = torch.conv1d(x.double(), w.double())
    with convolt.options(algorithm="fft"):
        found = convolt.conv1d(x, w)
    assert torch.dist(found.double(), want) < 1.1 * torch.dist(want.to(dtype).double(), want)
