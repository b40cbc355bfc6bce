"""The algorithms that widen narrow layers with structural zeros."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.rewrites import bands
from convolt.convolution.select import ALGORITHMS
from convolution.kernels.kernel_cases import Case, check, problem_on

BANDED = {
    "stem": Case((7, 22), (3, 20), kernel=(3, 5), stride=2, before=(1, 2)),
    "thin-output": Case((4, 37), (16, 3), before=1, flip=True),
    "depthwise-one-block": Case((5, 14), (1, 1), kernel=(3, 9), before=(1, 4), groups=2),
    "depthwise-wide": Case((150,), (1, 1), kernel=11, dilation=2, before=20, after=3, groups=2),
    "volume": Case((3, 3, 8), (1, 32), kernel=(2, 1, 3), before=(1, 0, 4), bias=False),
    "whole-blocks": Case((3, 32), (32, 6), before=1, dtype=torch.float32, tf32=True),
    "stride-5": Case((2, 43), (1, 16), kernel=(1, 10), stride=(1, 5)),
    "stride-3-grouped": Case((30,), (2, 16), kernel=5, stride=3, before=2, groups=2),
    "stride-3-whole-blocks": Case((96,), (3, 16), kernel=3, stride=3, dilation=2, before=2),
    "padding-past-the-window": Case((8,), (16, 32), kernel=2, stride=2, before=4),
    "pairs-of-96": Case((2, 10), (96, 96), kernel=(1, 3), before=(0, 1), batch=1),
    "pairs-of-phases": Case((2, 12), (128, 32), kernel=(1, 3), stride=2, before=(0, 1), batch=1),
    "grouped": Case((3, 16), (4, 4), kernel=(1, 3), before=(0, 1), groups=2),
}
BLOCK_DIAGONAL = {
    "narrow": Case((4, 5), (4, 8), kernel=(1, 2), before=1, groups=16, flip=True),
    "odd-strided": Case((19,), (3, 5), kernel=4, stride=3, groups=3, before=2, mode="reflect"),
}
passes = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
orders = pytest.mark.parametrize("order", ["first", "last"])


@passes
@orders
@pytest.mark.parametrize("name", BANDED)
def test_banded(name, order, computes, device):
    check("banded", problem_on(replace(BANDED[name], order=order), computes, device))


@passes
@pytest.mark.parametrize("name", ["stem", "padding-past-the-window"])
def test_each_length_of_block(name, computes, device):
    problem = problem_on(BANDED[name], computes, device)
    lengths = {config.width: config for config in ALGORITHMS["banded"].configs(problem)[::-1]}
    assert len(lengths) > 1
    check("banded", problem, lengths.values())


@orders
@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.INPUT_GRAD], ids=lambda c: c.value)
@pytest.mark.parametrize(
    "case",
    [
        Case((98, 6), (3, 16), kernel=3, before=(2, 1), after=(0, 1), batch=1),
        Case((99, 6), (16, 3), kernel=(2, 3), dilation=(2, 1), before=0, after=(1, 2), flip=True),
        Case((20,), (3, 16), kernel=3, before=1, batch=5),
    ],
    ids=["rows", "dilated rows", "samples"],
)
def test_slabs_share_their_scratch(case, computes, order, device, monkeypatch):
    problem = problem_on(replace(case, order=order), computes, device)
    banded = ALGORITHMS["banded"]
    config = banded.configs(problem)[0]
    whole = banded.prepare(problem, config)
    monkeypatch.setattr(bands, "_MOST_WHOLE_BYTES", 0)
    assert len(bands.slabs(LayerViews.of(problem))) == 4
    assert banded.prepare(problem, config).workspace_bytes <= whole.workspace_bytes
    check("banded", problem, [config])


def test_extra_columns_keep_their_taps_in_a_slab_that_is_mostly_padding(device, monkeypatch):
    case = Case((1056, 16), (32, 16), (2, 1), dilation=(32, 1), before=(32, 0), after=0, batch=1)
    problem = problem_on(case, Pass.FORWARD, device)
    configs = ALGORITHMS["banded"].configs(problem)
    monkeypatch.setattr(bands, "_MOST_WHOLE_BYTES", 0)
    check("banded", problem, [next(c for c in configs if c.gemm.extra_n and c.width == 1)])


def test_no_slab_is_left_without_windows(device):
    case = Case((4, 4, 6), (16, 16), (1, 3, 3), before=(0, 1, 1), after=(-1, 1, 1), batch=1)
    assert len(bands.slabs(LayerViews.of(problem_on(case, Pass.INPUT_GRAD, device)))) == 1


@passes
def test_banded_without_tma(computes, device):
    check("banded", problem_on(BANDED["stem"], computes, device, tma=False))


@passes
@orders
@pytest.mark.parametrize("name", BLOCK_DIAGONAL)
def test_block_diagonal(name, order, computes, device):
    problem = problem_on(replace(BLOCK_DIAGONAL[name], order=order), computes, device)
    check("block_diagonal", problem)


@pytest.mark.parametrize("algorithm", ["banded", "block_diagonal"])
@pytest.mark.parametrize("taps", [1, 5])
def test_structural_zeros_keep_an_infinity_in_its_sample(taps, algorithm, device):
    x = torch.randn(3, 14, 2, device=device, dtype=torch.float16).transpose(1, 2)
    w = torch.ones(2, 1, taps, device=device, dtype=torch.float16)
    x[1, :, [0, -1]] = torch.inf
    with convolt.options(algorithm=algorithm):
        y = convolt.conv(x, w, padding="same", groups=2)
    assert y[0::2].isfinite().all()
    assert not y[1, :, [0, -1]].isfinite().any()
