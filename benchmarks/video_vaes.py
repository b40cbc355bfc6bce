"""Decode with Diffusers' Wan and HunyuanVideo VAEs on a GPU, before and after `accelerate`.

    pip install diffusers
    python benchmarks/video_vaes.py

The weights are seeded random ones, in bfloat16. Each error is the distance from the same model in
float32, relative to that result's norm.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from diffusers import AutoencoderKLHunyuanVideo, AutoencoderKLWan
from torch import Tensor
from torch.nn import Module

import convolt
from convolt.runtime.timing import peak_bytes

GPU = torch.device("cuda", 0)
RUNS = 3

# Latents of 17 frames: at 480 x 832, and the tile of 256 x 256 in which HunyuanVideo decodes.
MODELS = {
    "Wan 2.1": (AutoencoderKLWan, (1, 16, 5, 60, 104)),
    "HunyuanVideo": (AutoencoderKLHunyuanVideo, (1, 16, 5, 32, 32)),
}


def torch_channels_last(model: Module) -> Module:
    orders = {torch.nn.Conv2d: torch.channels_last, torch.nn.Conv3d: torch.channels_last_3d}
    for layer in model.modules():
        for kind, order in orders.items():
            if isinstance(layer, kind):
                layer.to(memory_format=order)
    return model


VARIANTS: dict[str, Callable[[Module], Module]] = {
    "PyTorch": lambda model: model,
    "PyTorch, channels-last": torch_channels_last,
    "accelerate": convolt.accelerate,
    "accelerate, channels-last": partial(convolt.accelerate, channels_last=True),
    "accelerate, fp8": partial(convolt.accelerate, precision="fp8"),
}


def decode(model: Module, latent: Tensor) -> Tensor:
    return model.decode(latent).sample


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


@torch.no_grad()
def main() -> None:
    for name, (build, shape) in MODELS.items():
        torch.manual_seed(0)
        with GPU:
            model, latent = build().to(torch.bfloat16).eval(), torch.randn(shape).bfloat16()
        torch.backends.cudnn.benchmark = False
        expected = decode(copy.deepcopy(model).float(), latent.float())
        torch.backends.cudnn.benchmark = True
        for variant, change in VARIANTS.items():
            call = partial(decode, change(copy.deepcopy(model)), latent)
            error = torch.dist(call().float(), expected) / expected.norm()
            figures = f"{milliseconds(call):7.1f} ms {peak_bytes(call, GPU) / 2**30:5.2f} GiB"
            print(f"{name:13} {variant:26} {figures}  error {error:.4f}", flush=True)


if __name__ == "__main__":
    main()
