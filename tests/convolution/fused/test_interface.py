"""Fused calls with the rest of PyTorch, and their errors."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolution.api.checks import raises
from convolution.fused.fused_checks import DEFINITIONS, FP8, defined


def tensors(device, dtype=torch.float64, requires_grad=False):
    """Input, weight, bias, scale and residual."""
    shapes = ((2, 2, 5), (3, 2, 3), (3,), (3,), (2, 3, 3))
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=requires_grad) for s in shapes]


def ours(x, w, bias, scale, residual, activation="silu"):
    return convolt.conv(x, w, bias, scale=scale, residual=residual, activation=activation)


def theirs(x, w, bias, scale, residual, activation="silu"):
    return defined(F.conv1d(x, w), bias, scale, residual, activation)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("activation", DEFINITIONS, ids=str)
def test_two_orders_of_gradient_reach_every_operand(activation, scaled, device):
    operands = tensors(device, requires_grad=True)
    operands[3] = operands[3] if scaled else None
    wanted, results = [t for t in operands if t is not None], []
    for function in (ours, theirs):
        y = function(*operands, activation)
        grads = torch.autograd.grad(y.pow(3).sum(), wanted, create_graph=True)
        results.append(
            (y, grads, torch.autograd.grad(sum(g.square().sum() for g in grads), wanted))
        )
    # On a GPU, torch's hardswish has a float32 constant.
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", [*DEFINITIONS][1:], ids=str)
def test_training_keeps_one_tensor_for_the_epilogue(activation, device):
    """The result itself, if that gives the derivative. The residual takes no pass of its own."""
    x, w, bias, _, residual = tensors(device, torch.float32, True)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        convolt.options(vendor=False),
    ):
        y = ours(x, w, bias, None, residual, activation)
    (kept,) = [each for each in saved if each.shape == y.shape]
    is_result = activation in ("relu", "relu6", "leaky_relu", "elu", ("leaky_relu", 0.2))
    assert (kept.data_ptr() == y.data_ptr()) == is_result
    assert is_result or "Add" not in kept.grad_fn.name()


def test_residual_alone_gets_its_gradient_and_result_may_change_in_place(device):
    x, w, bias, *_ = tensors(device)
    residual = torch.randn(3, 1, device=device, dtype=x.dtype, requires_grad=True)
    convolt.conv(x, w, bias, residual=residual).mul_(2).sum().backward()
    assert (residual.grad == 12).all()


def test_scale_of_int8_sums_gets_its_gradient(device):
    x, w, _, scale, _ = tensors(device, torch.float32)
    x, w = (x * 30).to(torch.int8), (w * 30).to(torch.int8)
    convolt.conv(x, w, scale=scale.requires_grad_()).sum().backward()
    torch.testing.assert_close(scale.grad, convolt.conv(x, w).sum((0, 2)).float())


def test_transforms(device):
    operands, tangents = tuple(tensors(device)), tuple(tensors(device))
    stacks = [torch.stack(pair) for pair in zip(operands, tangents, strict=True)]
    results = [
        (
            torch.func.jvp(function, operands, tangents),
            torch.func.vmap(function)(*stacks),
            torch.func.vmap(function, (None, None, None, None, 0))(*operands[:4], stacks[4]),
            torch.func.jacrev(function, 3)(*operands),
        )
        for function in (ours, theirs)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("trains", [False, True])
def test_compile(trains, device):
    def layer(x, w, bias, _, residual):
        return ours(x, w, bias, 0.5, residual)

    operands = tensors(device, torch.float32, trains)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    results = [function(*operands) for function in (compiled, layer)]
    torch.testing.assert_close(*results)
    if trains:
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), operands[:3]) for y in results])


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_call_follows_its_slope(dynamic, device):
    def layer(x, w, slope):
        return convolt.conv(x, w, activation=("leaky_relu", slope))

    x, w, *_ = tensors(device, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for slope in (0.2, -3.0, 2):
        torch.testing.assert_close(compiled(x, w, slope), F.leaky_relu(F.conv1d(x, w), slope))


def test_exported_program_holds_one_operator(device):
    class Quantized(torch.nn.Module):
        def forward(self, x, w, scale):
            return convolt.conv(x, w, scale=scale, activation="relu", out_dtype=torch.int8)

    x, w, _, scale, _ = tensors(device, torch.float32)
    operands, file = ((x * 9).to(torch.int8), (w * 9).to(torch.int8), scale), io.BytesIO()
    torch.export.save(torch.export.export(Quantized(), operands), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert "convolt.fused_convolution" in str(program.graph)
    assert torch.equal(program.module()(*operands), Quantized()(*operands))


def test_stored_schema_stands():
    assert str(torch.ops.convolt.fused_convolution.default._schema).startswith(
        "convolt::fused_convolution(Tensor first, Tensor second, Tensor? bias, Tensor? scale, "
        "Tensor? residual, Tensor? history, str? activation, ScalarType? out_dtype, str computes, "
        "SymInt[] shape, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after, "
        "str padding_mode, SymInt groups, bool flip, bool channels_last, str? options"
    )


def test_fx_numpy_and_meta():
    operands = tensors("cpu")
    traced = torch.fx.symbolic_trace(lambda x, w, b, s, r: ours(x, w, b, s, r))
    torch.testing.assert_close(traced(*operands), theirs(*operands))
    np.testing.assert_allclose(ours(*[t.numpy() for t in operands]), theirs(*operands))
    assert ours(*tensors("meta")).shape == (2, 3, 3)


def test_plan_takes_a_new_residual(device):
    x, w, bias, scale, residual = tensors(device)
    plan = convolt.plan(convolt.conv, x, w, bias, scale=scale, residual=residual, activation="silu")
    torch.testing.assert_close(plan(x, w), theirs(x, w, bias, scale, residual))
    torch.testing.assert_close(plan(x, w, residual=-residual), theirs(x, w, bias, scale, -residual))


def test_out_may_be_the_residual(device):
    x, w, _, _, residual = tensors(device, torch.float32)
    expected = theirs(x, w, None, None, residual, None)
    with convolt.options(vendor=False):
        assert convolt.conv(x, w, residual=residual, out=residual) is residual
    torch.testing.assert_close(residual, expected.float())


def test_residual_has_the_layouts_axes(device):
    x, w, bias, scale, residual = tensors(device)
    result = convolt.conv(x[0].T, w.mT, bias, layout="WC", scale=scale, residual=residual[0].T)
    torch.testing.assert_close(result, theirs(x, w, bias, scale, residual, None)[0].T)


def test_autocast_casts_the_operands(device):
    operands = tensors(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        result = ours(*operands)
    assert result.dtype is torch.bfloat16
    torch.testing.assert_close(result.float(), theirs(*operands).float(), atol=0.15, rtol=0.05)


def test_nothing_to_sum_still_gets_the_epilogue(device):
    x, w, bias, scale, residual = tensors(device)
    expected = theirs(x * 0, w, bias, scale, residual)
    torch.testing.assert_close(ours(x[:, :0], w[:, :0], bias, scale, residual), expected)
    assert ours(x[:0], w, bias, scale, residual[:0]).shape == (0, 3, 3)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"activation": "tanh"}, ValueError, ["'tanh'", "hardswish"]),
        ({"activation": torch.relu}, ValueError, ["activation", "relu6"]),
        ({"activation": ("elu", 2.0)}, ValueError, ["('elu', 2.0)", "('leaky_relu', slope)"]),
        ({"activation": ("leaky_relu", "0.2")}, TypeError, ["activation", "str", "number"]),
        ({"activation": ("leaky_relu", torch.inf)}, ValueError, ["activation", "inf", "finite"]),
        ({"out_dtype": torch.int64}, TypeError, ["out_dtype", "int32"]),
        ({"scale": torch.ones(2)}, ValueError, ["scale", "(2,)", "(3,)"]),
        ({"scale": "2"}, TypeError, ["scale", "str"]),
        ({"scale": torch.ones(3, device="meta")}, ValueError, ["scale", "meta"]),
        ({"residual": torch.ones(4, 3, 3)}, ValueError, ["residual", "(2, 3, 3)"]),
        ({"residual": torch.ones(3, dtype=torch.bool)}, TypeError, ["residual", "bool"]),
        ({"scale": 2, "out": torch.ones(2, 3, 3).half()}, TypeError, ["out_dtype=torch.float16"]),
        ({"scale": torch.ones((), requires_grad=True), "out": torch.ones(2, 3, 3)}, ValueError, []),
    ],
)
def test_errors(changes, kind, words):
    with raises(kind, *words):
        convolt.conv(*tensors("cpu", torch.float32)[:2], **changes)


def test_dtypes_without_an_epilogue_or_gradient_functions():
    x, w, _, _, grad = tensors("cpu", torch.float32)
    with raises(TypeError, "complex64", "activation"):
        convolt.conv(x.cfloat(), w.cfloat(), activation="relu")
    for cast in (partial(torch.Tensor.to, dtype=dtype) for dtype in (torch.int8, FP8)):
        with raises(TypeError, "conv_weight does not take"):
            convolt.grad.conv_weight(cast(x), w.shape, cast(grad))
