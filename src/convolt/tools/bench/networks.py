"""Compact networks for images, volumes and video, with the layers of the published ones."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_IMAGE_CLASSES = 1000

_VOXEL_CLASSES = 14


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


class _Bottleneck(_Residual):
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
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return [*pooled, norm(channels), nn.Linear(channels, _IMAGE_CLASSES)]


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
            layers.append(_Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), *by_pixel))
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
            both = _Residual(*_normed(width, width, kernel, 1, width), shortcut=small)
            spatial = [*activated(width, width), both, nn.ReLU(True), *_normed(width, width)]
            mixer = [*_normed(width, 4 * width), nn.GELU(), *_normed(4 * width, width)]
            for body in (spatial, mixer):
                # At full strength, 48 untrained branches amplify rounding until no check can tell.
                nn.init.constant_(body[-1].get_parameter("weight"), 0.03)
                layers.append(_Residual(nn.BatchNorm2d(width), *body))
    return nn.Sequential(*layers, nn.BatchNorm2d(width), *_head(width))


class _Level(nn.Module):
    """One resolution of a U: the coarser levels branch off, and are joined to what they left."""

    def __init__(self, coarser: Sequence[nn.Module], *, concatenates: bool) -> None:
        super().__init__()
        self.coarser, self.concatenates = nn.Sequential(*coarser), concatenates

    def forward(self, x: Tensor) -> Tensor:
        up: Tensor = self.coarser(x)
        if self.concatenates:
            return torch.cat([up, x], 1)
        return x + F.pad(up, (1, 0) * 3)  # an odd kernel's upsampling falls one voxel short


def nnunet(widths: Sequence[int] = (32, 64, 128, 256, 320, 320)) -> nn.Module:
    """nnU-Net's plain U-Net for full-resolution volumes."""

    def unit(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv3d(inputs, outputs, 3, stride, 1)
        return [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]

    def stage(inputs: int, stride: int, width: int, *deeper: int) -> list[nn.Module]:
        layers = [*unit(inputs, width, stride), *unit(width, width)]
        if deeper:
            coarser = [*stage(width, 2, *deeper), nn.ConvTranspose3d(deeper[0], width, 2, 2)]
            layers.append(_Level(coarser, concatenates=True))
            layers += [*unit(2 * width, width), *unit(width, width)]
        return layers

    return nn.Sequential(*stage(1, 1, *widths), nn.Conv3d(widths[0], _VOXEL_CLASSES, 1))


def mednext(widths: Sequence[int] = (32, 64, 128, 256, 512), kernel: int = 5) -> nn.Module:
    """MedNeXt-S."""

    def block(
        inputs: int,
        outputs: int,
        kind: type[nn.Conv3d | nn.ConvTranspose3d] = nn.Conv3d,
        stride: int = 1,
    ) -> nn.Module:
        return _Residual(
            kind(inputs, inputs, kernel, stride, kernel // 2, groups=inputs),
            nn.GroupNorm(inputs, inputs),
            nn.Conv3d(inputs, 2 * inputs, 1),
            nn.GELU(),
            nn.Conv3d(2 * inputs, outputs, 1),
            shortcut=kind(inputs, outputs, 1, stride) if stride > 1 else None,
        )

    def stage(width: int, *deeper: int) -> list[nn.Module]:
        layers = [block(width, width), block(width, width)]
        if deeper:
            down = block(width, deeper[0], stride=2)
            up = block(deeper[0], width, nn.ConvTranspose3d, 2)
            layers.append(_Level([down, *stage(*deeper), up], concatenates=False))
            layers += [block(width, width), block(width, width)]
        return layers

    stem, head = nn.Conv3d(1, widths[0], 1), nn.Conv3d(widths[0], _VOXEL_CLASSES, 1)
    return nn.Sequential(stem, *stage(*widths), head)


class WanDecoder(nn.Module):
    """Diffusers' Wan 2.1 VAE, which decodes one latent frame at a time."""

    def __init__(self) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        self.vae = AutoencoderKLWan()

    def forward(self, latent: Tensor) -> Tensor:
        video: Tensor = self.vae.decode(latent).sample
        return video


class _CausalConv(nn.Conv3d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=(0, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, (0, 0, 0, 0, 2, 0)))


class _NormAndSilu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5)


def causal_decoder() -> nn.Module:
    """A video VAE's, with Wan's widths and depth but no attention, on the whole clip at once."""

    def block(inputs: int, outputs: int) -> nn.Module:
        convs = _CausalConv(inputs, outputs), _CausalConv(outputs, outputs)
        shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None
        return _Residual(_NormAndSilu(), convs[0], _NormAndSilu(), convs[1], shortcut=shortcut)

    layers, inputs = [_CausalConv(16, 384), block(384, 384), block(384, 384)], 384
    for width, frames in ((384, 2), (384, 2), (192, 1), (96, 0)):
        layers += [block(inputs, width), block(width, width), block(width, width)]
        if frames:
            inputs = width // 2
            layers.append(nn.Upsample(scale_factor=(frames, 2, 2)))
            layers.append(nn.Conv3d(width, inputs, (1, 3, 3), padding=(0, 1, 1)))
    return nn.Sequential(*layers, _NormAndSilu(), _CausalConv(width, 3))
