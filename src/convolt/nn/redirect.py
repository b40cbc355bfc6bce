"""The torch function modes under which a module's own `forward` runs.

One sends torch's convolution functions to our operators. The other also answers some calls with
placeholders, so that a later call can take them in.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core.dispatch import CONVOLUTIONS, TRANSPOSED, any_subclass, taken_over
from convolt.nn import (
    calls,
    deferred_blocks,
    deferred_frames,
    deferred_padding,
    deferred_upsampling,
)
from convolt.nn.calls import SHARED_DTYPES, Call, as_one_operator, convolve_layer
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
    for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu")
}
_INFERENCE_METADATA = _METADATA | {Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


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
        if is_dynamo_compiling() and func in _CONVOLUTIONS and not kwargs and _is_as_a_layers(args):
            if (result := as_one_operator(func.__name__, self.layer, *args)) is not None:
                return result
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


def _is_as_a_layers(args: tuple[Any, ...]) -> bool:
    """Whether they are tensors and constants, as `super().forward` passes them.

    Dynamo traces this in a third of the time of the general checks.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if len(args) != 7 or not type(args[3]) is type(args[4]) is type(args[5]) is tuple:
        return False
    sizes = *args[3], *args[4], *args[5], args[6]
    are_ints = [*map(type, sizes)] == [int] * len(sizes)
    return are_ints and False not in [*map(has_static_value, sizes)]


class Defer(RedirectConvolutions):
    """Also puts off `torch.cat` and `F.pad`, in the hope that only a convolution reads the result.

    If it `fuses`, it does the same with norms, activations, upsampling, convolutions and sums.
    If it `trains`, it puts off only upsampling.
    """

    def __init__(self, layer: Module, *, fuses: bool = False, trains: bool = False) -> None:
        super().__init__(layer)
        self.fuses = fuses
        self.placeholders = Placeholders(trains)
        self._metadata = _METADATA if trains else _INFERENCE_METADATA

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
        kwargs = kwargs or {}
        if func in self._metadata:
            return func(*args, **kwargs)
        if func is convolve_layer:
            result = self._convolve(*args)
        elif func in _CONVOLUTIONS:
            result = self._convolve(self.layer, _CONVOLUTIONS[func], Call(*args, **kwargs))
        else:
            result = self._take_in(func, args, kwargs)
        if result is not None:
            return result
        self.placeholders.fill_for((*args, *kwargs.values()))
        return super().__torch_function__(func, types, args, kwargs)

    def _convolve(self, layer: Module, rank: int, call: Call) -> Tensor | None:
        result = deferred_upsampling.convolve(self.placeholders, layer, rank, call)
        if result is None and not self.placeholders.trains:
            return deferred_blocks.convolve(self.placeholders, self.fuses, layer, rank, call)
        return result

    def _take_in(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        placeholders = self.placeholders
        if self.fuses and func in deferred_upsampling.FUNCTIONS:
            return deferred_upsampling.take_in(placeholders, func, args, kwargs)
        if placeholders.trains:
            return None
        if func is functional.pad:
            return deferred_padding.pad(placeholders, *args, **kwargs)
        if func in CONCATENATIONS:
            result = deferred_frames.cat(placeholders, *args, **kwargs)
            return deferred_padding.cat(placeholders, *args, **kwargs) if result is None else result
        if func in _ON_FRAMES and not kwargs:
            return _ON_FRAMES[func](placeholders, *args)
        return deferred_blocks.take_in(placeholders, func, args, kwargs) if self.fuses else None


def deferring_mode() -> Defer | None:
    """The mode whose placeholder an argument may be."""
    if is_dynamo_compiling() or not private.in_function_mode():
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
