"""Deformable convolution layers, and the class that stands in for torchvision's."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from convolt.compat import private
from convolt.core import arguments
from convolt.core.arguments import Padding, PerAxis
from convolt.deform.api import call_deform
from convolt.memory_order.api import to_channels_last
from convolt.nn.calls import wants_channels_last

_TORCHVISION_LAYER = ("torchvision.ops.deform_conv", "DeformConv2d")


def _at_least_float32(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _deform(
    layer: Any,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    order: bool | None,
    cast: Callable[[Tensor | None], Any] = lambda tensor: tensor,
) -> Tensor:
    if wants_channels_last(layer):
        input, order = to_channels_last(input), None
    settings = (layer.stride, layer.padding, layer.dilation, None)
    weight, bias = cast(layer.weight), cast(layer.bias)
    result: Tensor = call_deform(cast(input), offset, weight, bias, mask, settings, order)
    return result


class _DeformConv(Module):
    """It holds the attributes of torchvision's layer, and no others."""

    _rank: ClassVar[int]
    bias: Parameter | None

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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = arguments.integer("in_channels", in_channels, in_channels, 1)
        self.out_channels = arguments.integer("out_channels", out_channels, out_channels, 0)
        self.kernel_size = arguments.integers("kernel_size", kernel_size, self._rank, 1)
        self.stride = arguments.integers("stride", stride, self._rank, 1)
        self.padding = arguments.layer_padding(padding, self._rank)
        self.dilation = arguments.integers("dilation", dilation, self._rank, 1)
        self.groups = arguments.integer("groups", groups, groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} does not divide both in_channels={in_channels} and "
                f"out_channels={out_channels}; pass a common divisor."
            )
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """With the distribution of torch's convolution layers."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """`offset` and `mask` are those of `convolt.deform_conv`."""
        return _deform(self, input, offset, mask, None)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class DeformConv2d(_DeformConv):
    """`torchvision.ops.DeformConv2d`, with the `padding` of `convolt.conv`."""

    _rank = 2


class DeformConv3d(_DeformConv):
    """`DeformConv2d` for volumes and video."""

    _rank = 3


def torchvision_base(cls: type[Module]) -> type[Module] | None:
    """Torchvision's layer, if the class is or extends it. A name spares us the import."""
    bases = [base for base in cls.__mro__ if (base.__module__, base.__name__) == _TORCHVISION_LAYER]
    return bases[-1] if bases else None  # its accelerated subclass has the same name


def replacement_for(base: type[Module]) -> type[Module]:
    """The subclass of torchvision's layer that runs on our operator."""

    def forward(self: Module, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        # Torchvision's result is contiguous. Under autocast it computes in float32.
        kind = input.device.type
        if not (private.autocast_enabled() and torch.is_autocast_enabled(kind)):
            return _deform(self, input, offset, mask, False)
        with torch.autocast(kind, enabled=False):
            return _deform(self, input, offset, mask, False, _at_least_float32).to(input.dtype)

    return type(base.__name__, (base,), {"__module__": __name__, "forward": forward})
