"""DyNet's conventions: SAME and VALID at any stride, and column-major tensors."""

import math

import pytest
import torch

import convolt
from convolt.convolution import reference
from convolution.api.checks import Layer, assert_matches, float64_bias, run_with


def same_pair(size, taps, stride):
    total = max((math.ceil(size / stride) - 1) * stride + taps - size, 0)
    return total // 2, total - total // 2


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
def test_same_and_valid_at_every_size(taps, stride):
    for size in range(1, 12):
        layer = Layer((1, 2, size), (3, 2, taps), stride, (same_pair(size, taps, stride),))
        x, w, _, _ = layer.tensors("cpu")
        same = convolt.conv(x, w, stride=stride, padding="same")
        assert same.shape[2] == math.ceil(size / stride)
        assert_matches(same, reference.forward(x, w, layer.window, 1))
        if size >= taps:
            valid = convolt.conv(x, w, stride=stride, padding="valid")
            assert valid.shape[2] == math.ceil((size - taps + 1) / stride)


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_column_major_tensors(padding, algorithm, device):
    """H x W x C x N in column-major order is (N, C, W, H) in ours: one buffer, read both ways."""
    x = torch.randn(2, 3, 6, 7, device=device)
    w, bias = torch.randn(4, 3, 2, 3, device=device), torch.randn(4, device=device)
    pairs = (same_pair(7, 3, 2), same_pair(6, 2, 3)) if padding == "same" else 0
    layer = Layer((2, 3, 7, 6), (4, 3, 3, 2), (2, 3), pairs)
    expected = reference.forward(x.mT, w.mT, layer.window, 1) + float64_bias(bias, 2)

    as_stored = run_with(algorithm, convolt.conv, x, w, bias, (3, 2), padding, layout="NCWH")
    assert_matches(as_stored.mT, expected)
    as_views = run_with(algorithm, convolt.conv, x.mT, w.mT, bias, (2, 3), padding)
    assert_matches(as_views, expected)


def test_missing_channel_axis_means_one_channel(device):
    x, w = torch.randn(2, 6, 7, device=device), torch.randn(4, 1, 3, 3, device=device)
    expected = reference.forward(x[:, None], w, Layer((2, 1, 6, 7), (4, 1, 3, 3)).window, 1)
    assert_matches(convolt.conv(x, w, padding="valid", layout="NWH"), expected)


def test_filter_over_a_sequence(device):
    x, filters = torch.randn(3, 9, device=device), torch.randn(3, 4, 5, device=device)
    expected = torch.einsum("rtk,rkf->ft", x.double().unfold(1, 4, 1), filters.double())
    assert_matches(convolt.conv(x, filters.permute(2, 0, 1), padding="valid"), expected)
