"""Finds the modules whose exact class a model's code asks for, as in `type(m) == nn.MaxPool2d`.

With a subclass in its place, such code would silently take its other branch.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module

from convolt.nn.classes import original_class
from convolt.nn.plain_code import with_inner_code
from convolt.nn.torch_calls import global_values

_TYPE_READS = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}


def compared_modules(model: Module) -> set[int]:
    """By id: those whose class is named by such code of a module that holds them."""
    named = {cls: _named(cls) for cls in {original_class(type(m)) for m in model.modules()}}
    compared: set[int] = set()
    for module in model.modules():
        values, names = named[original_class(type(module))]
        attributes = [inspect.getattr_static(module, name, None) for name in names]
        if classes := _classes_among([*values, *attributes]):
            compared |= {id(m) for m in module.modules() if original_class(type(m)) in classes}
    return compared


def _named(cls: type[Module]) -> tuple[list[Any], set[str]]:
    """The global values and the attributes that `forward` may use, if it ever reads a type."""
    values: list[Any] = []
    names: set[str] = set()
    functions = list(_methods(cls, "forward"))  # code that only builds the model has run by now
    for function in functions:
        found = list(global_values(function.__code__, function.__globals__))
        used = {n for code in with_inner_code(function.__code__) for n in code.co_names} - names
        package = _package_of(function)
        helpers = [each for each in _functions_among(found) if _package_of(each) == package]
        helpers += [method for name in used for method in _methods(cls, name)]
        functions += [helper for helper in dict.fromkeys(helpers) if helper not in functions]
        values += found
        names |= used
    if any(_reads_a_type(code) for each in functions for code in with_inner_code(each.__code__)):
        return values, names
    return [], set()


def _methods(cls: type[Module], name: str) -> Iterator[FunctionType]:
    found = [vars(base).get(name) for base in cls.__mro__ if base is not Module]
    return _functions_among(each.fget if isinstance(each, property) else each for each in found)


def _functions_among(values: Iterable[Any]) -> Iterator[FunctionType]:
    """Without their decorators."""
    for value in values:
        if isinstance(value, (FunctionType, staticmethod, classmethod)):
            inner = inspect.unwrap(value)  # type: ignore[arg-type]
            if isinstance(inner, FunctionType) and _package_of(inner) not in ("torch", "convolt"):
                yield inner


def _package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _classes_among(values: Iterable[Any]) -> set[type]:
    collections = (tuple, list, set, frozenset, dict)
    entries = (each for v in values for each in (v if type(v) in collections else [v]))
    return {each for each in entries if isinstance(each, type)}


def _reads_a_type(code: CodeType) -> bool:
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return False
    return any((step.opname, step.argval) in _TYPE_READS for step in dis.get_instructions(code))
