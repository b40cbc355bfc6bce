import pytest
import torch

import convolt
from convolt.convolution import reference
from convolution.api.checks import Layer, assert_matches, channels_last, raises, run_with

LAYER = Layer((2, 4, 5, 6), (4, 4, 3, 3), padding=1)


@pytest.mark.parametrize("order", [torch.clone, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("layer", [LAYER, Layer((2, 4, 5, 6), (4, 4, 1, 1))], ids=["3x3", "1x1"])
def test_only_the_cells_of_out_are_written(layer, order, algorithm, device):
    buffers = []

    def window_into_buffer(shape):
        buffer = order(torch.full([2 * size + 1 for size in shape], torch.nan, device=device))
        buffers.append(buffer)
        return buffer[1::2, 1 : shape[1] + 1, 1::2, 1 : shape[3] + 1]

    layer.check_or_skip(algorithm, layer.tensors(device), window_into_buffer)
    for buffer, shape in zip(buffers, (layer.output, layer.input, layer.weight), strict=True):
        assert buffer.isfinite().sum() <= torch.Size(shape).numel()


@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_the_input(shift, algorithm, device):
    buffer, w = torch.randn(3, 4, 5, 6, device=device), torch.randn(LAYER.weight, device=device)
    x, out = buffer[:2], buffer[shift : shift + 2]
    expected = reference.forward(x, w, LAYER.window, 1)
    assert run_with(algorithm, convolt.conv, x, w, padding=1, out=out) is out
    assert_matches(out, expected)


@pytest.mark.usefixtures("either_route")
def test_autograd_notices_that_out_was_overwritten(device):
    x, w, _, out = LAYER.tensors(device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    convolt.conv(x, w, padding=1, out=out)
    with raises(RuntimeError, "modified by an inplace operation"):
        loss.backward()


def test_out_in_inference_mode():
    x, w, _, _ = LAYER.tensors("cpu")
    with torch.inference_mode():
        out = convolt.conv(x, w.requires_grad_(), padding=1, out=torch.empty(LAYER.output))
    assert_matches(out, reference.forward(x, w.detach(), LAYER.window, 1))
    with raises(ValueError, "out", "inference mode"):
        convolt.conv(x, w.detach(), padding=1, out=out)


@pytest.mark.parametrize(
    ("out", "kind", "words"),
    [
        (torch.zeros(2, 4, 5, 5), ValueError, ["(2, 4, 5, 5)", "(2, 4, 5, 6)"]),
        (torch.zeros(2, 4, 5, 6).double(), TypeError, ["float64", "float32"]),
        (torch.zeros(2, 1, 5, 6).expand(2, 4, 5, 6), ValueError, ["overlap"]),
        (torch.zeros(2, 4, 10).unfold(2, 6, 1), ValueError, ["overlap"]),
        (torch.zeros(2, 4, 5, 6, requires_grad=True), ValueError, ["no_grad"]),
    ],
    ids=["shape", "dtype", "expanded", "unfolded", "gradient"],
)
def test_a_bad_out_is_refused_and_left_alone(out, kind, words):
    x, w, _, _ = LAYER.tensors("cpu")
    with raises(kind, "out", *words):
        convolt.conv(x, w, padding=1, out=out)
    assert not out.any()
