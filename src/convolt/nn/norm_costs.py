"""Whether our norms save a training step more GPU time than they cost it on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from convolt.core.views import lies_last
from convolt.nn.calls import wants_channels_last
from convolt.nn.memory import may_leave
from convolt.norm.problem import Over

# What we save for a million elements. Torch also gives each statistic a single CTA, except in a
# channels-last batch norm.
_SAVED_US = {Over.BATCH: 7.5, Over.NOTHING: 7.5, Over.GROUP: 15, Over.CHANNELS: 15}
_ONE_CTA_US = 1000

# An autograd node of its own costs the host about as much as so many of torch's operators. In place
# of fewer it adds about 120 µs within a model, and has to save the GPU twice that.
_TORCH_CALLS_OF_A_NODE, _LEAST_SAVED_US = 4, 250
# The same in a node that is shared with a convolution. A group norm also copies its input.
_LEAST_SAVED_JOINED_US = {Over.BATCH: 60, Over.GROUP: 120}


def _saved_us(over: Over, elements: float, statistics: int, channels_last: bool) -> float:
    rate = _SAVED_US[over]
    if over is Over.GROUP or (over is Over.BATCH and not channels_last):
        rate += _ONE_CTA_US / statistics
    return rate * elements / 1e6


def is_small(
    over: Over, input: Tensor, statistics: int, channels_last: bool, torch_calls: int
) -> bool:
    """Whether so many operators of torch's would serve better than a norm's own node."""
    is_short = _saved_us(over, input.numel(), statistics, channels_last) < _LEAST_SAVED_US
    return torch_calls < _TORCH_CALLS_OF_A_NODE and is_short and may_leave(input)


class Outline(NamedTuple):
    """What a norm looks like before it has been run. A wrong guess only costs time."""

    over: Over
    channels: int
    groups: int = 1


def outline_of(module: Module) -> Outline | None:
    """None for a norm on which torch is slow at any size, or would lose the memory order."""
    mean, state = module._buffers.get("running_mean"), module.__dict__
    if type(mean) is Tensor and mean.numel() and "weight" not in module._buffers:  # not frozen
        return Outline(Over.BATCH, mean.numel())
    sizes: Any = state.get("num_channels"), state.get("num_groups")
    if all(type(size) is int and size > 0 for size in sizes) and not wants_channels_last(module):
        return Outline(Over.GROUP, *sizes)
    return None


def are_slight(norms: Sequence[Outline | None], input: Tensor) -> bool:
    """Whether a block's norms save too little, if each has as many pixels as the block's input."""
    if not norms or input.is_nested or input.dim() < 3:
        return False
    batch, channels, *_ = input.shape
    pixels, is_last, margin = input.numel() / (channels or 1), lies_last(input), 0.0
    for norm in norms:
        if norm is None:
            return False
        over, channels, groups = norm
        statistics = channels if over is Over.BATCH else groups * batch or 1
        margin += _saved_us(over, channels * pixels, statistics, is_last)
        margin -= _LEAST_SAVED_JOINED_US[over]
    return margin < 0
