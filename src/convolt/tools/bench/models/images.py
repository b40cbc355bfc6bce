"""Compact image classifiers with the layers of the published ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

CLASSES = 1000


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


class _Bottleneck(Residual):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu_()


class _Move(nn.Module):
    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        self.axes = source, target

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(*self.axes)


class _Scale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.full((channels,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors


def _normed(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _head(channels: int, norm: Callable[[int], nn.Module] = nn.Identity) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), norm(channels), nn.Linear(channels, CLASSES)]


def resnet50() -> nn.Module:
    layers, inputs = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            body = [*_normed(inputs, width), nn.ReLU(True)]
            body += [*_normed(width, width, 3, stride), nn.ReLU(True), *_normed(width, 4 * width)]
            shortcut = None if block else nn.Sequential(*_normed(inputs, 4 * width, 1, stride))
            layers.append(_Bottleneck(*body, shortcut=shortcut))
            inputs = 4 * width
    return nn.Sequential(*layers, *_head(inputs))


def convnext_tiny() -> nn.Module:
    def channels_last(*layers: nn.Module) -> list[nn.Module]:
        return [_Move(1, -1), *layers, _Move(-1, 1)]

    layers = [nn.Conv2d(3, 96, 4, 4), *channels_last(nn.LayerNorm(96))]
    for stage, blocks in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            layers += [*channels_last(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(blocks):
            mixer = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            by_pixel = channels_last(nn.LayerNorm(width), *mixer, _Scale(width))
            layers.append(Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), *by_pixel))
    return nn.Sequential(*layers, *_head(width, nn.LayerNorm))


def replknet(kernels: Sequence[int] = (31, 29, 27, 13)) -> nn.Module:
    """RepLKNet-31B as it trains, with a 5x5 branch beside each large kernel."""

    def activated(*settings: int) -> list[nn.Module]:
        return [*_normed(*settings), nn.ReLU(True)]

    layers = [*activated(3, 128, 3, 2), *activated(128, 128, 3, 1, 128), *activated(128, 128)]
    for stage, (blocks, kernel) in enumerate(zip((2, 2, 18, 2), kernels, strict=True)):
        width = 128 << stage
        layers += activated(width // 2, width) if stage else []
        layers += activated(width, width, 3, 2, width)
        for _ in range(blocks):
            small = nn.Sequential(*_normed(width, width, 5, 1, width))
            both = Residual(*_normed(width, width, kernel, 1, width), shortcut=small)
            spatial = [*activated(width, width), both, nn.ReLU(True), *_normed(width, width)]
            mixer = [*_normed(width, 4 * width), nn.GELU(), *_normed(4 * width, width)]
            for body in (spatial, mixer):
                # At full strength, 48 untrained branches amplify rounding until no check can tell.
                nn.init.constant_(body[-1].get_parameter("weight"), 0.03)
                layers.append(Residual(nn.BatchNorm2d(width), *body))
    return nn.Sequential(*layers, nn.BatchNorm2d(width), *_head(width))
