"""The oracle itself, against NumPy's padding and torch's convolution."""

import numpy
import pytest
import torch
import torch.nn.functional as F

from convolt.convolution import reference
from convolution.api.checks import Layer

NUMPY_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_forward_is_padding_then_convolution(mode, flip):
    pairs = ((1, 0), (2, 7), (9, 3))
    layer = Layer((2, 4, 1, 3, 4), (6, 2, 2, 3, 2), (1, 2, 3), pairs, (1, 1, 2), 2, mode, flip)
    x, w, _, _ = layer.tensors("cpu", torch.float64)
    padded = torch.from_numpy(numpy.pad(x.numpy(), ((0, 0), (0, 0), *pairs), NUMPY_MODES[mode]))
    expected = F.conv3d(padded, w.flip(2, 3, 4) if flip else w, None, (1, 2, 3), 0, (1, 1, 2), 2)
    torch.testing.assert_close(reference.forward(x, w, layer.window, 2), expected)


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_gradients_are_the_adjoints_of_forward(mode, device):
    layer = Layer((2, 4, 3, 5), (6, 2, 3, 2), (2, 1), ((4, 1), (0, 6)), (1, 2), 2, mode, True)
    x, w, _, grad = layer.tensors(device, torch.float64)
    product = (reference.forward(x, w, layer.window, 2) * grad).sum()
    input_grad = reference.input_grad(grad, w, layer.window, 2, x.shape)
    weight_grad = reference.weight_grad(x, grad, layer.window, 2, w.shape)
    torch.testing.assert_close((input_grad * x).sum(), product)
    torch.testing.assert_close((weight_grad * w).sum(), product)
