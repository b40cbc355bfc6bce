"""Sends the convolutions in a module's own `forward` to our operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.dispatch import CONVOLUTIONS, TRANSPOSED, any_subclass, taken_over
from convolt.nn.layer_calls import Call, convolve_batch, convolve_layer, result_is_channels_last
from convolt.nn.placeholders import Padded, Placeholders
from convolt.nn.routing import SHARED_DTYPES, convolve, wants_channels_last

# Ranks by function
_CONVOLUTIONS: dict[Callable[..., Any], int] = {f: i + 1 for i, f in enumerate(CONVOLUTIONS)}
_TRANSPOSED: dict[Callable[..., Any], int] = {f: i + 1 for i, f in enumerate(TRANSPOSED)}
# What a placeholder answers as the tensor that it stands for would.
_METADATA = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.__len__} | {
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad")
}


class RedirectConvolutions(TorchFunctionMode):
    """While entered, this thread's calls of torch's convolution functions run as the layer's.

    That reaches code which calls `F.conv2d` itself as well as code which calls `super().forward`.
    """

    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.layer = layer

    @traced_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _CONVOLUTIONS and func not in _TRANSPOSED:
            return func(*args, **kwargs)
        input = args[0] if args else kwargs["input"]
        if isinstance(input, Tensor) and input.dtype not in SHARED_DTYPES:
            return func(*args, **kwargs)
        values = (*args, *kwargs.values())
        if not any_subclass(*values):
            return self._redirect(func, args, kwargs)

        def on_plain(*plain: Any) -> Tensor:
            named = dict(zip(kwargs, plain[len(args) :], strict=True))
            return self._redirect(func, plain[: len(args)], named)

        with taken_over(on_plain, *values):
            return func(*args, **kwargs)

    def _redirect(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func in _CONVOLUTIONS:
            return convolve_layer(self.layer, _CONVOLUTIONS[func], Call(*args, **kwargs))
        return convolve(_TRANSPOSED[func], True, wants_channels_last(self.layer), *args, **kwargs)


class DeferPadding(RedirectConvolutions):
    """Also puts off `torch.cat` and `F.pad`, in the hope that only a convolution reads the result.

    Any other call might read a placeholder or change its source, so it fills them all first.
    """

    def __init__(self, layer: Module) -> None:
        super().__init__(layer)
        self.placeholders = Placeholders()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.placeholders.fill()

    @traced_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = None
        if func in _METADATA:
            return func(*args, **kwargs)
        if func is functional.pad:
            result = self.placeholders.pad(*args, **kwargs)
        elif func is torch.cat:
            result = self.placeholders.cat(*args, **kwargs)
        elif func is convolve_layer:
            result = self._convolve(*args)
        elif func in _CONVOLUTIONS:
            result = self._convolve(self.layer, _CONVOLUTIONS[func], Call(*args, **kwargs))
        if result is not None:
            return result
        self.placeholders.fill()
        return super().__torch_function__(func, types, args, kwargs)

    def _convolve(self, layer: Module, rank: int, call: Call) -> Tensor | None:
        padded = self.placeholders.meaning(call.input)
        if padded is None or self.placeholders.meaning(call.weight) is not None:
            return None
        if (
            any_subclass(call.weight, call.bias)
            or not rank + 2 == call.input.dim() == call.weight.dim()
        ):
            return None
        merged = _with_own_padding(padded, call, rank)
        if merged is None:
            return None
        channels_last = result_is_channels_last(layer, call, padded.channels_last)
        call = call._replace(input=padded.source, padding=merged[0], padding_mode=merged[1])
        return convolve_batch(layer, call, channels_last, history=padded.history)


def convolve_or_hand_over(layer: Module, rank: int, call: Call) -> Tensor:
    """`convolve_layer`, by way of the mode whose placeholder the input may be."""
    if (
        not torch.compiler.is_dynamo_compiling()
        and private.in_function_mode()
        and isinstance(private.function_modes()[-1], DeferPadding)
    ):
        return handle_torch_function(convolve_layer, (), layer, rank, call)
    return convolve_layer(layer, rank, call)


def _with_own_padding(padded: Padded, call: Call, rank: int) -> tuple[Any, Any] | None:
    if arguments.depends_on_size(call.padding):
        stride = arguments.integers("stride", call.stride, rank, 1)
        dilation = arguments.integers("dilation", call.dilation, rank, 1)
        span = tuple([dilation[a] * (call.weight.shape[2 + a] - 1) + 1 for a in range(rank)])
        widths = arguments.padding_widths(call.padding, call.input.shape[2:], span, stride)
    else:
        widths = arguments.fixed_padding(call.padding, rank)
    modes = arguments.padding_modes(call.padding_mode, rank)
    return padded.merged(tuple(zip(*widths, strict=True)), modes)
