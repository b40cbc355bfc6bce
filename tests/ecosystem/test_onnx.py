"""`torch.onnx.export` gives standard nodes, which ONNX Runtime runs to our own results."""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn

import convolt
from convolt.core import library
from ecosystem.models import small_model

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(model, x, **settings):
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False, **settings)
    nodes = program.model_proto.graph.node
    assert {node.domain for node in nodes} == {""}
    return program, Counter(node.op_type for node in nodes)


def assert_same(program, model, x):
    with torch.no_grad():
        expected = model(x)
    expected = expected if isinstance(expected, list) else [expected]
    torch.testing.assert_close(list(program(x)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "context"),
    [({}, contextlib.nullcontext), ({"channels_last": True, "fuse": True}, torch.inference_mode)],
    ids=["plain", "fused"],
)
def test_an_accelerated_model_of_any_size(options, context):
    model = convolt.accelerate(small_model().eval(), **options)
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    with context():
        program, nodes = export(model, torch.randn(2, 3, 20, 24), dynamic_shapes=(free,))
    assert nodes == {"Conv": 4, "Relu": 1, "MaxPool": 1, "ConvTranspose": 1, "AveragePool": 1}
    assert_same(program, model, torch.randn(3, 3, 33, 18))


def test_a_program_that_was_exported_before():
    model, x = convolt.accelerate(nn.Conv3d(2, 2, 2).eval()), torch.randn(1, 2, 3, 4, 5)
    program, nodes = export(torch.export.export(model, (x,)), x)
    assert nodes == {"Conv": 1}
    assert_same(program, model, x)


def beyond_torch():
    """Calls that take more than one node, or for which torch has no arguments."""
    w, b = torch.randn(2, 2, 3, 2), torch.randn(2)
    offset = torch.randn(2, 24, 4, 4)
    wide = {"padding": ((9, 1), (0, 2)), "stride": (2, 1)}
    return lambda x: [
        *[convolt.conv(x, w, b, **wide, padding_mode=mode) for mode in MODES],
        *[convolt.conv_transpose(x, w, b, 2, 1, 1, padding_mode=mode) for mode in MODES],
        convolt.conv(x, w, padding="causal", padding_mode=("replicate", "reflect"), flip=True),
        convolt.conv(x, w, b, 2, "same", scale=b, activation="silu"),
        *[
            convolt.conv(x, w, activation=a)
            for a in ("gelu_tanh", "elu", "mish", ("leaky_relu", 2))
        ],
        convolt.conv(x, w, b, padding=1, upsample=2),
        convolt.conv(x, w, b, padding="same", padding_mode="replicate", upsample=(1, 3)),
        convolt.conv(x, w, b, 3, upsample=2),
        convolt.conv_transpose(x, w, b, 3, "same"),
        convolt.conv_transpose1d(x[:, :, 0], w[..., 0], b, 1, 0, 1, dilation=2),
        convolt.deform_conv(x, offset, w, b, 2, "same"),
        convolt.deform_conv(x, offset, w[:, :1], None, 2, "same", mask=offset[:, :12]),
        convolt.max_pool(x, 3, 2, "same"),
        *convolt.max_pool(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        convolt.avg_pool(x, 3, 2, 1, ceil_mode=True),
        convolt.avg_pool(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        convolt.avg_pool(x, 3, 2, ((2, 0), (0, 1)), count_include_pad=False),
        convolt.avg_pool(x, 3, 2, ((1, 2), (1, 2))),
        convolt.avg_pool(x, 2, divisor_override=3),
        convolt.fold(convolt.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
        convolt.fold(
            convolt.unfold(x, 2, padding="same", padding_mode="circular"),
            x.shape[2:],
            2,
            padding="same",
            padding_mode="symmetric",
        ),
    ]


def test_every_padding_and_epilogue():
    model, x = Calls(beyond_torch()).eval(), torch.randn(2, 2, 8, 7)
    assert_same(export(model, x)[0], model, x)


def test_padding_that_depends_on_a_free_size():
    model = nn.Sequential(
        convolt.nn.Conv1d(2, 2, 4, stride=3, padding="same", padding_mode="symmetric"),
        convolt.nn.MaxPool1d(3, 2, "same"),
        convolt.nn.ConvTranspose1d(2, 2, 3, stride=2, padding="same"),
    ).eval()
    free = {2: torch.export.Dim.DYNAMIC}
    program, _ = export(model, torch.randn(2, 2, 40), dynamic_shapes=(free,))
    for length in (41, 42, 43):
        assert_same(program, model, torch.randn(2, 2, length))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: convolt.grad.conv_weight(x, (1, 1, 1), x), "conv_weight"),
        (
            lambda x: convolt.deform_conv(
                x[None, None], x.new_zeros(1, 3, 1, 1, 4), x.new_ones(1, 1, 1, 1, 1)
            ),
            "deform_conv",
        ),
        (lambda x: convolt.unfold(x, (2,)), "in 2-D"),
        (lambda x: convolt.max_pool(x, 3, 1, ((2, 0),), return_indices=True), "return_indices"),
    ],
)
def test_what_has_no_standard_form_is_named(function, cause, monkeypatch):
    monkeypatch.setattr(library, "is_exporting_to_onnx", lambda: True)
    with pytest.raises(NotImplementedError, match=cause):
        torch.export.export(Calls(function), (torch.randn(1, 1, 4),))
