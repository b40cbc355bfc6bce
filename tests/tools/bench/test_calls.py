"""Both sides of the benchmark, and its oracle, against the float64 reference."""

import pytest
import torch

import convolt
from convolt.convolution import reference
from convolt.core.geometry import Window
from convolt.core.reference import worst_error
from convolt.tools.bench import oracle
from convolt.tools.bench.case import ConvOperands
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import CONV_PASSES, ORDERS, ConvLayer
from convolt.tools.bench.oracle import torch_call


def make_layer(op, input, weight, stride, padding, dilation=None, output_padding=None, groups=1):
    return ConvLayer(
        name="layer",
        family="family",
        op=op,
        input=input,
        weight=weight,
        stride=stride,
        padding=padding,
        dilation=dilation or (1,) * len(stride),
        output_padding=output_padding or (0,) * len(stride),
        groups=groups,
        bias=True,
    )


LAYERS = {
    "1d": make_layer("conv", (2, 4, 12), (6, 2, 3), (2,), ((2, 2),), (2,), groups=2),
    "unequal": make_layer("conv", (2, 3, 8, 7), (4, 3, 3, 2), (2, 1), ((0, 1), (2, 0))),
    "3d": make_layer("conv", (1, 2, 4, 5, 6), (3, 2, 2, 3, 1), (1, 2, 3), ((1, 1),) * 3),
    "transposed": make_layer(
        "conv_transpose", (2, 4, 3, 4), (4, 3, 3, 2), (2, 3), ((1, 1), (0, 0)), (1, 2), (1, 2), 2
    ),
    "transposed-unequal": make_layer(
        "conv_transpose", (2, 3, 4, 5), (3, 2, 4, 3), (2, 2), ((0, 2), (1, 0)), None, (0, 1)
    ),
}


def by_reference(layer, pass_name, operands):
    before, after = zip(*layer.padding, strict=True)
    after = tuple(width - extra for width, extra in zip(after, layer.output_padding, strict=True))
    rank = len(before)
    window = Window(
        layer.weight[2:], layer.stride, layer.dilation, before, after, ("zeros",) * rank
    )
    x, weight, grad_y, groups = operands.input, operands.weight, operands.grad_output, layer.groups
    if pass_name == "weight_grad":
        pair = (grad_y, x) if layer.transposed else (x, grad_y)
        return reference.weight_grad(*pair, window, groups, layer.weight)
    source, shape = (x, layer.output) if pass_name == "forward" else (grad_y, layer.input)
    if (pass_name == "forward") == layer.transposed:
        result = reference.input_grad(source, weight, window, groups, shape)
    else:
        result = reference.forward(source, weight, window, groups)
    return result + operands.bias.view(-1, *[1] * rank) if pass_name == "forward" else result


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("pass_name", CONV_PASSES)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_both_sides_compute_the_pass(device, layer, pass_name, order):
    operands = ConvOperands.random(layer, torch.float64, device, order)
    expected = by_reference(layer, pass_name, operands)
    torch.testing.assert_close(torch_call(layer, pass_name, operands)(), expected)
    with convolt.options(algorithm="vendor"):
        torch.testing.assert_close(convolt_call(layer, pass_name, operands)(), expected)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_orders_hold_the_same_values(device, layer):
    first, last = (ConvOperands.random(layer, torch.float32, device, order) for order in ORDERS)
    for name in ("input", "weight", "grad_output"):
        assert torch.equal(getattr(first, name), getattr(last, name))
        assert getattr(first, name).is_contiguous()
        assert getattr(last, name).movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("pass_name", CONV_PASSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_oracle_allows_rounding_but_not_one_slightly_wrong_tile(device, dtype, pass_name):
    layer = make_layer("conv", (2, 16, 32, 32), (16, 16, 3, 3), (1, 1), ((1, 1), (1, 1)))
    operands = ConvOperands.random(layer, dtype, device)
    expected = oracle.expected(layer, pass_name, operands)
    result = by_reference(layer, pass_name, operands).to(dtype)
    assert worst_error(result, expected) <= oracle.tolerance(dtype) * 0.6
    result[-1, -8:, -3:, -3:] *= 1.02
    assert worst_error(result, expected) > oracle.tolerance(dtype)


def test_an_expected_result_of_zeros_can_be_met():
    zeros = torch.zeros(3)
    assert worst_error(zeros, zeros) == 0
    assert worst_error(zeros + 1e-6, zeros) > 1
