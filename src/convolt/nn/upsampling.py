"""Runs a model's linear `nn.Upsample` on our kernel."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.core.dispatch import (
    in_foreign_mode,
    is_transformed,
    records_derivatives,
    runs_directly,
)
from convolt.core.dtypes import FLOATS
from convolt.core.options import Options, current_options
from convolt.nn.guards import all_hold, is_eager, read_stock
from convolt.nn.lookalikes import original_class
from convolt.nn.norm_calls import takes_blocks
from convolt.nn.patterns import FACTORS
from convolt.upsampling import MODES, upsample

_FEWEST_ELEMENTS = 2**24  # of a result for which the GPU saves more than the host spends
_FEWEST_CHANNELS = 8  # that share a channels-last pixel's arithmetic; with three, torch is faster

UPSAMPLINGS = (nn.Upsample, nn.UpsamplingBilinear2d)
_STOCK = read_stock(nn.Upsample, "forward")


def is_linear_upsampling(module: nn.Module) -> bool:
    return original_class(type(module)) in UPSAMPLINGS and module.mode in MODES.values()


def upsampled(layer: Any, input: Any, original: type[nn.Module]) -> Tensor | None:
    """None for a call that is left to the layer's original code."""
    if type(input) is not Tensor or input.dtype not in FLOATS or not _is_ours_to_run(input):
        return None
    factors = _factors_of(layer, input.dim() - 2)
    least = _least_size(input.device, current_options())
    if factors is None or least is None:
        return None
    if _is_below(input.numel() * math.prod(factors), least[0]) or input.shape[1] < least[1]:
        return None
    if original.forward is not _STOCK.methods[0][1] or not all_hold(_STOCK.bindings):
        return None
    dtype = original.forward(layer, input.new_empty((0, *input.shape[1:]))).dtype  # autocast's
    return upsample(input.to(dtype), factors, bool(layer.align_corners))


def _is_ours_to_run(input: Tensor) -> bool:
    if not is_dynamo_compiling():
        return is_eager() and runs_directly(input)
    # Inductor makes a forward pass within the next kernel, but a gradient with atomics.
    trains = records_derivatives(input)
    return trains and not (private.is_exporting() or is_transformed() or in_foreign_mode())


def _factors_of(layer: Any, rank: int) -> tuple[int, ...] | None:
    given = layer.scale_factor
    given = given if isinstance(given, (tuple, list)) else [given] * rank
    factors = [f for each in given if type(each) in (int, float) for f in FACTORS if f == each]
    is_plain = layer.size is None and layer.mode == MODES.get(rank)
    is_whole = is_plain and len(factors) == len(given) == rank and max(factors) > 1
    return tuple(factors) if is_whole else None


@private.constant_to_dynamo
def _least_size(device: torch.device, options: str) -> tuple[int, int] | None:
    """In elements and channels."""
    if not takes_blocks(device, options):
        return None
    return (_FEWEST_ELEMENTS, _FEWEST_CHANNELS) if Options.parse(options).vendor else (1, 1)


def _is_below(count: Any, limit: int) -> bool:
    """A symbolic count is not, since asking would add a guard."""
    if is_dynamo_compiling():
        from convolt.core.tracing import are_constants

        return are_constants([count]) and count < limit
    return bool(count < limit)
