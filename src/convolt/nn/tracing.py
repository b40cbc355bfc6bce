"""Records a module's own `forward` as a `torch.fx` graph in which each child is one call.

`torch.fx.Tracer` would patch `Module` for every thread while it traced. Here the code runs on a
twin of the module whose children and tensors are stand-ins. The graph takes the module as its
first argument, so it serves any module of the same structure.
"""

import functools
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
        name: None if child is None else _Child(this, name, bool(child))
        for name, child in module._modules.items()
    }
    lists = {}
    for name in reading.attributes:
        value = getattr(module, name)
        if isinstance(value, Tensor):
            state[name] = tracer.create_proxy("call_function", getattr, (this, name), {})
        elif _holds_tensor(value):
            raise TraceError(f"{name} holds tensors, which the graph would freeze")
        elif isinstance(value, list):
            lists[name], state[name] = value, value.copy()
    tracer.graph.output(tracer.create_arg(original.forward(twin, *arguments)))
    if any(state[name] != value for name, value in lists.items()):
        raise TraceError("the code changes a list, which the graph would not")
    return tracer.graph


def call_child(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return module._modules[name](*args, **kwargs)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


class _Child:
    def __init__(self, parent: Proxy, name: str, truth: bool) -> None:
        self._parent, self._name, self._truth = parent, name, truth

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (self._parent, self._name, *args)
        return self._parent.tracer.create_proxy("call_function", call_child, args, kwargs)

    def __bool__(self) -> bool:
        return self._truth


class _Value(Proxy):
    """`Proxy` records `a += b` as `a + b`, which other names for `a` would not see."""

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    def _in_place(self, name: str, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", _apply, (name, self, other), {})


class _Attribute(_Value, Attribute):
    pass


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)


def _apply(name: str, target: Any, other: Any) -> Any:
    # Given the operator itself, fx would write `a += b`, and so change a number's other names.
    return getattr(operator, name)(target, other)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, f"i{_name}"))
