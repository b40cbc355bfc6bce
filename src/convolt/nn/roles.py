"""The part that a child module, or a step of its parent's graph, can play in a fused call."""

import operator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node
from torch.nn import Module, functional

from convolt.core.dispatch import any_subclass
from convolt.nn.conv import is_plain_convolution
from convolt.nn.eager import is_watched
from convolt.nn.stock_code import read_call, read_names, read_stock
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
_STOCK = {
    cls: read_call(cls)
    for cls in (nn.Identity, *_NORM_RANKS, *_ACTIVATIONS)
    if isinstance(cls, type)
}
_CALL = read_stock(Module, "__call__", "_call_impl")  # a parent's `forward` is read with its graph
# What a fused call skips that no `forward` names: tensor methods, and what `functional` calls.
SKIPPED = (
    *read_names(torch.Tensor, "relu", "relu_", "add", "add_", "__add__", "__iadd__"),
    *read_names(torch, "relu", "relu_", "batch_norm"),
)


def role_of_child(child: Module | None) -> Role | None:
    if child is None:
        return None
    role = None if child.training or is_watched(child) else _role_of_unwatched(child)
    return role or _OTHER[truth_of(child)]


def _role_of_unwatched(child: Any) -> Role | None:
    cls, state = type(child), child.__dict__
    if cls in PARENTS:
        return _PARENT[truth_of(child)] if _CALL.is_intact(child) else None
    if cls not in _STOCK:
        if not is_plain_convolution(child):
            return None
        weight = state["_parameters"].get("weight")
        if weight is None or not (weight.is_floating_point() and _has_plain_weights(child)):
            return None
        return Role("convolution", (weight.dim() - 2, state["out_channels"]))
    if not _STOCK[cls].is_intact(child):
        return None
    if cls in _NORM_RANKS:
        buffers = state["_buffers"]
        if buffers.get("running_mean") is None or buffers.get("running_var") is None:
            return None
        if not _has_plain_weights(child):
            return None
        return Role("norm", (_NORM_RANKS[cls], state["num_features"]))
    if cls is nn.Identity:
        return _IDENTITY
    if cls is nn.ReLU or all(state.get(name, v) == v for name, v in _SETTINGS.items()):
        return _ACTIVATIONS[cls]
    return None


def _has_plain_weights(layer: Any) -> bool:
    """Whether weight and bias are its own parameters: not computed, hidden, or of a subclass."""
    state = layer.__dict__
    parameters = state["_parameters"]
    if (
        "weight" in state
        or "bias" in state
        or "weight" not in parameters
        or "bias" not in parameters
    ):
        return False
    return not any_subclass(*parameters.values())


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
