"""Whether a call may skip torch's dispatcher, which costs more host time than a launch.

Torch has no public way to ask most of this, so its private names are gathered here.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from convolt.problems.epilogue import FP8

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_SUBCLASSES = (*PLAIN_TYPES, type(None), FakeTensor, FunctionalTensor)  # torch traces with these

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage
_grad_enabled = torch.is_grad_enabled


def is_intercepted() -> bool:
    """Whether something is tracing or transforming calls."""
    if is_dynamo_compiling() or _dispatch_modes() or _function_modes() or _transforms():
        return True
    if _jit_tracing():  # it would miss our launches, and it cannot record the operator's sizes
        raise RuntimeError(
            "torch.jit.trace cannot record convolt's operators; use torch.export, "
            "or torch.onnx.export with dynamo=True, or call convolt.restore(model) first."
        )
    return False


def in_foreign_mode() -> bool:
    """Whether a program's own `TorchFunctionMode` is active, which may change torch's functions."""
    if not _function_modes():
        return False
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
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
            or not _has_storage(tensor)
            or tensor.is_nested
            or tensor.is_neg()
            or tensor._is_zerotensor()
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
    if not all(map(_has_storage, tensors)) or any(map(attrgetter("is_nested"), tensors)):
        return False
    if alike and not tensors[0].is_floating_point():  # only floats are lazily negated or zero
        return True
    return not any(map(Tensor.is_neg, tensors)) and not any(map(Tensor._is_zerotensor, tensors))


def can_read(tensor: Tensor) -> bool:
    """Whether the values are at hand: on the CPU, and hidden by no tracer or transform."""
    is_traced = is_dynamo_compiling() or _dispatch_modes() or _transforms()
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


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward mode or a transform of `torch.func` is active."""
    return in_forward_mode() or _transforms()


def has_tangent(tensor: Tensor) -> bool:
    """Slower than `in_forward_mode`, but right in compiled graphs, which bypass its counter."""
    return torch._unpack_dual(tensor, 0)[1] is not None


def is_exporting() -> bool:
    """Whether the call is traced into a program that may be saved and run elsewhere."""
    # Dynamo in torch 2.11 takes the public getter for true under `torch.compile` too.
    return torch.compiler._is_exporting_flag


def is_compiling_to_run() -> bool:
    """Whether `torch.compile` is making a graph, which no one stores but its own cache."""
    return torch._guards.CompileContext.try_get() is not None and not is_exporting()


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def cudnn_enabled() -> bool:
    return torch._C._get_cudnn_enabled()


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch would now give oneDNN convolutions of this dtype."""
    onednn: Any = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled):
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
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
