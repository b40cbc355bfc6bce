"""int8 and fp8 operands and results, and quantising an activation."""

import pytest
import torch

import convolt
from convolt.convolution.quantize import quantized
from convolt.convolution.select import ALGORITHMS
from convolt.core.devices import check_precision
from convolt.core.dtypes import LARGEST
from convolution.api.checks import Layer, assert_matches, channels_last, raises
from convolution.fused.fused_checks import CASES, FP8, FusedCase, arranged, defined, random

EIGHT_BIT_CASES = [name for name in CASES if not name.startswith("strips")]
ONE_OF_EACH_KERNEL = ["gemm", "gemm-folded", "depthwise", "direct", "vendor"]


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", EIGHT_BIT_CASES)
def test_int8_sums_are_exact(name, order, device):
    case = CASES[name]
    x, w = case.operands(device, torch.int8, order)
    result = case.run(x, w)
    assert result.dtype is torch.int32
    assert torch.equal(result.double(), case.exact(x, w))


@pytest.mark.parametrize("name", EIGHT_BIT_CASES)
def test_fp8_with_scales(name, device):
    case = CASES[name]
    x, w = case.operands(device, FP8, ["last", "first"][len(name) % 2])
    bias, scale = torch.randn(2, case.shape[1], device=device)
    result = case.run(x, w, bias, scale=scale, out_dtype=torch.float16)
    assert_matches(result, defined(case.exact(x, w), bias, scale))


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct", "vendor"])
def test_largest_sum_that_fits(algorithm, device):
    """Odd, and far past the integers that float32 holds."""
    channels = 131071 if device.type == "cuda" or algorithm == "vendor" else 1101
    x = torch.full((1, channels, 1), -128, dtype=torch.int8, device=device)
    x[0, 0] = 127
    result = FusedCase(algorithm, Layer(x.shape, x.shape)).run(x, x)
    assert result.item() == (channels - 1) * 128**2 + 127**2


def test_sum_that_could_overflow_is_refused(device):
    x = torch.zeros(1, 2**15, 4, dtype=torch.int8, device=device)
    with raises(ValueError, "131072", "overflow int32"):
        convolt.conv(x, x)
    with raises(ValueError, "overflow int32"):
        convolt.conv_transpose(x, x.transpose(0, 1))
    assert convolt.plan(convolt.conv_transpose, x, x.transpose(0, 1), stride=2).output_shape


def test_ndhwc(device):
    layer = Layer((2, 32, 4, 5, 6), (16, 16, 3, 3, 3), padding=1, groups=2)
    case = FusedCase(None, layer)
    x, w = case.operands(device, torch.int8, "last")
    result = convolt.conv(x.movedim(1, -1), w.movedim(1, -1), layout="NDHWC", **layer.settings)
    assert result.is_contiguous()
    assert torch.equal(result.double(), case.exact(x, w).movedim(1, -1))


@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
def test_integer_terms_stay_exact_and_saturate(name, device):
    case = CASES[name]
    x, w = case.operands(device, torch.int8, "last")
    bias = torch.randint(2**30, 2**31, case.shape[1:2], device=device, dtype=torch.int32)
    bias[0], bias[1] = 2**31 - 1, -5
    terms = {"residual": random(case.shape, device, torch.int8), "activation": "relu"}
    result = case.run(x, w, bias, **terms)
    assert result.dtype is torch.int32
    assert torch.equal(
        result.double(), defined(case.exact(x, w), bias, **terms).clamp(max=2**31 - 1)
    )


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
def test_back_to_int8_rounds_ties_to_even_and_saturates(name, order, device):
    case = CASES[name]
    x, w = case.operands(device, torch.int8, order)
    w = w // 32
    expected = (case.exact(x, w) / 4).round().clamp(-128, 127)
    assert torch.equal(case.run(x, w, scale=0.25, out_dtype=torch.int8).double(), expected)


@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
def test_fp8_result_saturates(name, device):
    case = CASES[name]
    x, w = case.operands(device, FP8, "last")
    expected = (case.exact(x, w) * 100).clamp(-448, 448)
    result = case.run(x, w, scale=100.0, out_dtype=FP8)
    torch.testing.assert_close(result.double(), expected, rtol=0.07, atol=2.0)


def test_default_result_dtypes(device):
    x = torch.ones(1, 1, 3, device=device)
    whole, real = x.to(torch.int8), x.to(FP8)
    assert convolt.conv(real, real).dtype is torch.bfloat16
    assert convolt.conv(whole, whole, activation="relu").dtype is torch.int32
    assert convolt.conv(whole, whole, scale=0.5).tolist() == [[[1.5]]]
    for dtype in (torch.float16, torch.float32, torch.float64):
        assert convolt.conv(whole, whole, x[0, 0, :1].to(dtype) / 4).tolist() == [[[3.25]]]
    assert convolt.conv(whole, whole, out=whole.new_empty(1, 1, 1)).item() == 3
    with torch.autocast(device.type, torch.float16):
        assert convolt.conv(real, real).dtype is torch.bfloat16


def test_gpu_without_fp8_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with raises(ValueError, "A100 has no fp8", "int8"):
        check_precision(FP8, torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_every_tiling_at_full_size(dtype, order, device):
    case = FusedCase(None, Layer((4, 256, 64, 128), (256, 256, 3, 3), padding=1))
    x, w = case.operands(device, dtype, order)
    problem = convolt.plan(convolt.conv, x, w, padding=1).plan.problem
    algorithm, expected = ALGORITHMS["implicit_gemm"], case.exact(x, w)
    for config in algorithm.configs(problem):
        result = algorithm.prepare(problem, config).run(x, w, None, None, None)
        if dtype is torch.int8:
            assert torch.equal(result.double(), expected), config
        else:
            assert_matches(result, expected, str(config))


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_quantizing_joins_and_keeps_the_values(dtype, order, device):
    clip = arranged(random((2, 24, 5, 6, 7), device, torch.float16), order)
    clip[1, 2, 0, 3, 4] = -9
    weight_scale = torch.tensor([1.0, 0.5], device=device)
    levels, scale = quantized(clip[:, :, 2:], clip[:, :, :2].clone(), weight_scale, dtype)
    assert levels.dtype is dtype and levels.stride() == channels_last(clip).stride()
    torch.testing.assert_close(scale, weight_scale * 9 / LARGEST[dtype])
    atol, rtol = (0.501 * 9 / 127, 0) if dtype is torch.int8 else (1e-3, 2**-4)
    torch.testing.assert_close(levels.float() * scale[0], clip.float(), atol=atol, rtol=rtol)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_each_output_channel_of_a_weight_has_its_own_step(dtype, order, device):
    weight = arranged(random((4, 300, 3, 3), device, torch.float16), order)
    weight[1] *= 100
    weight[2] = 0
    weight[3, 299, 2, 2] = torch.inf
    levels, steps = quantized(weight, None, None, dtype)
    assert levels.dtype is dtype and levels.stride() == channels_last(weight).stride()
    amax = weight[:2].float().abs().amax((1, 2, 3))
    torch.testing.assert_close(steps[:2], amax / LARGEST[dtype])
    restored = levels.float() * steps.view(-1, 1, 1, 1)
    error = (restored - weight)[:2].abs().amax((1, 2, 3)) / amax
    assert (error <= (0.501 / 127 if dtype is torch.int8 else 2**-4)).all()
    assert (restored[2] == 0).all() and restored[3].isnan().all()


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_quantizing_zeros_and_nonfinite_values(value, device):
    x = torch.zeros(1, 8, 300, device=device)
    x[0, 3, 200] = value
    levels, scale = quantized(x, None, x.new_ones(1), torch.int8)
    restored = levels * scale
    assert (restored == 0).all() if value == 0 else restored.isnan().all()
