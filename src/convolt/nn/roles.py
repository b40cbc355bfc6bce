"""The part that a child module, or a step of its parent's graph, can play in a fused call."""

import operator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node
from torch.nn import Module, functional

from convolt.nn.conv import is_plain_convolution
from convolt.nn.eager import is_plain_tensor, is_watched
from convolt.nn.tracing import apply_operator, truth_of


class Role(NamedTuple):
    kind: str  # "convolution", "norm", "activation", "identity", "parent" or "other"
    detail: Any = None  # (rank, channels), the activation's name, or the module's truth


class Sum(NamedTuple):
    left: Node
    right: Node
    in_place: bool  # in `left`


# The classes whose `forward` may become part of their parent's graph, with the class that has it.
PARENTS: dict[type[Module], type[Module]] = {nn.Sequential: nn.Sequential}

_IDENTITY = Role("identity")
_OTHER = {truth: Role("other", truth) for truth in (False, True, None)}
_PARENT = {truth: Role("parent", truth) for truth in _OTHER}
_ADDITIONS = (operator.add, torch.add, "add", "add_")
_NORM_RANKS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}
_ACTIVATIONS = {
    form: Role("activation", name)
    for name, forms in {
        "relu": (nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"),
        "relu6": (nn.ReLU6, functional.relu6),
        "leaky_relu": (nn.LeakyReLU, functional.leaky_relu),
        "gelu": (nn.GELU, functional.gelu),
        "silu": (nn.SiLU, functional.silu),
        "hardswish": (nn.Hardswish, functional.hardswish),
    }.items()
    for form in forms
}
# The only values that our kernels have.
_SETTINGS = {"negative_slope": 0.01, "approximate": "none", "min_val": 0, "max_val": 6}


def role_of_child(child: Module | None) -> Role | None:
    if child is None:
        return None
    cls: Any = type(child)
    state = child.__dict__
    if child.training or is_watched(child):
        return _OTHER[truth_of(child)]
    if cls is nn.Identity:
        return _IDENTITY
    if cls in _ACTIVATIONS:
        if cls is nn.ReLU or all(state.get(name, v) == v for name, v in _SETTINGS.items()):
            return _ACTIVATIONS[cls]
    elif cls in _NORM_RANKS:
        mean, variance = child._buffers.get("running_mean"), child._buffers.get("running_var")
        if mean is not None and variance is not None:
            return Role("norm", (_NORM_RANKS[cls], state["num_features"]))
    elif is_plain_convolution(cls):
        weight: Any = child._parameters.get("weight")  # absent if it is computed
        if is_plain_tensor(weight) and weight.is_floating_point() and "bias" in child._parameters:
            return Role("convolution", (weight.dim() - 2, state["out_channels"]))
    elif cls in PARENTS and cls.__call__ is Module.__call__:
        return _PARENT[truth_of(child)]
    return _OTHER[truth_of(child)]


def role_of(node: Node) -> Role:
    """That which the step was given in its outline."""
    return node.meta.get("role") or _OTHER[None]


def read_sum(node: Node) -> Sum | None:
    """The step as a plain addition of two values, if it is one."""
    terms, in_place = node.args, node.target == "add_"
    if node.target is apply_operator and terms[0] == "iadd":
        terms, in_place = terms[1:], True
    elif node.target not in _ADDITIONS or node.kwargs:
        return None
    match terms:
        case (Node() as left, Node() as right):
            return Sum(left, right, in_place)
    return None


def role_of_function(node: Node) -> Role | None:
    """That of a function or tensor method which takes one value."""
    settings = {name: value for name, value in node.kwargs.items() if name != "inplace"}
    if len(node.args) == len(node.all_input_nodes) == 1 and all(
        name in _SETTINGS and _SETTINGS[name] == value for name, value in settings.items()
    ):
        return _ACTIVATIONS.get(node.target)
    return None
