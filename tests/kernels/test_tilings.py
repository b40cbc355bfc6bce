"""Every tiling that ships. A compiler can get one tile shape wrong, so a GPU runs them at size."""

from dataclasses import replace

import pytest
import torch

from convolt.algorithms.registry import ALGORITHMS
from convolt.problems.conv import Pass
from kernels.kernel_cases import Case, check, problem_on

GEMM = ALGORITHMS["implicit_gemm"]


def distinct_kernels(configs):
    """A weight gradient's splits are an argument of one kernel."""
    return {replace(c, splits=1) if hasattr(c, "splits") else c: c for c in configs[::-1]}.values()


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
def test_each_tiling_on_a_small_layer(computes, device):
    problem = problem_on(Case((5, 6), (32, 16), kernel=(1, 3), stride=(1, 2)), computes, device)
    check(GEMM.name, problem, distinct_kernels(GEMM.configs(problem)))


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
