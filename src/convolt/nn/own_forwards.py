"""Runs the `forward` of a convolution's subclass or wrapper under the mode that is safe for it."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from convolt.core.dispatch import in_foreign_mode
from convolt.nn.conv import is_plain_convolution
from convolt.nn.eager import is_eager, is_inference, is_watched
from convolt.nn.plain_code import FOREIGN, attribute_values, plain_value, read_forward
from convolt.nn.redirect import DeferPadding, RedirectConvolutions
from convolt.nn.stock_code import Stock, all_hold


def subclass_forward(original: type[Module], stock: Stock) -> Callable[..., Any]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if in_foreign_mode():
            return original.forward(self, *args, **kwargs)
        # A patch of torch's code would be shown the placeholder.
        defers = is_eager() and all_hold(stock.bindings)
        defers = defers and _may_defer(self, original, (*args, *kwargs.values()), False)
        # Not `super()`: a lazy layer has changed class by the time that its first call gets here.
        with DeferPadding(self) if defers else RedirectConvolutions(self):
            return original.forward(self, *args, **kwargs)

    return forward


def wrapper_forward(original: type[Module]) -> Callable[..., Any]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_eager() and len(self._modules) == 1:
            layer: Any = next(iter(self._modules.values()))
            if (
                is_plain_convolution(layer)
                and not is_watched(layer)  # a hook would be shown the placeholder
                and _may_defer(self, original, (*args, *kwargs.values()), True)
            ):
                with DeferPadding(layer):
                    return original.forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return forward


def with_own_code(forward: Callable[..., Any], original: type[Module]) -> Callable[..., Any]:
    """`torch.compile` allows each code object only a few graphs, so classes must not share one."""
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{original.__name__}")
    return forward


def _may_defer(
    module: Module, original: Any, arguments: tuple[Any, ...], trusts_children: bool
) -> bool:
    """Whether the call pads, and nothing in it can read a placeholder behind the mode's back."""
    reading = read_forward(original)
    if reading is None or not reading.pads or not is_inference(module, arguments):
        return False
    values = attribute_values(module, reading)
    return (
        values is not None
        and (trusts_children or Module not in values)
        and plain_value(arguments) is not FOREIGN
    )
