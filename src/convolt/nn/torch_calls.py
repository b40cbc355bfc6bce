"""Finds the sliding-window functions of torch that a class's code calls by name."""

import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from torch.nn import Module

_WINDOW_FUNCTION = re.compile(
    r"(conv|conv_transpose|max_pool|avg_pool)[123]d|convolution|(un)?fold"
)


def torch_calls(cls: type[Module]) -> list[str]:
    """The names of those functions, from the methods of the class and of its bases."""
    methods = (
        getattr(method, "__func__", method)  # of a static or class method
        for base in cls.__mro__
        if base is not Module
        for method in vars(base).values()
    )
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    names = {
        value.__name__
        for function in filter(inspect.isfunction, functions)
        for value in global_values(function.__code__, function.__globals__)
        if callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] == "torch"
        if isinstance(getattr(value, "__name__", None), str)
    }
    return sorted(filter(_WINDOW_FUNCTION.fullmatch, names))


def global_values(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """What names such as `F.conv2d` stand for. `self.conv2d` may be anything, so is left out."""
    value = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            value = namespace.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(step.argval)  # `getattr` could start a lazy import
        elif step.opname != "EXTENDED_ARG":
            value = None
        yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from global_values(constant, namespace)
