"""Runs the `forward` of a convolution's subclass or wrapper under the mode that is safe for it."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from convolt.nn.conv import is_plain_convolution
from convolt.nn.eager import is_eager, is_inference, is_watched
from convolt.nn.plain_code import FOREIGN, attribute_values, plain_value, read_forward
from convolt.nn.redirect import DeferPadding, RedirectConvolutions


def subclass_forward(original: type[Module]) -> Callable[..., Any]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        defers = is_eager() and _may_defer(self, original, (*args, *kwargs.values()), False)
        # Not `super()`: a lazy layer has changed class by the time that its first call gets here.
        with DeferPadding(self) if defers else RedirectConvolutions(self):
            return original.forward(self, *args, **kwargs)

    return forward


def wrapper_forward(original: type[Module]) -> Callable[..., Any]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_eager() and len(self._modules) == 1:
            layer: Any = next(iter(self._modules.values()))
            if (
                layer is not None
                and is_plain_convolution(layer.__class__)
                and not is_watched(layer)  # a hook would be shown the placeholder
                and _may_defer(self, original, (*args, *kwargs.values()), True)
            ):
                with DeferPadding(layer):
                    return original.forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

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
