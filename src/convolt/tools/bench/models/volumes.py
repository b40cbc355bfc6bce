"""Compact 3-D segmentation networks with the layers of the published ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convolt.tools.bench.models.images import Residual

_CLASSES = 14


class _Level(nn.Module):
    """One resolution of a U: the coarser levels branch off, and are joined to what they left."""

    def __init__(self, coarser: Sequence[nn.Module], *, concatenates: bool) -> None:
        super().__init__()
        self.coarser, self.concatenates = nn.Sequential(*coarser), concatenates

    def forward(self, x: Tensor) -> Tensor:
        up: Tensor = self.coarser(x)
        if self.concatenates:
            return torch.cat([up, x], 1)
        return x + F.pad(up, (1, 0) * 3)  # an odd kernel's upsampling falls one cell short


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

    return nn.Sequential(*stage(1, 1, *widths), nn.Conv3d(widths[0], _CLASSES, 1))


def mednext(widths: Sequence[int] = (32, 64, 128, 256, 512), kernel: int = 5) -> nn.Module:
    """MedNeXt-S."""

    def block(
        inputs: int,
        outputs: int,
        kind: type[nn.Conv3d | nn.ConvTranspose3d] = nn.Conv3d,
        stride: int = 1,
    ) -> nn.Module:
        return Residual(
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
            down, up = (
                block(width, deeper[0], stride=2),
                block(deeper[0], width, nn.ConvTranspose3d, 2),
            )
            layers.append(_Level([down, *stage(*deeper), up], concatenates=False))
            layers += [block(width, width), block(width, width)]
        return layers

    stem, head = nn.Conv3d(1, widths[0], 1), nn.Conv3d(widths[0], _CLASSES, 1)
    return nn.Sequential(stem, *stage(*widths), head)
