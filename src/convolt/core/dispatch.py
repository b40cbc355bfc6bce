"""Whether a call may skip torch's dispatcher, which costs more host time than a launch.

A call on a tensor subclass is made with torch's function, so the subclass does whatever it does
there. One that only carries metadata passes the call down as it came, and our kernels take it over.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from convolt.compat.private import (
    DeviceMode,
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
    traced_only_inline,
    unpack_dual,
)
from convolt.core.dtypes import FP8

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_SUBCLASSES = (*PLAIN_TYPES, type(None), FakeTensor, FunctionalTensor)  # torch traces with these

_grad_enabled = torch.is_grad_enabled

# By rank. `torch.nn.functional` holds these same objects.
CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED: tuple[Callable[..., Tensor], ...] = (
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)

_TAKEN_FUNCTIONS = {
    *CONVOLUTIONS,
    *TRANSPOSED,
    *(F.max_pool1d, F.max_pool2d, F.max_pool3d, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(F.max_pool1d_with_indices, F.max_pool2d_with_indices, F.max_pool3d_with_indices),
    *(F.fold, F.unfold, F.batch_norm, F.group_norm, F.instance_norm),
}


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


def only_sets_device() -> bool:
    """Whether there are function modes, and all of them just set the default device."""
    return in_function_mode() and all(type(mode) is DeviceMode for mode in function_modes())


def is_subclass(value: object) -> bool:
    """Whether it is a tensor whose class may give torch's functions a meaning of its own."""
    return type(value) not in _NO_SUBCLASSES and isinstance(value, Tensor)


def any_subclass(*values: object) -> bool:
    for value in values:  # noqa: SIM110 - every layer asks, and a call for each takes twice as long
        if type(value) not in _NO_SUBCLASSES and isinstance(value, Tensor):
            return True
    return False


def runs_directly(
    first: Tensor | None = None,
    second: Tensor | None = None,
    third: Tensor | None = None,
    *,
    intercepted: bool | None = None,  # if the caller has just asked
) -> bool:
    """Whether nothing intercepts calls, and the tensors are just their memory."""
    if is_intercepted() if intercepted is None else intercepted:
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


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    """`any_records_derivatives` for an operator's kernels, which compiled graphs call too."""
    return any_records_derivatives(tensors) or any(map(has_tangent, tensors))


def tensors_among(values: Iterable[object]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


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


def autocast(tensor: Any) -> Any:
    return None if tensor is None else tensor.to(autocast_dtype(tensor))


def hides_memory(value: object) -> bool:
    """Whether it is a subclass that computes for itself, as sharded and quantised ones do."""
    return is_subclass(value) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def taken_over(ours: Callable[..., Any], *operands: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of one call of a torch function, for which `ours(*operands)` may stand in.

    `ours` gets plain tensors. A compiled graph holds torch's operator.
    """
    if torch.compiler.is_compiling() or any(map(hides_memory, operands)):
        return contextlib.nullcontext()
    return _Beneath(ours, operands)


class _Beneath(TorchFunctionMode):
    """A mode sees a call before the subclasses do, and again if they pass it down."""

    def __init__(self, ours: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        super().__init__()
        self._ours, self._operands = ours, operands
        self._call: tuple[Any, ...] = ()

    @traced_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TAKEN_FUNCTIONS:
            call = (func, *args, *kwargs.values())
            self._call = self._call or call
            if len(call) == len(self._call) and all(map(operator.is_, call, self._call)):
                if any(kind not in PLAIN_TYPES for kind in types):
                    return NotImplemented  # which gives the subclasses their turn
                return self._ours(*map(_plain, self._operands))
        return func(*args, **kwargs)


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if is_subclass(value) else value
