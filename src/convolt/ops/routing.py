"""Whether a call may skip torch's dispatcher, which costs more host time than a launch."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat.private import (
    FakeTensor,
    FunctionalTensor,
    dispatch_modes,
    function_modes,
    has_storage,
    in_forward_mode,
    in_function_mode,
    in_jit_trace,
    in_transform,
    is_zero_tensor,
    onednn_has,
    unpack_dual,
)
from convolt.problems.epilogue import FP8

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_SUBCLASSES = (*PLAIN_TYPES, type(None), FakeTensor, FunctionalTensor)  # torch traces with these

_grad_enabled = torch.is_grad_enabled


def is_intercepted() -> bool:
    """Whether something is tracing or transforming calls."""
    if is_dynamo_compiling() or dispatch_modes() or in_function_mode() or in_transform():
        return True
    if in_jit_trace():  # it would miss our launches, and it cannot record the operator's sizes
        raise RuntimeError(
            "torch.jit.trace cannot record convolt's operators; use torch.export, "
            "or torch.onnx.export with dynamo=True, or call convolt.restore(model) first."
        )
    return False


def in_foreign_mode() -> bool:
    """Whether a program's own `TorchFunctionMode` is active, which may change torch's functions."""
    if not in_function_mode():
        return False
    modes = function_modes()
    return any(not type(mode).__module__.startswith(("torch.", "convolt.")) for mode in modes)


def is_subclass(value: object) -> bool:
    """Whether it is a tensor whose class may give torch's functions a meaning of its own."""
    return type(value) not in _NO_SUBCLASSES and isinstance(value, Tensor)


def any_subclass(*values: object) -> bool:
    for value in values:  # noqa: SIM110 - every layer asks, and a call for each takes twice as long
        if type(value) not in _NO_SUBCLASSES and isinstance(value, Tensor):
            return True
    return False


def runs_directly(
    first: Tensor | None, second: Tensor | None = None, third: Tensor | None = None
) -> bool:
    """Whether nothing intercepts calls, and the tensors are just their memory."""
    if is_intercepted():
        return False
    for tensor in (first, second, third):
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or not has_storage(tensor)
            or tensor.is_nested
            or tensor.is_neg()
            or is_zero_tensor(tensor)
        ):
            return False
    return True


def all_run_directly(tensors: Sequence[Tensor], *, alike: bool = False) -> bool:
    """`runs_directly` for any number of tensors, with no Python loop over hundreds.

    `alike` says that the caller goes on to refuse a mix of dtypes.
    """
    if len(tensors) <= 3:
        return runs_directly(*tensors)
    if not (runs_directly(tensors[0]) and set(map(type, tensors)).issubset(PLAIN_TYPES)):
        return False
    if not all(map(has_storage, tensors)) or any(map(attrgetter("is_nested"), tensors)):
        return False
    if alike and not tensors[0].is_floating_point():  # only floats are lazily negated or zero
        return True
    return not any(map(Tensor.is_neg, tensors)) and not any(map(is_zero_tensor, tensors))


def can_read(tensor: Tensor) -> bool:
    """Whether the values are at hand: on the CPU, and hidden by no tracer or transform."""
    is_traced = is_dynamo_compiling() or dispatch_modes() or in_transform()
    return not is_traced and tensor.is_cpu and type(tensor) in PLAIN_TYPES


def records_derivatives(
    first: Tensor, second: Tensor | None = None, third: Tensor | None = None
) -> bool:
    """Whether autograd must hear of a call, for backward or for forward mode."""
    if _grad_enabled() and (
        first.requires_grad
        or (second is not None and second.requires_grad)
        or (third is not None and third.requires_grad)
    ):
        return True
    return in_forward_mode()


def any_records_derivatives(tensors: Sequence[Tensor]) -> bool:
    return (_grad_enabled() and any(map(attrgetter("requires_grad"), tensors))) or in_forward_mode()


def is_transformed() -> bool:
    """Whether forward mode or a transform of `torch.func` is active."""
    return in_forward_mode() or in_transform()


def has_tangent(tensor: Tensor) -> bool:
    """Slower than `in_forward_mode`, but right in compiled graphs, which bypass its counter."""
    return unpack_dual(tensor, 0)[1] is not None


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch would now give oneDNN convolutions of this dtype."""
    onednn: Any = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled):
        return False
    if dtype in (torch.bfloat16, torch.float16):
        return onednn_has(dtype)
    return dtype is torch.float32


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch's convolutions would now take this tensor."""
    dtype, device_type = tensor.dtype, tensor.device.type
    if (
        dtype.is_floating_point
        and dtype is not torch.float64
        and dtype is not FP8
        and device_type != "meta"
        and torch.is_autocast_enabled(device_type)
    ):
        return torch.get_autocast_dtype(device_type)
    return dtype
