"""Collect convolutions from other packages' models, as two layer files for `convolt bench`.

    pip install diffusers einops monai timm tomlkit torchvision transformers
    python benchmarks/collect_layers.py benchmarks/layers

The planner may be fitted to `fitting.toml`, and is judged on `unseen.toml`. No family of models
and no layer is in both. The models run on the meta device, so this needs no GPU and no weights.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convolt.tools.bench.networks import WORKLOADS, Network

LAYERS_PER_MODEL = 10  # so that no deep model outweighs the others
DEFAULTS = {"op": "conv", "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
DEFAULTS |= {"groups": 1, "bias": False}

Layer = dict[str, Any]  # an entry of a layer file


class Model(NamedTuple):
    name: str
    network: Network
    input: tuple[int, ...]


def benchmarked(*names: str) -> list[Model]:
    return [Model(each.name, each.network, each.input) for each in WORKLOADS if each.name in names]


def timm(name: str, batch: int, side: int = 224) -> Model:
    return Model(
        name, Network("timm", "create_model", {"model_name": name}), (batch, 3, side, side)
    )


def torchvision(path: str, *input: int, **settings: Any) -> Model:
    module, _, name = f"torchvision.models.{path}".rpartition(".")
    return Model(name, Network(module, name, settings), input)


def monai(name: str, *input: int, **settings: Any) -> Model:
    settings |= {"spatial_dims": len(input) - 2, "in_channels": input[1], "out_channels": 4}
    return Model(name, Network("monai.networks.nets", name, settings), input)


def decoder(name: str, *input: int) -> Model:
    return Model(name, Network("diffusers", name, method="decode"), input)


def transformers(name: str, *input: int, **settings: Any) -> Model:
    return Model(name, Network("transformers", name, settings), input)


# A family that has shaped the rules, through the 60 layers or `convolt bench --models`, goes here.
FITTING = [
    *benchmarked("resnet50", "resnet50-b8", "resnext50-train", "regnety", "deeplabv3"),
    *benchmarked("efficientnet-b0", "mobilenetv3-train", "mobilenetv2", "convnext-t", "ddpm-unet"),
    *benchmarked("nnunet", "segresnet", "mednext", "wav2vec2", "hifigan"),
    *benchmarked("sdxl-vae", "video-vae", "wan22-vae"),
    timm("resnet18", 256),
    timm("wide_resnet50_2", 32),
    timm("tf_efficientnetv2_s", 32, 384),
    timm("convnext_base", 16, 384),
    timm("cspdarknet53", 16, 640),
    timm("vgg16", 32),
    timm("hrnet_w18", 64, 256),
    torchvision("video.r3d_18", 16, 3, 16, 112, 112),
    decoder("AutoencoderKLHunyuanVideo", 1, 16, 3, 32, 32),
    decoder("AutoencoderKLCogVideoX", 1, 16, 2, 60, 90),
]
UNSEEN = [
    timm("densenet121", 64),
    timm("inception_v3", 64, 299),
    timm("xception41", 32, 299),
    timm("res2net50_26w_4s", 64),
    timm("ghostnet_100", 128),
    timm("repvgg_b1g4", 32),
    timm("mobilevit_s", 64, 256),
    timm("dm_nfnet_f0", 32, 256),
    timm("maxvit_tiny_rw_224", 32),
    timm("inception_next_tiny", 64),
    timm("focalnet_tiny_lrf", 64),
    timm("dla34", 8, 512),
    timm("ese_vovnet39b", 1, 640),
    torchvision("shufflenet_v2_x1_0", 128, 3, 224, 224),
    torchvision("squeezenet1_1", 128, 3, 224, 224),
    torchvision("video.r2plus1d_18", 8, 3, 16, 112, 112),
    torchvision("video.s3d", 8, 3, 16, 224, 224),
    monai("VNet", 2, 1, 96, 96, 96),
    monai("AttentionUnet", 16, 1, 256, 256, channels=(64, 128, 256, 512), strides=(2, 2, 2)),
    monai("UNETR", 2, 1, 96, 96, 96, img_size=96),
    decoder("AutoencoderTiny", 4, 4, 128, 128),
    decoder("AutoencoderDC", 1, 32, 32, 32),
    decoder("AutoencoderKLLTXVideo", 1, 128, 4, 16, 24),
    decoder("AutoencoderOobleck", 1, 64, 256),
    transformers("SegformerForSemanticSegmentation", 8, 3, 512, 512),
    transformers("DPTForDepthEstimation", 4, 3, 384, 384),
    transformers("Swin2SRForImageSuperResolution", 1, 3, 256, 256),
    transformers("DacModel", 4, 1, 64_000),
]


class Convolutions(TorchDispatchMode):
    """Notes each call, whichever class or function makes it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            self.layers.append(layer_of(*args))
        return func(*args, **kwargs or {})


def layer_of(input: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> Layer:
    stride, padding, dilation, transposed, output_padding, groups = settings
    per_axis = {"stride": stride, "padding": padding, "dilation": dilation}
    per_axis["output_padding"] = output_padding
    layer = {
        "op": "conv_transpose" if transposed else "conv",
        "input": list(input.shape),
        "weight": list(weight.shape),
        **{key: each[0] if len(set(each)) == 1 else each for key, each in per_axis.items()},
        "groups": groups,
        "bias": bias is not None,
    }
    return {key: value for key, value in layer.items() if value != DEFAULTS.get(key)}


def layers_of(model: Model) -> list[Layer]:
    build = model.network.imported()
    with torch.device("meta"), torch.no_grad():
        module = build().eval()
        with Convolutions() as seen:
            module(torch.empty(model.input))
    return seen.layers


def sampled(models: Sequence[Model], taken: set[str]) -> Iterator[tuple[str, list[Layer]]]:
    """Layers that are not yet `taken`, evenly from each model's first to its last."""
    for model in models:
        distinct = {json.dumps(layer): layer for layer in layers_of(model)}
        keys = [key for key in distinct if key not in taken]
        places = torch.linspace(0, len(keys) - 1, min(len(keys), LAYERS_PER_MODEL)).round()
        taken.update(keys)
        yield model.name, [distinct[keys[int(place)]] for place in places]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder, taken = parser.parse_args().folder, set[str]()
    folder.mkdir(exist_ok=True)
    for half, models in {"fitting": FITTING, "unseen": UNSEEN}.items():
        document = tomlkit.document().add(tomlkit.comment("Written by collect_layers.py."))
        for name, layers in sampled(models, taken):
            document[name] = table = tomlkit.table()
            for number, layer in enumerate(layers):
                table[f"{name}-{number}"] = entry = tomlkit.inline_table()
                entry.update(layer)
        (folder / f"{half}.toml").write_text(tomlkit.dumps(document))
        print(f"{half}: {sum(map(len, document.values()))} layers of {len(document)} models")


if __name__ == "__main__":
    main()
