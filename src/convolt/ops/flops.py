"""Formulas for torch's FLOP counter.

Like torch's own, they count two operations for each product with a weight, and nothing for a bias,
an epilogue or pooling.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from convolt.ops.conv_compiled import unpacked
from convolt.ops.conv_settings import Settings, task_of
from convolt.planning.tasks import Shape


def _products(weight: Sequence[int], output: Sequence[int]) -> int:
    return 2 * math.prod(output) * math.prod(weight[1:])


def _convolution(first: Shape, second: Shape, *args: Any, **_: Any) -> int:
    """All three passes of a layer take the same products. Both schemas end in the settings."""
    settings = Settings(*args[-len(Settings._fields) :])
    geometry = task_of(first, second, settings).geometry
    return _products(geometry.weight, geometry.output)


def _packed_convolution(first: Shape, second: Shape, bias: Any, *packed: str, **_: Any) -> int:
    return _convolution(first, second, *unpacked(*packed))


def _deform_conv(input: Shape, offset: Shape, weight: Shape, *_: Any, out_shape: Shape) -> int:
    return _products(weight, out_shape)


def _deform_conv_backward(*args: Any, **_: Any) -> int:
    weight, grad_output = args[2], args[4]
    input_wanted, offset_wanted, weight_wanted, mask_wanted = args[9]
    passes: int = (input_wanted or offset_wanted or mask_wanted) + weight_wanted
    return passes * _products(weight, grad_output)


def register(flop_counter: ModuleType) -> None:
    operators, formula = torch.ops.convolt, flop_counter.register_flop_formula
    formula([operators.convolution, operators.fused_convolution])(_convolution)
    formula(operators._packed_convolution)(_packed_convolution)
    formula(operators.deform_conv)(_deform_conv)
    formula(operators.deform_conv_backward)(_deform_conv_backward)
