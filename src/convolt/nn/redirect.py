"""The torch function modes under which a module's own `forward` runs.

One sends torch's convolution functions to our operators. The other also answers some calls with
placeholders, so that a later call can take them in.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core.dispatch import CONVOLUTIONS, TRANSPOSED, any_subclass, taken_over
from convolt.nn import calls, deferred_blocks, deferred_frames, deferred_padding
from convolt.nn.calls import SHARED_DTYPES, Call, convolve_layer
from convolt.nn.patterns import CONCATENATIONS
from convolt.nn.placeholders import Placeholders

# The rank of each of torch's functions.
_CONVOLUTIONS = {function: rank for rank, function in enumerate(CONVOLUTIONS, 1)}
_TRANSPOSED = {function: rank for rank, function in enumerate(TRANSPOSED, 1)}
_ON_FRAMES: dict[object, Callable[..., Tensor | None]] = {
    Tensor.repeat: deferred_frames.repeat,
    Tensor.__getitem__: deferred_frames.cut,
    Tensor.clone: deferred_frames.clone,
}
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
        return calls.convolve(self.layer, _TRANSPOSED[func], True, *args, **kwargs)


class Defer(RedirectConvolutions):
    """Also puts off `torch.cat` and `F.pad`, in the hope that only a convolution reads the result.

    If it `fuses`, it does the same with norms, activations, upsampling, convolutions and sums.
    """

    def __init__(self, layer: Module, *, fuses: bool = False) -> None:
        super().__init__(layer)
        self.fuses = fuses
        self.placeholders = Placeholders()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.placeholders.fill()

    @contextlib.contextmanager
    def within(self, layer: Module) -> Iterator[None]:
        """For the code of a convolution's subclass, inside a block or a wrapper."""
        outer, self.layer = self.layer, layer
        try:
            yield
        finally:
            self.layer = outer

    @traced_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, placeholders = kwargs or {}, self.placeholders
        result = None
        if func in _METADATA:
            return func(*args, **kwargs)
        if func is functional.pad:
            result = deferred_padding.pad(placeholders, *args, **kwargs)
        elif func in CONCATENATIONS:
            result = deferred_frames.cat(placeholders, *args, **kwargs)
            if result is None:
                result = deferred_padding.cat(placeholders, *args, **kwargs)
        elif func in _ON_FRAMES and not kwargs:
            result = _ON_FRAMES[func](placeholders, *args)
        elif func is convolve_layer:
            result = deferred_blocks.convolve(placeholders, self.fuses, *args)
        elif func in _CONVOLUTIONS:
            call = self.layer, _CONVOLUTIONS[func], Call(*args, **kwargs)
            result = deferred_blocks.convolve(placeholders, self.fuses, *call)
        elif self.fuses:
            result = deferred_blocks.take_in(placeholders, func, args, kwargs)
        if result is not None:
            return result
        placeholders.fill_for((*args, *kwargs.values()))
        return super().__torch_function__(func, types, args, kwargs)


def deferring_mode() -> Defer | None:
    """The mode whose placeholder an argument may be."""
    if torch.compiler.is_dynamo_compiling() or not private.in_function_mode():
        return None
    mode = private.function_modes()[-1]
    return mode if isinstance(mode, Defer) else None


def fusing_mode() -> Defer | None:
    """That of a block, which has checked all the modules in it."""
    mode = deferring_mode()
    return mode if mode is not None and mode.fuses else None


def convolve_or_hand_over(layer: Module, rank: int, call: Call) -> Tensor:
    """`convolve_layer`, by way of the mode whose placeholder the input may be."""
    if deferring_mode():
        return handle_torch_function(convolve_layer, (), layer, rank, call)
    return convolve_layer(layer, rank, call)
