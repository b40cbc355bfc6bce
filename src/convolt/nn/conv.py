"""Torch's convolution layers on our operators, with every padding form and mode."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.arguments import Ints, Padding, PaddingMode, PerAxis
from convolt.nn.calls import Call, convolve
from convolt.nn.guards import read_call
from convolt.nn.redirect import convolve_or_hand_over

CALL = "_convolt_call"  # of a layer's class: the `Stock` that a call of the layer runs


class _ConvBase(private.ConvNd):
    """What all six layers share. It holds torch's attributes and no others.

    That lets an instance of torch's layer take on the class, and a later release open its pickle.
    """

    _rank: ClassVar[int]
    padding: Any
    padding_mode: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        padding_mode: PaddingMode,
        **others: Any,
    ) -> None:
        rank = self._rank
        padding = arguments.layer_padding(padding, rank)
        modes = arguments.padding_modes(padding_mode, rank)
        torch_takes_it = all(isinstance(entry, int) for entry in padding)
        torch_init: Any = super().__init__  # that of the public layer, next in the subclass's MRO
        torch_init(
            in_channels,
            out_channels,
            kernel_size=arguments.integers("kernel_size", kernel_size, rank, 1),
            stride=arguments.integers("stride", stride, rank, 1),
            dilation=arguments.integers("dilation", dilation, rank, 1),
            padding=padding if torch_takes_it else 0,
            **others,
        )
        self.padding = padding
        self.padding_mode = padding_mode if isinstance(padding_mode, str) else modes
        if not torch_takes_it:
            self._reversed_padding_repeated_twice = []

    def _span(self) -> Ints:
        """The extent of the dilated kernel."""
        return tuple([self.dilation[a] * (self.kernel_size[a] - 1) + 1 for a in range(self._rank)])


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation, padding_mode)
        super().__init__(
            in_channels, out_channels, *window, groups=groups, bias=bias, device=device, dtype=dtype
        )

    @traced_only_inline
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve_or_hand_over(self, self._rank, self._layer_call(input, weight, bias))

    def _layer_call(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
        padding, mode = self.padding, self.padding_mode
        if mode != "zeros" and (widths := self._reversed_padding_repeated_twice):
            # In these modes torch pads by this list, and models edit it or `padding` alone.
            padding = tuple([(widths[i], widths[i + 1]) for i in range(len(widths) - 2, -1, -2)])
        return Call(input, weight, bias, self.stride, padding, self.dilation, self.groups, mode)


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        added = arguments.integers("output_padding", output_padding, self._rank, 0)
        window = (kernel_size, stride, padding, dilation, padding_mode)
        others: dict[str, Any] = {"groups": groups, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, *window, output_padding=added, **others)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, a whole shape or its spatial part, overrides `output_padding`."""
        added = self.output_padding
        if output_size is not None:
            added = self._output_padding_for(input, output_size)
        rest = self.weight, self.bias, self.stride, self.padding, added, self.groups, self.dilation
        return convolve(self, self._rank, True, input, *rest, padding_mode=self.padding_mode)

    def _output_padding_for(self, input: Tensor, output_size: Sequence[int]) -> Ints:
        rank, stride = self._rank, self.stride
        if len(output_size) not in (rank, input.dim()) or input.dim() <= rank:
            raise ValueError(
                f"output_size={output_size} does not suit an input of shape {tuple(input.shape)}; "
                f"pass {rank} spatial sizes, or the output's whole shape."
            )
        axes, size, wanted = range(rank), input.shape[-rank:], output_size[-rank:]
        if arguments.depends_on_size(self.padding):
            least = most = [size[a] * stride[a] for a in axes]
        else:
            before, after = arguments.fixed_padding(self.padding, rank)
            span = self._span()
            least = [(size[a] - 1) * stride[a] + span[a] - before[a] - after[a] for a in axes]
            most = [least[a] + stride[a] - 1 for a in axes]
        if not all(least[a] <= wanted[a] <= most[a] for a in axes):
            raise ValueError(
                f"output_size={output_size} is out of reach for an input of shape "
                f"{tuple(input.shape)}; pass spatial sizes from {tuple(least)} to {tuple(most)}."
            )
        return tuple([wanted[a] - least[a] for a in axes])


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 1


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 2


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with the `padding` and `padding_mode` of `convolt.conv`."""

    _rank = 3


LAYERS = (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
for _cls in LAYERS:
    setattr(_cls, CALL, read_call(_cls))


def is_plain_convolution(layer: Module) -> bool:
    """Whether a call of the layer is one convolution of ours, with no subclass's code or patch."""
    return isinstance(layer, _ConvBase) and bool(getattr(layer, CALL).is_intact(layer))
