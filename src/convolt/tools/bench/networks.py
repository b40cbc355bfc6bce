"""The models of `convolt bench --models`: other packages' code, with random weights."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

_IMAGE_CLASSES = 1000
_VOXEL_CLASSES = 14


@dataclass(frozen=True)
class Network:
    """How to build a model and call it, by name, since its package may be absent."""

    module: str
    factory: str
    settings: dict[str, Any] = field(default_factory=dict)
    method: str = "__call__"
    arguments: dict[str, Any] = field(default_factory=dict)  # of the call, after the input
    output: str | int | None = None  # the key of the tensor in what the call returns

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def imported(self) -> Callable[[], nn.Module]:
        """What builds the model, as a module from one tensor to another."""
        factory = getattr(importlib.import_module(self.module), self.factory)
        if config := getattr(factory, "config_class", None):  # as in Transformers
            return lambda: _Called(factory(config(**self.settings)), self)
        return lambda: _Called(factory(**self.settings), self)


class _Called(nn.Module):
    def __init__(self, model: nn.Module, network: Network) -> None:
        super().__init__()
        self.model = model
        self.method, self.arguments, self.key = network.method, network.arguments, network.output

    def forward(self, x: Tensor) -> Any:
        call = self.model if self.method == "__call__" else getattr(self.model, self.method)
        output = call(x, **self.arguments)
        return output if self.key is None else output[self.key]


@dataclass(frozen=True)
class Workload:
    """A model, its input, and the arguments that `accelerate` gets."""

    name: str
    family: str  # "training" or "inference"
    network: Network
    input: tuple[int, ...]
    smallest: tuple[int, ...]  # an input that suits a CPU
    gigabytes: float = 4  # about the most memory that a step takes, in float32
    dtype: str | None = None  # by default the run's
    precision: str | None = None
    compiles_slowly: bool = False  # for minutes, since its graph breaks

    @property
    def trains(self) -> bool:
        return self.family == "training"


def _timm(name: str) -> Network:
    return Network("timm", "create_model", {"model_name": name})


def _monai(name: str, **settings: Any) -> Network:
    return Network("monai.networks.nets", name, {"spatial_dims": 3, **settings})


def _decoder(name: str, **settings: Any) -> Network:
    return Network("diffusers", name, settings, "decode", {"return_dict": False}, 0)


def _of_photos(name: str, family: str, network: Network, batch: int = 128) -> Workload:
    # Batch statistics over fewer pixels would amplify rounding until no check can tell.
    side, gigabytes = (128, batch / 9) if family == "training" else (64, batch / 32)
    return Workload(name, family, network, (batch, 3, 224, 224), (2, 3, side, side), gigabytes)


def _at_each_batch(name: str, family: str, network: Network) -> list[Workload]:
    names = {128: name} | {batch: f"{name}-b{batch}" for batch in (32, 8, 1)}
    return [_of_photos(names[batch], family, network, batch) for batch in names]


def _also_in_float32(workload: Workload) -> list[Workload]:
    return [workload, replace(workload, name=f"{workload.name}-fp32", dtype="float32")]


_DYNUNET = _monai(
    "DynUNet",
    in_channels=1,
    out_channels=_VOXEL_CLASSES,
    kernel_size=[3] * 5,
    strides=[1, 2, 2, 2, 2],
    upsample_kernel_size=[2] * 4,
)
_SEGRESNET = _monai("SegResNet", init_filters=32, in_channels=4, out_channels=3)
_MEDNEXT = _monai(
    "MedNeXt", out_channels=_VOXEL_CLASSES, kernel_size=5, use_residual_connection=True
)
_REPLKNET = Network(__name__, "replknet")
_UNET = Network(
    "diffusers",
    "UNet2DModel",
    {  # DDPM's for CIFAR-10
        "block_out_channels": (128, 256, 256, 256),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        "attention_head_dim": None,
    },
    arguments={"timestep": 500, "return_dict": False},
    output=0,
)
_SDXL = _decoder(
    "AutoencoderKL",
    block_out_channels=(128, 256, 512, 512),
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    layers_per_block=2,
    sample_size=1024,
)
_WAN_22 = _decoder(
    "AutoencoderKLWan",
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
)
_MOBILENET_V2 = Network("torchvision.models", "mobilenet_v2")
_DEEPLAB = Network(
    "torchvision.models.segmentation",
    "deeplabv3_resnet50",
    {"weights_backbone": None},
    output="out",
)
_WAV2VEC2 = Network("transformers", "Wav2Vec2Model", output="last_hidden_state")
_HIFIGAN = Network("transformers", "SpeechT5HifiGan", {"initializer_range": 0.03})

_VOLUMES = (2, 1, 128, 128, 128), (1, 1, 32, 32, 32)
_VIDEO_VAE = Workload(
    "video-vae",
    "inference",
    _decoder("AutoencoderKLWan"),
    (1, 16, 3, 60, 104),
    (1, 16, 2, 4, 4),
    14,
    compiles_slowly=True,
)

WORKLOADS = (
    *_at_each_batch("resnet50-train", "training", _timm("resnet50")),
    _of_photos("efficientnet-b0-train", "training", _timm("efficientnet_b0")),
    _of_photos("mobilenetv3-train", "training", _timm("mobilenetv3_large_100")),
    _of_photos("resnext50-train", "training", _timm("resnext50_32x4d"), 64),
    _of_photos("convnext-t", "training", _timm("convnext_tiny")),
    Workload("replknet", "training", _REPLKNET, (64, 3, 224, 224), (2, 3, 64, 64), 28),
    Workload("ddpm-unet", "training", _UNET, (64, 3, 32, 32), (2, 3, 16, 16), 7),
    Workload("nnunet", "training", _DYNUNET, *_VOLUMES, 14),
    Workload("segresnet", "training", _SEGRESNET, (1, 4, 128, 128, 128), (1, 4, 16, 16, 16), 14),
    Workload("mednext", "training", _MEDNEXT, *_VOLUMES, 28),
    *_at_each_batch("resnet50", "inference", _timm("resnet50")),
    *_at_each_batch("efficientnet-b0", "inference", _timm("efficientnet_b0")),
    _of_photos("regnety", "inference", _timm("regnety_032"), 64),
    _of_photos("mobilenetv2", "inference", _MOBILENET_V2),
    Workload("deeplabv3", "inference", _DEEPLAB, (8, 3, 520, 520), (1, 3, 64, 64)),
    Workload("wav2vec2", "inference", _WAV2VEC2, (8, 160_000), (1, 4000)),
    Workload("hifigan", "inference", _HIFIGAN, (8, 600, 80), (1, 8, 80)),
    *_also_in_float32(Workload("sdxl-vae", "inference", _SDXL, (1, 4, 128, 128), (1, 4, 8, 8), 7)),
    *_also_in_float32(_VIDEO_VAE),
    replace(_VIDEO_VAE, name="video-vae-fp8", precision="fp8"),
    replace(
        _VIDEO_VAE,
        name="wan22-vae",
        network=_WAN_22,
        input=(1, 48, 3, 44, 80),
        smallest=(1, 48, 2, 2, 2),
        gigabytes=28,
    ),
)


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


def _normed(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _IMAGE_CLASSES)]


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
