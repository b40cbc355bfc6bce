"""The kernels' activations and their gradients, against torch's in float64."""

import pytest
import torch
import triton
import triton.language as tl

from convolt.core import activations
from convolt.core.devices import describe
from convolt.core.views import Operand, View
from convolt.device.gpu.activations import KernelActivation, activated, activation_grad
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder
from convolution.kernels.kernel_cases import GPUS

SLOPES = (0.0, 0.2, -0.5, 3.0)
EVERY = (None, *activations.ACTIVATIONS, *(("leaky_relu", slope) for slope in SLOPES))
COUNT = 1024
H100 = GPUS["sm_90"]


@triton.jit
def both_ways(x, grad, y, x_grad, activation, COUNT: tl.constexpr, COARSE: tl.constexpr):
    at = tl.arange(0, COUNT)
    values = tl.load(x + at)
    tl.store(y + at, activated(values, activation, COARSE))
    tl.store(x_grad + at, activation_grad(tl.load(grad + at), values, activation, COARSE))


def recorded(device, dtype, activation, coarse):
    names = "x", "grad", "y", "x_grad"
    views = {name: View.of(name, Operand.dense((COUNT,), dtype)) for name in names}
    recorder, described = Recorder(device, names), KernelActivation.of(activation)
    recorder.launch(
        both_ways, 1, Resources(), **views, activation=described, COUNT=COUNT, COARSE=coarse
    )
    return recorder


@pytest.mark.parametrize(
    ("dtype", "coarse", "tolerance"),
    [(torch.float32, True, 3e-4), (torch.float32, False, 3e-6), (torch.float64, False, 1e-14)],
    ids=["coarse", "float32", "float64"],
)
@pytest.mark.parametrize("given", EVERY, ids=str)
def test_values_and_gradients(given, dtype, coarse, tolerance, device):
    activation = activations.read_activation(given)
    special = [-1e30, -100, -3, -0.0, 0, 3, 6, 100, 1e30, -torch.inf, torch.inf]
    x = torch.cat([torch.linspace(-25, 25, COUNT - len(special)), torch.tensor(special)])
    x, grad = x.to(device, dtype), torch.rand(COUNT, device=device, dtype=dtype)
    grad[::7] = torch.inf if given in ("relu", "relu6", ("leaky_relu", 0.0)) else 1
    y, x_grad = torch.empty_like(x), torch.empty_like(x)
    recorded(describe(device), dtype, activation, coarse).queue(x, grad, y, x_grad)

    wide = x.double().requires_grad_()
    is_composed = given == "hardswish"  # in float64, which has other gradients at the kinks
    expected = activations.activated(wide, activation)
    if is_composed:
        expected_grad = grad * torch.where(wide <= -3, 0, torch.where(wide < 3, wide / 3 + 0.5, 1))
    else:
        (expected_grad,) = torch.autograd.grad(expected, wide, grad.double())
    for ours, theirs in ((y, expected), (x_grad, expected_grad)):
        assert torch.equal(ours.isfinite(), theirs.isfinite())
        finite = theirs.isfinite()
        torch.testing.assert_close(
            ours[finite].double(), theirs[finite].detach(), atol=tolerance, rtol=tolerance
        )


@pytest.mark.parametrize(("coarse", "tolerance"), [(True, 1e-4), (False, 1e-6)])
def test_elu_does_not_cancel_near_zero(coarse, tolerance, device):
    x = -torch.logspace(-20, 1, COUNT, device=device)
    y = torch.empty_like(x)
    recorded(describe(device), x.dtype, "elu", coarse).queue(x, x, y, torch.empty_like(x))
    torch.testing.assert_close(y.double(), x.double().expm1(), atol=0, rtol=tolerance)


def test_slopes_share_a_kernel():
    spelt = [activations.read_activation(("leaky_relu", slope)) for slope in (*SLOPES, 0.01)]
    launches = [recorded(H100, torch.float32, each, True).launches[0] for each in spelt]
    assert len({launch.build for launch in launches}) == 1


@pytest.mark.parametrize("activation", activations.ACTIVATIONS)
def test_compiles_and_divides_nothing_for_16_bits(activation, compiled):
    compiled(*recorded(H100, torch.float64, activation, False).builds)
    _, ptx = compiled(*recorded(H100, torch.float32, activation, True).builds)
    assert "div." not in ptx and "f64" not in ptx
