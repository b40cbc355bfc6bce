"""Decoders of causal video VAEs, from latents of 16 channels."""

import torch.nn.functional as F
from torch import Tensor, nn

from convolt.tools.bench.models.images import Residual


class WanDecoder(nn.Module):
    """Diffusers' Wan 2.1, which decodes one latent frame at a time."""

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
    """Wan's widths and depth, without its attention, on the whole clip at once."""

    def block(inputs: int, outputs: int) -> nn.Module:
        convs = _CausalConv(inputs, outputs), _CausalConv(outputs, outputs)
        shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None
        return Residual(_NormAndSilu(), convs[0], _NormAndSilu(), convs[1], shortcut=shortcut)

    layers, inputs = [_CausalConv(16, 384), block(384, 384), block(384, 384)], 384
    for width, frames in ((384, 2), (384, 2), (192, 1), (96, 0)):
        layers += [block(inputs, width), block(width, width), block(width, width)]
        if frames:
            inputs = width // 2
            layers.append(nn.Upsample(scale_factor=(frames, 2, 2)))
            layers.append(nn.Conv3d(width, inputs, (1, 3, 3), padding=(0, 1, 1)))
    return nn.Sequential(*layers, _NormAndSilu(), _CausalConv(width, 3))
