"""Tells which layers of a model run on convolt, and why others do not."""

import inspect
import re
from typing import Any

import torch
from torch.nn import Module

from convolt.nn.acceleration import check_model, compared_modules, is_hidden
from convolt.nn.blur import GaussianBlur
from convolt.nn.bytecode import torch_calls
from convolt.nn.calls import PRECISION, wants_channels_last
from convolt.nn.classes import (
    REPLACED,
    can_accelerate,
    is_accelerated,
    is_borrower,
    is_convolution,
    is_redirected,
)

# By the names of torch's classes, which are all that a scripted layer keeps of them.
_TAKEN_KINDS = re.compile(r"(Conv|ConvTranspose|MaxPool|AvgPool)[123]d|DeformConv2d|Fold|Unfold")
_OTHER_KINDS = {
    re.compile(r"Adaptive(Avg|Max)Pool[123]d"): "convolt has no adaptive pooling",
    re.compile(r"FractionalMaxPool[23]d"): "convolt has no fractional pooling",
    re.compile(r"LPPool[123]d"): "convolt has no power-average pooling",
    re.compile(r"MaxUnpool[123]d"): "convolt has no unpooling",
    _TAKEN_KINDS: "torch has quantised it",  # any other of that name can be accelerated
}


class Report:
    """The sliding-window layers of a model, by their names in `named_modules`. Print it.

    Attributes:
        taken: For each layer that runs on convolt, its class and options.
        left: For each that does not, its class and the reason.
    """

    def __init__(self, taken: dict[str, str], left: dict[str, str]) -> None:
        self.taken = taken
        self.left = left

    def __repr__(self) -> str:
        lines = []
        for title, layers in (("Taken", self.taken), ("Left", self.left)):
            rows = [(_printable(name) or "(model)", text) for name, text in layers.items()]
            width = max((len(name) for name, _ in rows), default=0)
            lines.append(f"{title}: {len(rows)}")
            lines += [f"  {name:<{width}}  {_printable(text)}" for name, text in rows]
        return "\n".join(lines)


def report(model: Module) -> Report:
    """Which of the model's layers `accelerate` took, and why others were left.

    It neither runs nor changes the model. The algorithm of a layer that was taken is chosen at
    each call, and may be torch's; `convolt.plan` tells which.
    """
    check_model(model)
    taken, left, compared = {}, {}, compared_modules(model)
    for name, module in model.named_modules():
        kind = _kind(module)
        if reason := _why_left(module, id(module) in compared):
            left[name] = f"{kind}: {reason}"
        elif is_redirected(module):
            taken[name] = ", ".join([kind, "its own calls of `F.conv*`", *_options(module)])
        elif can_accelerate(type(module)) or isinstance(module, GaussianBlur):
            taken[name] = ", ".join([kind, *_options(module)])
    return Report(taken, left)


def _kind(module: Module) -> str:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", "")) if is_scripted else type(module).__name__


def _options(layer: Module) -> list[str]:
    options = ["channels-last"] if wants_channels_last(layer) else []
    if precision := vars(layer).get(PRECISION):
        options.append(f"{precision} where it gains")
    return options


def _why_left(module: Module, is_compared: bool) -> str | None:
    """None if the module was taken, or is no sliding-window layer."""
    cls = type(module)
    if is_redirected(module):
        return "an attribute hides its `forward`" if is_hidden(module) else None
    if can_accelerate(cls) and is_accelerated(cls):
        return _why_bypassed(module)
    if can_accelerate(cls) or is_borrower(module):
        if is_compared:
            return "the model's code asks for its exact class; use `isinstance` there"
        return "not accelerated yet; call convolt.accelerate"
    if isinstance(module, torch.jit.ScriptModule):
        is_layer = any(kind.fullmatch(_kind(module)) for kind in _OTHER_KINDS)
        return "TorchScript cannot call convolt; accelerate the original" if is_layer else None
    torch_names = [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.")]
    for kind, reason in _OTHER_KINDS.items():
        if any(map(kind.fullmatch, torch_names)):
            return reason
    if calls := torch_calls(cls):
        return f"its code calls torch's {', '.join(calls)}; call convolt's instead"
    return None


def _why_bypassed(layer: Module) -> str | None:
    """Why a call of a layer that has an accelerated class may still not reach convolt."""
    cls: Any = type(layer)
    if is_hidden(layer):
        return "an attribute hides its `forward` or `_conv_forward`"
    if (replaced := getattr(cls, REPLACED, None)) and not replaced.is_intact(layer):
        return "torch's code for it has been patched"
    if is_convolution(layer):  # whose own code is redirected
        return None
    for base in cls.__mro__:
        if "forward" not in vars(base):
            continue
        if base.__module__.startswith("convolt."):
            break
        code = getattr(inspect.unwrap(base.forward), "__code__", None)
        if code is not None and "super" not in code.co_names:
            return "its own `forward` does not call `super().forward`"
    return None


def _printable(text: str) -> str:
    """A name may hold line breaks or a terminal's control codes."""
    return text if text.isprintable() else repr(text)
