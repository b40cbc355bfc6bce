"""`activation(conv * scale + bias + residual)` in every algorithm."""

import pytest
import torch

import convolt
from convolt.convolution.select import ALGORITHMS
from convolt.core.epilogue import Norm
from convolt.core.views import Operand
from convolution.api.checks import DISTINCT, Layer, assert_matches
from convolution.fused.fused_checks import CASES, DEFINITIONS, FusedCase, arranged, defined, random
from convolution.kernels.kernel_cases import with_epilogue


def test_cases_cover_every_algorithm():
    assert {case.algorithm for case in CASES.values()} >= set(DISTINCT)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", CASES)
def test_whole_epilogue(name, order, device):
    case = CASES[name]
    x, w = case.operands(device, torch.float16, order)
    bias, scale = torch.randn(2, case.shape[1], device=device)
    residual = arranged(random(case.shape, device, torch.float16) * 4, order)
    terms = {"scale": scale, "residual": residual, "activation": "silu"}
    result = case.run(x, w, bias.half(), **terms)
    assert result.dtype is torch.float16
    assert_matches(result, defined(case.exact(x, w), bias.half(), **terms))


@pytest.mark.parametrize("name", CASES)
def test_batch_norm_is_read_in_the_epilogue(name, device):
    """Its terms are wider than the operands, as under autocast."""
    case, order, is_affine = CASES[name], ["last", "first"][len(name) % 2], len(name) % 3
    x, w = case.operands(device, torch.float16, order)
    bias, mean, gain, shift = torch.randn(4, case.shape[1], device=device)
    norm = Norm(mean, torch.rand_like(mean), *((gain, shift) if is_affine else (None, None)), 0.1)
    residual = arranged(random(case.shape, device, torch.float16), order)
    problem = case.plan(x, w, bias, residual=residual, activation="relu").plan.problem
    problem = with_epilogue(problem, norm=norm.map(lambda _: Operand.of(mean)))
    algorithm = ALGORITHMS[case.algorithm]
    run = algorithm.prepare(problem, algorithm.configs(problem)[0]).run
    result = run(x, w, None, None, bias, None, residual, *norm.terms)
    factor = (gain if is_affine else 1) / (norm.variance.double() + 0.1).sqrt()
    folded = (bias - mean) * factor + (shift if is_affine else 0)
    assert_matches(result, defined(case.exact(x, w), folded, factor, residual, "relu"))


@pytest.mark.parametrize("name", CASES)
def test_float32_result_is_not_rounded_on_the_way(name, device):
    """The residual has the other memory order, and another dtype than the operands."""
    case, order = CASES[name], ["first", "last"][len(name) % 2]
    x, w = case.operands(device, torch.float16, order)
    residual = random(case.shape, device, torch.float32)
    terms = {"scale": 0.3, "residual": arranged(residual, "first" if order == "last" else "last")}
    result = case.run(x, w, **terms, out_dtype=torch.float32)
    assert result.dtype is torch.float32
    assert_matches(result, defined(case.exact(x, w), **terms))


@pytest.mark.parametrize("name", ["gemm", "pointwise", "depthwise", "strips", "banded", "direct"])
def test_residual_broadcasts(name, device):
    case = CASES[name]
    x, w = case.operands(device, torch.float16, "last")
    residual = random((*case.shape[:2], 1, 1), device, torch.float16) * 4
    expected = defined(case.exact(x, w), residual=residual, activation="relu")
    assert_matches(case.run(x, w, residual=residual, activation="relu"), expected)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", ["gemm", "gemm-phases", "gemm-merged", "banded"])
def test_every_tiling_takes_a_residual(name, order, device):
    case = CASES[name]
    x, w = case.operands(device, torch.float16, order)
    residual = arranged(random(case.shape, device, torch.float16) * 4, order)
    expected = defined(case.exact(x, w), residual=residual, activation="relu")
    problem = case.plan(x, w, residual=residual, activation="relu").plan.problem
    algorithm, kinds = ALGORITHMS[case.algorithm], {}
    for config in algorithm.configs(problem):
        gemm = getattr(config, "gemm", config)
        kind = (getattr(config, "width", 0), gemm.interleave, gemm.tma_store)
        kinds.setdefault(config if x.is_cuda and gemm is config else kind, config)
    for config in kinds.values():
        result = algorithm.prepare(problem, config).run(x, w, None, None, None, None, residual)
        assert_matches(result, expected, str(config))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", [*DEFINITIONS][1:], ids=str)
@pytest.mark.parametrize("algorithm", ["direct", "vendor"])
def test_activation_is_right_over_its_whole_range(algorithm, activation, dtype, device):
    ends = torch.tensor([-6e4, -100.0, -0.0, 100.0, 6e4, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 505), ends]).to(device, dtype).view(1, 1, -1)
    case = FusedCase(algorithm, Layer(x.shape, (1, 1, 1)))
    result = case.run(x, x.new_ones(1, 1, 1), activation=activation)
    expected = DEFINITIONS[activation](x.double())
    assert not result[..., -2].isfinite() or activation == "relu6"
    assert result[..., -1].isnan()
    atol = {torch.float16: 8e-5, torch.float32: 2e-6, torch.float64: 1e-14}[dtype]
    rtol = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(result[..., :-2].double(), expected[..., :-2], atol=atol, rtol=rtol)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "depthwise", "vendor"])
def test_scale_comes_before_float16_could_overflow(algorithm, device):
    x = torch.full((1, 1, 8), 300.0, device=device, dtype=torch.float16)
    case = FusedCase(algorithm, Layer(x.shape, (1, 1, 4)))
    assert (case.run(x, x[..., :4], scale=1 / 360) == 1000).all()


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((4, 128, 96, 128), (256, 128, 3, 3), padding=1),
        Layer((32, 256, 28, 28), (512, 256, 1, 1)),
        Layer((16, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
    ],
    ids=["dense", "pointwise", "depthwise"],
)
def test_full_size_in_bfloat16(layer, order, device):
    case = FusedCase(None, layer)
    x, w = case.operands(device, torch.bfloat16, order)
    bias = random(case.shape[1:2], device, torch.bfloat16)
    residual = arranged(random(case.shape, device, torch.bfloat16) * 16, order)
    terms = {"residual": residual, "activation": "gelu"}
    with convolt.options(vendor=False):
        result = convolt.conv(x, w, bias, **layer.settings, **terms)
    assert_matches(result, defined(case.exact(x, w), bias, **terms))


@pytest.mark.parametrize("algorithm", ["direct", "vendor"])
def test_terms_wider_than_the_operands_are_not_narrowed(algorithm, device):
    one = torch.ones(1, 1, 1, dtype=torch.float16, device=device)
    bias, residual = torch.tensor([[70000.0], [-69990.0]], device=device)
    case = FusedCase(algorithm, Layer(one.shape, one.shape))
    assert case.run(one, one, bias, residual=residual).item() == 11
