"""Kernel arguments, each saying what the compiler may assume about it.

`kernel[grid](...)` specialises on whether each integer is 1 or a multiple of 16, so new sizes keep
compiling new variants. Here a plain `int` is never specialised: a variant depends only on what is
wrapped in `Const` or promised by `Int`. A `View` is a pointer. Tuples, named or not, may hold
anything but descriptors and None.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from convolt.core.views import INT32_LIMIT, View

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

Path = tuple[int, ...]  # an argument's position, then its position in each tuple around it


@dataclass(frozen=True)
class Table:
    """Nested tuples of integers as one constant. Triton would take bare tuples apart."""

    rows: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> "Table | int":
        entry = self.rows[index]
        return entry if isinstance(entry, int) else Table(entry)


@dataclass(frozen=True)
class Const:
    """Known at compile time."""

    value: int | str | Table | None


@dataclass(frozen=True)
class Int:
    """Known at run time, with promises."""

    value: int
    multiple: int = 1  # a power of two that divides the value
    wide: bool = False  # 64 bits, and so is all arithmetic that it enters


def float_bits(value: float) -> Int:
    """A float64, which a kernel takes as its bits."""
    return Int(struct.unpack("q", struct.pack("d", value))[0], wide=True)


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor of `view`, whose last axis is contiguous, that moves one `box` at a time.

    The kernel is compiled for a block of `tile`, the box's two-axis form, with leading ones. A box
    arrives in shared memory as the same rows whatever axes they came from, so its shape is a
    run-time choice that costs no compile. This also spares the kernel a reshape of several axes,
    which Triton 3.6 miscompiles for the left operand of some `tl.dot`s.
    """

    view: View
    box: tuple[int, ...]
    tile: tuple[int, int]
    round_to_tf32: bool = False


Scalar = int | Int | Const


def map_leaves(convert: Callable[[Any, Path], Any], value: Any, path: Path = ()) -> Any:
    """Convert everything in nested tuples, keeping their types."""
    if not isinstance(value, tuple):
        return convert(value, path)
    items = [map_leaves(convert, item, (*path, index)) for index, item in enumerate(value)]
    return getattr(value, "_make", tuple)(items)


def type_name(argument: Scalar | View | Descriptor) -> str:
    """The argument's entry in a Triton signature."""
    if isinstance(argument, Const):
        return "constexpr"
    if isinstance(argument, View):
        return f"*{_TYPE_NAMES[argument.dtype]}"
    if isinstance(argument, Descriptor):
        block = [1] * (argument.view.rank - 2) + list(argument.tile)
        return f"tensordesc<{_TYPE_NAMES[argument.view.dtype]}{block}>"
    number = argument if isinstance(argument, Int) else Int(argument)
    return "i64" if number.wide or not -INT32_LIMIT <= number.value < INT32_LIMIT else "i32"


def divisibility(argument: Scalar | View | Descriptor) -> int:
    if isinstance(argument, View):
        return argument.alignment
    return argument.multiple if isinstance(argument, Int) else 1


def pitches(view: View, unit_axis: int | None, vector: int = 1) -> tuple[Scalar, ...]:
    """A view's strides, promising accesses of `vector` elements along `unit_axis`."""
    wide = view.is_wide
    result: list[Scalar] = [
        Int(stride if size > 1 else 0, vector, wide)
        for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    if unit_axis is not None and view.strides[unit_axis] == 1:
        result[unit_axis] = Const(1)
    return tuple(result)
