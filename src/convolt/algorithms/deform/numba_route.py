"""Which deformable convolutions the CPU's kernels take. A small one does not import Numba."""

import math

from torch import Tensor

from convolt.algorithms.deform.operands import Operands
from convolt.problems.window import Window
from convolt.runtime.devices import has_numba

_LEAST_SAMPLES = 1 << 16  # of all channels; a smaller call saves too little to repay the import
# The kernels count cells in int32, and move them by offsets of up to 2**30.
_LONGEST_AXIS, _MOST_CELLS = 1 << 29, 1 << 31


def suits(window: Window, operands: Operands[Tensor]) -> bool:
    input, offset, weight, _ = operands
    if not (input.is_cpu and input.numel() and weight.numel()):
        return False
    size = input.shape[2:]
    samples = math.prod((*input.shape[:2], *offset.shape[2:], *window.kernel))
    padded = map(sum, zip(window.before, size, window.after, strict=True))
    return (
        samples >= _LEAST_SAMPLES
        and max(padded) < _LONGEST_AXIS
        and math.prod(size) < _MOST_CELLS
        and has_numba()
    )
