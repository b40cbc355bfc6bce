"""Every algorithm's three passes against the reference."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import convolt
from convolt.convolution import reference
from convolt.core.geometry import PADDING_MODES
from convolution.api.checks import Layer, assert_matches, channels_last, float64_bias, run_with

LAYERS = {
    "1d": Layer((2, 3, 11), (4, 3, 3), padding=1),
    "from one channel": Layer((2, 1, 20), (4, 1, 3), stride=2),
    "to one channel": Layer((2, 4, 9), (1, 4, 3)),
    "2d": Layer((2, 8, 6, 7), (16, 8, 3, 3), padding=1),
    "3d": Layer((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), (1, 2, 1), ((1, 0), (1, 1), (0, 0))),
    "strided": Layer((2, 8, 8, 7), (8, 8, 3, 3), stride=2, padding=1),
    "stride past the kernel": Layer((2, 3, 12), (2, 3, 2), stride=3),
    "dilated": Layer((1, 3, 13), (2, 3, 3), stride=2, padding=2, dilation=2),
    "grouped": Layer((2, 6, 9), (4, 3, 3), groups=2),
    "depthwise": Layer((2, 4, 9), (8, 1, 3), padding=((2, 0),), groups=4),
    "flipped": Layer((1, 3, 5, 6), (2, 3, 2, 3), padding=((0, 1), (2, 0)), flip=True),
    "one tap": Layer((2, 8, 5, 3), (16, 8, 1, 1)),
    "patches": Layer((2, 3, 6, 7), (8, 3, 2, 2), stride=2),
    "video": Layer(
        (1, 2, 3, 4, 4),
        (2, 2, 3, 1, 2),
        padding=((2, 0), (0, 0), (1, 1)),
        padding_mode=("replicate", "zeros", "zeros"),
    ),
}


@pytest.mark.parametrize("order", [torch.clone, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, order, algorithm, device):
    x, w, bias, grad = LAYERS[name].tensors(device)
    LAYERS[name].check_or_skip(algorithm, (order(x), order(w), bias, order(grad)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["strided", "one tap"])
def test_dtypes(name, dtype, algorithm, device):
    if dtype is torch.bfloat16 and device.type == "cpu" and algorithm != "vendor":
        pytest.skip("Triton's interpreter has no bfloat16")
    LAYERS[name].check_or_skip(algorithm, LAYERS[name].tensors(device, dtype))


@pytest.mark.parametrize("size", [1, 3, 9])
@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_modes_of_any_width(mode, size, algorithm, device):
    layer = Layer((2, 2, size), (3, 2, 3), stride=2, padding=((4, 7),), padding_mode=mode)
    layer.check_or_skip(algorithm, layer.tensors(device))


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_transposed_is_the_adjoint_plus_one_bias(mode, algorithm, device):
    layer = Layer((2, 4, 6, 5), (6, 2, 3, 2), 2, ((1, 1), (2, 0)), groups=2, padding_mode=mode)
    _, w, _, x = layer.tensors(device)
    bias = torch.randn(4, device=device)
    y = run_with(algorithm, convolt.conv_transpose, x, w, bias, output_padding=1, **layer.settings)
    expected = reference.input_grad(x, w, layer.window, 2, layer.input) + float64_bias(bias, 2)
    assert_matches(y, expected)


def test_complex_goes_to_torch(device):
    layer = LAYERS["flipped"]
    x, w, bias, grad = layer.tensors(device, torch.complex64)
    for name, call, expected in layer.passes(x.conj(), w, bias, grad):
        assert convolt.plan(call.func, *call.args, **call.keywords).algorithm == "vendor"
        assert_matches(call(), expected, name)


def test_int64_goes_to_torch():
    x, w = torch.arange(5).view(1, 1, 5), torch.tensor([[[1, 10]]])
    assert convolt.conv(x, w).tolist() == [[[10, 21, 32, 43]]]


@st.composite
def layers(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def axes(element):
        return draw(st.tuples(*[element] * rank))

    batch, inputs, outputs = draw(st.tuples(*[st.integers(1, 3)] * 3))
    return Layer(
        input=(batch, inputs * groups, *axes(st.integers(1, 6))),
        weight=(outputs * groups, inputs, *axes(st.integers(1, 3))),
        stride=axes(st.integers(1, 3)),
        padding=axes(st.tuples(st.integers(0, 7), st.integers(0, 7))),
        dilation=axes(st.integers(1, 2)),
        groups=groups,
        padding_mode=axes(st.sampled_from(PADDING_MODES)),
        flip=draw(st.booleans()),
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(layers(), st.sampled_from([torch.clone, channels_last]))
def test_vendor_takes_any_window(layer, order):
    assume(min(layer.output) > 0)
    x, w, bias, grad = layer.tensors("cpu", torch.float64)
    assert layer.check(["vendor"], (order(x), w, bias, order(grad)))
