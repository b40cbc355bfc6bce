"""Which of a model's layers `torch.compile` should see as torch's own operators.

Inductor adds a bias in the next pointwise kernel, and moves a 2-D network to channels-last at no
cost. Those are the two passes over memory by which our dense kernels lead in eager mode.

Dynamo traces these functions, with sizes that may be symbolic. They add no guard on such a size.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from convolt.planning.options import Options
from convolt.planning.rules import is_small
from convolt.planning.suited import TILE_CHANNELS
from convolt.planning.tasks import Task
from convolt.problems.conv import Pass
from convolt.runtime.devices import is_measured

_MOST_UNROLLED_TAPS = 25  # Inductor calls torch's eager kernel for a larger pooling window


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_free_to_choose(device: torch.device, options: str) -> bool:
    """Whether this is a GPU with cuDNN, and the user has not asked for any algorithm."""
    is_default = Options.parse(options) == Options()
    return device.type == "cuda" and is_default and torch.backends.cudnn.enabled


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant_result(function: Callable[..., object], *args: object) -> object:
    """Dynamo runs the call, and does not trace it."""
    return function(*args)


def is_static(value: object) -> bool:
    """Whether a size or setting, or all in a sequence of them, is a constant of the graph."""
    if isinstance(value, (tuple, list)):
        return all(is_static(each) for each in value)
    if isinstance(value, (int, torch.SymInt)):
        return has_static_value(value)
    return value is None or isinstance(value, str)


def torch_keeps_up(task: Task, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the layer's compiled passes gain too little to pay for an opaque operator."""
    geometry = task.geometry
    window, groups = geometry.window, geometry.groups
    if not is_measured(device) or (is_static(geometry.input) and is_small(geometry)):
        return True
    if window.rank != 2:  # Inductor keeps the memory order, so our own rules hold
        return False
    outputs, inputs = geometry.weight[0] // groups, geometry.weight[1]
    if dtype is torch.float32:
        return not outputs == inputs == 1
    if max(window.dilation) > 1 or (task.computes is Pass.INPUT_GRAD and max(window.stride) > 1):
        return False
    return min(inputs, outputs) >= TILE_CHANNELS or groups == math.prod(window.kernel) == 1


def reads_padding_in_place(input: torch.Tensor, options: str) -> bool:
    """Whether our kernels would. The vendor makes the copy itself, and with nothing fused."""
    is_narrow = input.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and is_free_to_choose(input.device, options) and is_measured(input.device)


def inductor_pools_well(kernel: Sequence[int], dilation: Sequence[int]) -> bool:
    """Whether it writes a 2-D kernel of its own, which takes its neighbours' memory order."""
    return math.prod(kernel) <= _MOST_UNROLLED_TAPS and max(dilation) == 1
