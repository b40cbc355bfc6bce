"""The parts of Triton that it does not promise to keep, and how its releases differ.

Checked on 3.6 to 3.9. If this cannot be imported, GPU calls run on torch.
"""

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITCallable

__all__ = [
    "INT8_CAN_POSE_AS_FP8",
    "JOIN_WIDENS_OPERANDS",
    "ASTSource",
    "GPUTarget",
    "JITCallable",
    "gdc_launch_dependents",
    "gdc_wait",
    "knobs",
]

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

# Whether an operand of `tl.dot` that came through `tl.join` gets a layout with twice the depth in
# each lane. A wrong guess costs shuffles, and never changes a result.
JOIN_WIDENS_OPERANDS = _RELEASE < (3, 8)

# Whether Hopper's fp8 products are known to leave their accumulators alone; see `int8_products`.
# A wrong guess would change results, so a newer release has to be checked on a GPU first.
INT8_CAN_POSE_AS_FP8 = _RELEASE <= (3, 8)
