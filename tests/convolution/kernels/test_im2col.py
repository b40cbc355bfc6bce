"""Columns in pieces."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.runtime.recorder import Recorder
from convolution.kernels.kernel_cases import GPUS, Case, check, problem_on

IM2COL = ALGORITHMS["im2col"]
each_pass = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)


@each_pass
@pytest.mark.parametrize(
    ("case", "piece"),
    [
        (Case((5, 6), (4, 6), before=1, groups=2, batch=3, order="first"), (2, 99, 99)),
        (Case((9, 8), (16, 3), (3, 2), (2, 3), (1, 2), before=2, batch=1, flip=True), (1, 4, 3)),
        (Case((7, 5), (3, 4), before=2, mode=("zeros", "reflect"), batch=1), (1, 4, 99)),
        (Case((17,), (2, 2), 2, 3, before=3, mode="replicate", batch=1), (1, 4)),
        (Case((12, 11), (2, 2), before=1, mode=("reflect", "symmetric"), batch=1), (1, 5, 10)),
    ],
    ids=["batch", "sample", "borders", "cut border", "cut borders"],
)
def test_ragged_pieces_add_up(case, piece, computes, device):
    problem = problem_on(case, computes, device)
    is_input = computes is Pass.INPUT_GRAD
    sizes = (problem.input if is_input else problem.output).shape
    channels = min(case.channels[0], 9) if is_input else case.channels[1]
    check(IM2COL.name, problem, [(channels, *map(min, piece, (sizes[0], *sizes[2:])))])


@each_pass
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_every_piece_of_a_huge_sample_fits_the_limit(mode, computes, monkeypatch):
    case = Case((5, 121, 203), (40, 24), before=1, mode=mode, batch=1, bias=False, order="first")
    problem = replace(case.problem(computes, GPUS["sm_90"]), workspace_limit=25_000_000)
    prepared = IM2COL.prepare(problem, IM2COL.configs(problem)[0])
    scratch = []
    monkeypatch.setattr(
        Recorder, "submit", lambda recorder, *_: scratch.append(recorder.scratch_bytes)
    )
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    prepared.run(*[torch.zeros(())] * 2, torch.zeros(()), None, None)
    assert len(scratch) > 4
    assert max(scratch) <= prepared.workspace_bytes <= problem.workspace_limit


@pytest.mark.parametrize("algorithm", ["im2col", "col2im"])
def test_either_name_trains_under_a_limit(algorithm, device):
    x = torch.randn(3, 4, 6, 7, device=device, requires_grad=True)
    w = torch.randn(4, 3, 3, 3, device=device, requires_grad=True)
    results = []
    for options in ({"algorithm": algorithm, "workspace_limit": 30_000}, {"algorithm": "vendor"}):
        with convolt.options(**options):
            y = convolt.conv_transpose(x, w, stride=2, groups=2)
        results.append((y, torch.autograd.grad(y, (x, w), y)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
