"""What a model's code does, as far as its bytecode shows. Nothing here runs that code.

A `TorchFunctionMode` misses what an extension does with a tensor, and `torch.fx` also misses side
effects. Both are safe on plain code, which names only what the tables here allow. `read_forward`
recognises such code, and says where a `forward` that is otherwise plain names something foreign.
`torch_calls` and `names_near_type_checks` search code of any kind.
"""

import builtins
import dis
import functools
import inspect
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, Sequential, functional

from convolt.compat import private
from convolt.nn.guards import Binding, all_hold, distinct, is_stock, read_stock
from convolt.nn.patterns import CONCATENATIONS

FOREIGN = object()  # stands for any value that plain code may not use

_SCALARS = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device])
_SEQUENCES = (tuple, list, torch.Size)
_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, int, len, list, max, min, range, reversed),
    *(round, slice, sum, tuple, zip, RuntimeError, TypeError, ValueError),
    *(pow, str, AssertionError, NotImplementedError),
)
_TENSOR_ATTRIBUTES = {name for name in dir(Tensor) if name[0] != "_"} - {"as_subclass", "set_"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_MOST_CODES = 4096
_NEVER = ("IMPORT_FROM", "PUSH_EXC_INFO", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS")
_CONVOLUTION_CODE = (private.ConvNd.__module__, "convolt.nn.conv")

# Harmless in code that runs at each call, but lost or frozen in a trace.
_WRITING_OPS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
_WRITING_ATTRIBUTES = {"append", "extend", "insert"}
_UNTRACED_FUNCTIONS = (isinstance, Tensor, torch.empty, torch.full, torch.ones, torch.zeros)
_UNTRACED_ATTRIBUTES = {*_WRITING_ATTRIBUTES, "get", "weight", "bias", "groups"}
_UNTRACED_ATTRIBUTES |= {"in_channels", "out_channels", "kernel_size", "padding", "dilation"}

_READING_OPS = ("RESUME", "LOAD_GLOBAL", "LOAD_CONST", "RETURN_", "COMPARE_OP", "IS_OP")
_CALL_SETUP = ("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES", "PRECALL", "PUSH_NULL")
_NORMALIZING = re.compile(r"(batch|group|instance|layer|rms)_norm|normalize")
_ROOTS = {"sqrt", "rsqrt"}
_SLIDING = re.compile(r"(conv|conv_transpose|max_pool|avg_pool)[123]d|convolution|(un)?fold")
_TYPE_READS = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}


@dataclass(eq=False)
class Summary:
    """What a class's `forward` uses, with the methods that it calls."""

    attributes: list[str] = field(default_factory=list)  # of `self`
    methods: set[FunctionType] = field(default_factory=set)
    bindings: list[Binding] = field(default_factory=list)  # what its names stood for
    is_plain: bool = True
    foreign: set[str] = field(default_factory=set)  # globals, which only `forward` itself may name
    leaks: bool = False  # whether it imports, or may pass those more than constants
    writes: bool = False  # to an attribute or a list
    reads_layers: bool = False  # such as a child's weight, or its settings
    pads: bool = False  # or concatenates
    upsamples: bool = False
    normalizes: bool = False
    adds: bool = False
    expects_none: bool = False  # as an argument
    traceable: bool = True  # whether a `torch.fx` graph would do all that the code does


class _Foreign(Exception):
    """Ends the walk at the first thing that is not plain."""


_SUMMARIES: dict[tuple[type, type], Summary] = {}
_SEQUENTIAL = read_stock(Sequential, "forward", "__iter__")


def read_forward(cls: type[Module]) -> Summary | None:
    """None if the code is beyond the tables. It is read again once it has been patched."""
    summary = summarize(cls)
    return summary if summary.is_plain else None


def summarize(cls: type[Module]) -> Summary:
    """Of code that is not plain, only the bindings count: they lead to what is foreign in it."""
    key = cls, type(cls)  # a class of ours may equal its original
    summary = _SUMMARIES.get(key)
    if summary is None or not all_hold(summary.bindings):
        summary = Summary()
        try:
            _read_class(cls, summary)
        except _Foreign:
            summary.is_plain = False
        summary.bindings = list(distinct(summary.bindings))
        _SUMMARIES[key] = summary  # only now, for other threads' sake
    return summary


def attribute_values(module: Module, summary: Summary) -> tuple[object, ...] | None:
    """The attributes that the code reads, as a key, or None if one of them is foreign.

    Children and tensors appear as `Module` and `Tensor`.
    """
    state, values = module.__dict__, list[object]()
    children = state["_modules"]
    for name in summary.attributes:
        if name in state:
            value = plain_value(state[name])
        elif name in children:
            value = Module
        else:
            found = getattr(type(module), name, FOREIGN)
            if found is FOREIGN:
                found = state["_parameters"].get(name, state["_buffers"].get(name, FOREIGN))
            if found is FOREIGN and type(module).__getattr__ is Module.__getattr__:
                values.append(AttributeError)  # on a branch that is not taken, or else it raises
                continue
            is_method = type(found) is FunctionType and found in summary.methods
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
    allowed += filter(is_stock, (*unlisted, private.torch_assert))
    return {id(function): function for function in allowed}


def _read_class(cls: type[Module], summary: Summary) -> None:
    if issubclass(cls, torch.jit.ScriptModule):  # whose `forward` cannot even be looked up
        raise _Foreign
    if all(_look_up(cls, name, summary) is method for name, method in _SEQUENTIAL.methods):
        return
    _read_method(cls, cls.forward, summary)
    for name in private.CONV_HELPERS:
        if hasattr(cls, name):
            _read_attribute(cls, name, summary)


def _look_up(owner: object, name: str, summary: Summary) -> Any:
    value = getattr(owner, name, None)
    summary.bindings.append((owner, name, value))
    return value


def _read_method(cls: type[Module], method: Any, summary: Summary) -> None:
    if type(method) is not FunctionType:
        raise _Foreign
    if method in summary.methods:
        return
    summary.methods.add(method)
    if method.__globals__.get("__name__") in _CONVOLUTION_CODE:
        summary.traceable = False
        return
    code = method.__code__
    defaults = [*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values()]
    if not code.co_argcount or set(code.co_freevars) - {"__class__"}:
        raise _Foreign
    if plain_value(defaults) is FOREIGN:
        raise _Foreign
    for part in with_inner_code(code):
        _read_code(cls, method, part, summary)


def _read_code(cls: type[Module], method: FunctionType, code: CodeType, summary: Summary) -> None:
    (this, *parameters), _, keywords = inspect.getargs(method.__code__)
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    stores = [(a, b.argval) for a, b in pairwise(ops) if b.opname.startswith("STORE_FAST")]
    imported = {name for source, name in stores if source.opname == "IMPORT_NAME"}
    constants = {name for _, name in stores} - {*code.co_varnames[: _count_arguments(code)]}
    constants -= {name for source, name in stores if source.opname != "LOAD_CONST"}
    stored = [name for _, name in stores]
    aliases: set[str] = set()  # variables that only ever hold an attribute
    is_forward = method is cls.forward
    ops.reverse()  # so that each instruction can pop those that belong to it
    is_given = False  # whether the last value was an argument or an attribute, not a result
    is_argument = False
    summary.adds |= any(op.argrepr in ("+", "+=") for op in ops)
    summary.adds |= not {"add", "add_"}.isdisjoint(code.co_names)
    summary.normalizes |= any(map(_NORMALIZING.fullmatch, code.co_names))
    summary.normalizes |= "math" not in code.co_names and not _ROOTS.isdisjoint(code.co_names)
    while ops:
        op = ops.pop()
        operation, variables = op.opname, _variables_loaded(op)
        if operation in _NEVER or this in variables[:-1]:
            raise _Foreign
        is_attribute = is_given and not (is_argument or op.is_jump_target)
        if operation == "STORE_FAST" and is_attribute and stored.count(op.argval) == 1:
            aliases.add(op.argval)
        if operation == "LOAD_GLOBAL" and (name := _pops_getattr(method, op, ops, this)):
            _read_attribute(cls, name, summary)
            is_given, is_argument = True, False
            continue
        if operation == "LOAD_GLOBAL":
            if not _read_global(cls, method, op.argval, ops, summary):
                _note_foreign(summary, op.argval, is_forward, not _is_aside(ops, constants))
                # A trace ends where it calls such a name, but could pass one as an argument.
                summary.traceable &= "NULL" in op.argrepr
        elif operation == "IMPORT_NAME":
            _note_foreign(summary, "__import__", is_forward, True)
        elif variables and variables[-1] in imported and ops[-1].opname in _ATTRIBUTE_LOADS:
            ops.pop()
        elif variables[-1:] == (keywords,) and _pops_lookup(ops):
            is_given = is_argument = True
            continue
        elif this in variables:
            if ops[-1].opname in _ATTRIBUTE_LOADS:
                _read_attribute(cls, ops.pop().argval, summary)
            elif ops[-1].opname != "STORE_ATTR":
                raise _Foreign
        elif operation in _ATTRIBUTE_LOADS and op.argval not in _TENSOR_ATTRIBUTES:
            if op.argval not in _UNTRACED_ATTRIBUTES:
                raise _Foreign
            summary.traceable = False
            summary.writes |= op.argval in _WRITING_ATTRIBUTES
            summary.reads_layers |= op.argval not in _WRITING_ATTRIBUTES
        elif operation in _WRITING_OPS or operation == "IS_OP":
            summary.traceable = False
            summary.writes |= operation in _WRITING_OPS
        elif operation.endswith("_NONE"):  # a jump, and a traced result is never None
            summary.traceable &= is_given
            summary.expects_none |= is_argument
        is_given = bool(variables) and variables[-1] in (this, *parameters, *aliases)
        is_argument = is_given and variables[-1] in parameters


def _pops_lookup(ops: list[dis.Instruction]) -> bool:
    """Whether `.get` is called on constants next. If so, it takes that call off the list."""
    return ops[-1].opname in _ATTRIBUTE_LOADS and ops[-1].argval == "get" and _pops_call(ops)


def _pops_getattr(
    method: FunctionType, op: dis.Instruction, ops: list[dis.Instruction], this: str
) -> str | None:
    """The same for `getattr(self, "name", ...)`, and gives the name."""
    if op.argval != "getattr" or "getattr" in method.__globals__:
        return None
    name = ops[-2].argval if ops[-2].opname == "LOAD_CONST" else None
    is_own = _variables_loaded(ops[-1]) == (this,) and type(name) is str
    return name if is_own and _pops_call(ops) else None


def _pops_call(ops: list[dis.Instruction]) -> bool:
    """Whether only constants stand between the next instruction and a call."""
    end = next(i for i in range(len(ops) - 2, -1, -1) if ops[i].opname not in _CALL_SETUP)
    if is_call := ops[end].opname == "CALL":
        del ops[end:]
    return is_call


def _count_arguments(code: CodeType) -> int:
    starred = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + sum(bool(code.co_flags & f) for f in starred)


def _note_foreign(summary: Summary, name: str, is_forward: bool, leaks: bool) -> None:
    if not is_forward:
        raise _Foreign
    summary.foreign.add(name)
    summary.leaks |= leaks
    summary.traceable &= not leaks


def _is_aside(ops: list[dis.Instruction], constants: set[str]) -> bool:
    """Whether the value just loaded is called on constants, and the result dropped or tested.

    Such a call, as for a deprecation or a version, sees none of the tensors.
    """
    following = reversed(ops)
    for op in following:
        if op.opname in ("CALL", "CALL_KW"):
            return bool(next(following).opname.startswith(("POP_TOP", "POP_JUMP", "TO_BOOL")))
        variables = _variables_loaded(op)
        if not (op.opname in _CALL_SETUP or (variables and constants.issuperset(variables))):
            return False
    return False


def _variables_loaded(op: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in op.opname and op.opname != "LOAD_DEREF":
        return ()
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def _read_attribute(cls: type[Module], name: str, summary: Summary) -> None:
    if name not in summary.attributes:
        summary.attributes.append(name)
    found = inspect.getattr_static(cls, name, None)
    if type(found) is FunctionType:
        _look_up(cls, name, summary)
        _read_method(cls, found, summary)


def _read_global(
    cls: type[Module],
    method: FunctionType,
    name: str,
    ops: list[dis.Instruction],
    summary: Summary,
) -> bool:
    """Whether it is plain."""
    value = method.__globals__.get(name, vars(builtins).get(name, FOREIGN))
    scope = sys.modules.get(method.__globals__.get("__name__", ""))
    if name in method.__globals__ and getattr(scope, name, None) is value:
        _look_up(scope, name, summary)
    if value is super:
        _read_super(cls, method, ops, summary)
        return True
    owner = None
    while isinstance(value, ModuleType) and ops[-1].opname in _ATTRIBUTE_LOADS:
        owner, name = value, ops.pop().argval
        # Only what is there already: `getattr` could start a lazy import.
        value = _look_up(owner, name, summary) if name in vars(owner) else FOREIGN
    if any(value is function for function in _UNTRACED_FUNCTIONS):
        summary.traceable = False
    elif plain_value(value) is FOREIGN:
        return False
    elif not callable(value) and owner not in (math, torch):  # a variable, which may change
        summary.traceable = False
    summary.pads |= any(value is each for each in (*CONCATENATIONS, functional.pad))
    summary.upsamples |= value is functional.interpolate
    return True


def _read_super(
    cls: type[Module], method: FunctionType, ops: list[dis.Instruction], summary: Summary
) -> None:
    """Follow `super().name`. The instructions between the two differ among Pythons."""
    while ops and ops[-1].opname not in _ATTRIBUTE_LOADS:
        op = ops.pop()
        if op.opname not in ("PRECALL", "CALL", "PUSH_NULL") and not _variables_loaded(op):
            raise _Foreign
    if not ops or not method.__closure__:
        raise _Foreign
    parent = super(method.__closure__[0].cell_contents, cls)
    _read_method(cls, _look_up(parent, ops.pop().argval, summary), summary)


def only_reads(function: object) -> bool:
    """Whether it is a function of no arguments that makes no call and changes nothing."""
    if type(function) is not FunctionType or _count_arguments(function.__code__):
        return False
    return all(op.opname.startswith(_READING_OPS) for op in dis.get_instructions(function))


def with_globals(function: Any, scope: dict[str, Any], cells: Any = None) -> FunctionType:
    """The same code, which looks its global names up in `scope`, and may enclose other `cells`."""
    closure = cells or function.__closure__
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def torch_calls(cls: type[Module]) -> list[str]:
    """The names of torch's sliding-window functions that the class's methods call."""
    names = {
        value.__name__
        for method in _methods(cls)
        for _, value in global_chains(method)
        if callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] == "torch"
        if isinstance(getattr(value, "__name__", None), str)
    }
    return sorted(filter(_SLIDING.fullmatch, names))


def names_near_type_checks(cls: type[Module]) -> tuple[list[Any], set[str]]:
    """The global values and the attributes that `forward` or `train` may use, if they read a type.

    It follows the class's methods, and the functions of their own package.
    """
    values: list[Any] = []
    names: set[str] = set()
    # Code that only builds the model has run by now.
    functions = _model_code(_methods(cls, ["forward", "train", "eval"]))
    for function in functions:
        found = [value for _, value in global_chains(function)]
        used = {name for code in with_inner_code(function.__code__) for name in code.co_names}
        package = _package_of(function)
        helpers = [each for each in _functions_among(found) if _package_of(each) == package]
        helpers += _model_code(_methods(cls, used - names))
        functions += [helper for helper in dict.fromkeys(helpers) if helper not in functions]
        values += found
        names |= used
    if any(_reads_a_type(code) for each in functions for code in with_inner_code(each.__code__)):
        return values, names
    return [], set()


def _reads_a_type(code: CodeType) -> bool:
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return False
    return any((op.opname, op.argval) in _TYPE_READS for op in dis.get_instructions(code))


def _methods(cls: type[Module], names: Collection[str] | None = None) -> Iterator[FunctionType]:
    """Those of these names, or else all, in the class and in each of its bases but `Module`."""
    for base in cls.__mro__:
        if base is not Module:
            members = vars(base)
            yield from _functions_among(map(members.get, members if names is None else names))


def _functions_among(values: Iterable[Any]) -> Iterator[FunctionType]:
    """Without their decorators."""
    for value in values:
        if isinstance(value, property):
            value = value.fget
        if isinstance(value, (FunctionType, staticmethod, classmethod)):
            inner = inspect.unwrap(value)  # type: ignore[arg-type]
            if isinstance(inner, FunctionType):
                yield inner


def _model_code(functions: Iterable[FunctionType]) -> list[FunctionType]:
    return [*filter(is_model_code, functions)]


def is_model_code(function: FunctionType) -> bool:
    return _package_of(function) not in ("torch", "convolt")


def _package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def global_chains(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What names such as `F.conv2d` stand for, each with the global from which it starts.

    `self.conv2d` may be anything, so is left out.
    """
    for name, *attributes in _dotted_globals(function.__code__):
        value = function.__globals__.get(name)
        for attribute in attributes:  # `getattr` could start a lazy import
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        yield name, value


@functools.lru_cache(maxsize=_MOST_CODES)
def _dotted_globals(outer: CodeType) -> tuple[tuple[str, ...], ...]:
    """Each once, with its prefixes. Disassembling is slow, and many classes share their helpers."""
    found: list[tuple[str, ...]] = [()]
    for op in (op for code in with_inner_code(outer) for op in dis.get_instructions(code)):
        if op.opname == "LOAD_GLOBAL":
            found.append((op.argval,))
        elif op.opname in ("LOAD_ATTR", "LOAD_METHOD") and found[-1]:
            found.append((*found[-1], op.argval))
        elif op.opname != "EXTENDED_ARG":
            found.append(())
    return tuple(filter(None, dict.fromkeys(found)))


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)
