"""Whether our norms save a training step more GPU time than they cost it on the host."""

from torch import Tensor

from convolt.nn.memory import may_leave
from convolt.norm.problem import Over

# What we save for a million elements. Torch also gives each statistic a single CTA, except in a
# channels-last batch norm.
_SAVED_US = {Over.BATCH: 7.5, Over.NOTHING: 7.5, Over.GROUP: 15, Over.CHANNELS: 15}
_ONE_CTA_US = 1000

# An autograd node of its own costs the host about as much as so many of torch's operators. In place
# of fewer it adds about 120 µs within a model, and has to save the GPU twice that.
_TORCH_CALLS_OF_A_NODE, _LEAST_SAVED_US = 4, 250


def is_small(
    over: Over, input: Tensor, statistics: int, channels_last: bool, torch_calls: int
) -> bool:
    """Whether so many operators of torch's would serve better than a norm's own node."""
    rate = _SAVED_US[over]
    if over is Over.GROUP or (over is Over.BATCH and not channels_last):
        rate += _ONE_CTA_US / statistics
    is_short = rate * input.numel() / 1e6 < _LEAST_SAVED_US
    return torch_calls < _TORCH_CALLS_OF_A_NODE and is_short and may_leave(input)
