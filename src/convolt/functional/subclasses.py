"""Calls on tensor subclasses, which know torch's functions and not our operators.

Such a call is made with torch's function, so the subclass does whatever it does there. One that
only carries metadata passes the call down as it came, and there our kernels take it over.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convolt.compat.dynamo import traced_only_inline
from convolt.ops.routing import PLAIN_TYPES, is_subclass

# By rank. `torch.nn.functional` holds these same objects.
CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED: tuple[Callable[..., Tensor], ...] = (
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)

_WINDOW_FUNCTIONS = {
    *CONVOLUTIONS,
    *TRANSPOSED,
    *(F.max_pool1d, F.max_pool2d, F.max_pool3d, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(F.max_pool1d_with_indices, F.max_pool2d_with_indices, F.max_pool3d_with_indices),
    *(F.fold, F.unfold),
}


def _hides_memory(value: object) -> bool:
    """Whether it is a subclass that computes for itself, as sharded and quantised ones do."""
    return is_subclass(value) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def taken_over(ours: Callable[..., Any], *operands: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of one call of a torch function, for which `ours(*operands)` may stand in.

    `ours` gets plain tensors. A compiled graph holds torch's operator.
    """
    if torch.compiler.is_compiling() or any(map(_hides_memory, operands)):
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
        if func in _WINDOW_FUNCTIONS:
            call = (func, *args, *kwargs.values())
            self._call = self._call or call
            if len(call) == len(self._call) and all(map(operator.is_, call, self._call)):
                if any(kind not in PLAIN_TYPES for kind in types):
                    return NotImplemented  # which gives the subclasses their turn
                return self._ours(*map(_plain, self._operands))
        return func(*args, **kwargs)


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if is_subclass(value) else value
