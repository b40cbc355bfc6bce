"""Whether a module's call is ordinary enough to be computed in another way."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.core.dispatch import in_foreign_mode

_TENSORS = (Tensor, Parameter)


def is_eager() -> bool:
    """Whether nothing traces or transforms calls. A mode such as a default device does neither."""
    return not (
        torch.compiler.is_compiling()
        or private.dispatch_modes()
        or private.in_transform()
        or in_foreign_mode()
    )


def is_plain_tensor(value: object) -> bool:
    return type(value) in _TENSORS


def is_inference(module: Module, arguments: Iterable[Any]) -> bool:
    """Whether the module is called eagerly, with no derivative to record."""
    if not is_eager() or in_forward_mode():
        return False
    return not torch.is_grad_enabled() or not (
        any(isinstance(value, Tensor) and value.requires_grad for value in arguments)
        or any(parameter.requires_grad for parameter in module.parameters())
    )


def is_watched(module: Module) -> bool:
    """Whether a call of the module runs anything but its class's `forward`."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
        or private.has_global_hooks()
    )
