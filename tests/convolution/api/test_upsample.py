"""`conv(upsample=...)`, against the reference on an input that is written out."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution import reference
from convolt.convolution.call import call
from convolt.convolution.problem import Pass
from convolt.convolution.subpixel import weights
from convolt.convolution.subpixel.geometry import Folding
from convolt.core.views import lies_last
from convolution.api.checks import Layer, assert_matches, channels_last, per_axis, raises

SQUARE = Layer((2, 4, 3, 4), (6, 4, 3, 3), padding=1)
ROW = Layer((1, 2, 5), (3, 2, 3), padding=1)
VIDEO = Layer((1, 2, 3, 2, 3), (2, 2, 3, 3, 3), padding=((2, 0), 1, 1))

# A layer on its small input, the factors, and when its weight is folded
ALWAYS, IF_FROZEN, NEVER = (True, True), (True, False), (False, False)
CASES = {
    "square": (SQUARE, 2, ALWAYS),
    "uneven-factors": (SQUARE, (3, 2), ALWAYS),
    "groups-flip": (replace(SQUARE, weight=(6, 2, 3, 2), groups=2, flip=True), 2, ALWAYS),
    "depthwise": (replace(SQUARE, weight=(4, 1, 3, 3), groups=4), 2, ALWAYS),
    "volume": (replace(VIDEO, padding=1), 2, ALWAYS),
    "causal": (replace(ROW, padding=((2, 0),)), 4, ALWAYS),
    "overpadded": (replace(ROW, padding=((6, 3),)), 2, ALWAYS),
    "pointwise": (replace(ROW, weight=(3, 2, 1), padding=0, dilation=5), 3, ALWAYS),
    "dilated": (replace(ROW, padding=3, dilation=2), 2, ALWAYS),
    "many-taps": (replace(ROW, weight=(3, 2, 70), padding=68), 2, ALWAYS),
    **{
        mode: (replace(SQUARE, padding=(1, (3, 2)), padding_mode=mode), 2, ALWAYS)
        for mode in ("replicate", "symmetric", "circular")
    },
    "reflect": (replace(SQUARE, padding_mode="reflect"), 2, ALWAYS),
    "valid": (replace(ROW, padding=0), 2, IF_FROZEN),
    "five-taps": (replace(ROW, weight=(3, 2, 5), padding=2), 2, IF_FROZEN),
    "video": (replace(VIDEO, padding_mode=("reflect", "zeros", "zeros")), (1, 2, 2), IF_FROZEN),
    "dilated-rows": (replace(SQUARE, padding=(2, 1), dilation=(2, 1)), (1, 2), IF_FROZEN),
    "strided": (replace(SQUARE, stride=(1, 3)), 2, NEVER),
    "zero-taps": (replace(ROW, padding=3, dilation=3), 2, NEVER),
    "wide-reflect": (replace(ROW, padding=3, padding_mode="reflect"), 2, NEVER),
    "wide-circular": (replace(ROW, padding=13, padding_mode="circular"), 2, NEVER),
}


@pytest.fixture(autouse=True)
def _exact():
    with convolt.options(exact_nonfinite=True):
        yield


def enlarged(x, upsample):
    for axis, factor in enumerate(per_axis(upsample, x.dim() - 2), 2):
        x = x.repeat_interleave(factor, axis)
    return x


def operands(layer, upsample, device, dtype=torch.float64):
    shapes = layer.input, layer.weight, layer.weight[:1]
    x, w, bias = (torch.randn(each, device=device, dtype=dtype) for each in shapes)
    shape = replace(layer, input=enlarged(x, upsample).shape).output
    return x, w, bias, torch.randn(shape, device=device, dtype=dtype)


def defined(layer, upsample, x, w, bias, grad):
    """The result, and the gradients of input, weight and bias."""
    large, settings = enlarged(x, upsample), (layer.window, layer.groups)
    y = reference.forward(large, w, *settings) + bias.double().view(-1, *[1] * (x.dim() - 2))
    x_grad = reference.input_grad(grad, w, *settings, large.shape)
    for axis, factor in enumerate(per_axis(upsample, x.dim() - 2), 2):
        x_grad = x_grad.unflatten(axis, (-1, factor)).sum(axis + 1)
    w_grad = reference.weight_grad(large, grad, *settings, w.shape)
    return y, x_grad, w_grad, grad.double().transpose(0, 1).flatten(1).sum(1)


def step(layer, upsample, x, w, bias, grad):
    leaves = [each.detach().requires_grad_() for each in (x, w, bias)]
    y = convolt.conv(*leaves, upsample=upsample, **layer.settings)
    return y, *torch.autograd.grad(y, leaves, grad)


def theirs(x, w, bias=None):
    return F.conv2d(enlarged(x, 2), w, bias, padding=1)


def ours(x, w, bias=None, **keywords):
    return convolt.conv(x, w, bias, padding=1, upsample=2, **keywords)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, device):
    layer, upsample, folds = CASES[name]
    x, w, bias, grad = operands(layer, upsample, device)
    is_last = len(name) % 2 == 0
    x = channels_last(x) if is_last else x
    expected = defined(layer, upsample, x, w, bias, grad)
    for _ in range(2):  # the second call is warm
        y = convolt.conv(x, w, bias, upsample=upsample, **layer.settings)
        assert_matches(y, expected[0])
        assert lies_last(y) == is_last
    for result, exact in zip(step(layer, upsample, x, w, bias, grad), expected, strict=True):
        assert_matches(result, exact)
    for trains, is_folded in zip((False, True), folds, strict=True):
        plan = convolt.plan(
            convolt.conv, x, w.requires_grad_(trains), upsample=upsample, **layer.settings
        )
        assert (plan.plan.problem.computes is Pass.INPUT_GRAD) == is_folded
        assert plan.output_shape == y.shape


@pytest.mark.parametrize("poisoned", ["input", "gradient"])
@pytest.mark.parametrize(
    "name", ["square", "causal", "overpadded", "dilated", "reflect", "five-taps", "zero-taps"]
)
def test_nonfinite_values_at_a_border_keep_their_footprint(name, poisoned, device):
    layer, upsample, _ = CASES[name]
    x, w, bias, grad = tensors = operands(layer, upsample, device, torch.float32)
    target = x if poisoned == "input" else grad
    target[0, 0].view(-1)[0] = torch.nan
    target[0, 1].view(-1)[-1] = torch.inf
    with torch.no_grad():
        inferred = convolt.conv(x, w, bias, upsample=upsample, **layer.settings)
    expected = defined(layer, upsample, *tensors)
    results = inferred, *step(layer, upsample, *tensors)
    for result, exact in zip(results, (expected[0], *expected), strict=True):
        assert torch.equal(result.isfinite(), exact.isfinite())


@pytest.mark.parametrize("channels_last_result", [False, True])
@pytest.mark.parametrize("order", ["first", "last"])
def test_layers_entry_on_our_kernels(order, channels_last_result, device):
    layer = Layer((1, 48, 4, 4), (40, 48, 3, 3), padding=1)
    x, w, bias, grad = operands(layer, 2, device, torch.float16)
    expected = defined(layer, 2, x, w, bias, grad)
    x, w = (channels_last(each) if order == "last" else each for each in (x, w))
    leaves = [each.requires_grad_() for each in (x, w, bias)]
    with convolt.options(algorithm="implicit_gemm"):
        settings = 1, 1, 1, 1, "zeros", False, None, 0, None, channels_last_result, (2, 2)
        y = call("conv", *leaves, settings, None)
    assert lies_last(y) == channels_last_result
    assert all(node.name().endswith("AccumulateGrad") for node, _ in y.grad_fn.next_functions)
    grads = torch.autograd.grad(y, leaves, grad)
    assert [each.stride() for each in grads] == [each.stride() for each in leaves]
    for result, exact in zip((y, *grads), expected, strict=True):
        assert_matches(result, exact)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_autocast_folds_before_it_rounds(activation, device):
    """Rounded first, the two taps would cancel."""
    x = torch.ones(1, 1, 1, device=device)
    w = torch.tensor([[[4096.0 + 1, -4096]]], device=device, requires_grad=True)
    for _ in range(2):
        with torch.autocast(device.type, torch.float16):
            y = convolt.conv(x, w, upsample=2, activation=activation)
        assert y.dtype is torch.float16
        assert y.item() == pytest.approx(0.731 if activation else 1, abs=1e-3)
        (grad,) = torch.autograd.grad(y, w)
        assert grad.dtype is torch.float32 and (grad > 0.9).all()


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_torchs_routes_fold_as_the_kernel_does(flip, adjoint, device):
    folding = Folding((3, 2), (2, 3), (2, 1), flip, 2)
    source = torch.randn(folding.shape((6, 5, 3, 2)) if adjoint else (6, 5, 3, 2))
    source[1, 2, 0, 0] = torch.nan
    ours = weights.folded(source.to(device), folding, source.dtype, True, adjoint).cpu()
    assert ours.isnan().sum() == ours[0, 0].numel()
    for route in (weights._by_torch, weights._by_matmul):
        torch.testing.assert_close(route(source, folding, adjoint), ours, equal_nan=True)


def test_a_write_to_the_weight_takes_effect_at_once(device):
    x, w, *_ = operands(SQUARE, 2, device)
    before = ours(x, w)
    w.data.mul_(2)
    torch.testing.assert_close(ours(x, w), 2 * before)


@pytest.mark.parametrize("activation", [None, "relu", "mish"])
def test_two_orders_of_gradient_with_an_epilogue(activation, device):
    leaves = [each.requires_grad_() for each in operands(SQUARE, 2, device)]
    x, w, bias, residual = leaves
    if activation is None:
        pair = ours(x, w, bias) + residual, theirs(x, w, bias) + residual
    else:
        fused = ours(x, w, bias, residual=residual, activation=activation)
        pair = fused, getattr(F, activation)(theirs(x, w, bias) + residual)
    results = []
    for y in pair:
        grads = torch.autograd.grad(y.pow(3).mean(), leaves, create_graph=True)
        results.append(
            (y, grads, torch.autograd.grad(sum(g.square().sum() for g in grads), leaves))
        )
    torch.testing.assert_close(*results)


def test_other_keywords(device):
    x, w, bias, residual = operands(SQUARE, 2, device)
    expected = theirs(x, w, bias)
    out = torch.empty_like(expected)
    assert ours(x, w, bias, out=out) is out
    last = ours(x.movedim(1, -1), w.movedim(1, -1), bias, layout="NHWC")
    named = convolt.conv2d(x, w, bias, padding="same", upsample=[2, 2])
    torch.testing.assert_close([out, last.movedim(-1, 1), named], [expected] * 3)
    torch.testing.assert_close(ours(x[0], w, bias), expected[0])
    fused = ours(x, w, scale=0.5, residual=residual, activation="elu")
    torch.testing.assert_close(fused, F.elu(theirs(x, w) / 2 + residual))
    assert ours(x[:0], w).shape == (0, 6, 6, 8)
    assert ours(x.to("meta"), w.to("meta")).shape == expected.shape
    np.testing.assert_allclose(ours(x.cpu().numpy(), w.cpu().numpy()), theirs(x, w).cpu())


def test_sums_that_rounding_would_spoil_are_not_folded(device):
    x, w, *_ = operands(SQUARE, 2, device, torch.float16)
    assert_matches(ours(x, w, out_dtype=torch.float32), theirs(x.double(), w.double()))
    x, w = ((each * 30).clamp(-127, 127).to(torch.int8) for each in (x, w))
    assert torch.equal(ours(x, w).cpu(), theirs(x.cpu().double(), w.cpu().double()).int())


def test_subclass_gets_torchs_function(device):
    class Tagged(torch.Tensor):
        pass

    x, w, bias, _ = operands(SQUARE, 2, device)
    result = ours(x.as_subclass(Tagged), w, bias)
    assert type(result) is Tagged
    torch.testing.assert_close(result.as_subclass(torch.Tensor), theirs(x, w, bias))


def test_transforms(device):
    primals, tangents = (operands(SQUARE, 2, device)[:3] for _ in range(2))
    stacks = [torch.stack(pair) for pair in zip(primals, tangents, strict=True)]
    results = [
        (
            torch.func.jvp(function, primals, tangents),
            torch.func.vmap(function)(*stacks),
            torch.func.grad(lambda *args, f=function: f(*args).square().sum(), (0, 1))(*primals),
        )
        for function in (ours, theirs)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["square", "circular", "strided"])
def test_compile(name, device):
    layer, upsample, _ = CASES[name]
    x, w, bias, grad = tensors = operands(layer, upsample, device, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: convolt.conv(*args, upsample=upsample, **layer.settings),
        fullgraph=True,
        dynamic=name == "square",
        backend="inductor" if x.is_cuda else "aot_eager",
    )
    leaves = [channels_last(x).requires_grad_(), torch.nn.Parameter(w), torch.nn.Parameter(bias)]
    y = compiled(*leaves)
    assert lies_last(y)
    results = y, *torch.autograd.grad(y, leaves, grad)
    for result, exact in zip(results, defined(layer, upsample, *tensors), strict=True):
        assert_matches(result, exact)


def test_exported_program_takes_any_size(device):
    class Upsampling(torch.nn.Module):
        def forward(self, x, w):
            return ours(x, w)

    x, w, *_ = operands(SQUARE, 2, device, torch.float32)
    free, file = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), io.BytesIO()
    torch.export.save(torch.export.export(Upsampling(), (x, w), dynamic_shapes=(free, {})), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    x = torch.randn(3, 4, 5, 2, device=device)
    assert_matches(program.module()(x, w), theirs(x.double(), w.double()))


@pytest.mark.parametrize(
    ("upsample", "kind"),
    [(0, ValueError), ((2, 2, 2), ValueError), (2.0, TypeError), (True, TypeError)],
)
def test_bad_factors(upsample, kind):
    with raises(kind, f"upsample={upsample!r}"):
        convolt.conv(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3), upsample=upsample)


def test_weight_of_another_dtype_is_refused():
    with raises(TypeError, "weight is torch.float64"):
        ours(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3).double())


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 256, 48, 64), (320, 256, 3, 3), padding=1),
        Layer((1, 64, 8, 16, 16), (96, 64, 3, 3, 3), padding=1),
    ],
    ids=["2d", "3d"],
)
def test_full_size_in_bfloat16(layer, order, device):
    x, w, bias, _ = layer.tensors(device, torch.bfloat16)
    grad = torch.randn(replace(layer, input=enlarged(x, 2).shape).output, device=device).to(x.dtype)
    tensors = [channels_last(each) if order == "last" else each for each in (x, grad)]
    tensors = tensors[0], w, bias, tensors[1]
    for result, exact in zip(step(layer, 2, *tensors), defined(layer, 2, *tensors), strict=True):
        assert_matches(result, exact)
