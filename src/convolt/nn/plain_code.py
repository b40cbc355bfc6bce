"""Reads a module's bytecode to see whether it does anything that we could not follow.

A `TorchFunctionMode` misses what an extension does with a tensor, and `torch.fx` also misses side
effects. Both are safe on code that names only what the lists here allow.
"""

import builtins
import dis
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, Sequential, functional

from convolt.nn.stock_code import Binding, all_hold, is_stock, read_stock

FOREIGN = object()

_SCALARS = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device])
_SEQUENCES = (tuple, list, torch.Size)
_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, int, len, list, max, min, range, reversed),
    *(round, slice, sum, tuple, zip, RuntimeError, TypeError, ValueError),
)
_TENSOR_ATTRIBUTES = {name for name in dir(Tensor) if name[0] != "_"} - {"as_subclass", "set_"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NEVER = ("IMPORT_NAME", "PUSH_EXC_INFO", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS")
_CONVOLUTION_CODE = ("torch.nn.modules.conv", "convolt.nn.conv")

# Harmless in code that runs at each call, but lost or frozen in a trace.
_UNTRACED_STEPS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
_UNTRACED_STEPS |= {"IS_OP"}
_UNTRACED_FUNCTIONS = (isinstance, Tensor, torch.empty, torch.full, torch.ones, torch.zeros)
_UNTRACED_ATTRIBUTES = {"append", "extend", "insert", "weight", "bias", "groups"}
_UNTRACED_ATTRIBUTES |= {"in_channels", "out_channels", "kernel_size", "padding", "dilation"}


@dataclass(eq=False)
class Reading:
    """What a class's `forward` uses, with the methods that it calls."""

    attributes: list[str] = field(default_factory=list)  # of `self`
    methods: set[FunctionType] = field(default_factory=set)
    bindings: list[Binding] = field(default_factory=list)  # what its names stood for
    is_plain: bool = True
    pads: bool = False  # or concatenates
    adds: bool = False
    expects_none: bool = False  # as an argument
    traceable: bool = True


class _Foreign(Exception):
    pass


_READINGS: dict[type[Module], Reading] = {}
_SEQUENTIAL = read_stock(Sequential, "forward", "__iter__")


def read_forward(cls: type[Module]) -> Reading | None:
    """None if the code names anything foreign. It is read again once it has been patched."""
    reading = _READINGS.get(cls)
    if reading is None or not all_hold(reading.bindings):
        reading = _READINGS[cls] = Reading()
        try:
            _read_class(cls, reading)
        except _Foreign:
            reading.is_plain = False
        reading.bindings = list({(id(b[0]), b[1]): b for b in reading.bindings}.values())
    return reading if reading.is_plain else None


def _read_class(cls: type[Module], reading: Reading) -> None:
    if all(_look_up(cls, name, reading) is method for name, method in _SEQUENTIAL.methods):
        return
    _read_method(cls, cls.forward, reading)
    for name in ("_conv_forward", "_output_padding"):  # which torch's `forward` calls
        if hasattr(cls, name):
            _read_attribute(cls, name, reading)


def _look_up(owner: object, name: str, reading: Reading) -> Any:
    value = getattr(owner, name, None)
    reading.bindings.append((owner, name, value))
    return value


def attribute_values(module: Module, reading: Reading) -> tuple[object, ...] | None:
    """The attributes that the code reads, as a key, or None if one of them is foreign.

    Children and tensors appear as `Module` and `Tensor`.
    """
    state, values = module.__dict__, list[object]()
    for name in reading.attributes:
        if name in state:
            value = plain_value(state[name])
        elif name in state["_modules"]:
            value = Module
        else:
            found = getattr(type(module), name, FOREIGN)
            if found is FOREIGN:
                found = state["_parameters"].get(name, state["_buffers"].get(name, FOREIGN))
            is_method = type(found) is FunctionType and found in reading.methods
            value = found if is_method else plain_value(found)
        if value is FOREIGN:
            return None
        values.append(value)
    return tuple(values)


def plain_value(value: Any) -> object:
    """A key for data or for one of torch's functions, and `FOREIGN` for anything else."""
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind is Tensor or kind is Parameter:
        return Tensor
    if kind in _SEQUENCES:
        entries = tuple(map(plain_value, value))
        return FOREIGN if FOREIGN in entries else (kind, entries)
    return id(value) if id(value) in _functions() else FOREIGN


@functools.cache
def _functions() -> dict[int, Any]:
    """By id: pure Python, and those of torch that take a tensor, which reports the call."""
    listed = torch.overrides.get_overridable_functions()
    allowed = [*_BUILTINS, *filter(callable, vars(math).values())]
    for space in (torch, torch.functional, functional, torch.fft, torch.linalg):
        allowed += filter(is_stock, listed[space])
    unlisted = functional.hardswish, functional.hardsigmoid, functional.relu_, torch.relu_
    allowed += filter(is_stock, unlisted)
    return {id(function): function for function in allowed}


def _read_method(cls: type[Module], method: Any, reading: Reading) -> None:
    if type(method) is not FunctionType:
        raise _Foreign
    if method in reading.methods:
        return
    reading.methods.add(method)
    if method.__globals__.get("__name__") in _CONVOLUTION_CODE:
        reading.traceable = False
        return
    code = method.__code__
    defaults = [*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values()]
    if not code.co_argcount or set(code.co_freevars) - {"__class__"}:
        raise _Foreign
    if plain_value(defaults) is FOREIGN:
        raise _Foreign
    for part in with_inner_code(code):
        _read_code(cls, method, part, reading)


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


def _read_code(cls: type[Module], method: FunctionType, code: CodeType, reading: Reading) -> None:
    this, *parameters = inspect.getargs(method.__code__).args
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    steps.reverse()  # so that each step can pop those that belong to it
    is_given = False  # whether the last value was an argument or an attribute, not a result
    is_argument = False
    reading.adds |= any(step.argrepr in ("+", "+=") for step in steps)
    reading.adds |= not {"add", "add_"}.isdisjoint(code.co_names)
    while steps:
        step = steps.pop()
        operation, variables = step.opname, _variables_loaded(step)
        if operation in _NEVER or this in variables[:-1]:
            raise _Foreign
        if operation == "LOAD_GLOBAL":
            _read_global(cls, method, step.argval, steps, reading)
        elif this in variables:
            if steps[-1].opname in _ATTRIBUTE_LOADS:
                _read_attribute(cls, steps.pop().argval, reading)
            elif steps[-1].opname != "STORE_ATTR":
                raise _Foreign
        elif operation in _ATTRIBUTE_LOADS and step.argval not in _TENSOR_ATTRIBUTES:
            if step.argval not in _UNTRACED_ATTRIBUTES:
                raise _Foreign
            reading.traceable = False
        elif operation in _UNTRACED_STEPS:
            reading.traceable = False
        elif operation.endswith("_NONE"):  # a jump, and a traced result is never None
            reading.traceable &= is_given
            reading.expects_none |= is_argument
        is_given = bool(variables) and variables[-1] in (this, *parameters)
        is_argument = is_given and variables[-1] != this


def _variables_loaded(step: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _read_attribute(cls: type[Module], name: str, reading: Reading) -> None:
    if name not in reading.attributes:
        reading.attributes.append(name)
    found = inspect.getattr_static(cls, name, None)
    if type(found) is FunctionType:
        _look_up(cls, name, reading)
        _read_method(cls, found, reading)


def _read_global(
    cls: type[Module],
    method: FunctionType,
    name: str,
    steps: list[dis.Instruction],
    reading: Reading,
) -> None:
    value = method.__globals__.get(name, vars(builtins).get(name, FOREIGN))
    scope = sys.modules.get(method.__globals__.get("__name__", ""))
    if callable(method.__globals__.get(name)) and getattr(scope, name, None) is value:
        _look_up(scope, name, reading)
    if value is super:
        _read_super(cls, method, steps, reading)
        return
    owner = None
    while isinstance(value, ModuleType) and steps[-1].opname in _ATTRIBUTE_LOADS:
        owner, name = value, steps.pop().argval
        # Only what is there already: `getattr` could start a lazy import.
        value = _look_up(owner, name, reading) if name in vars(owner) else FOREIGN
    if any(value is function for function in _UNTRACED_FUNCTIONS):
        reading.traceable = False
    elif plain_value(value) is FOREIGN:
        raise _Foreign
    elif not callable(value) and owner not in (math, torch):  # a variable, which may change
        reading.traceable = False
    reading.pads |= value is torch.cat or value is functional.pad


def _read_super(
    cls: type[Module], method: FunctionType, steps: list[dis.Instruction], reading: Reading
) -> None:
    """Follow `super().name`. The steps between the two differ from one Python to the next."""
    while steps and steps[-1].opname not in _ATTRIBUTE_LOADS:
        step = steps.pop()
        if step.opname not in ("PRECALL", "CALL", "PUSH_NULL") and not _variables_loaded(step):
            raise _Foreign
    if not steps or not method.__closure__:
        raise _Foreign
    parent = super(method.__closure__[0].cell_contents, cls)
    _read_method(cls, _look_up(parent, steps.pop().argval, reading), reading)
