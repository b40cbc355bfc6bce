"""Torch's pooling, `Fold` and `Unfold` layers on our operators, with torch's attributes."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.compat.private import traced_only_inline
from convolt.core.dispatch import is_intercepted, records_derivatives
from convolt.core.options import current_options
from convolt.nn.calls import SHARED_DTYPES, SPARES_MEMORY, wants_channels_last
from convolt.nn.memory import may_leave, pads_by_ints
from convolt.patches.api import fold, unfold
from convolt.pooling import api
from convolt.pooling.api import is_too_small
from convolt.sliding.problem import rank_of

_MAX_POOLS = (api.max_pool1d, api.max_pool2d, api.max_pool3d)
_AVG_POOLS = (api.avg_pool1d, api.avg_pool2d, api.avg_pool3d)


def _with_tuples(settings: tuple[Any, ...]) -> tuple[Any, ...]:
    """Torch's `Fold` and `Unfold` take any iterable, such as an array, for one value per axis."""
    return tuple([tuple(s.tolist()) if getattr(s, "ndim", 0) == 1 else s for s in settings])


@traced_only_inline
def _pool(is_max: bool, rank: int, channels_last: bool, input: Tensor, *settings: Any) -> Any:
    # Except under Inductor, torch's gradient of a padded average can be wrong in this order.
    is_at_risk = channels_last and not is_max and settings[2] not in (0, (0, 0), [0, 0])
    if rank == 2 and is_dynamo_compiling() and not (is_at_risk and input.requires_grad):
        from convolt.core.tracing import may_use_inductor
        from convolt.pooling.api import pool_under_inductor

        if may_use_inductor(input, rank, current_options()):
            result = pool_under_inductor(is_max, input, *settings)
            if result is not None:
                return result
    if channels_last and isinstance(input, Proxy):  # `torch.fx` cannot tell if it is a batch
        return handle_torch_function(_pool, (input,), is_max, rank, channels_last, input, *settings)
    pool: Any = (_MAX_POOLS if is_max else _AVG_POOLS)[rank - 1]
    if channels_last and input.dim() == rank + 2:  # the drop-ins keep to torch's memory order
        pool = api.max_pool if is_max else api.avg_pool
    return pool(input, *settings)


class Pool(torch.nn.Module):
    _rank: ClassVar[int]
    _kind: ClassVar[str]

    def forward(self, input: Tensor) -> Any:
        is_max = self._kind == "max"
        settings = self._settings()
        # Torch's functions end in `return_indices`, and take no divisor in 1-D.
        settings = (*settings, self.return_indices) if is_max else settings[: 4 + self._rank]
        return _pool(is_max, self._rank, wants_channels_last(self), input, *settings)

    def _settings(self) -> tuple[Any, ...]:
        raise NotImplementedError


class _MaxPool(Pool):
    _kind = "max"

    def _settings(self) -> tuple[Any, ...]:
        return self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode


class _AvgPool(Pool):
    _kind = "avg"

    def _settings(self) -> tuple[Any, ...]:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return *window, self.divisor_override if self._rank > 1 else None


def is_small_pool(layer: Any, input: Any) -> bool:
    """Whether an eager call is too small for our kernels. Only in 2-D does torch keep the order.

    For its gradient, torch's max pool keeps its input and 8 bytes a window, and ours one byte.
    """
    return (
        isinstance(layer, Pool)
        and may_leave(input)
        and not is_intercepted()
        and not (SPARES_MEMORY in layer.__dict__ and records_derivatives(input))
        and input.dtype in SHARED_DTYPES
        and pads_by_ints(layer)
        and (layer._rank == 2 or not wants_channels_last(layer))
        and is_too_small(input, f"{layer._kind}_pool{layer._rank}d", layer._settings())
    )


class MaxPool1d(_MaxPool, torch.nn.MaxPool1d):
    """`torch.nn.MaxPool1d`, with the `padding` of `convolt.max_pool`."""

    _rank = 1


class MaxPool2d(_MaxPool, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, with the `padding` of `convolt.max_pool`."""

    _rank = 2


class MaxPool3d(_MaxPool, torch.nn.MaxPool3d):
    """`torch.nn.MaxPool3d`, with the `padding` of `convolt.max_pool`."""

    _rank = 3


class AvgPool1d(_AvgPool, torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d`, with the `padding` of `convolt.avg_pool`."""

    _rank = 1
    padding: Any

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if isinstance(padding, str):  # which torch has taken for a sequence
            self.padding = padding


class AvgPool2d(_AvgPool, torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d`, with the `padding` of `convolt.avg_pool`."""

    _rank = 2


class AvgPool3d(_AvgPool, torch.nn.AvgPool3d):
    """`torch.nn.AvgPool3d`, with the `padding` of `convolt.avg_pool`."""

    _rank = 3


def _unfold(input: Tensor, *window: Any) -> Tensor:
    if isinstance(input, Proxy):
        return handle_torch_function(_unfold, (input,), input, *window)
    window = _with_tuples(window)
    rank = rank_of(*window)
    layout = "C" + "DHW"[-rank:] if input.dim() == rank + 1 else None
    return unfold(input, *window, layout=layout)


def _fold(input: Tensor, *settings: Any) -> Tensor:
    if isinstance(input, Proxy):
        return handle_torch_function(_fold, (input,), input, *settings)
    settings = _with_tuples(settings)
    layout = "C" + "DHW"[-rank_of(*settings) :] if input.dim() == 2 else None
    return fold(input, *settings, layout=layout)


class Unfold(torch.nn.Unfold):
    """`torch.nn.Unfold`, with the ranks and `padding` of `convolt.unfold`.

    As in torch, three axes are one image, unless a setting such as `(3,)` says that it is 1-D.
    """

    def forward(self, input: Tensor) -> Tensor:
        return _unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(torch.nn.Fold):
    """`torch.nn.Fold`, with the ranks and `padding` of `convolt.fold`."""

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return _fold(input, self.output_size, *window)


LAYERS = (MaxPool1d, MaxPool2d, MaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d, Fold, Unfold)
