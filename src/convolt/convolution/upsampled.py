"""The call of a plain layer whose input is first upsampled by nearest neighbour."""

from torch import Tensor

from convolt.convolution.call import call


def upsampled_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    upsample: tuple[int, ...],
    padding: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> Tensor:
    """`conv` with `upsample`, at stride 1 and with zero padding, in a stated memory order."""
    settings = 1, padding, 1, groups, "zeros", False, None, 0, None, channels_last, upsample
    result: Tensor = call("conv", input, weight, bias, settings, None)
    return result
