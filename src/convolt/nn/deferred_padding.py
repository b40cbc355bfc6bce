"""`torch.cat` and `F.pad` as placeholders, whose parts a convolution reads in place."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convolt.core import arguments
from convolt.core.torch_ops import pad_keeps_order
from convolt.core.views import lies_last
from convolt.nn.calls import Call
from convolt.nn.placeholders import ByTorch, Placeholders

Pairs = tuple[tuple[int, int], ...]  # (before, after) for each spatial axis

# Our name for each mode of `F.pad`.
_MODES = {"constant": "zeros"} | {mode: mode for mode in ("replicate", "reflect", "circular")}


@dataclass(frozen=True)
class Padded(ByTorch):
    """The history fills the end of the first `before` padding."""

    history: Tensor | None
    padding: Pairs
    modes: tuple[str, ...]

    @property
    def sources(self) -> Iterable[Tensor | None]:
        return self.source, self.history

    def merged(self, padding: Pairs, modes: tuple[str, ...]) -> tuple[Pairs, Any] | None:
        """The one padding, with its modes, that equals this and then another, if there is one."""
        pairs, merged_modes = [], []
        for old, old_mode, new, mode in zip(self.padding, self.modes, padding, modes, strict=True):
            if new == (0, 0):
                mode = old_mode
            elif old != (0, 0) and (mode != old_mode or mode not in ("zeros", "replicate")):
                return None
            pairs.append((old[0] + new[0], old[1] + new[1]))
            merged_modes.append(mode)
        return tuple(pairs), tuple(merged_modes)


def joins_last(placeholders: Placeholders, tensors: Sequence[Tensor]) -> bool:
    """Whether `torch.cat` gives channels-last order, which it does not know in 1-D."""
    return tensors[0].dim() > 3 and all(map(placeholders.is_last, tensors))


def cat(placeholders: Placeholders, tensors: Any, dim: Any = 0, **others: Any) -> Tensor | None:
    """None if it cannot be deferred, as for `pad`."""
    if others or type(tensors) not in (list, tuple) or len(tensors) != 2:
        return None
    if not all(map(placeholders.can_defer, tensors)):
        return None
    history, source = map(placeholders.filled, tensors)
    first, second, rank = history.shape, source.shape, source.dim() - 2
    if (
        dim not in (2, -rank)
        or (first[:2], first[3:]) != (second[:2], second[3:])
        or (history.dtype, history.device) != (source.dtype, source.device)
    ):
        return None
    padding, modes = ((first[2], 0), *((0, 0),) * (rank - 1)), ("zeros",) * rank
    is_last = joins_last(placeholders, tensors)
    repeat = functools.partial(torch.cat, (history, source), 2)
    return padded_placeholder(
        placeholders, Padded(is_last, source, repeat, history, padding, modes)
    )


def pad(
    placeholders: Placeholders, input: Any, pad: Any, mode: Any = "constant", value: Any = None
) -> Tensor | None:
    if not placeholders.can_defer(input) or mode not in _MODES or value not in (None, 0):
        return None
    widths, rank = tuple(pad), input.dim() - 2
    padding = _pairs(widths, mode, input.shape[2:])
    if padding is None:
        return None
    inner = placeholders.look_up(input)
    if not isinstance(inner, Padded):
        inner = _unpadded(placeholders.filled(input))
    merged = inner.merged(padding, (_MODES[mode],) * rank)
    if merged is None:
        return None
    is_last = inner.channels_last and pad_keeps_order(mode, input)

    def repeat() -> Tensor:
        return functional.pad(inner.compute(), widths, mode)

    return padded_placeholder(
        placeholders, Padded(is_last, inner.source, repeat, inner.history, *merged)
    )


def padded_placeholder(placeholders: Placeholders, padded: Padded) -> Tensor:
    batch, channels, *size = padded.source.shape
    size = [length + sum(pair) for length, pair in zip(size, padded.padding, strict=True)]
    return placeholders.new(padded, padded.source, (batch, channels, *size), padded.source.dtype)


def _unpadded(tensor: Tensor) -> Padded:
    rank = tensor.dim() - 2
    return Padded(
        lies_last(tensor), tensor, lambda: tensor, None, ((0, 0),) * rank, ("zeros",) * rank
    )


def _pairs(widths: tuple[Any, ...], mode: str, size: tuple[int, ...]) -> Pairs | None:
    """`F.pad`'s widths by axis, or None if they crop, pad channels or would make torch raise."""
    missing = 2 * len(size) - len(widths)
    if missing < 0 or missing % 2 or (missing and mode != "constant"):
        return None
    if not all(type(width) is int and width >= 0 for width in widths):
        return None
    widths += (0,) * missing
    pairs = tuple(zip(widths[-2::-2], widths[::-2], strict=True))
    if mode in ("reflect", "circular"):
        spare = int(mode == "reflect")
        if any(max(pair) > length - spare for pair, length in zip(pairs, size, strict=True)):
            return None
    return pairs


def with_own_padding(padded: Padded, call: Call, rank: int) -> tuple[Pairs, Any] | None:
    """The deferred padding merged with that of the convolution itself."""
    if arguments.depends_on_size(call.padding):
        stride = arguments.integers("stride", call.stride, rank, 1)
        dilation = arguments.integers("dilation", call.dilation, rank, 1)
        span = tuple([dilation[a] * (call.weight.shape[2 + a] - 1) + 1 for a in range(rank)])
        widths = arguments.padding_widths(call.padding, call.input.shape[2:], span, stride)
    else:
        widths = arguments.fixed_padding(call.padding, rank)
    modes = arguments.padding_modes(call.padding_mode, rank)
    return padded.merged(tuple(zip(*widths, strict=True)), modes)
