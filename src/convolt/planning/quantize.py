"""When quantising a layer pays, and the cached programs that do it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from convolt.compat.private import profiled
from convolt.planning.cache import CAPACITY
from convolt.problems.epilogue import MOST_INT8_TERMS
from convolt.problems.operand import Operand
from convolt.runtime.devices import describe, is_measured

if TYPE_CHECKING:
    from convolt.runtime.program import Program

# On an H100, in microseconds: `benchmarks/fused.py` gives them.
_SAVED_PER_PRODUCT = 8.5e-10
_PER_MOVED_BYTE = 3.5e-7
_LAUNCHES = 13.0
_FEWEST_CHANNELS = 64  # of a group; narrower layers wait for their loads, not for tensor cores


def quantizing_pays(
    input: Tensor, weight_shape: Sequence[int], stride: Sequence[int], groups: int
) -> bool:
    """Whether 8-bit products save more time than it takes to quantise both operands."""
    if not is_measured(input.device):
        return False
    outputs, depth = weight_shape[0] // groups, math.prod(weight_shape[1:])
    if min(outputs, weight_shape[1]) < _FEWEST_CHANNELS or depth > MOST_INT8_TERMS:
        return False
    products = input.numel() * outputs * math.prod(weight_shape[2:]) / math.prod(stride)
    # Most channels-first layers copy their input in any precision, which quantising replaces.
    is_copied = input.stride(1) != 1 and weight_shape[-1] * stride[-1] > 1
    moved = input.numel() * (1 if is_copied else 2 * input.element_size() + 1)
    moved += math.prod(weight_shape) * (input.element_size() + 1)
    return products * _SAVED_PER_PRODUCT > moved * _PER_MOVED_BYTE + _LAUNCHES


def quantize_input(
    input: Tensor, history: Tensor | None, weight_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    past = None if history is None else Operand.of(history)
    operands = Operand.of(input), past, Operand.of(weight_scale)
    program, joined = _input_program(*operands, input.dtype, dtype, input.device)
    levels = input.new_empty_strided(joined.shape, joined.strides, dtype=dtype)
    scale = weight_scale.new_empty(weight_scale.shape)
    with profiled("convolt.quantize", (input,)):
        program.run(input, history, weight_scale, levels, scale)
    return levels, scale


def quantize_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    program, ordered = _weight_program(Operand.of(weight), weight.dtype, dtype, weight.device)
    levels = weight.new_empty_strided(ordered.shape, ordered.strides, dtype=dtype)
    steps = weight.new_empty(ordered.shape[:1], dtype=torch.float32)
    with profiled("convolt.quantize", (weight,)):
        program.run(weight, levels, steps)
    return levels, steps


@functools.lru_cache(maxsize=CAPACITY)
def _weight_program(
    weight: Operand, source: torch.dtype, target: torch.dtype, device: torch.device
) -> tuple[Program, Operand]:
    from convolt.algorithms.lowering.quantize import record_weight
    from convolt.runtime.program import Program

    program = Program(describe(device))
    return program, record_weight(program, weight, source, target)


@functools.lru_cache(maxsize=CAPACITY)
def _input_program(
    input: Operand,
    history: Operand | None,
    weight_scale: Operand,
    source: torch.dtype,
    target: torch.dtype,
    device: torch.device,
) -> tuple[Program, Operand]:
    from convolt.algorithms.lowering.quantize import record_input
    from convolt.runtime.program import Program

    program = Program(describe(device))
    return program, record_input(program, input, history, weight_scale, source, target)
