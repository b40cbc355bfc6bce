"""Frames that a causal layer repeats at a clip's ends, or cuts from it for its next call."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.core.views import dense_strides, is_channels_last
from convolt.memory_order.api import in_order
from convolt.nn.deferred_padding import Padded, joins_last, padded_placeholder
from convolt.nn.placeholders import ByTorch, Placeholders

_ALL = slice(None)


@dataclass(frozen=True)
class _Repeated(ByTorch):
    """One frame, several times."""


@dataclass(frozen=True)
class Cut(ByTorch):
    """A view of a padded placeholder, `whole`. For as long as that is one, the source equals it."""

    whole: Tensor

    @property
    def sources(self) -> Iterable[Tensor | None]:
        return self.source, self.whole  # which a call may reshape in place, or give other memory


def repeat(placeholders: Placeholders, frame: Any, *counts: Any) -> Tensor | None:
    """Each function here returns None for a call that it cannot defer."""
    counts = tuple(counts[0]) if len(counts) == 1 and type(counts[0]) in (tuple, list) else counts
    if not placeholders.can_defer(frame) or [*map(type, counts)] != [int] * frame.dim():
        return None
    if {frame.shape[2], *counts[:2], *counts[3:]} != {1} or counts[2] < 1:
        return None
    frame, shape = placeholders.filled(frame), (*frame.shape[:2], counts[2], *frame.shape[3:])
    is_last = is_channels_last(shape, dense_strides(shape))
    repeated = _Repeated(is_last, frame, functools.partial(frame.repeat, counts))
    return placeholders.new(repeated, frame, shape, frame.dtype)


def cat(placeholders: Placeholders, tensors: Any, dim: Any = 0, **others: Any) -> Tensor | None:
    """Of a clip with repeats of its first and last frames, which is replicate padding."""
    if others or type(tensors) not in (list, tuple) or len(tensors) < 2:
        return None
    if not all(map(placeholders.can_defer, tensors)) or dim not in (2, 2 - tensors[0].dim()):
        return None
    parts = [_frame_or_clip(placeholders, each) for each in tensors]
    middle = max(range(len(parts)), key=lambda i: (parts[i].shape[2], parts[i] is tensors[i]))
    clip, sides = parts[middle], (slice(middle), slice(middle + 1, None))
    is_among_frames = sum(each.shape[2] > 1 for each in parts) < 2 and clip is tensors[middle]
    if not is_among_frames or any(map(placeholders.look_up, parts)):
        return None
    ends = clip[:, :, :1], clip[:, :, -1:]
    for side, end in zip(sides, ends, strict=True):
        if not all(_is_same_view(part, end) for part in parts[side]):
            return None
    before, after = (sum(each.shape[2] for each in tensors[side]) for side in sides)
    is_last, rest = joins_last(placeholders, tensors), clip.dim() - 3

    def compute() -> Tensor:
        return in_order(torch.cat([*[ends[0]] * before, clip, *[ends[1]] * after], 2), is_last)

    padding, modes = ((before, after), *((0, 0),) * rest), ("replicate", *("zeros",) * rest)
    return padded_placeholder(placeholders, Padded(is_last, clip, compute, None, padding, modes))


def _frame_or_clip(placeholders: Placeholders, tensor: Tensor) -> Tensor:
    deferred = placeholders.look_up(tensor)
    return deferred.source if isinstance(deferred, _Repeated) else tensor


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    facts = [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in (one, other)]
    return facts[0] == facts[1]


def cut(placeholders: Placeholders, whole: Tensor, index: Any) -> Tensor | None:
    """`whole[index]`, for a range of frames."""
    if not _is_range_of_frames(index) or len(index) > whole.dim():
        return None
    padded = placeholders.look_up(whole)
    if padded is None:  # a view reads and writes nothing, so nothing else has to be filled
        return whole[index] if placeholders.can_defer(whole) else None
    if not isinstance(padded, Padded) or any(map(any, padded.padding[1:])):
        return None
    if torch.is_grad_enabled():  # the whole may yet get a gradient, which only a true view shares
        return None
    frames, before = range(whole.shape[2])[index[2]], padded.padding[0][0]
    if not before <= frames.start < frames.stop <= before + padded.source.shape[2]:
        return None
    source = padded.source[:, :, frames.start - before : frames.stop - before]
    view = Cut(padded.channels_last, source, lambda: placeholders.filled(whole)[index], whole)
    return placeholders.new(view, source, source.shape, source.dtype)


def _is_range_of_frames(index: Sequence[Any]) -> bool:
    if type(index) is not tuple or len(index) < 3 or {*map(type, index)} != {slice}:
        return False
    bounds = [bound for each in index for bound in (each.start, each.stop, each.step)]
    is_plain = all(bound is None or type(bound) is int for bound in bounds)
    return is_plain and index[2].step is None and all(i == _ALL for i in (*index[:2], *index[3:]))


def clone(placeholders: Placeholders, view: Tensor) -> Tensor | None:
    """Of a cut, from the source, in the strides that torch would give."""
    deferred = placeholders.look_up(view)
    if not isinstance(deferred, Cut) or placeholders.look_up(deferred.whole) is None:
        return None
    shape, is_last = deferred.whole.shape, deferred.channels_last
    if 1 in shape[1:]:  # the strides of such axes are anyone's guess
        return None
    keeps_strides = is_last and shape[0] == 1  # since the view is dense
    strides = dense_strides(shape if keeps_strides else view.shape, is_last)
    return deferred.source.new_empty_strided(view.shape, strides).copy_(deferred.source)
