"""Under autocast a layer is one autograd node, which casts its float32 parameters itself."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.core import failures
from convolt.core.failures import KernelError
from convolt.runtime.recorder import Recorder
from convolution.api.checks import DISTINCT

HALF = torch.float16  # the interpreter has no bfloat16
# The function, the shapes of input and weight, and the settings.
LAYERS = {
    "dense": ("conv2d", (2, 16, 5, 7), (32, 16, 3, 3), {"padding": 1}),
    "1x1": ("conv2d", (2, 32, 3, 5), (16, 32, 1, 1), {}),
    "patches": ("conv2d", (2, 16, 4, 8), (16, 16, 2, 2), {"stride": 2}),
    "grouped": ("conv2d", (2, 8, 5, 8), (8, 4, 3, 3), {"padding": 1, "groups": 2}),
    "depthwise": ("conv2d", (2, 8, 6, 8), (8, 1, 3, 3), {"padding": 1, "groups": 8, "stride": 2}),
    "multiplied": ("conv2d", (2, 6, 5, 8), (12, 1, 3, 2), {"groups": 6}),
    "row": ("conv1d", (2, 8, 19), (8, 1, 4), {"groups": 8}),
    "transposed": ("conv_transpose2d", (2, 16, 3, 4), (16, 16, 3, 3), {"stride": 2}),
}


def operands(layer, device, channels_last=False):
    name, input, weight, _ = LAYERS[layer]
    x = torch.randn(input, device=device).to(HALF)
    x = convolt.to_channels_last(x) if channels_last else x
    w = torch.randn(weight, device=device) / 4
    b = torch.randn(weight["transpose" in name], device=device)
    return [each.requires_grad_() for each in (x, w, b)]


def ours(layer, *tensors):
    name, _, _, settings = LAYERS[layer]
    with torch.autocast(tensors[0].device.type, HALF):
        return getattr(convolt, name)(*tensors, **settings)


def exact(layer, x, w, b):
    """In float64, with the weight as autocast rounds it."""
    name, _, _, settings = LAYERS[layer]
    rounded = w.double() + (w.to(HALF).double() - w.double()).detach()
    return getattr(F, name)(x.double(), rounded, b.double(), **settings)


def assert_trains_right(layer, tensors, precision=5e-3):
    y, expected = ours(layer, *tensors), exact(layer, *tensors)
    assert y.dtype is HALF and y.is_contiguous() == (y.dim() == 3 or tensors[0].is_contiguous())
    torch.testing.assert_close(y.double(), expected, atol=0.01, rtol=2e-3)
    grad = torch.randn_like(y)
    found = torch.autograd.grad(y, tensors, grad)
    wanted = torch.autograd.grad(expected, tensors, grad.double())
    for each, right, tolerance in zip(found, wanted, (5e-3, precision, 5e-3), strict=True):
        torch.testing.assert_close(each, right, atol=4 * tolerance, rtol=tolerance)
    assert found[1].is_contiguous()
    return y


def applies(layer, tensors):
    name, _, _, settings = LAYERS[layer]
    try:
        convolt.plan(getattr(convolt, name), tensors[0], tensors[1].to(HALF), **settings)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("algorithm", sorted(DISTINCT))
def test_every_algorithm(algorithm, channels_last, device):
    """Ours write the weight's gradient in float32, and so never round it to float16."""
    count = 0
    for layer in LAYERS:
        tensors = operands(layer, device, channels_last)
        with convolt.options(algorithm=algorithm):
            if count == 3 or not applies(layer, tensors):
                continue
            try:
                is_wide = algorithm not in ("vendor", "im2col")
                y = assert_trains_right(layer, tensors, 2e-5 if is_wide else 5e-3)
            except ValueError as error:
                assert "cannot run this" in str(error)
                continue
        assert [node.variable for node, _ in y.grad_fn.next_functions] == tensors
        count += 1
    assert count


@pytest.fixture
def on_our_kernels():
    with convolt.options(vendor=False):
        yield


@pytest.fixture
def launches(monkeypatch, on_our_kernels):
    """The name of each kernel that is launched."""
    names, submit = [], Recorder.submit

    def noting(recorder, *arguments):
        names.extend(launch.build.name for launch in recorder.launches)
        submit(recorder, *arguments)

    monkeypatch.setattr(Recorder, "submit", noting)
    return names


@pytest.mark.parametrize(("layer", "algorithm"), [("dense", "implicit_gemm"), ("depthwise",) * 2])
def test_the_cast_is_the_launch_that_packs_the_weights(layer, algorithm, launches, device):
    tensors = operands(layer, device, channels_last=True)
    launches.clear()
    with convolt.options(algorithm=algorithm):
        y = ours(layer, *tensors)
    assert len(launches) == 2
    y.backward(torch.ones_like(y))
    assert "copy_tiles" not in launches[2:4]


def test_both_gradients_share_one_transpose(monkeypatch, launches, device):
    def count():
        launches.clear()
        with convolt.options(algorithm="implicit_gemm"):
            assert_trains_right("dense", operands("dense", device))
        return len(launches)

    shared = count()
    convolt.core.plans.forget_plans()
    monkeypatch.setattr("convolt.convolution.bound._shared_reorder", lambda *_: None)
    apart = count()
    convolt.core.plans.forget_plans()
    assert shared < apart


@pytest.mark.usefixtures("on_our_kernels")
@pytest.mark.parametrize("layer", ["dense", "depthwise", "transposed"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_a_gradient_penalty_reaches_the_parameters(layer, frozen, device):
    tensors = operands(layer, device, channels_last=True)
    if frozen is not None:
        tensors[frozen].requires_grad_(False)
    leaves = [each for each in tensors if each.requires_grad]

    def penalty_grads(function):
        loss = function(layer, *tensors).double().sin().mean()
        grads = torch.autograd.grad(100 * loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(g.double().square().sum() for g in grads), leaves)

    for found, right in zip(penalty_grads(ours), penalty_grads(exact), strict=True):
        assert torch.dist(found.double(), right.double()) < 0.02 * right.double().norm()


@pytest.mark.usefixtures("on_our_kernels")
def test_the_weight_may_change_before_backward_as_in_torch(device):
    x, w, b = operands("dense", device)
    y, expected = ours("dense", x, w, b), exact("dense", x, w, b)
    (right,) = torch.autograd.grad(expected.sum(), x)
    with torch.no_grad():
        w.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], right, atol=0.02, rtol=5e-3)
    assert torch.equal(ours("dense", x, w, b), b.to(HALF).view(-1, 1, 1).expand_as(y))


def test_torch_can_recompute_a_checkpoint_of_ours(device):
    tensors, calls = operands("dense", device), []

    def layer(*tensors):
        calls.append(function := F.conv2d if calls else convolt.conv2d)
        return function(*tensors, padding=1)

    with convolt.options(vendor=False), torch.autocast(device.type, HALF):
        y = checkpoint(layer, *tensors, use_reentrant=False)
    found = torch.autograd.grad(y.sum(), tensors)
    wanted = torch.autograd.grad(exact("dense", *tensors).sum(), tensors)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=5e-3)
    assert len(calls) == 2


@pytest.mark.usefixtures("on_our_kernels")
def test_a_float32_input_and_another_dtype_on_warm_calls(device):
    x, w, b = operands("1x1", device)
    x = x.detach().float().requires_grad_()
    for _ in range(2):
        assert_trains_right("1x1", [x, w, b])
    with convolt.options(vendor=True):
        for dtype in (HALF, torch.bfloat16, HALF):
            with torch.autocast(device.type, dtype):
                assert convolt.conv2d(x, w, b).dtype is dtype
        assert convolt.conv2d(x, w, b).dtype is torch.float32


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("layer", ["dense", "depthwise"])
def test_torch_takes_over_from_kernels_that_fail(layer, device, monkeypatch):
    def fail(*_):
        raise KernelError("load its kernels", "OSError: no such driver")

    monkeypatch.setattr("convolt.convolution.rules._beats_vendor", lambda *_: True)
    tensors = operands(layer, device, channels_last=layer == "depthwise")
    monkeypatch.setattr(failures, "_reported", set())
    monkeypatch.setattr(Recorder, "submit", fail)
    with convolt.options(workspace_limit=2**31), pytest.warns(UserWarning, match="no such driver"):
        assert_trains_right(layer, tensors)
