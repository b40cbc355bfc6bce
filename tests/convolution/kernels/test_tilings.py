"""Every tiling that ships. A compiler can get one tile shape wrong, so a GPU runs them at size."""

from dataclasses import replace

import pytest
import torch

from convolt.convolution.gemm.wgrad import with_wide_side_as_rows
from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.runtime.recorder import Recorder
from convolution.kernels.kernel_cases import Case, check, problem_on

GEMM = ALGORITHMS["implicit_gemm"]


def distinct_kernels(configs):
    """A weight gradient's split-K is an argument of one kernel."""
    kernels = {replace(c, split_k=1) if hasattr(c, "split_k") else c: c for c in configs[::-1]}
    return kernels.values()


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
def test_each_tiling_on_a_small_layer(computes, device):
    problem = problem_on(Case((5, 6), (32, 16), kernel=(1, 3), stride=(1, 2)), computes, device)
    check(GEMM.name, problem, distinct_kernels(GEMM.configs(problem)))


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.INPUT_GRAD], ids=lambda c: c.value)
def test_extra_accumulators_cover_what_their_tiles_leave(computes, order, device):
    """The last extra rows overhang the channels, and some extra columns have no box."""
    channels = (16, 328) if computes is Pass.FORWARD else (328, 16)
    case = Case((7, 32), channels, kernel=(1, 2), before=(0, 1), after=0, batch=3, order=order)
    problem = problem_on(case, computes, device)
    configs = [c for c in GEMM.configs(problem) if c.extra_m or c.extra_n]
    assert any(c.extra_m for c in configs) and any(c.extra_n for c in configs)
    check(GEMM.name, problem, configs)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": 3, "before": 1},
        {"kernel": (2, 3), "before": (1, 0), "after": (0, 4), "dilation": (1, 2), "flip": True},
    ],
    ids=["plain", "lopsided"],
)
def test_a_narrow_gradient_slides_over_the_input(window, order, device):
    problem = problem_on(Case((5, 8), (144, 64), order=order, **window), Pass.WEIGHT_GRAD, device)
    swapped = with_wide_side_as_rows(Recorder(problem.device), LayerViews.of(problem))
    assert swapped.out_channels == 144
    check(GEMM.name, problem, GEMM.configs(problem)[:2])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("size", "stride"), [((6, 8), 2), ((7, 9), (2, 3)), ((4, 5, 6), (1, 2, 2))]
)
def test_strided_1x1_gradient_is_spread_by_a_second_kernel(size, stride, groups, device):
    case = Case(size, kernel=1, stride=stride, groups=groups, bias=False, order="first")
    problem = problem_on(case, Pass.INPUT_GRAD, device)
    recorder = Recorder(problem.device)
    GEMM.lower(recorder, LayerViews.of(problem), GEMM.configs(problem)[0])
    assert recorder.launches[-1].build.name == "spread_windows"
    check(GEMM.name, problem)


@pytest.mark.gpu
@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    "case",
    [
        Case((40, 64), (192, 320), before=1, batch=16, dtype=torch.bfloat16),
        Case((56, 56), (128, 128), stride=2, before=1, batch=48),
        Case((32, 64), (96, 160), before=1, batch=24, dtype=torch.float32, tf32=True),
    ],
    ids=["bfloat16", "strided", "tf32"],
)
def test_each_tiling_on_many_waves_of_tiles(case, order, computes, device):
    problem = problem_on(replace(case, order=order), computes, device)
    check(GEMM.name, problem, distinct_kernels(GEMM.configs(problem)))
