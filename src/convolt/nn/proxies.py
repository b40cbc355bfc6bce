"""Records what a module's `forward` does as a `torch.fx` graph.

`torch.fx.Tracer` would patch `Module` for every thread while it traced. Here the code runs on a
shallow copy of the module, whose children and tensors are proxies. The graph takes the module as
its first argument, so it serves any module of the same structure.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Collection, Iterator
from types import NoneType
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.nn import Module

from convolt.compat import private
from convolt.nn.bytecode import Summary, with_globals

Path = tuple[str, ...]  # the names that lead from a block to a module in it
# The types of a call's arguments, and the names of the last ones, which it gives by keyword.
Inputs = tuple[tuple[type, ...], tuple[str, ...]]


def module_at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def truth_of(child: Module) -> bool | None:
    try:
        return bool(child)
    except TypeError:  # a compiled module has a `__len__`, even around one that lacks it
        return None


def record(
    module: Module, original: type[Module], summary: Summary, inputs: Inputs, lists: Collection[str]
) -> Graph:
    """The graph of `original.forward` on such tensors or None. Raises if there is no such graph.

    The code may loop over the children that `lists` names, and index them.
    """
    tracer = _Tracer(Graph())
    kinds, keywords = inputs
    this, *given = [tracer.proxy(tracer.graph.placeholder(f"a{i}")) for i in range(len(kinds) + 1)]
    values = [None if kind is NoneType else each for kind, each in zip(kinds, given, strict=True)]
    count = len(values) - len(keywords)
    args, kwargs = values[:count], dict(zip(keywords, values[count:], strict=True))
    shallow = object.__new__(original)
    state = vars(shallow)
    state.update(vars(module))
    state["_modules"] = {
        name: _proxy_of(child, this, (name,), name in lists)
        for name, child in module._modules.items()
    }
    copied = {}
    for name in summary.attributes:
        value = getattr(module, name, None)
        if isinstance(value, Tensor):
            state[name] = tracer.create_proxy("call_function", getattr, (this, name), {})
        elif not _is_literal(value):
            raise ValueError(f"a graph cannot hold {name}")
        elif isinstance(value, list):
            copied[name], state[name] = value, value.copy()
    result = _without(summary.foreign, original.forward)(shallow, *args, **kwargs)
    tracer.graph.output(tracer.create_arg(result))
    if any(state[name] != value for name, value in copied.items()):
        raise ValueError("the code changes a list, which the graph would not")
    return tracer.graph


def _without(names: set[str], function: Any) -> Any:
    """The function, such that a call of one of these globals raises."""
    if not names:
        return function
    return with_globals(function, function.__globals__ | dict.fromkeys(names))


def _is_literal(value: object) -> bool:
    """A graph would freeze a tensor, and turn a `torch.Size` into a tuple."""
    if isinstance(value, (tuple, list)):
        return type(value) in (tuple, list) and all(map(_is_literal, value))
    return not isinstance(value, Tensor)


def _proxy_of(child: Module | None, parent: Proxy, path: Path, is_list: bool = False) -> Any:
    if child is None:
        return None
    if is_list:
        return tuple(_proxy_of(each, parent, (*path, n)) for n, each in child._modules.items())
    return _Child(parent, path, truth_of(child))


class _Child:
    """Records each call of a child as one node."""

    def __init__(self, parent: Proxy, path: Path, truth: bool | None) -> None:
        self._parent, self._path, self._truth = parent, path, truth

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (self._parent, self._path, *args)
        return self._parent.tracer.create_proxy("call_function", call_child, args, kwargs)

    def __bool__(self) -> bool:
        if self._truth is None:
            raise ValueError(f"{self._path[-1]} has no truth value")
        return self._truth

    def _refuse(self, *_: object) -> Any:
        raise ValueError("the code compares a child or prints it, which a proxy cannot answer")

    __eq__ = __hash__ = __repr__ = _refuse


class _Value(Proxy):
    """A `Proxy`, less the places where its graph would differ from the code."""

    def __getattr__(self, name: str) -> Any:
        if inspect.isdatadescriptor(getattr(Tensor, name, None)):  # read now, not at its first use
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Attribute(self, name)

    def __iter__(self) -> Iterator[Any]:
        """`Proxy` would index for `a, b = x`, and so overlook a third item."""
        frame = sys._getframe(1)
        ops = dis.get_instructions(frame.f_code)
        op = next(each for each in ops if each.offset == frame.f_lasti)
        if op.opname != "UNPACK_SEQUENCE":
            raise ValueError("the code loops over a traced value")
        items: Any = self.tracer.create_proxy("call_function", _unpacked, (self, op.argval), {})
        return iter([items[index] for index in range(op.argval)])

    def __rpow__(self, base: Any) -> Any:  # fx would write `-2 ** x`
        return self.tracer.create_proxy("call_function", apply_operator, ("pow", base, self), {})

    def __repr__(self) -> str:
        raise ValueError("the code turns a traced value into text")

    def _in_place(self, name: str, other: Any) -> Any:
        """`Proxy` records `a += b` as `a + b`, which other names for `a` would not see."""
        return self.tracer.create_proxy("call_function", apply_operator, (name, self, other), {})


class _Attribute(_Value, private.ProxyAttribute):
    pass


class _Tracer(private.GraphAppendingTracer):
    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)


def call_child(module: Any, path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return module_at(module, path)(*args, **kwargs)


def _unpacked(value: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(value)) != count:
        amount = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{amount} values to unpack (expected {count}, got {len(items)})")
    return items


def apply_operator(name: str, target: Any, other: Any) -> Any:
    # Given the operator itself, fx would write `a += b`, and so change a number's other names.
    return getattr(operator, name)(target, other)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, f"i{_name}"))
