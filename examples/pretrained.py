"""The pretrained models and real photos that the examples share."""

import argparse
from importlib.resources import files
from pathlib import Path

import timm
from PIL import Image
from torch import nn

# Every photo that the two packages ship, leaving out drawings and microscope slides.
PHOTOS = {
    "astronaut": ("skimage", "data/astronaut.png"),
    "cat": ("skimage", "data/chelsea.png"),
    "coffee": ("skimage", "data/coffee.png"),
    "motorcycle": ("skimage", "data/motorcycle_left.png"),
    "rocket": ("skimage", "data/rocket.jpg"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
    "pagoda": ("sklearn", "datasets/images/china.jpg"),
    "bricks": ("skimage", "data/brick.png"),
    "cameraman": ("skimage", "data/camera.png"),
    "clock": ("skimage", "data/clock_motion.png"),
    "coins": ("skimage", "data/coins.png"),
    "galaxies": ("skimage", "data/hubble_deep_field.jpg"),
    "grass": ("skimage", "data/grass.png"),
    "gravel": ("skimage", "data/gravel.png"),
    "handwriting": ("skimage", "data/text.png"),
    "moon": ("skimage", "data/moon.png"),
    "page": ("skimage", "data/page.png"),
    "retina": ("skimage", "data/retina.jpg"),
}


def photo_path(name: str) -> Path:
    package, path = PHOTOS[name]
    return Path(str(files(package) / path))


def read_photo(path: Path) -> Image.Image:
    with Image.open(path) as photo:
        return photo.convert("RGB")


def load_model(name: str, weights: Path | None) -> nn.Module:
    if weights is None:
        return timm.create_model(name, pretrained=True)
    return timm.create_model(name, checkpoint_path=str(weights))


def argument_parser(description: str, model: str) -> argparse.ArgumentParser:
    """A parser that takes `--weights`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--weights",
        type=_existing_file,
        metavar="FILE",
        help=f"model.safetensors of timm/{model}; without it, it is downloaded from Hugging Face",
    )
    return parser


def _existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file at {text}")
    return Path(text)
