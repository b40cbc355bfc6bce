"""The helpers that a borrower keeps in a dict, where no twin can see them.

Hugging Face's `kernels` turns a function into a module. Each layer gets a copy of that, to which
the global one passes its calls. Such a copy gets a subclass, as a layer does.
"""

import copy
import functools
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from convolt.nn.borrowing import OWN_CLASS, call_helper, convolves, own_class


def redirect_helpers(borrower: Module, channels_last: bool | None) -> None:
    """None gives them their own classes back."""
    tables = [v for name, v in vars(borrower).items() if type(v) is dict and name != "_modules"]
    for helper in (each for table in tables for each in table.values()):
        if isinstance(helper, Module) and convolves(helper):
            cls: Any = own_class(helper)
            helper.__class__ = cls if channels_last is None else _derived(cls, channels_last)


@functools.cache
def _derived(original: Any, channels_last: bool) -> type[Module]:
    """It keeps `forward`, by which `kernels` tells whether a user has chosen another kernel."""

    def __call__(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original.__call__(self, *args, **kwargs)
        return call_helper(self, channels_last, args, kwargs)

    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        """As the original, which may have its own way. Its borrower redirects it again."""
        plain = object.__new__(original)
        vars(plain).update(vars(self))
        return copy.copy, (plain,)

    methods = {"__call__": __call__, "__reduce_ex__": __reduce_ex__, OWN_CLASS: original}
    return type(original.__name__, (original,), methods | {"__module__": original.__module__})
