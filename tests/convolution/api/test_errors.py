"""Each error names the argument and its value."""

import pytest
import torch

import convolt
from convolution.api.checks import raises

X, W = torch.zeros(2, 4, 8, 8), torch.zeros(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"input": [[1.0]]}, TypeError, ["input", "list"]),
        ({"input": X.to_sparse()}, TypeError, ["input", "sparse"]),
        ({"input": torch.zeros(8, 8)}, ValueError, ["input", "(8, 8)", "layout="]),
        ({"input": torch.zeros(2, 5, 8, 8)}, ValueError, ["5 channels", "takes 4"]),
        ({"input": torch.zeros(2, 4, 8, 2)}, ValueError, ["too small", "axis 1"]),
        ({"weight": None}, TypeError, ["weight", "NoneType"]),
        ({"weight": torch.zeros(6, 4)}, ValueError, ["weight", "(6, 4)"]),
        ({"weight": torch.zeros(6, 4, 0, 3)}, ValueError, ["weight", "empty kernel"]),
        ({"weight": W.double()}, TypeError, ["weight", "float64", "float32"]),
        ({"weight": W.to("meta")}, ValueError, ["weight", "meta", "cpu"]),
        ({"input": X.char()}, TypeError, ["input", "int8"]),
        ({"bias": torch.zeros(5)}, ValueError, ["bias", "(5,)", "(6,)"]),
        ({"bias": torch.zeros(6, 1)}, ValueError, ["bias", "(6, 1)"]),
        ({"bias": torch.zeros(6).half()}, TypeError, ["bias", "float16"]),
        ({"bias": True}, TypeError, ["bias", "bool"]),
        ({"stride": 0}, ValueError, ["stride=0"]),
        ({"stride": 1.5}, TypeError, ["stride=1.5"]),
        ({"stride": [1, 2, 3]}, ValueError, ["stride=[1, 2, 3]", "2 spatial axes"]),
        ({"stride": {1}}, TypeError, ["stride={1}"]),
        ({"dilation": (1, -1)}, ValueError, ["dilation=(1, -1)"]),
        ({"groups": 0}, ValueError, ["groups=0"]),
        ({"groups": 4}, ValueError, ["groups=4", "divisor of 6"]),
        ({"padding": -1}, ValueError, ["padding=-1"]),
        ({"padding": "full"}, ValueError, ["padding='full'", "'same'"]),
        ({"padding": (1, 1, 2, 2)}, ValueError, ["padding=(1, 1, 2, 2)", "nested"]),
        ({"padding": ((1, 2, 3), 1)}, ValueError, ["padding", "(1, 2, 3)"]),
        ({"padding": None}, TypeError, ["padding=None"]),
        ({"padding_mode": "wrap"}, ValueError, ["padding_mode='wrap'", "circular"]),
        ({"padding_mode": ("zeros",) * 3}, ValueError, ["padding_mode", "3 entries"]),
        (
            {"input": torch.zeros(2, 4, 0, 8), "padding": 2, "padding_mode": "reflect"},
            ValueError,
            ["padding_mode='reflect'", "nothing to repeat"],
        ),
        ({"flip": "yes"}, TypeError, ["flip='yes'"]),
        ({"layout": 4}, TypeError, ["layout=4"]),
        ({"layout": "nhwc"}, ValueError, ["layout='nhwc'", "unknown"]),
        ({"layout": "NHHC"}, ValueError, ["layout='NHHC'", "repeated"]),
        ({"layout": "NDHW"}, ValueError, ["layout='NDHW'", "3 spatial axes"]),
        ({"layout": "HWC"}, ValueError, ["layout='HWC'", "(2, 4, 8, 8)"]),
        ({"layout": "NHWC"}, ValueError, ["8 channels", "NHWC"]),
        ({"out": 0}, TypeError, ["out", "int"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_conv(changes, kind, words):
    with raises(kind, *words):
        convolt.conv(**{"input": X, "weight": W, **changes})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stride": 2, "output_padding": 2}, ["output_padding=2", "stride"]),
        ({"stride": 2, "output_padding": 1, "padding": "same"}, ["output_padding=1", "'same'"]),
        ({"output_padding": -1}, ["output_padding=-1"]),
        ({"padding": 5}, ["padding=5", "(0, 0)"]),
        ({"bias": torch.zeros(4)}, ["bias", "(6,)"]),
    ],
)
def test_conv_transpose(settings, words):
    with raises(ValueError, *words):
        convolt.conv_transpose(X, W.transpose(0, 1), **settings)


def test_drop_in_of_another_rank():
    with raises(ValueError, "conv3d", "(6, 4, 3, 3)"):
        convolt.conv3d(X, W)


def test_gradient_functions():
    grad = torch.zeros(2, 6, 6, 6)
    with raises(ValueError, "grad_output", "(2, 6, 6, 6)", "(2, 6, 8, 8)"):
        convolt.grad.conv_input(X.shape, W, grad, padding=1)
    with raises(ValueError, "weight_size", "(6, 3, 3, 3)"):
        convolt.grad.conv_weight(X, (6, 3, 3, 3), grad)
    with raises(TypeError, "weight_size=3"):
        convolt.grad.conv_weight(X, 3, grad)
    with raises(TypeError, "grad_output", "float64"):
        convolt.grad.conv_weight(X, W.shape, grad.double())


@pytest.mark.parametrize("function", [convolt.to_channels_last, convolt.to_channels_first])
def test_memory_order_functions(function):
    with raises(TypeError, "input", "list"):
        function([1.0])
