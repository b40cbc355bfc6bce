"""Fast convolution kernels for PyTorch."""

from convolt import grad, nn
from convolt.functional import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    deform_conv,
    fold,
    gaussian_blur,
    laplacian,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    separable_filter,
    to_channels_first,
    to_channels_last,
    unfold,
)
from convolt.functional.plans import plan
from convolt.nn import accelerate, report, restore
from convolt.ops.after_import import extend_torch as _extend_torch
from convolt.planning.options import options, set_options

__all__ = [
    "accelerate",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv",
    "fold",
    "gaussian_blur",
    "grad",
    "laplacian",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "nn",
    "options",
    "plan",
    "report",
    "restore",
    "separable_filter",
    "set_options",
    "to_channels_first",
    "to_channels_last",
    "unfold",
]

_extend_torch()
