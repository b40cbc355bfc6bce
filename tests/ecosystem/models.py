"""A small model with each kind of layer that `accelerate` takes."""

import torch
import torch.nn.functional as F
from torch import nn

import convolt


class StandardisedConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


def small_model():
    """The same weights at every call. It takes three channels."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        StandardisedConv(4, 4, 3),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.Conv2d(4, 4, 1),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1),
        nn.AvgPool2d(3, 1, 1),
    )


def gradients(model, x, call=None):
    (call or model)(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_our_kernels_train(wrap, device, *after):
    """`wrap(model, x)` must keep the gradients. One layer, so that few kernels are compiled."""
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), *after).to(device)
    x = torch.randn(2, 16, 12, 12, device=device, requires_grad=True)

    def all_gradients(call):
        call(x).square().mean().backward()
        found = [x.grad, *(parameter.grad for parameter in model.parameters())]
        x.grad = None
        model.zero_grad()
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]

    expected = all_gradients(model)
    with convolt.options(vendor=False):
        found = all_gradients(wrap(convolt.accelerate(model), x))
    for actual, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(actual, wanted, atol=1e-3 * wanted.abs().max().item(), rtol=0)
