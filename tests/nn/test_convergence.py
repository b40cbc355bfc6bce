"""Small networks learn as they do on PyTorch, with every norm and convolution on our kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt

STEPS, WIDTH, CLASSES = 300, 16, 4


def unit(inputs, kernel, *after, groups=1):
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, kernel, 1, kernel // 2, 1, groups, False), *after)


class Basic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = unit(WIDTH, 3, nn.BatchNorm2d(WIDTH), nn.ReLU(True))
        self.second = unit(WIDTH, 3, nn.BatchNorm2d(WIDTH))

    def forward(self, x):
        return F.relu(self.second(self.first(x)) + x)


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = unit(WIDTH, 1, nn.BatchNorm2d(WIDTH), nn.SiLU(True))
        self.spatial = unit(WIDTH, 3, nn.BatchNorm2d(WIDTH), nn.SiLU(True), groups=WIDTH)
        self.project = unit(WIDTH, 1, nn.BatchNorm2d(WIDTH))

    def forward(self, x):
        y = self.spatial(self.expand(x))
        return self.project(y * y.mean((2, 3), keepdim=True).sigmoid()) + x


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = unit(WIDTH, 3, nn.InstanceNorm2d(WIDTH, affine=True), nn.LeakyReLU())
        self.upper = unit(2 * WIDTH, 3, nn.GroupNorm(4, WIDTH), nn.SiLU())

    def forward(self, x):
        y = F.interpolate(self.lower(F.max_pool2d(x, 2)), scale_factor=2)
        return self.upper(torch.cat([x, y], 1))


def losses(model, device):
    """Each pixel's class is the quadrant of the image's slope there."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    generator, found = torch.Generator(device).manual_seed(0), []
    for _ in range(STEPS):
        x = torch.randn(16, WIDTH, 16, 16, device=device, generator=generator)
        down, right = (x[:, 0].roll(1, axis) > x[:, 0] for axis in (1, 2))
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(x), 2 * down + right)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).view(10, -1).mean(1)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [Basic, Inverted, Level], ids=["resnet", "efficientnet", "unet"])
def test_the_loss_follows_pytorchs(block, device):
    model = nn.Sequential(block(), block(), nn.Conv2d(WIDTH, CLASSES, 1)).to(device)
    with convolt.options(vendor=False):
        ours = losses(convolt.accelerate(copy.deepcopy(model), channels_last=True), device)
    theirs = losses(model, device)
    assert theirs[-1] < theirs[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.01)
