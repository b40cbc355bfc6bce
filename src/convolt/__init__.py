"""Fast convolution kernels for PyTorch."""

from convolt import grad, nn
from convolt.functional import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    gaussian_blur,
    laplacian,
    separable_filter,
    to_channels_first,
    to_channels_last,
)
from convolt.functional.plans import plan
from convolt.nn import accelerate, restore
from convolt.planning.options import options, set_options

__all__ = [
    "accelerate",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "gaussian_blur",
    "grad",
    "laplacian",
    "nn",
    "options",
    "plan",
    "restore",
    "separable_filter",
    "set_options",
    "to_channels_first",
    "to_channels_last",
]
