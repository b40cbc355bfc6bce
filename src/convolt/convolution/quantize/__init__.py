"""Quantising an activation or a weight to 8 bits, scaled by its amax: its largest magnitude."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.compat.private import is_exporting
from convolt.core import library
from convolt.core.algorithm import Algorithm, Problem, Program
from convolt.core.devices import is_measured, why_no_triton
from convolt.core.dispatch import is_transformed, runs_directly
from convolt.core.dtypes import LARGEST, MOST_INT8_TERMS, SMALLEST_AMAX, rounded
from convolt.core.options import current_options
from convolt.core.plans import Context, Plan, execute, first_that_applies
from convolt.core.views import Operand

# Only for `torch.compile`, whose cache holds this schema: it must not change.
OPERATOR = library.define(
    "_quantize(Tensor input, Tensor? history, Tensor weight_scale, ScalarType dtype)"
    " -> (Tensor, Tensor)"
)

# On an H100, in microseconds: `benchmarks/fused.py` gives them.
_SAVED_PER_MAC = 8.5e-10
_PER_MOVED_BYTE = 3.5e-7
_LAUNCHES = 13.0
_FEWEST_CHANNELS = 64  # of a group; narrower layers wait for their loads, not for tensor cores


@dataclass(frozen=True)
class QuantizeProblem(Problem):
    """An activation with one scale, or without `weight_scale` a weight with one for each filter."""

    values: Operand
    history: Operand | None
    weight_scale: Operand | None
    levels_dtype: torch.dtype

    name = "quantize"
    results = ("levels", "scale")

    @property
    def operands(self) -> dict[str, Operand | None]:
        batch, channels, frames, *size = self.values.shape
        frames += self.history.shape[2] if self.history else 0
        return {
            "values": self.values,
            "history": self.history,
            "weight_scale": self.weight_scale,
            "levels": Operand.dense((batch, channels, frames, *size), self.levels_dtype, True),
            "scale": Operand.dense((self.weight_scale or self.values).shape[:1], torch.float32),
        }


class _Triton(Algorithm[QuantizeProblem]):
    name = "triton"

    def why_not(self, problem: QuantizeProblem) -> str | None:
        return why_no_triton(problem.device)

    def prepare(self, problem: QuantizeProblem, config: None) -> Program:
        from convolt.convolution.quantize import gpu

        return gpu.prepare(problem)


class _Torch(Algorithm[QuantizeProblem]):
    name = "torch"

    def prepare(self, problem: QuantizeProblem, config: None) -> Program:
        dtype = problem.levels_dtype
        return Program(lambda values, history, scale, *_: _by_torch(values, history, scale, dtype))


def _plan(dtype: torch.dtype, context: Context, *operands: Any) -> Plan[QuantizeProblem]:
    values, history, weight_scale, *_ = operands
    problem = QuantizeProblem(values, history, weight_scale, dtype, device=context.device)
    return first_that_applies(problem, (_Triton(), _Torch()), context.options)


def quantized(
    values: Tensor, history: Tensor | None, weight_scale: Tensor | None, dtype: torch.dtype
) -> Any:
    """History and values as one channels-last tensor of `dtype`, and a convolution's `scale`.

    That is its own scale times `weight_scale`. Without one, the values are a weight, and each
    filter gets its own scale. A NaN or Inf makes a scale NaN, since int8 could not carry it.
    """
    if runs_directly(values, history, weight_scale):
        return execute(_plan, dtype, current_options(), values, history, weight_scale, None, None)
    is_compiled = torch.compiler.is_dynamo_compiling() and not (is_exporting() or is_transformed())
    compute = OPERATOR if is_compiled and weight_scale is not None else _by_torch
    return compute(values, history, weight_scale, dtype)


def _by_torch(
    values: Any, history: Any, weight_scale: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    values = (values if history is None else torch.cat([history, values], 2)).float()
    axes = list(range(int(weight_scale is None), values.dim()))
    amax = values.abs().amax(axes, keepdim=True).clamp(min=SMALLEST_AMAX)
    own = torch.where(amax.isinf(), torch.nan, amax / LARGEST[dtype]).flatten()
    levels = rounded(values * (LARGEST[dtype] / amax), dtype)
    scale = own if weight_scale is None else own * weight_scale
    return levels.movedim(1, -1).contiguous().movedim(-1, 1), scale


def _fake(
    input: Tensor, history: Tensor | None, weight_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = list(input.shape)
    if history is not None:
        shape[2] += history.shape[2]
    levels = library.empty(input.new_empty(0, dtype=dtype), shape, True)
    return levels, weight_scale.new_empty(weight_scale.shape)


library.LIBRARY.impl(OPERATOR, quantized, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _fake, lib=library.LIBRARY)


def quantizing_pays(
    input: Tensor, weight_shape: Sequence[int], stride: Sequence[int], groups: int
) -> bool:
    """Whether 8-bit MACs save more time than it takes to quantise both operands."""
    if not is_measured(input.device):
        return False
    outputs, terms = weight_shape[0] // groups, math.prod(weight_shape[1:])
    if min(outputs, weight_shape[1]) < _FEWEST_CHANNELS or terms > MOST_INT8_TERMS:
        return False
    macs = input.numel() * outputs * math.prod(weight_shape[2:]) / math.prod(stride)
    # Most channels-first layers copy their input in any precision, which quantising replaces.
    is_copied = input.stride(1) != 1 and weight_shape[-1] * stride[-1] > 1
    moved = input.numel() * (1 if is_copied else 2 * input.element_size() + 1)
    moved += math.prod(weight_shape) * (input.element_size() + 1)
    return macs * _SAVED_PER_MAC > moved * _PER_MOVED_BYTE + _LAUNCHES
