"""Reading the arguments that sliding-window operators share."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from convolt.problems.window import PADDING_MODES
from convolt.runtime.foreign import check_unmasked


class Array(Protocol):
    """A tensor, or a NumPy, CuPy or JAX array."""

    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
PaddingMode = str | Sequence[str]

Ints = tuple[int, ...]

_PADDING_FORMS = "an int, one int or one (before, after) pair per axis, 'valid', 'same' or 'causal'"


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a torch.Tensor or an array.")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(
            f"{name} is a sparse, nested, quantized or MKL-DNN tensor; pass a plain dense one."
        )


def is_bool(value: object) -> bool:
    return isinstance(value, bool) or (isinstance(value, Tensor) and value.dtype is torch.bool)


def integer(name: str, whole: object, value: Any, minimum: int) -> int:
    """Read `value`, which is the argument `whole` or an entry of it."""
    if is_bool(value):  # most likely a flag in the wrong place
        raise TypeError(f"{name}={whole!r} holds a bool; pass whole numbers.")
    if not isinstance(value, (int, torch.SymInt)):
        check_unmasked(name, value)
        try:
            value = operator.index(value)
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"{name}={whole!r} holds a {kind}; pass whole numbers.") from None
    if value < minimum:
        raise ValueError(f"{name}={whole!r} is too small; pass {minimum} or more.")
    return value  # type: ignore[no-any-return]


def one_per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """As in torch, a single entry stands for all axes."""
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(entries) == 1:
        return entries * rank
    if len(entries) != rank:
        nested = (
            " Write (before, after) pairs nested, as in ((1, 2),)." if name == "padding" else ""
        )
        raise ValueError(
            f"{name}={value!r} has {len(entries)} entries for {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; pass one value, or one per axis.{nested}"
        )
    return entries


def integers(name: str, value: PerAxis, rank: int, minimum: int) -> Ints:
    return tuple([integer(name, value, v, minimum) for v in one_per_axis(name, value, rank)])


def shape(name: str, value: Sequence[int]) -> Ints:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name}={value!r} is not a shape; pass a tuple of sizes.")
    return tuple([integer(name, value, size, 0) for size in value])


def padding_modes(value: PaddingMode, rank: int) -> tuple[str, ...]:
    modes = one_per_axis("padding_mode", value, rank)
    for mode in modes:
        if not isinstance(mode, str) or mode not in PADDING_MODES:
            raise ValueError(
                f"padding_mode={value!r} is unknown; pass one of {', '.join(PADDING_MODES)}, "
                "or one of them per axis."
            )
    return modes


def depends_on_size(padding: Padding) -> bool:
    return isinstance(padding, str) and padding in ("same", "causal")


def fixed_padding(padding: Padding, rank: int) -> tuple[Ints, Ints]:
    """(before, after) for the forms that need no sizes."""
    if isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f"padding={padding!r} is unknown; pass {_PADDING_FORMS}.")
        padding = 0
    before, after = [], []
    for entry in one_per_axis("padding", padding, rank):
        pair = entry if isinstance(entry, (tuple, list)) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"padding={padding!r} holds {entry!r}; pass {_PADDING_FORMS}.")
        before.append(integer("padding", padding, pair[0], 0))
        after.append(integer("padding", padding, pair[1], 0))
    return tuple(before), tuple(after)


def padding_widths(padding: Padding, size: Ints, span: Ints, stride: Ints) -> tuple[Ints, Ints]:
    """(before, after) for any form, on an input of this size."""
    if not depends_on_size(padding):
        return fixed_padding(padding, len(size))
    before, after = [], []
    for axis, step in enumerate(stride):
        total: Any = span[axis] - 1
        if padding == "causal" and axis == 0:
            before.append(total)
        else:
            if step != 1:  # just enough for ceil(size / stride) outputs
                total -= (size[axis] - 1) % step
                if span[axis] < step:  # only then, since a tracer may guard on the comparison
                    total = max(total, 0)
            before.append(total // 2)
        after.append(total - before[-1])
    return tuple(before), tuple(after)


def layer_padding(padding: Padding, rank: int) -> str | Ints | tuple[Ints, ...]:
    """Check it, and return it as a name, as torch's one int per axis, or else as pairs."""
    if isinstance(padding, str) and padding in ("valid", "same", "causal"):
        return padding
    before, after = fixed_padding(padding, rank)
    return before if before == after else tuple(zip(before, after, strict=True))
