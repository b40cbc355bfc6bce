"""The torch function modes under which a module's own `forward` runs.

One sends torch's convolution functions to our operators. The other also answers `torch.cat` and
`F.pad` with placeholders, so that the kernel can read their parts in place and no copy is made.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.devices import describe
from convolt.core.dispatch import (
    CONVOLUTIONS,
    TRANSPOSED,
    any_subclass,
    records_derivatives,
    runs_directly,
    taken_over,
)
from convolt.core.torch_ops import pad_keeps_order
from convolt.core.views import lies_last
from convolt.nn import calls
from convolt.nn.calls import SHARED_DTYPES, Call, convolve_layer

Pairs = tuple[tuple[int, int], ...]  # (before, after) for each spatial axis

# The rank of each of torch's functions.
_CONVOLUTIONS = {function: rank for rank, function in enumerate(CONVOLUTIONS, 1)}
_TRANSPOSED = {function: rank for rank, function in enumerate(TRANSPOSED, 1)}
# Our name for each mode of `F.pad`.
_MODES = {"constant": "zeros"} | {mode: mode for mode in ("replicate", "reflect", "circular")}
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
        channels_last = calls.wants_channels_last(self.layer)
        return calls.convolve(_TRANSPOSED[func], True, channels_last, *args, **kwargs)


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
        padded = self.placeholders.look_up(call.input)
        if padded is None or self.placeholders.look_up(call.weight) is not None:
            return None
        is_batched = rank + 2 == call.input.dim() == call.weight.dim()
        if not is_batched or any_subclass(call.weight, call.bias):
            return None
        merged = _with_own_padding(padded, call, rank)
        if merged is None:
            return None
        channels_last = calls.result_is_channels_last(layer, call, padded.channels_last)
        call = call._replace(input=padded.source, padding=merged[0], padding_mode=merged[1])
        return calls.convolve_batch(layer, call, channels_last, history=padded.history)


def convolve_or_hand_over(layer: Module, rank: int, call: Call) -> Tensor:
    """`convolve_layer`, by way of the mode whose placeholder the input may be."""
    if (
        not torch.compiler.is_dynamo_compiling()
        and private.in_function_mode()
        and isinstance(private.function_modes()[-1], DeferPadding)
    ):
        return handle_torch_function(convolve_layer, (), layer, rank, call)
    return convolve_layer(layer, rank, call)


class Padded(NamedTuple):
    """What a placeholder stands for. The history fills the end of the first `before` padding."""

    source: Tensor
    history: Tensor | None
    padding: Pairs
    modes: tuple[str, ...]
    channels_last: bool  # the order that torch would have given it
    compute: Callable[[], Tensor]  # repeats torch's calls

    def merged(self, padding: Pairs, modes: tuple[str, ...]) -> tuple[Pairs, Any] | None:
        """The one padding, with its modes, that equals this and then another, if there is one."""
        pairs, merged_modes = [], []
        for old, old_mode, new, mode in zip(self.padding, self.modes, padding, modes, strict=True):
            if new == (0, 0):
                mode = old_mode
            elif old != (0, 0) and (mode != old_mode or mode not in ("zeros", "replicate")):
                return None
            pairs.append((old[0] + new[0], old[1] + new[1]))
            merged_modes.append(mode)
        return tuple(pairs), tuple(merged_modes)


class Placeholders:
    """The deferred tensors of one `forward`. `cat` and `pad` return None if they cannot defer."""

    def __init__(self) -> None:
        self._deferred: dict[int, tuple[weakref.ref[Tensor], Padded]] = {}

    def look_up(self, tensor: object) -> Padded | None:
        entry = self._deferred.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def fill(self) -> None:
        """Compute the contents of all that are still in use."""
        while self._deferred:
            reference, padded = self._deferred.popitem()[1]
            if (placeholder := reference()) is not None:
                placeholder.set_(padded.compute().to(placeholder.dtype))  # type: ignore[call-overload]

    def cat(self, tensors: Any, dim: Any = 0, **others: Any) -> Tensor | None:
        if others or type(tensors) not in (list, tuple) or len(tensors) != 2:
            return None
        history, source = tensors
        if not all(_can_defer(tensor) and self.look_up(tensor) is None for tensor in tensors):
            return None
        first, second, rank = history.shape, source.shape, source.dim() - 2
        if (
            dim not in (2, -rank)
            or (first[:2], first[3:]) != (second[:2], second[3:])
            or (history.dtype, history.device) != (source.dtype, source.device)
        ):
            return None
        padding, modes = ((first[2], 0), *((0, 0),) * (rank - 1)), ("zeros",) * rank
        is_last = lies_last(history) and lies_last(source)
        compute = functools.partial(torch.cat, (history, source), 2)
        return self._new(Padded(source, history, padding, modes, is_last, compute))

    def pad(self, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor | None:
        if not _can_defer(input) or mode not in _MODES or value not in (None, 0):
            return None
        widths, rank = tuple(pad), input.dim() - 2
        padding = _pairs(widths, mode, input.shape[2:])
        if padding is None:
            return None
        inner = self.look_up(input) or _unpadded(input)
        merged = inner.merged(padding, (_MODES[mode],) * rank)
        if merged is None:
            return None
        is_last = inner.channels_last and pad_keeps_order(mode, input)

        def compute() -> Tensor:
            return functional.pad(inner.compute(), widths, mode)

        return self._new(Padded(inner.source, inner.history, *merged, is_last, compute))

    def _new(self, padded: Padded) -> Tensor:
        batch, channels, *size = padded.source.shape
        size = [length + sum(pair) for length, pair in zip(size, padded.padding, strict=True)]
        # With strides of zero it takes no memory until it is filled.
        strides = (0,) * (len(size) + 2)
        placeholder = padded.source.new_empty_strided((batch, channels, *size), strides)
        self._deferred[id(placeholder)] = weakref.ref(placeholder), padded
        return placeholder


def _unpadded(tensor: Tensor) -> Padded:
    rank = tensor.dim() - 2
    order = lies_last(tensor)
    return Padded(tensor, None, ((0, 0),) * rank, ("zeros",) * rank, order, lambda: tensor)


def _can_defer(tensor: Any) -> bool:
    return (
        tensor is not None
        and runs_directly(tensor)
        and not records_derivatives(tensor)
        and 3 <= tensor.dim() <= 5
        and tensor.is_floating_point()
        and tensor.numel() > 0
        and bool(describe(tensor.device).capability)  # elsewhere our kernels do not run
    )


def _pairs(widths: tuple[Any, ...], mode: str, size: tuple[int, ...]) -> Pairs | None:
    """`F.pad`'s widths by axis, or None if they crop, pad channels or would make torch raise."""
    missing = 2 * len(size) - len(widths)
    if missing < 0 or missing % 2 or (missing and mode != "constant"):
        return None
    if not all(type(width) is int and width >= 0 for width in widths):
        return None
    widths += (0,) * missing
    pairs = tuple(zip(widths[-2::-2], widths[::-2], strict=True))
    if mode in ("reflect", "circular"):
        spare = int(mode == "reflect")
        if any(max(pair) > length - spare for pair, length in zip(pairs, size, strict=True)):
            return None
    return pairs


def _with_own_padding(padded: Padded, call: Call, rank: int) -> tuple[Pairs, Any] | None:
    """The deferred padding merged with that of the convolution itself."""
    if arguments.depends_on_size(call.padding):
        stride = arguments.integers("stride", call.stride, rank, 1)
        dilation = arguments.integers("dilation", call.dilation, rank, 1)
        span = tuple([dilation[a] * (call.weight.shape[2 + a] - 1) + 1 for a in range(rank)])
        widths = arguments.padding_widths(call.padding, call.input.shape[2:], span, stride)
    else:
        widths = arguments.fixed_padding(call.padding, rank)
    modes = arguments.padding_modes(call.padding_mode, rank)
    return padded.merged(tuple(zip(*widths, strict=True)), modes)
