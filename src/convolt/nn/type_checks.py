"""Finds the modules whose exact class a model's code asks for, as in `type(m) == nn.MaxPool2d`.

With a subclass in its place, such code would silently take its other branch.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch.nn import Module

from convolt.nn.classes import original_class
from convolt.nn.torch_calls import global_values

_TYPE_READS = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}


def compared_modules(model: Module) -> set[int]:
    """By id: those whose class is named in such a method of a module that holds them."""
    named = {
        cls: _compared_classes(cls) for cls in {original_class(type(m)) for m in model.modules()}
    }
    return {
        id(inner)
        for module in model.modules()
        if (classes := named[original_class(type(module))])
        for inner in module.modules()
        if original_class(type(inner)) in classes
    }


def _compared_classes(cls: type[Module]) -> set[type]:
    classes: set[type] = set()
    for method in _called_methods(cls):
        if _reads_a_type(method.__code__):
            for value in global_values(method.__code__, method.__globals__):
                entries = value if type(value) in (tuple, list, set, frozenset, dict) else [value]
                classes.update(entry for entry in entries if isinstance(entry, type))
    return classes


def _called_methods(cls: type[Module]) -> Iterator[FunctionType]:
    """`forward`, and the methods that it names. Code that only builds the model has run by now."""
    names = ["forward"]
    for name in names:
        for base in cls.__mro__:
            method = None if base is Module else vars(base).get(name)
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                names += [used for used in method.__code__.co_names if used not in names]
                yield method


def _reads_a_type(code: CodeType) -> bool:
    if any(_reads_a_type(inner) for inner in code.co_consts if isinstance(inner, CodeType)):
        return True
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return False
    return any((step.opname, step.argval) in _TYPE_READS for step in dis.get_instructions(code))
