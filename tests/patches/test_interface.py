"""The arguments and errors of `unfold` and `fold`."""

import numpy as np
import pytest
import torch

import convolt
from convolution.api.checks import raises


def test_padding_alone_can_give_fold_its_rank():
    x = torch.randn(2, 3, 6, 6, 6)
    columns = convolt.unfold(x, 3, padding=(1, 1, 0))
    torch.testing.assert_close(convolt.fold(columns, 6, 3, padding=(1, 1, 0), reduce="mean"), x)


def test_layers_take_what_torchs_do():
    x = torch.randn(2, 6, 6)
    model = torch.nn.Sequential(
        torch.nn.Unfold(np.array([2, 2])), torch.nn.Fold(torch.tensor([6, 6]), 2)
    )
    torch.testing.assert_close(model(x), convolt.accelerate(model)(x))
    assert convolt.nn.Unfold((2,))(x[0]).shape == (12, 5)


def test_quantized_tensors_are_refused():
    with raises(TypeError, "quantized"):
        convolt.unfold(torch.quantize_per_tensor(torch.randn(1, 2, 4, 4), 0.1, 0, torch.quint8), 2)


X = torch.zeros(1, 2, 4, 5)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: convolt.unfold(X, 5), ValueError, ["too small", "axis 0", "spans 5"]),
        (lambda: convolt.unfold(X[0, 0], 2), ValueError, ["(4, 5)", "layout="]),
        (lambda: convolt.unfold(X, (2, 2, 2)), ValueError, ["kernel_size", "3 entries"]),
        (lambda: convolt.unfold(X, 2.0), TypeError, ["kernel_size=2.0"]),
        (lambda: convolt.unfold([1, 2], 2), TypeError, ["input is a list"]),
        (lambda: convolt.unfold(X.to_sparse(), 2), TypeError, ["sparse"]),
        (lambda: convolt.fold(X[0], (3, 3), 2), ValueError, ["5 windows", "has 4"]),
        (lambda: convolt.fold(X[0], (7,), 3), ValueError, ["4 rows", "takes 3"]),
        (lambda: convolt.fold(X, (3, 3), 2), ValueError, ["pass 3 axes"]),
        (lambda: convolt.fold(X[0], (6,), 2, reduce="max"), ValueError, ["reduce='max'"]),
    ],
)
def test_errors_name_their_cause(call, kind, words):
    with raises(kind, *words):
        call()
