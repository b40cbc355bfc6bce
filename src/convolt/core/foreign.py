"""Operands that are no tensors: NumPy, CuPy and JAX arrays, and the proxies of `torch.fx`.

Arrays pass through DLPack, which orders the streams: whoever takes one waits on the GPU for whoever
wrote it. CuPy and JAX are never imported, since an array leads to its library.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function
from torch.utils.dlpack import from_dlpack

# Named, because `torch.compile` in torch 2.11 cannot look for an attribute of a built-in type.
_NATIVE = (Tensor, type(None), int, float, str, list, tuple)
_ABSENT = {type(None)}
_USUAL_DTYPES = frozenset(map(np.dtype, ("u1", "u2", "i2", "i4", "i8", "f2", "f4", "f8")))


def is_foreign(value: object) -> bool:
    return not isinstance(value, _NATIVE) and hasattr(type(value), "__dlpack__")


def is_masked(value: object) -> bool:
    """NumPy's masked arrays, and others like them."""
    return is_foreign(value) and hasattr(type(value), "mask")


def check_unmasked(name: str, value: object) -> None:
    if is_masked(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose mask convolt would ignore; pass a plain "
            "array. `.filled(np.nan)` makes one in which NaN marks what is missing, and `.data` "
            "one with the hidden values."
        )


def to_tensors(name: str, value: Any) -> Any:
    """An array as a tensor that shares its memory if it can, or a list of them; others as given."""
    if isinstance(value, (list, tuple)):
        items = enumerate(value)
        return [to_tensors(f"{name}[{i}]", item) if is_foreign(item) else item for i, item in items]
    if not is_foreign(value):
        return value
    check_unmasked(name, value)
    if not _can_share(value):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return from_dlpack(value)
    except BufferError as error:
        raise TypeError(
            f"{name} is an array of {value.dtype} that DLPack cannot pass to torch ({error}); "
            "convert it to a dtype that torch has."
        ) from None


def run_on_others(
    function: Callable[..., Any], names: Sequence[str], operands: Sequence[Any], *settings: Any
) -> Any:
    """`function(*operands, *settings)` if an operand holds a proxy or an array, and otherwise None.

    `torch.fx` records that call as one node. Arrays go in as tensors, and what comes back is the
    operand named "out", or else of the first operand's kind.
    """
    first, others = operands[0], operands[1:]
    if type(first) is np.ndarray and _is_usual(first) and set(map(type, others)) <= _ABSENT:
        # What follows would take as long as filtering a small image.
        return _results_like(function(torch.from_numpy(first), *others, *settings), first)
    items = [item for operand in operands for item in _items(operand)]
    if proxies := [item for item in items if isinstance(item, Proxy)]:
        return handle_torch_function(function, proxies, *operands, *settings)
    if not any(is_foreign(item) for item in items):
        return None
    out = operands[names.index("out")] if "out" in names else None
    for array in filter(is_foreign, _items(out)):
        if not _is_writable(array):
            raise ValueError(
                f"out is a read-only {type(array).__name__}; pass a writable array, or no out=."
            )
    result = function(*map(to_tensors, names, operands), *settings)

    results = _items(result)
    if out is not None:
        for array, written in zip(_items(out), results, strict=True):
            if is_foreign(array) and not _can_share(array):
                array[...] = _from_tensor(written, array)
        result = out
    else:
        result = _results_like(result, first)
    if results and results[0].is_cuda:
        _hand_back(items, results[0])
    return result


def check_updatable(name: str, value: Any) -> None:
    """For an operand that a call both reads and writes, which a copy of it would not do for."""
    if is_foreign(value) and not (_is_writable(value) and _can_share(value)):
        raise ValueError(
            f"{name} is a {type(value).__name__} that cannot be updated in place; "
            "pass a tensor, or a writable and contiguous array."
        )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def _library(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]


def _has_strides(array: Any) -> bool:
    """NumPy's and CuPy's arrays are views of memory. JAX's are values, dense and immutable."""
    return hasattr(array, "flags")


def _is_writable(array: Any) -> bool:
    return array.flags.writeable if isinstance(array, np.ndarray) else _has_strides(array)


def _can_share(array: Any) -> bool:
    """A negative stride would end the process inside torch, with no exception to catch."""
    if isinstance(array, np.ndarray) and not (array.flags.aligned and array.dtype.isnative):
        return False
    if not _has_strides(array):
        return True
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def _is_usual(array: np.ndarray[Any, Any]) -> bool:
    """Whether torch can share it as it is. An axis of one pixel may hide a negative stride."""
    is_dense = array.flags.behaved and array.flags.forc
    return is_dense and array.dtype in _USUAL_DTYPES and min(array.shape, default=0) > 1


def _results_like(result: Any, operand: Any) -> Any:
    if isinstance(result, Tensor):
        return _from_tensor(result, _items(operand)[0])
    return type(result)(map(_from_tensor, result, itertools.cycle(_items(operand))))


def _from_tensor(tensor: Tensor, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        if tensor.dtype is torch.bfloat16:
            raise TypeError(
                "NumPy has no bfloat16 for the result; pass a tensor, or another dtype."
            )
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    if not is_foreign(like):
        return tensor
    tensor = tensor.detach()
    if not _has_strides(like) and (tensor.storage_offset() or not tensor.is_contiguous()):
        tensor = tensor.clone(memory_format=torch.contiguous_format)  # XLA needs it aligned, too
    return _library(like).from_dlpack(tensor)


def _hand_back(arrays: Sequence[Any], result: Tensor) -> None:
    """Keep the arrays' libraries from reading or reusing their memory while our kernels run."""
    kinds = {type(array): array for array in arrays}
    for array in kinds.values():
        if not is_foreign(array) or isinstance(array, np.ndarray):
            continue
        if _has_strides(array):  # taking any tensor makes CuPy's stream wait for ours
            _library(array).from_dlpack(result.new_empty(1, dtype=torch.uint8))
        else:  # JAX waits only where it reads the result, so the host must
            torch.cuda.current_stream(result.device).synchronize()
