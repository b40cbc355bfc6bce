"""Measure what int8 and fp8 cost a pretrained ResNet-50 in accuracy, and what they save in time.

    pip install timm scikit-image scikit-learn
    python examples/precision.py

Every variant classifies the same seeded crops of real photos. The crops have no labels, so accuracy
is agreement with PyTorch's own results. `accelerate` quantises only the layers that gain from it.
The last two rows quantise all but the stem in the same way, which shows the most that it can cost.
"""

import argparse
import copy
import random
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pretrained import PHOTOS, argument_parser, load_model, photo_path, read_photo
from torch import Tensor, nn

import convolt

MODEL = "resnet50.a1_in1k"
SIDE = 224
TIMED_CALLS = 15
CONFIDENT = 0.5  # the probability of the best class in float32

# The arguments of `accelerate`, besides `channels_last=True`. All run in bfloat16.
VARIANTS = {
    "bf16": {"fuse": False},
    "bf16, fused": {"fuse": True},
    "int8, fused": {"fuse": True, "precision": "int8"},
    "fp8, fused": {"fuse": True, "precision": "fp8"},
}
EIGHT_BITS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class EightBitConv(nn.Module):
    """A convolution with one scale for each output channel's weights, and one for its input."""

    def __init__(self, layer: nn.Conv2d, precision: str) -> None:
        super().__init__()
        self.dtype, self.largest = EIGHT_BITS[precision]
        self.settings = (layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        self.weight, self.steps = self.quantized(layer.weight, (1, 2, 3))

    def quantized(self, values: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        steps = values.abs().amax(axes, keepdim=True).float().clamp(min=1e-30) / self.largest
        levels = values.float() / steps
        if self.dtype is torch.int8:
            levels = levels.round()
        return levels.to(self.dtype), steps.ravel()

    def forward(self, input: Tensor) -> Tensor:
        levels, step = self.quantized(input, (0, 1, 2, 3))
        return convolt.conv2d(
            levels, self.weight, *self.settings, scale=self.steps * step, out_dtype=input.dtype
        )


def quantized_throughout(model: nn.Module, precision: str) -> nn.Module:
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and layer.in_channels > 3:
            model.set_submodule(name, EightBitConv(layer, precision))
    return model


def crops(photos: list[Image.Image], count: int, model: nn.Module) -> Tensor:
    """Squares of random size and place, half of them mirrored, prepared for the model."""
    generator, squares = random.Random(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = round(min(photo.size) * generator.uniform(0.5, 1))
        left, top = (generator.randint(0, length - side) for length in photo.size)
        box = (left, top, left + side, top + side)
        square = photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box)
        if generator.random() < 0.5:
            square = square.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        squares.append(np.asarray(square))
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    return ((torch.from_numpy(np.stack(squares)) / 255 - mean) / deviation).movedim(-1, 1)


def classify(model: nn.Module, batches: list[Tensor]) -> Tensor:
    return torch.cat([model(batch).float() for batch in batches])


def milliseconds(model: nn.Module, batch: Tensor) -> float:
    """The median time of a call, on the host's clock."""
    times = []
    for _ in range(TIMED_CALLS if batch.is_cuda else 1):
        start = time.perf_counter()
        model(batch)[0, 0].item()  # waits for the GPU
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def count_quantized(model: nn.Module, batch: Tensor) -> str:
    """The profiler shows an accelerated layer quantise twice: its weight, and its input."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(batch)
    layers = [each for each in model.modules() if isinstance(each, nn.Conv2d | EightBitConv)]
    count = sum(event.name == "convolt.quantize" for event in profile.events()) // 2
    count += sum(isinstance(layer, EightBitConv) for layer in layers)
    return f"{count} of {len(layers)}"


def accuracy(logits: Tensor, bf16: Tensor, float32: Tensor, confident: Tensor) -> list[str]:
    same = [(logits.argmax(1) == other.argmax(1)).float() for other in (bf16, float32)]
    shares = [share.mean() for share in (*same, same[1][confident])]
    errors = [(logits - other).norm() / other.norm() for other in (bf16, float32)]
    return [f"{share:.1%}" for share in shares] + [f"{error:.2%}" for error in errors]


def print_row(name: str, *columns: str) -> None:
    print(f"{name:<14}" + "".join(f"{column:>11}" for column in columns), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__, MODEL)
    parser.add_argument(
        "--photos",
        type=Path,
        metavar="DIR",
        help="a folder of JPEG and PNG files; without it, scikit-image's and scikit-learn's photos",
    )
    parser.add_argument("--batches", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=128, help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.batches, arguments.batch_size) < 1:
        parser.error("--batches and --batch-size must be 1 or more")
    if arguments.photos is None:
        paths = [photo_path(name) for name in PHOTOS]
    else:
        suffixes = (".jpg", ".jpeg", ".png")
        paths = [path for path in arguments.photos.glob("*") if path.suffix.lower() in suffixes]
        if not paths:
            parser.error(f"--photos: there is no JPEG or PNG file in {arguments.photos}")
    arguments.photos = sorted(paths, key=lambda path: path.name)
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cudnn.allow_tf32 = False  # so that float32 is a reference
    torch.backends.cudnn.benchmark = True  # PyTorch at its best

    model = load_model(MODEL, arguments.weights).eval().to(device)
    photos = [read_photo(path) for path in arguments.photos]
    images = crops(photos, arguments.batches * arguments.batch_size, model).to(device)
    float32 = classify(model, list(images.split(arguments.batch_size)))
    confident = float32.softmax(1).amax(1) >= CONFIDENT

    batches = list(images.bfloat16().split(arguments.batch_size))
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    bf16 = classify(model, batches)

    def report(name: str, variant: nn.Module, *, timed: bool = True) -> None:
        figures = accuracy(classify(variant, batches), bf16, float32, confident)
        duration = f"{milliseconds(variant, batches[0]):.2f}" if timed else ""
        print_row(name, count_quantized(variant, batches[0]), *figures, duration)

    print(f"{MODEL} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, channels-last")
    print(f"{len(images)} crops of {len(photos)} photos, in batches of {arguments.batch_size}")
    print(
        f"Confident: the {int(confident.sum())} whose best class has {CONFIDENT:.0%} in float32\n"
    )
    print_row("", "layers", "top-1 as", "top-1 as", "of the", "error to", "error to", "ms a")
    print_row("", "quantised", "bf16", "float32", "confident", "bf16", "float32", "batch")
    report("PyTorch bf16", model)
    for name, options in VARIANTS.items():
        report(name, convolt.accelerate(copy.deepcopy(model), channels_last=True, **options))
    for precision in EIGHT_BITS:
        report(f"{precision}, all", quantized_throughout(model, precision), timed=False)


if __name__ == "__main__":
    main()
