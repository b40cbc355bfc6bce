"""Accelerated models under activation checkpointing, `torch.export` and the FLOP counter."""

import contextlib
import functools
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import convolt
from ecosystem.models import assert_our_kernels_train, gradients, small_model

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


@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_a_small_layer_may_be_recomputed_under_other_options(trained, device):
    """On a GPU, backward has a thread of its own, which no open `options` block reaches."""
    layer = torch.nn.Conv2d(3, 4, 3, device=device).requires_grad_(False)
    parameter = getattr(layer, trained).requires_grad_()
    x = torch.randn(2, 3, 8, 8, device=device)
    expected = torch.autograd.grad(layer(x).square().sum(), parameter)
    convolt.accelerate(layer)
    with convolt.options(algorithm="vendor"):
        loss = checkpoint(lambda: layer(x).square().sum(), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, parameter), expected)


def recomputing_without_vendor():
    return contextlib.nullcontext(), convolt.options(vendor=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: functools.partial(
            checkpoint, model, use_reentrant=False, context_fn=recomputing_without_vendor
        ),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["checkpointed", "exported"],
)
def test_our_gpu_kernels_train(wrap, device):
    assert_our_kernels_train(wrap, device)


@pytest.mark.gpu
def test_our_gpu_kernels_are_counted(device):
    with FlopCounterMode(display=False) as counter:
        assert_our_kernels_train(lambda model, x: model, device)
    counts = counter.get_flop_counts()["Global"]
    ours = counts.pop(torch.ops.convolt.convolution)
    assert ours == sum(counts.values())  # those of the layer before it was accelerated
