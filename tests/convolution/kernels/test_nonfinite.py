"""A NaN or Inf reaches exactly the results that it does by the definition."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.core.reference import Guarded
from convolt.core.views import Operand
from convolution.kernels.kernel_cases import (
    GPUS,
    TOLERANCE,
    Case,
    expected,
    problem_on,
    random_tensor,
    with_epilogue,
)

DEPTHWISE = Case((9, 11), (1, 1), kernel=5, before=2, groups=4, order="first")
THIN = Case((7, 10), (3, 8), before=1, order="first")
GROUPS = Case((4, 5), (2, 2), before=1, groups=4)
DENSE = Case((5, 7), before=1)
LAYERS = {
    "dense": ("implicit_gemm", DENSE),
    "dense-strided": ("implicit_gemm", replace(DENSE, stride=2, before=0, order="first")),
    "dense-swapped": ("implicit_gemm", Case((7,), (128, 64), before=1)),
    "dense-reflect": ("implicit_gemm", replace(DENSE, mode="reflect", channels=(3, 4))),
    "patches": ("pointwise", replace(DENSE, kernel=2, stride=2, before=0)),
    "depthwise": ("depthwise", DEPTHWISE),
    "depthwise-last": ("depthwise", replace(DEPTHWISE, order="last", kernel=3, stride=2)),
    "strips-depthwise": ("strip_gemm", DEPTHWISE),
    "strips-strided": ("strip_gemm", replace(THIN, stride=2)),
    "strips-swapped": ("strip_gemm", replace(THIN, channels=(16, 2))),
    "strips-circular": ("strip_gemm", replace(THIN, channels=(2, 2), mode="circular")),
    "banded": ("banded", replace(DENSE, channels=(32, 32))),
    "banded-thin": ("banded", THIN),
    "banded-dilated": ("banded", Case((45,), (1, 1), 9, dilation=2, before=8, groups=2, flip=True)),
    "blocks": ("block_diagonal", GROUPS),
    "blocks-replicate": (
        "block_diagonal",
        Case((9,), (2, 2), before=1, mode="replicate", groups=2, dtype=torch.float32),
    ),
    "columns": ("im2col", replace(DENSE, channels=(3, 4))),
    "winograd": ("winograd", Case((5, 6), (3, 2), before=1, batch=1)),
    "fft": ("fft", Case((30,), (2, 2), 7, stride=2, before=3, groups=2)),
    "direct": ("direct", replace(GROUPS, stride=2)),
}
VALUES = (torch.nan, torch.inf, -torch.inf)


def spoil(tensor, where):
    """Corners show what the padding and a tile's overhang do."""
    if where == "everywhere":
        tensor.fill_(torch.inf)
        return
    tensor[(-1,) * tensor.dim()] = torch.nan
    tensor[(0,) * tensor.dim()] = torch.inf
    if where == "scattered":
        for value in VALUES:
            tensor[tuple(int(torch.randint(size, ())) for size in tensor.shape)] = value


def assert_same_footprint(found, want, tolerance, *, same_kind):
    assert torch.equal(found.isfinite(), want.isfinite())
    if same_kind:
        assert torch.equal(found.isnan(), want.isnan())
        assert torch.equal(found == torch.inf, want == torch.inf)
    found, want = (each.double().nan_to_num(0, 0, 0) for each in (found, want))
    assert (found - want).abs().max() <= tolerance * want.abs().max()


def problem_of(case, computes, device):
    return problem_on(replace(case, bias=computes is Pass.FORWARD), computes, device)


def check_footprints(name, problem, configs=1):
    algorithm, dtype, device = ALGORITHMS[name], problem.dtype, problem.device.torch_device
    is_wgrad = problem.computes is Pass.WEIGHT_GRAD
    places = [(0, "scattered"), (0, "everywhere")]
    if is_wgrad:
        places = [(0, "corners"), (1, "corners"), (1, "everywhere")]
    for config in algorithm.configs(problem)[:configs]:
        prepared = algorithm.prepare(problem, config)
        for operand, where in places:
            tensors = [random_tensor(each, device) for each in problem.inputs]
            spoil(tensors[operand], where)
            bias = problem.bias and random_tensor(problem.bias, device)
            out = Guarded(problem.result, device)
            prepared.run(*tensors, out.tensor, None, bias)
            want = expected(problem, *tensors, bias)
            same_kind = not is_wgrad and where != "everywhere"
            tolerance = TOLERANCE[dtype] * (8 if name == "winograd" else 1)
            assert_same_footprint(out.tensor, want, tolerance, same_kind=same_kind)
            assert out.wipe()


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("layer", LAYERS)
def test_footprint(layer, computes, device):
    name, case = LAYERS[layer]
    problem = problem_of(case, computes, device)
    if reason := ALGORITHMS[name].why_not(problem):
        pytest.skip(reason)
    check_footprints(name, problem, configs=2 if device.type == "cuda" else 1)


@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.INPUT_GRAD], ids=lambda c: c.value)
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": 3, "stride": 2, "before": 0},  # no window reads the last pixel
        {"kernel": 2, "stride": 3, "before": 0},
        {"kernel": 3, "stride": 2, "dilation": 2, "before": 2},
        {"kernel": 3, "before": 4},  # some windows read only padding
    ],
    ids=str,
)
def test_results_with_no_term_stay_finite_amid_overflow(window, computes, device):
    case = replace(Case((20,), (2, 4), order="first"), **window)
    problem = problem_of(case, computes, device)
    names = ("strip_gemm", "banded", "implicit_gemm")
    names = [name for name in names if not ALGORITHMS[name].why_not(problem)]
    assert names
    for name in names:
        check_footprints(name, problem)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("layer", ["strips-depthwise", "banded-thin", "blocks"])
def test_repaired_results_get_their_epilogue(layer, dtype, device):
    """`relu6` makes an Inf finite, and an integer hides a NaN."""
    name, case = LAYERS[layer]
    problem = problem_on(case, Pass.FORWARD, device)
    x, w, bias, residual = (
        random_tensor(each, device) for each in (*problem.inputs, problem.bias, problem.output)
    )
    spoil(x, "scattered")
    fused = with_epilogue(problem, residual=problem.output, activation="relu6")
    fused = replace(fused, output=replace(problem.output, dtype=dtype))
    algorithm = ALGORITHMS[name]
    run = algorithm.prepare(fused, algorithm.configs(fused)[0]).run
    found = run(x, w, None, None, bias, None, residual)
    want = torch.nn.functional.relu6(expected(problem, x, w, bias) + residual)
    if dtype is torch.int8:
        assert (found - want.nan_to_num(0)).abs().max() <= 0.51
    else:
        assert_same_footprint(found, want, TOLERANCE[dtype], same_kind=True)


def test_repair_reads_a_streams_history(device):
    case = Case((3, 9), (2, 4), before=(2, 1), after=(0, 1), bias=False, order="first")
    problem = problem_on(case, Pass.FORWARD, device)
    past = Operand.dense((2, 2, 2, 9), case.dtype)
    x, w, history = (random_tensor(each, device) for each in (*problem.inputs, past))
    history[0, 0, 0, 4] = torch.nan
    streamed, algorithm = replace(problem, history=past), ALGORITHMS["banded"]
    run = algorithm.prepare(streamed, algorithm.configs(streamed)[0]).run
    whole = problem_on(replace(case, size=(5, 9), before=(0, 1)), Pass.FORWARD, device)
    want = expected(whole, torch.cat([history, x], 2), w, None)
    found = run(x, w, None, history, None)
    assert_same_footprint(found, want, TOLERANCE[case.dtype], same_kind=True)


@pytest.mark.parametrize(
    ("name", "case", "computes"),
    [
        ("implicit_gemm", Case((56, 56), (128, 128), before=1, batch=32), Pass.INPUT_GRAD),
        ("implicit_gemm", Case((64, 64), (128, 128), before=1, batch=32), Pass.WEIGHT_GRAD),
        ("pointwise", Case((13, 13), (128, 128), kernel=1), Pass.WEIGHT_GRAD),
        ("depthwise", Case((56, 56), (1, 1), before=1, groups=96), Pass.WEIGHT_GRAD),
        ("banded", replace(DENSE, dtype=torch.int8), Pass.FORWARD),
    ],
)
def test_passes_that_insert_no_zeros_launch_no_repair(name, case, computes):
    problem, algorithm = case.problem(computes, GPUS["sm_90"]), ALGORITHMS[name]
    builds = algorithm.prepare(problem, algorithm.configs(problem)[0]).builds
    assert builds and not any("repair" in build.name for build in builds)


LARGE = {
    "depthwise": ((16, 96, 64, 64), (96, 1, 7, 7), torch.contiguous_format, 49),
    "dense": ((32, 64, 128, 128), (64, 64, 3, 3), torch.contiguous_format, 576),
    "groups": ((32, 128, 56, 56), (128, 4, 3, 3), torch.channels_last, 36),
}


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LARGE)
def test_default_choice_keeps_one_nan_to_its_window(layer, device):
    shape, weight_shape, order, count = LARGE[layer]
    x, w = (torch.randn(each, device=device).bfloat16() for each in (shape, weight_shape))
    x, bias = x.contiguous(memory_format=order), w.new_zeros(len(w))
    settings = {"padding": "same", "groups": shape[1] // weight_shape[1]}
    assert convolt.plan(convolt.conv2d, x, w, bias, **settings).algorithm != "vendor"
    clean = convolt.conv2d(x, w, bias, **settings)
    x[3, 5, 20, 21] = torch.nan
    spoilt = convolt.conv2d(x, w, bias, **settings)
    assert spoilt.isnan().sum() == count
    torch.testing.assert_close(spoilt, clean.where(~spoilt.isnan(), torch.nan), equal_nan=True,
                               atol=2e-3, rtol=1e-2)  # fmt: skip


@pytest.mark.gpu
def test_a_captured_graph_repairs_each_replay_by_its_own_data(device):
    x, w = torch.randn(4, 8, 32, 32, device=device).half(), torch.ones(8, 1, 5, 5).to(device).half()
    graph = torch.cuda.CUDAGraph()
    with convolt.options(algorithm="strip_gemm"):
        clean = convolt.conv2d(x, w, padding=2, groups=8)
        with torch.cuda.graph(graph):
            y = convolt.conv2d(x, w, padding=2, groups=8)
    value = x[1, 2, 9, 9].item()
    for spoilt in (True, False, True):
        x[1, 2, 9, 9] = torch.nan if spoilt else value
        graph.replay()
        assert y.isnan().sum() == 25 if spoilt else torch.equal(y, clean)
