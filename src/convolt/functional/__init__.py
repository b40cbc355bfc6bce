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
from convolt.functional.deform import deform_conv
from convolt.functional.filters import gaussian_blur, laplacian, separable_filter
from convolt.functional.memory_order import to_channels_first, to_channels_last
from convolt.functional.patches import fold, unfold
from convolt.functional.pooling import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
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
    "laplacian",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "separable_filter",
    "to_channels_first",
    "to_channels_last",
    "unfold",
]
