"""What the convolution operator leaves in the graph that `torch.compile` hands to its backend."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.ops import library
from convolt.ops.conv_settings import Settings, check_and_execute, read_settings
from convolt.ops.reorder import in_order
from convolt.ops.routing import records_derivatives
from convolt.planning.cache import CAPACITY

# The dispatcher converts each integer of a list twice, and a Python kernel for autograd adds as
# much again. This operator has neither, and no exported program holds it. Inductor's cache does,
# so its schema must not change.
PACKED = library.define(
    "_packed_convolution(Tensor first, Tensor second, Tensor? bias, str settings, str options)"
    " -> Tensor"
)


def packed_call(
    first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> tuple[Any, tuple[Any, ...]] | None:
    """The same call by `PACKED`, unless a size is symbolic or the program is exported."""
    settings = read_settings(args)
    sizes = (*settings.shape, *settings.stride, *settings.dilation, settings.groups)
    sizes += (*settings.before, *settings.after)
    if settings.options is None or not private.is_compiling_to_run() or not _are_static(sizes):
        return None
    return PACKED, (first, second, bias, repr(settings[:-1]), settings.options)


@functools.lru_cache(maxsize=CAPACITY)
def unpacked(settings: str, options: str) -> Settings:
    return read_settings((*ast.literal_eval(settings), options))


def written_once(grad: Tensor, channels_last: bool | None) -> Tensor:
    """An output's gradient, as one buffer that the passes and the bias's sum all read."""
    if channels_last:  # a compiler writes this order at no cost, where each pass would copy it
        grad = in_order(grad, True)
    if (
        not private.is_compiling_to_run()
        or records_derivatives(grad)  # the hint below has none
        or not _are_static(grad.stride())  # or Inductor could not sort them
        or not private.is_dense(grad)
    ):
        return grad
    # Inductor would write a reshaped result, such as an instance norm's, anew for each reader.
    return private.with_fixed_strides(grad)


def _are_static(sizes: Sequence[int]) -> bool:
    return all(type(size) is int for size in sizes)


def _kernel(first: Tensor, second: Tensor, bias: Tensor | None, *packed: str) -> Tensor:
    return check_and_execute(first, second, bias, unpacked(*packed))


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *packed: str) -> Tensor:
    settings = unpacked(*packed)
    return library.empty(first, settings.shape, settings.channels_last)


library.LIBRARY.impl(PACKED, _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(PACKED, _fake, lib=library.LIBRARY)
