"""Layers, and the means to put them into a model that already exists."""

from convolt.nn.acceleration import accelerate, restore
from convolt.nn.blur import GaussianBlur
from convolt.nn.classes import _new_accelerated
from convolt.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GaussianBlur",
    "accelerate",
    "restore",
]

# Pickles name these. Stating that they live here leaves the files behind them free to move.
for _pickled in (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    GaussianBlur,
    _new_accelerated,
):
    _pickled.__module__ = __name__
