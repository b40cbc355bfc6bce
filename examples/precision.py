"""Measure what int8 and fp8 cost a pretrained ResNet-50 in accuracy, and what they save in time.

    pip install timm scikit-image scikit-learn
    python examples/precision.py

Every variant classifies the same seeded crops of real photos. The crops have no labels, so accuracy
is agreement with PyTorch's own results. Layers are quantised only on a GPU where that pays.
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
    "bf16": {},
    "bf16, fused": {"fuse": True},
    "int8, fused": {"fuse": True, "precision": "int8"},
    "fp8, fused": {"fuse": True, "precision": "fp8"},
}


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


def count_quantized(model: nn.Module) -> str:
    """A layer that has run in 8 bits keeps its weight in a buffer of bytes."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    count = sum(any(b.element_size() == 1 for b in layer.buffers()) for layer in layers)
    return f"{count} of {len(layers)}"


def accuracy(logits: Tensor, bf16: Tensor, float32: Tensor, confident: Tensor) -> list[str]:
    same = [(logits.argmax(1) == other.argmax(1)).float() for other in (bf16, float32)]
    shares = [share.mean() for share in (*same, same[1][confident])]
    errors = [(logits - other).norm() / other.norm() for other in (bf16, float32)]
    return [f"{share:.1%}" for share in shares] + [f"{error:.2%}" for error in errors]


def print_row(name: str, *cells: str) -> None:
    print(f"{name:<14}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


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

    def report(name: str, variant: nn.Module, logits: Tensor) -> None:
        figures = accuracy(logits, bf16, float32, confident)
        duration = milliseconds(variant, batches[0])
        print_row(name, count_quantized(variant), *figures, f"{duration:.2f}")

    print(f"{MODEL} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, channels-last")
    print(f"{len(images)} crops of {len(photos)} photos, in batches of {arguments.batch_size}")
    print(
        f"Confident: the {int(confident.sum())} whose best class has {CONFIDENT:.0%} in float32\n"
    )
    print_row("", "layers", "top-1 as", "top-1 as", "of the", "error to", "error to", "ms a")
    print_row("", "quantised", "bf16", "float32", "confident", "bf16", "float32", "batch")
    report("PyTorch bf16", model, bf16)
    for name, options in VARIANTS.items():
        try:
            variant = convolt.accelerate(copy.deepcopy(model), channels_last=True, **options)
        except ValueError as error:  # this GPU has no fp8
            print(f"{name:<14}{error}")
        else:
            report(name, variant, classify(variant, batches))


if __name__ == "__main__":
    main()
