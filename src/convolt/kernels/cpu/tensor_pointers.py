"""Tensors as the arguments of kernels."""

import functools
from typing import Any

from numba.extending import NativeValue, unbox
from torch import Tensor

from convolt.kernels.cpu.pointers import Pointer

_pointer_type = functools.cache(Pointer)


class TensorPointer:
    """A kernel sees a `Pointer` to the first cell. It keeps the tensor alive for helper threads,
    which may outlast an interrupted caller."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._numba_type_ = _pointer_type(tensor.dtype)
        self.address = tensor.data_ptr()


@unbox(Pointer)
def _unbox(pointer: Pointer, argument: Any, unboxing: Any) -> Any:
    address = unboxing.pyapi.object_getattr_string(argument, "address")
    start = unboxing.pyapi.long_as_voidptr(address)
    unboxing.pyapi.decref(address)
    return NativeValue(unboxing.builder.bitcast(start, unboxing.context.get_value_type(pointer)))
