"""The public functions: they check arguments and state the work."""

from convolt.functional.convolution import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from convolt.functional.filters import gaussian_blur, laplacian, separable_filter
from convolt.functional.memory_order import to_channels_first, to_channels_last

__all__ = [
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "gaussian_blur",
    "laplacian",
    "separable_filter",
    "to_channels_first",
    "to_channels_last",
]
