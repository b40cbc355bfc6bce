"""What each form of argument means."""

import inspect

import numpy
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution import reference
from convolution.api.checks import Layer, assert_matches, channels_last


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        (1, ((1, 1), (1, 1))),
        ((2,), ((2, 2), (2, 2))),
        ((1, 2), ((1, 1), (2, 2))),
        ([numpy.int64(1), 2], ((1, 1), (2, 2))),
        ([[0, 1], [2, 0]], ((0, 1), (2, 0))),
        (((3, 0), 1), ((3, 0), (1, 1))),
        ("valid", ((0, 0), (0, 0))),
        ("same", ((2, 2), (1, 2))),
        ("causal", ((4, 0), (1, 2))),
    ],
    ids=str,
)
def test_padding_forms(padding, pairs):
    layer = Layer((1, 2, 7, 6), (3, 2, 3, 4), padding=pairs, dilation=(2, 1))
    x, w, _, _ = layer.tensors("cpu")
    y = convolt.conv(x, w, padding=padding, dilation=(2, 1))
    assert_matches(y, reference.forward(x, w, layer.window, 1))


def test_a_list_that_changes_between_calls_is_read_again():
    x, w, padding = torch.ones(1, 1, 4), torch.ones(1, 1, 1), [[0, 0]]
    assert convolt.conv(x, w, padding=padding).shape == (1, 1, 4)
    padding[0][1] = 3
    assert convolt.conv(x, w, padding=padding).shape == (1, 1, 7)


@pytest.mark.parametrize("padding", ["same", "causal"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (4, 2), (3, 2), (2, 3)])
def test_transposed_same_and_causal_multiply_the_size(padding, taps, stride):
    y, w = torch.randn(2, 3, 5, 4), torch.randn(3, 2, taps, taps)
    result = convolt.conv_transpose(y, w, stride=stride, padding=padding)
    x = torch.zeros(2, 2, 5 * stride, 4 * stride, requires_grad=True)
    convolt.conv(x, w, stride=stride, padding=padding).backward(y)
    torch.testing.assert_close(result, x.grad)


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "weight", "args"),
    [("conv", (6, 2), (2, 1, 2, 2)), ("conv_transpose", (4, 3), (1, 1, 2, 2, 3))],
)
def test_drop_ins_take_torchs_arguments(name, weight, args, rank, batch):
    x, w, bias = (
        torch.randn(*batch, 4, *[6] * rank),
        torch.randn(*weight, *[2] * rank),
        torch.randn(6),
    )
    expected = getattr(F, f"{name}{rank}d")(x, w, bias, *args)
    for function in (getattr(convolt, f"{name}{rank}d"), getattr(convolt, name)):
        torch.testing.assert_close(function(x, w, bias, *args), expected, check_stride=True)
        keywords = dict(
            zip(inspect.signature(function).parameters, (x, w, bias, *args), strict=False)
        )
        torch.testing.assert_close(getattr(F, f"{name}{rank}d")(**keywords), expected)


def test_gradient_functions_take_torchs_arguments():
    x, w, _, grad = Layer((2, 4, 7, 8), (6, 2, 3, 2), 2, 1, 2, 2).tensors("cpu")
    torch.testing.assert_close(
        convolt.grad.conv_input(list(x.shape), w, grad, 2, 1, 2, 2),
        torch.nn.grad.conv2d_input(x.shape, w, grad, 2, 1, 2, 2),
    )
    torch.testing.assert_close(
        convolt.grad.conv_weight(x, w.shape, grad, 2, 1, 2, 2),
        torch.nn.grad.conv2d_weight(x, w.shape, grad, 2, 1, 2, 2),
    )


def arranged(tensor, layout, frames=2):
    """A contiguous copy of an NCHW tensor with these axes; N is split if the layout has F too."""
    batch = "".join(letter for letter in layout if letter in "NF")
    shape = {0: (), 1: (-1,), 2: (-1, frames)}[len(batch)]
    return torch.einsum(
        f"{batch}CHW->{layout}", tensor.view(*shape, *tensor.shape[1:])
    ).contiguous()


@pytest.mark.parametrize(
    ("layout", "output_layout"),
    [(name, name) for name in ("NCHW", "NHWC", "HWC", "CHW", "FHWC", "NFCHW", "NCFHW", "FHWNC")]
    + [("HW", "CHW"), ("NHW", "NCHW"), ("HWN", "CHWN"), ("NFHW", "NFCHW")],
)
def test_layouts(layout, output_layout):
    batch = 4 if set(layout) & set("NF") else 1
    channels = 3 if "C" in layout else 1
    layer = Layer((batch, channels, 7, 6), (5, channels, 3, 2), (2, 1), ((1, 1), (0, 1)))
    x, w, bias, grad = layer.tensors("cpu")
    y, input_grad, weight_grad = (expected for *_, expected in layer.passes(x, w, bias, grad))
    weight_layout = "NHWC" if layout.endswith("C") else "NCHW"
    x, w, grad = arranged(x, layout), arranged(w, weight_layout), arranged(grad, output_layout)
    settings = {**layer.settings, "layout": layout}
    calls = [
        (convolt.conv, (x, w, bias), arranged(y, output_layout)),
        (convolt.grad.conv_input, (x.shape, w, grad), arranged(input_grad, layout)),
        (convolt.grad.conv_weight, (x, w.shape, grad), arranged(weight_grad, weight_layout)),
    ]
    for function, args, expected in calls:
        result = function(*args, **settings)
        assert result.is_contiguous()
        assert_matches(result, expected)
        assert_matches(function(*args, **settings, out=torch.empty_like(result)), expected)
    transposed = convolt.conv_transpose(grad, w, **layer.settings, layout=output_layout)
    assert_matches(transposed, arranged(input_grad, output_layout))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("last", ["", "x", "w", "xw"])
@pytest.mark.parametrize("function", [convolt.conv, convolt.conv_transpose])
def test_result_is_channels_last_if_an_operand_is(function, last, rank, device):
    x, w = (
        torch.randn(2, 4, *[4] * rank, device=device),
        torch.randn(4, 4, *[2] * rank, device=device),
    )
    y = function(channels_last(x) if "x" in last else x, channels_last(w) if "w" in last else w)
    assert (y.movedim(1, -1) if last else y).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("last", ["", "x", "w"])
def test_drop_ins_give_torchs_memory_order(last, channels, rank, dtype, device):
    x = torch.randn(2, channels, *[4] * rank, device=device, dtype=dtype)
    w = torch.randn(4, channels, *[2] * rank, device=device, dtype=dtype)
    x, w = channels_last(x) if "x" in last else x, channels_last(w) if "w" in last else w
    name = f"conv{rank}d"
    expected = getattr(F, name)(x, w)
    assert getattr(convolt, name)(x, w).stride() == expected.stride()


def test_meta_tensors():
    x = channels_last(torch.empty(2, 3, 9, 9, device="meta"))
    w = torch.empty(4, 3, 3, 3, device="meta", requires_grad=True)
    with convolt.options(vendor=False):
        y = convolt.conv(x, w, torch.empty(4, device="meta"), 2, "same", padding_mode="reflect")
    y.sum().backward()
    assert (y.is_meta, y.shape, y.stride(1)) == (True, (2, 4, 5, 5), 1)
    assert w.grad.shape == w.shape
    assert convolt.to_channels_first(y).is_contiguous()
