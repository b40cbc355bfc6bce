"""The parameter grids of MegEngine's 3-D convolution tests.

A GPU runs them whole. The interpreter runs a sample, on volumes cut down to a few windows.
"""

import dataclasses
import math
from itertools import product

import pytest
import torch

from convolution.api.checks import DISTINCT, Layer

WHOLE = torch.cuda.is_available()
# The others run the float16 sample, since every layer of a grid would compile kernels of its own.
GENERAL = ("implicit_gemm", "pointwise", "depthwise", "direct", "vendor")
SLOW = () if WHOLE else ("direct",)  # which the interpreter takes one product at a time
IN_FLOAT32, IN_FLOAT16 = ([n for n in names if n not in SLOW] for names in (GENERAL, DISTINCT))


def growing(taps):
    return (taps, taps + 1, taps + 2)


GRIDS = {
    "general": [
        Layer((4, channels, side, side, 16), (channels, channels, k, k, k), 2, pad, d, flip=flip)
        for k, pad, d, flip, channels, side in product(
            (1, 2, 3), (0, 4), (1, 3, 4), (False, True), (5, 10), (12, 16)
        )
    ],
    "1x1x1": [
        Layer((batch, channels, side, side, side), (channels, channels, 1, 1, 1))
        for channels, batch, side in product((1, 4, 8), (4, 8), (4, 16, 64))
    ],
    "channelwise": [
        Layer((4, channels, 35, 36, 37), (channels, 1, *growing(k)), stride, pad, groups=channels)
        for k, stride, pad, channels in product((3, 4, 7), (1, 2), (0, 1), (4, 8, 16))
    ],
    "dilated": [
        Layer((2, 3, 32, 33, 34), (4, 3, *growing(k)), stride, pad, d)
        for k, stride, d, pad in product((2, 3, 4), (2, 3), (2, 3, 4), (0, 1))
    ]
    + [Layer((1, 5, 24, 24, 24), (6, 5, 3, 3, 3), padding=2, dilation=3)],
}

# Between them, these take every kernel of up to 60 taps, and every padding, stride and dilation.
SAMPLE = {"general": (29, 62, 112), "1x1x1": (0, 15), "channelwise": (3,), "dilated": (3, 10)}


def cut_down(layer):
    window = layer.window
    axes = zip(window.span, window.stride, window.before, strict=True)
    size = [max(span + stride - 2 * pad, 2) for span, stride, pad in axes]
    return dataclasses.replace(layer, input=(1, layer.input[1], *size))


def cases(every=1):
    for name, grid in GRIDS.items():
        for index in range(0, len(grid), every) if WHOLE else SAMPLE[name][: 1 if every > 1 else 3]:
            layer = grid[index] if WHOLE else cut_down(grid[index])
            yield pytest.param(layer, id=f"{name}-{index}")


@pytest.mark.parametrize("layer", list(cases()))
def test_float32(layer, device):
    assert layer.check(IN_FLOAT32, layer.tensors(device))


@pytest.mark.parametrize("layer", list(cases(every=13)))
def test_float16(layer, device):
    x, w, bias, grad = layer.tensors(device, torch.float16)
    grad /= math.sqrt(grad[:, 0].numel())  # keeps the weight gradient in range
    assert layer.check(IN_FLOAT16, (x, w, bias, grad))


@pytest.mark.parametrize("taps", [3, 1])
def test_gaps_between_samples(taps, algorithm, device):
    if algorithm in SLOW and taps > 1:
        pytest.skip("too slow to interpret")
    batch, side = (4, 16) if WHOLE else (2, 4)
    layer = Layer((batch, 5, side, side, side), (5, 5, taps, taps, taps), padding=taps // 2)
    buffers = []

    def with_gaps(shape):
        if shape == layer.weight:
            return None
        buffers.append(torch.full((batch, 10, side, side, side), torch.nan, device=device))
        return buffers[-1][:, :5]

    x, w, bias, grad = layer.tensors(device)
    x, grad = with_gaps(x.shape).copy_(x), with_gaps(grad.shape).copy_(grad)
    layer.check_or_skip(algorithm, (x, w, bias, grad), with_gaps)
    assert all(buffer[:, 5:].isnan().all() for buffer in buffers)
