"""Stand-ins for padded and concatenated tensors, whose cells a convolution can read in place."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from convolt.core.devices import describe
from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.torch_ops import pad_keeps_order
from convolt.core.views import lies_last

Pairs = tuple[tuple[int, int], ...]

_MODES = {"constant": "zeros"} | {mode: mode for mode in ("replicate", "reflect", "circular")}


class Padded(NamedTuple):
    """What a placeholder stands for. The history fills the end of the first `before` padding."""

    source: Tensor
    history: Tensor | None
    padding: Pairs
    modes: tuple[str, ...]
    channels_last: bool  # the order that torch would have given it
    compute: Callable[[], Tensor]  # repeats torch's calls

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


class Placeholders:
    """Those of one call of a `forward`. `cat` and `pad` return None for what they cannot defer."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Tensor], Padded]] = {}

    def meaning(self, tensor: object) -> Padded | None:
        note = self._notes.get(id(tensor))
        return note[1] if note is not None and note[0]() is tensor else None

    def fill(self) -> None:
        """Give their cells to all that are still in use."""
        while self._notes:
            reference, padded = self._notes.popitem()[1]
            if (placeholder := reference()) is not None:
                placeholder.set_(padded.compute().to(placeholder.dtype))  # type: ignore[call-overload]

    def cat(self, tensors: Any, dim: Any = 0, **others: Any) -> Tensor | None:
        if others or type(tensors) not in (list, tuple) or len(tensors) != 2:
            return None
        history, source = tensors
        if not all(_can_defer(tensor) and self.meaning(tensor) is None for tensor in tensors):
            return None
        first, second, rank = history.shape, source.shape, source.dim() - 2
        if (
            dim not in (2, -rank)
            or (first[:2], first[3:]) != (second[:2], second[3:])
            or (history.dtype, history.device) != (source.dtype, source.device)
        ):
            return None
        return self._new(
            Padded(
                source,
                history,
                ((first[2], 0), *((0, 0),) * (rank - 1)),
                ("zeros",) * rank,
                lies_last(history) and lies_last(source),
                lambda: torch.cat((history, source), 2),
            )
        )

    def pad(self, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor | None:
        if not _can_defer(input) or mode not in _MODES or value not in (None, 0):
            return None
        widths, rank = tuple(pad), input.dim() - 2
        padding = _pairs(widths, mode, input.shape[2:])
        if padding is None:
            return None
        inner = self.meaning(input) or _as_it_is(input)
        merged = inner.merged(padding, (_MODES[mode],) * rank)
        if merged is None:
            return None
        return self._new(
            Padded(
                inner.source,
                inner.history,
                *merged,
                inner.channels_last and pad_keeps_order(mode, input),
                lambda: functional.pad(inner.compute(), widths, mode),
            )
        )

    def _new(self, padded: Padded) -> Tensor:
        batch, channels, *size = padded.source.shape
        size = [cells + sum(pair) for cells, pair in zip(size, padded.padding, strict=True)]
        # With strides of zero it takes no memory until it is filled.
        strides = (0,) * (len(size) + 2)
        placeholder = padded.source.new_empty_strided((batch, channels, *size), strides)
        self._notes[id(placeholder)] = weakref.ref(placeholder), padded
        return placeholder


def _as_it_is(tensor: Tensor) -> Padded:
    rank = tensor.dim() - 2
    order = lies_last(tensor)
    return Padded(tensor, None, ((0, 0),) * rank, ("zeros",) * rank, order, lambda: tensor)


def _can_defer(tensor: Any) -> bool:
    return (
        tensor is not None
        and runs_directly(tensor)
        and not records_derivatives(tensor)
        and 3 <= tensor.dim() <= 5
        and tensor.is_floating_point()
        and tensor.numel() > 0
        and bool(describe(tensor.device).capability)  # elsewhere our kernels do not run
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
        if any(max(pair) > cells - spare for pair, cells in zip(pairs, size, strict=True)):
            return None
    return pairs
