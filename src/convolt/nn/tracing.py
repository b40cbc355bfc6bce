"""Records a module's own `forward` as a `torch.fx` graph in which each child is one call.

`torch.fx.Tracer` would patch `Module` for every thread while it traced. Here the code runs on a
twin of the module whose children and tensors are stand-ins. The graph takes the module as its
first argument, so it serves any module of the same structure.
"""

import functools
import inspect
import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import Attribute, GraphAppendingTracer, TraceError
from torch.nn import Module

from convolt.nn.plain_code import Reading


def trace(module: Module, original: type[Module], reading: Reading, inputs: int) -> Graph:
    """The graph of `original.forward` on that many tensors. Raises if there is no such graph."""
    tracer = _Tracer(Graph())
    this, *arguments = [tracer.proxy(tracer.graph.placeholder(f"a{i}")) for i in range(inputs + 1)]
    twin = object.__new__(original)
    state = vars(twin)
    state.update(vars(module))
    state["_modules"] = {
        name: None if child is None else _Child(this, name, truth_of(child))
        for name, child in module._modules.items()
    }
    lists = {}
    for name in reading.attributes:
        value = getattr(module, name)
        if isinstance(value, Tensor):
            state[name] = tracer.create_proxy("call_function", getattr, (this, name), {})
        elif not _is_literal(value):
            raise TraceError(f"a graph cannot hold {name}")
        elif isinstance(value, list):
            lists[name], state[name] = value, value.copy()
    tracer.graph.output(tracer.create_arg(original.forward(twin, *arguments)))
    if any(state[name] != value for name, value in lists.items()):
        raise TraceError("the code changes a list, which the graph would not")
    return tracer.graph


def call_child(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return module._modules[name](*args, **kwargs)


def truth_of(child: Module) -> bool | None:
    try:
        return bool(child)
    except TypeError:  # a compiled module has a `__len__`, even around one that lacks it
        return None


def _is_literal(value: object) -> bool:
    """A graph would freeze a tensor, and turn a `torch.Size` into a tuple."""
    if isinstance(value, (tuple, list)):
        return type(value) in (tuple, list) and all(map(_is_literal, value))
    return not isinstance(value, Tensor)


class _Child:
    def __init__(self, parent: Proxy, name: str, truth: bool | None) -> None:
        self._parent, self._name, self._truth = parent, name, truth

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (self._parent, self._name, *args)
        return self._parent.tracer.create_proxy("call_function", call_child, args, kwargs)

    def __bool__(self) -> bool:
        if self._truth is None:
            raise TraceError(f"{self._name} has no truth value")
        return self._truth


class _Value(Proxy):
    """A `Proxy`, less the places where its graph would differ from the code."""

    def __getattr__(self, name: str) -> Any:
        if inspect.isdatadescriptor(getattr(Tensor, name, None)):  # read now, not at its first use
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Attribute(self, name)

    def __rpow__(self, base: Any) -> Any:  # fx would write `-2 ** x`
        return self.tracer.create_proxy("call_function", apply_operator, ("pow", base, self), {})

    def __repr__(self) -> str:
        raise TraceError("the code turns a traced value into text")

    def _in_place(self, name: str, other: Any) -> Any:
        """`Proxy` records `a += b` as `a + b`, which other names for `a` would not see."""
        return self.tracer.create_proxy("call_function", apply_operator, (name, self, other), {})


class _Attribute(_Value, Attribute):
    pass


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)


def apply_operator(name: str, target: Any, other: Any) -> Any:
    # Given the operator itself, fx would write `a += b`, and so change a number's other names.
    return getattr(operator, name)(target, other)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, f"i{_name}"))
