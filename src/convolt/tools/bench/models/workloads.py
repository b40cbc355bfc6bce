"""The models that `convolt bench --models` runs, and how."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch.nn import Module

from convolt.tools.bench.models import images, videos, volumes


@dataclass(frozen=True)
class Workload:
    name: str
    family: str  # "training" or "inference"
    input: tuple[int, ...]
    smallest: tuple[int, ...]  # an input that suits a CPU
    own: Callable[[], Module]
    usual: tuple[str, Callable[[], Module]] | None = None  # a package, and the model from it
    fuse: bool = False
    precision: str | None = None
    breaks_graphs: bool = False  # so that `torch.compile` takes its modules one by one

    @property
    def trains(self) -> bool:
        return self.family == "training"

    @property
    def source(self) -> tuple[str, Callable[[], Module]]:
        """The package that defines the architecture here, and what builds it."""
        if self.usual and importlib.util.find_spec(self.usual[0]):
            return self.usual
        return "convolt", self.own

    def shrunk(self) -> Self:
        return replace(self, input=self.smallest)


def _torchvision(name: str) -> tuple[str, Callable[[], Module]]:
    return "torchvision", lambda: importlib.import_module("torchvision.models").get_model(name)


_VOLUMES = (2, 1, 128, 128, 128), (1, 1, 64, 32, 32)
_PHOTOS = (128, 3, 224, 224), (2, 3, 64, 64)
_LATENTS = (1, 16, 5, 60, 104), (1, 16, 2, 4, 4)  # 17 frames of 480 x 832
_VAE = Workload(
    "video-vae",
    "inference",
    *_LATENTS,
    videos.causal_decoder,
    ("diffusers", videos.WanDecoder),
    breaks_graphs=True,
)

WORKLOADS = (
    Workload(
        "convnext-t", "training", *_PHOTOS, images.convnext_tiny, _torchvision("convnext_tiny")
    ),
    Workload("replknet", "training", (64, 3, 224, 224), _PHOTOS[1], images.replknet),
    Workload("mednext", "training", *_VOLUMES, volumes.mednext),
    Workload("nnunet", "training", *_VOLUMES, volumes.nnunet),
    Workload(
        "resnet50", "inference", *_PHOTOS, images.resnet50, _torchvision("resnet50"), fuse=True
    ),
    _VAE,
    replace(_VAE, name="video-vae-fp8", precision="fp8"),
)
