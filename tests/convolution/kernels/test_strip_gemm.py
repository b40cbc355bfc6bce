"""The tensor-core kernels for narrow layers."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolution.kernels.kernel_cases import Case, check, problem_on


def channels_first(size, channels, **settings):
    return Case(size, channels, order="first", **settings)


CASES = {
    "stem": channels_first((9, 32), (3, 20), kernel=(3, 5), stride=2, before=(1, 2)),
    "patches": channels_first((8, 16), (3, 16), kernel=4, stride=4),
    "thin-output": channels_first((6, 16), (24, 3), before=1, flip=True),
    "grouped": channels_first((7, 14), (4, 4), before=1, groups=2),
    "depthwise": channels_first(
        (19, 8), (1, 1), kernel=(5, 3), before=(2, 1), groups=2, bias=False
    ),
    "small-map": channels_first((5, 6), (1, 1), kernel=(13, 3), before=(6, 1), groups=2),
    "volume": channels_first(
        (5, 6, 8), (1, 2), kernel=(3, 2, 2), stride=(2, 1, 1), before=(1, 0, 1)
    ),
    "dilated": channels_first(
        (9, 13), (2, 5), kernel=2, stride=(3, 2), dilation=(2, 3), before=(1, 4)
    ),
    "long-rows": channels_first((3, 300), (5, 9), kernel=2, before=0, after=1, batch=1),
    "1d": channels_first((40,), (16, 40), kernel=2, dilation=3, before=3, after=0),
    "1x1": channels_first((4, 6), (3, 16), kernel=1, batch=1),
    "tf32": channels_first((4, 8), (6, 8), before=1, dtype=torch.float32, tf32=True),
}
CHANNELS_LAST = {
    "copied": replace(CASES["grouped"], order="last"),
    "stem": replace(CASES["stem"], order="last"),
    "thin-output": Case((3, 9), (64, 3), before=1),
    "grouped": Case((3, 5), (24, 16), kernel=2, before=1, groups=2, flip=True),
    "tf32": Case((4, 8), (2, 32), before=1, dtype=torch.float32, tf32=True),
}
passes = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)


@passes
@pytest.mark.parametrize("name", CASES)
def test_layer(name, computes, device):
    check("strip_gemm", problem_on(CASES[name], computes, device))


@passes
@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_channels_last(name, computes, device):
    check("strip_gemm", problem_on(CHANNELS_LAST[name], computes, device))


@passes
def test_misaligned_tensors_with_gaps(computes, device):
    check("strip_gemm", problem_on(replace(CASES["grouped"], order="gaps"), computes, device))


@passes
def test_each_width_of_tile(computes, device):
    problem = problem_on(Case((2, 7), (40, 40), kernel=(1, 2), batch=1), computes, device)
    configs = ALGORITHMS["strip_gemm"].configs(problem)[::-1]
    widths = {getattr(each, "block_m", each.block_n): each for each in configs}
    assert {16, 32, 64} <= set(widths)
    check("strip_gemm", problem, widths.values())


@passes
@pytest.mark.parametrize("name", ["grouped", "volume"])
def test_each_pixel_block_and_each_length_of_strip(name, computes, device):
    problem = problem_on(replace(CASES[name], batch=1), computes, device)
    configs = ALGORITHMS["strip_gemm"].configs(problem)[::-1]
    blocks = {(each.pixel_block, getattr(each, "swapped", False)): each for each in configs}
    lengths = {each.strip_length: each for each in configs}
    assert len(blocks) > 1 and len(lengths) > 1
    check("strip_gemm", problem, {*list(blocks.values())[-4:], *lengths.values()})


def test_an_infinity_stays_in_its_sample_its_group_and_its_columns(device):
    x = torch.randn(3, 4, 12, 16, device=device, dtype=torch.float16)
    w = torch.ones(4, 2, 3, 3, device=device, dtype=torch.float16)
    x[1, 0, -1, 8] = torch.inf
    with convolt.options(algorithm="strip_gemm"):
        y = convolt.conv(x, w, padding=1, groups=2)
    assert not y[1, :2, -2:, 7:10].isfinite().any()
    y[1, :2, :, 7:10] = 0
    assert y.isfinite().all()


@pytest.mark.parametrize(
    ("change", "computes", "cause"),
    [
        ({"dtype": torch.float32}, Pass.FORWARD, "TF32"),
        ({"channels": (65, 65)}, Pass.FORWARD, "64 channels"),
        ({"mode": "reflect"}, Pass.INPUT_GRAD, "zero padding"),
        ({"stride": 3}, Pass.INPUT_GRAD, "power of two"),
    ],
)
def test_refusals_name_their_cause(change, computes, cause, device):
    problem = problem_on(replace(CASES["grouped"], **change), computes, device)
    assert cause in ALGORITHMS["strip_gemm"].why_not(problem)
