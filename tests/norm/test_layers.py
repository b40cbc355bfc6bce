"""The layers behave as torch's, whose state they share."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import convolt

pytestmark = pytest.mark.usefixtures("without_interpreter")

TRACKED = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("GroupNorm", {"num_groups": 2, "num_channels": 4}, (3, 4, 8)),
    ("GroupNorm", {"num_groups": 2, "num_channels": 4, "affine": False}, (3, 4, 2, 4)),
    ("BatchNorm1d", {}, (8, 4)),
    ("BatchNorm1d", {"momentum": None}, (3, 4, 8)),
    ("BatchNorm2d", {"eps": 0.1, "momentum": 0.3}, (3, 4, 2, 4)),
    ("BatchNorm3d", {"track_running_stats": False}, (3, 4, 2, 2, 2)),
    ("InstanceNorm1d", {}, (4, 8)),
    ("InstanceNorm2d", TRACKED, (3, 4, 2, 4)),
    ("InstanceNorm2d", TRACKED | {"momentum": None}, (4, 2, 4)),
    ("InstanceNorm3d", {"affine": True}, (3, 4, 2, 2, 2)),
]
every_layer = pytest.mark.parametrize(("name", "settings", "shape"), LAYERS)


def pair(name, settings, device):
    """Ours and torch's, with the same state."""
    settings = settings if name == "GroupNorm" else {"num_features": 4} | settings
    ours, theirs = (getattr(nn, name)(**settings, device=device) for nn in (convolt.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_same_steps(ours, theirs, shape, device, run=None):
    for _ in range(2):
        x, grad = torch.randn(2, *shape, device=device) + 1
        found, expected = (ours if run is None else run)(x.requires_grad_()), theirs(x)
        assert_close(found, expected)
        assert_close(
            torch.autograd.grad(found, [x, *ours.parameters()], grad),
            torch.autograd.grad(expected, [x, *theirs.parameters()], grad),
            atol=1e-4,
            rtol=1e-4,
        )
        assert_close(ours.state_dict(), theirs.state_dict())


@every_layer
def test_training_and_then_inference(name, settings, shape, device):
    ours, theirs = pair(name, settings, device)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert_same_steps(ours, theirs, shape, device)
    assert_same_steps(ours.eval(), theirs.eval(), shape, device)


@every_layer
def test_a_residual_and_an_activation(name, settings, shape, device):
    ours, theirs = pair(name, settings, device)
    x, skip = torch.randn(2, *shape, device=device)
    assert_close(ours(x, residual=skip, activation="silu"), F.silu(theirs(x) + skip))


@every_layer
def test_a_symbolic_trace_changes_the_buffers_only_when_it_runs(name, settings, shape, device):
    ours, theirs = pair(name, settings, device)
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(ours))
    assert_same_steps(ours, theirs, shape, device, traced)


@pytest.mark.parametrize(("name", "settings", "shape"), [LAYERS[3], LAYERS[4], LAYERS[7]])
def test_a_compiled_layer_updates_its_buffers(name, settings, shape, device):
    torch.compiler.reset()
    ours, theirs = pair(name, settings, device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_steps(ours, theirs, shape, device, compiled)


def test_statistics_that_are_no_longer_tracked_stay(device):
    ours, theirs = pair("BatchNorm1d", {}, device)
    ours.track_running_stats = theirs.track_running_stats = False
    assert_same_steps(ours, theirs, (3, 4, 8), device)
    assert_same_steps(ours.eval(), theirs.eval(), (3, 4, 8), device)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_empty_batch_leaves_the_statistics(momentum, device):
    ours, theirs = pair("BatchNorm1d", {"momentum": momentum}, device)
    assert_same_steps(ours, theirs, (0, 4, 8), device)


def test_copies_pickles_and_synchronised_layers():
    layer, x = convolt.nn.BatchNorm1d(4), torch.randn(3, 4)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(other) is type(layer) and torch.equal(other(x), layer(x))
    assert type(torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer)) is torch.nn.SyncBatchNorm


def test_an_input_that_does_not_fit():
    for layer in (convolt.nn.BatchNorm2d(4), convolt.nn.InstanceNorm3d(4)):
        with pytest.raises(ValueError, match="got 3D input"):
            layer(torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match="weight has shape"):
        convolt.nn.InstanceNorm1d(5, affine=True)(torch.ones(2, 4, 3))
    with pytest.warns(UserWarning, match="does not match num_features"):
        convolt.nn.InstanceNorm1d(5)(torch.ones(2, 4, 3))
