"""Reading a filter's parameters, which broadcast against (samples, axes).

Numbers stay in Python lists: `torch.compile` can trace those, and built-ins such as `zip` and `max`
pass over hundreds in microseconds. Tensors stay tensors, for their gradients and their device.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from convolt.core.dispatch import can_read
from convolt.core.foreign import is_foreign, to_tensors

# A column for each axis or one for all. Each has an entry for each sample or one for all.
Columns = list[Sequence[Any]]

CPU = torch.device("cpu")
SEQUENCES = (list, tuple)


class Extent(NamedTuple):
    """What the parameters must suit."""

    samples: int
    axes: int
    dtype: torch.dtype  # of the sums, and so of the taps
    device: torch.device  # of the samples
    direct: bool  # whether they are plain tensors, in a plain eager call

    @property
    def home(self) -> torch.device:
        """Where numbers become taps. The CPU saves launches, but a compiler fuses those, and work
        on the CPU would keep its program out of a CUDA graph."""
        return self.device if is_compiling() and self.device.type == "cuda" else CPU


def read(name: str, value: Any, extent: Extent) -> Columns | Tensor:
    """A table of numbers and `None`s, or a 2-D tensor if `value` holds any tensor or array."""
    if isinstance(value, Tensor) or is_foreign(value):
        table = to_tensor(name, value, extent)
        if table.dim() > 2:
            raise _shape_error(name, tuple(table.shape), extent)
        table = table if table.dim() == 2 else table.reshape(1, table.numel())
        check_shape(name, table.shape[0], table.shape[1], extent)
        return table

    entries = value if isinstance(value, SEQUENCES) else [value]
    columns: Columns
    if not all_are(SEQUENCES, entries):
        columns = [[entry] for entry in entries]
    elif len(set(map(len, entries))) > 1:
        raise ValueError(f"{name} has rows of different lengths; {_forms(extent)}.")
    else:
        columns = list(zip(*entries, strict=True))
    if not all(all_are((int, float, type(None)), column) for column in columns):
        if not all(all_are((numbers.Real, type(None)), column) for column in columns):
            return read(name, stacked(name, value, extent), extent)
        # NumPy's scalars would overflow in their own narrow types.
        columns = [[e.item() if isinstance(e, np.generic) else e for e in c] for c in columns]
    check_shape(name, len(columns[0]) if columns else 1, len(columns), extent)
    return columns


def on_host(table: Columns | Tensor) -> Columns | None:
    """The numbers, unless reading them would wait for a GPU or break a trace."""
    if not isinstance(table, Tensor):
        return table
    return table.T.tolist() if can_read(table) else None


def odd_sizes(name: str, value: Any, extent: Extent, least: int, most: int) -> Columns:
    columns = on_host(read(name, value, extent))
    if columns is None:
        raise ValueError(f"{name} is on a GPU or being traced; pass Python ints.")
    for kind, size in {(type(size), size) for column in columns for size in column}:
        if size is not None and (kind is bool or not issubclass(kind, numbers.Integral)):
            raise TypeError(f"{name} holds {size!r}; pass whole numbers.")
        if size is not None and (size % 2 == 0 or not least <= int(size) <= most):
            raise ValueError(f"{name} holds {size}; pass odd sizes from {least} to {most:,}.")
    return columns


def broadcast(*tables: Columns) -> list[Columns]:
    axes = max([len(table) for table in tables])
    counts = [len(table[0]) for table in tables if len(table[0]) != 1]
    rows = counts[0] if counts else 1
    tall = [[list(c) if len(c) == rows else [c[0]] * rows for c in table] for table in tables]
    return [[*table] * (axes // len(table)) for table in tall]


def or_default(table: Columns, default: float) -> Columns:
    return [[default if entry is None else entry for entry in column] for column in table]


def longest(sizes: Columns, extent: Extent) -> tuple[int, ...]:
    """On each axis."""
    return tuple([int(max([1, *column])) for column in sizes]) * (extent.axes // len(sizes))


def as_tensor(table: Columns | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(rows, columns), on `device` unless it is on a GPU already. The host never waits."""
    if isinstance(table, Tensor):
        return table.to(device if table.is_cpu else table.device, dtype, non_blocking=True)
    if device.type != "cpu" and len(table[0]) == 1:  # a CUDA graph could not capture a copy
        entries = [torch.full((1,), column[0], dtype=dtype, device=device) for column in table]
        return torch.stack(entries, 1)
    made = torch.tensor(table, dtype=dtype, device=device if is_compiling() else CPU)
    return made.T.to(device, non_blocking=True)


def to_tensor(name: str, value: Any, extent: Extent) -> Tensor:
    """A real tensor from a tensor or an array, which is on the CPU or with the samples."""
    tensor: Tensor = value if isinstance(value, Tensor) else to_tensors(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} is {tensor.dtype}; pass real numbers.")
    if not tensor.is_cpu and tensor.device != extent.device:
        raise ValueError(
            f"{name} is on {tensor.device} but input is on {extent.device}; "
            f"move it there, as in {name}.to('{extent.device}')."
        )
    return tensor


def together(tensors: list[Tensor], extent: Extent) -> list[Tensor]:
    """On one device, a GPU if any of them is, and in a dtype that is no coarser than the sums'."""
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1:
        return tensors
    device = CPU if all(tensor.is_cpu for tensor in tensors) else extent.device
    dtype = extent.dtype if any(tensor.is_floating_point() for tensor in tensors) else torch.int64
    return [tensor.to(device, dtype, non_blocking=True) for tensor in tensors]


def stacked(name: str, value: Any, extent: Extent) -> Tensor:
    """One tensor from nested lists of tensors, arrays and numbers."""
    if isinstance(value, Tensor) or is_foreign(value):
        return to_tensor(name, value, extent)
    entries = value if isinstance(value, SEQUENCES) else [value]
    if all_are((numbers.Real,), entries):
        dtype = torch.int64 if all_are((numbers.Integral,), entries) else extent.dtype
        return torch.tensor(value, dtype=dtype, device=extent.home)
    if not isinstance(value, SEQUENCES):
        raise TypeError(f"{name} holds {value!r}; pass numbers, tensors, or lists of them.")
    parts = [stacked(name, entry, extent) for entry in value]
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"{name} has rows of different lengths; {_forms(extent)}.")
    return torch.stack(together(parts, extent))


def check_shape(name: str, rows: int, columns: int, extent: Extent) -> None:
    if (rows != 1 and rows != extent.samples) or columns not in (1, extent.axes):
        raise _shape_error(name, (columns,) if rows == 1 else (rows, columns), extent)


def all_are(bases: tuple[type, ...], values: Sequence[Any]) -> bool:
    return all(issubclass(kind, bases) for kind in set(map(type, values)))


def _shape_error(name: str, shape: tuple[int, ...], extent: Extent) -> ValueError:
    return ValueError(f"{name} has entries of shape {shape}; {_forms(extent)}.")


def _forms(extent: Extent) -> str:
    samples, axes = extent.samples, extent.axes
    if axes == 1:
        return f"pass one entry, or shape ({samples}, 1) for one per sample"
    return (
        f"pass one entry, {axes} for one per axis, "
        f"or shape ({samples}, 1) or ({samples}, {axes}) for one per sample"
    )
