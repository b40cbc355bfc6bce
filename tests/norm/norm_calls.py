"""Each public norm beside torch's, as functions of an input, a weight and a bias."""

import torch
import torch.nn.functional as F

import convolt
from convolt.core.activations import activated
from norm.norm_checks import ordered

SHAPE = (3, 4, 2, 4)


def of_library(lib):
    def batch(x, weight, bias, **more):
        return lib.batch_norm(x, None, None, weight, bias, True, **more)

    def running(x, weight, bias, **more):
        dtype = x.dtype if weight is None else weight.dtype
        steps = torch.arange(x.shape[1], device=x.device, dtype=dtype)
        return lib.batch_norm(x, steps / 4, steps + 1, weight, bias, **more)

    def group(x, weight, bias, **more):
        return lib.group_norm(x, 2, weight, bias, **more)

    def instance(x, weight, bias, **more):
        return lib.instance_norm(x, None, None, weight, bias, **more)

    return {each.__name__: each for each in (batch, running, group, instance)}


def layer_norm(x, weight, bias):
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2], weight, bias).movedim(-1, 1)


def rms_norm(x, weight, bias):
    result = F.rms_norm(x.movedim(1, -1), x.shape[1:2], weight, 1e-5)
    return (result if bias is None else result + bias).movedim(-1, 1)


CALLS = {name: (ours, of_library(F)[name]) for name, ours in of_library(convolt).items()}
CALLS["layer"] = convolt.channel_norm, layer_norm
CALLS["rms"] = (lambda *terms, **more: convolt.channel_norm(*terms, center=False, **more)), rms_norm


def fused(name, activation="silu"):
    """Ours and torch's, each with a residual as its fourth argument."""

    def ours(x, weight, bias, residual=None):
        return CALLS[name][0](x, weight, bias, residual=residual, activation=activation)

    def theirs(x, weight, bias, residual=None):
        result = CALLS[name][1](x.contiguous(), weight, bias)
        return activated(result if residual is None else result + residual, activation)

    return ours, theirs


def operands(device, shape=SHAPE, dtype=torch.float32, order="first"):
    """An input, a weight, a bias and a residual."""
    x, skip = (ordered(torch.randn(shape, device=device, dtype=dtype), order) for _ in range(2))
    weight, bias = (torch.randn(shape[1], device=device, dtype=dtype) for _ in range(2))
    return x, weight, bias, skip


def with_gradients(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    steps = torch.arange(result.numel(), device=result.device).view(result.shape)
    grad = (steps % 7 / 4 - 0.5).to(result.dtype)  # exact in 16 bits
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


def assert_same(ours, theirs, tensors):
    found, expected = with_gradients(ours, tensors), with_gradients(theirs, tensors)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
