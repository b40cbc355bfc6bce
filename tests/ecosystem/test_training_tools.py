"""Accelerated models under activation checkpointing and `torch.export`."""

import functools
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import convolt
from ecosystem.models import gradients, small_model

KEEPING_CONVOLUTIONS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.convolt.convolution.default]
)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": KEEPING_CONVOLUTIONS},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(settings, channels_last, device):
    model = convolt.accelerate(small_model().to(device), channels_last=channels_last)
    x = torch.randn(2, 3, 12, 12, device=device, requires_grad=True)
    found = gradients(model, x, functools.partial(checkpoint, model, **settings))
    torch.testing.assert_close(found, gradients(small_model().to(device), x))


def test_an_exported_program_is_saved_loaded_and_trained(device):
    model = convolt.accelerate(small_model().to(device))
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = torch.randn(2, 3, 20, 24, device=device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=(free,)), file)
    file.seek(0)
    program = torch.export.load(file)
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.convolt.convolution.default) == 5

    x = torch.randn(3, 3, 33, 18, device=device)
    expected = gradients(small_model().to(device), x)
    torch.testing.assert_close(gradients(program.module(), x), expected)
