"""The classes that run torch's layers on our operators, and otherwise on their original code."""

import functools
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn import Module

from convolt.compat.private import traced_only_inline
from convolt.core.dispatch import any_subclass, in_foreign_mode
from convolt.nn.conv import CALL
from convolt.nn.own_forwards import with_own_code
from convolt.nn.redirect import RedirectConvolutions
from convolt.nn.routing import SHARED_DTYPES
from convolt.nn.stock_code import Stock, read_stock

REPLACED = "_convolt_replaced"  # of a stand-in: the `Stock` that it stands for


def stand_in(base: type[Module], replacement: type[Module]) -> type[Module]:
    """A subclass of `replacement`, which is our subclass of a library's layer, `base`."""
    name = "forward" if replacement.forward is not base.forward else "_conv_forward"
    ours, theirs = getattr(replacement, name), read_stock(base, name)
    # A hook may wrap our method on the layer, so the one that it replaces is looked up on `base`.
    replaced = Stock(theirs.methods[1:], ((base, *theirs.methods[0]), *theirs.bindings))

    def applies(layer: Module, input: Any) -> bool:
        return (
            isinstance(layer, replacement)  # after `restore`, a hook may still hold our method
            and replaced.is_intact(layer)
            and not in_foreign_mode()
            and (not isinstance(input, Tensor) or input.dtype in SHARED_DTYPES)
        )

    @traced_only_inline
    def by_original(self: Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass of weight may not even have its true shape, so only torch's code can take it.
        with RedirectConvolutions(self) if applies(self, input) else nullcontext():
            return getattr(base, name)(self, input, *args, **kwargs)

    @traced_only_inline
    def _conv_forward(self: Module, input: Any, weight: Tensor, bias: Tensor | None) -> Any:
        if applies(self, input) and not any_subclass(input, weight, bias):
            return ours(self, input, weight, bias)
        return by_original(self, input, weight, bias)

    @traced_only_inline
    def run(self: Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        weights = self._parameters  # without any, our function serves subclasses as torch's does
        if applies(self, input) and not (weights and any_subclass(input, *args, *weights.values())):
            return ours(self, input, *args, **kwargs)
        return by_original(self, input, *args, **kwargs)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs)  # a frame to start from, if the layer is compiled alone

    method = functools.wraps(ours)(
        with_own_code(forward, base) if name == "forward" else _conv_forward
    )
    namespace = {"__module__": __name__, name: method, REPLACED: replaced}
    if call := getattr(replacement, CALL, None):
        methods = {**dict(call.methods), name: method, **dict(replaced.methods)}
        namespace[CALL] = Stock(tuple(methods.items()), replaced.bindings)
    return type(base.__name__, (replacement,), namespace)
