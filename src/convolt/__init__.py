"""Fast convolution kernels for PyTorch."""

import sys as _sys

from convolt import grad, ndimage, nn
from convolt.causal.api import causal_conv1d_fn, causal_conv1d_update
from convolt.convolution.api import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from convolt.core.options import options, set_options
from convolt.deform.api import deform_conv
from convolt.filters.api import gaussian_blur, laplacian, separable_filter
from convolt.memory_order.api import to_channels_first, to_channels_last
from convolt.nn import accelerate, report, restore
from convolt.norm.api import batch_norm, channel_norm, group_norm, instance_norm
from convolt.patches.api import fold, unfold
from convolt.plans import plan
from convolt.pooling.api import (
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
    "accelerate",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "channel_norm",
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
    "group_norm",
    "instance_norm",
    "laplacian",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "ndimage",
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

# Pickles name a function by its module, so that must not follow the source's layout. Those of
# release 0.1 did.
for _name in set(__all__) - {"grad", "ndimage", "nn"}:
    globals()[_name].__module__ = __name__
for _name in ("", ".convolution", ".deform", ".filters", ".memory_order", ".patches", ".pooling"):
    _sys.modules[f"convolt.functional{_name}"] = _sys.modules[__name__]
