"""The activations that kernels can apply, and their definitions by torch's operators.

Inside the library an activation is one string, which an operator's schema and a cache's key can
hold. A slope other than torch's default is spelt in it, as in "leaky_relu:0.2".
"""

import numbers
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = str | tuple[str, float] | None  # as a caller gives it

ACTIVATIONS = (
    "relu",
    "relu6",
    "leaky_relu",
    "gelu",
    "silu",
    "hardswish",
    "gelu_tanh",
    "elu",
    "mish",
)
LEAKY_SLOPE = 0.01  # torch's default

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "silu": F.silu,
    # On a GPU, torch's has a float32 constant even in float64.
    "hardswish": lambda x: x * F.relu6(x + 3) / 6 if x.dtype is torch.float64 else F.hardswish(x),
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "elu": F.elu,
    "mish": F.mish,
}

_aten = torch.ops.aten
_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, kept: _aten.threshold_backward.default(grad, kept, 0),
    "relu6": lambda grad, kept: _aten.hardtanh_backward.default(grad, kept, 0, 6),
    "gelu": _aten.gelu_backward.default,
    "gelu_tanh": partial(_aten.gelu_backward.default, approximate="tanh"),
    "silu": _aten.silu_backward.default,
    "hardswish": _aten.hardswish_backward.default,
    "mish": _aten.mish_backward.default,
}


def read_activation(value: object) -> str | None:
    """Check a caller's value, and give its string. Such a string is read as itself."""
    if value is None:
        return None
    if isinstance(value, str):
        if value in ACTIVATIONS:
            return value if type(value) is str else ACTIVATIONS[ACTIVATIONS.index(value)]
        name, _, digits = value.partition(":")
        if name == "leaky_relu" and _is_number(digits):
            return _with_slope(value, float(digits))
    elif isinstance(value, (tuple, list)) and len(value) == 2 and value[0] == "leaky_relu":
        return _with_slope(value, value[1])
    raise ValueError(
        f"activation={value!r} is unknown; pass None, one of {', '.join(ACTIVATIONS)}, "
        "or ('leaky_relu', slope)."
    )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _with_slope(whole: object, slope: object) -> str:
    if isinstance(slope, bool) or not isinstance(slope, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(
            f"activation={whole!r} has a {type(slope).__name__} for its slope; pass a number, "
            "as in ('leaky_relu', 0.2)."
        )
    number = float(slope)
    if torch.compiler.is_compiling():  # which may have made it symbolic
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(number)
    if not abs(number) <= sys.float_info.max:
        raise ValueError(f"activation={whole!r} has no finite slope; pass one, such as 0.2.")
    return "leaky_relu" if number == LEAKY_SLOPE else f"leaky_relu:{number!r}"


def name_of(activation: str | None) -> str | None:
    """Its entry in ACTIVATIONS. Kernels are compiled and tuned for this, and not for a slope."""
    return activation and activation.partition(":")[0]


def slope_of(activation: str) -> float:
    """Of a leaky_relu."""
    digits = activation.partition(":")[2]
    return float(digits) if digits else LEAKY_SLOPE


def activated(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    if name_of(activation) == "leaky_relu":
        return F.leaky_relu(x, slope_of(activation))
    return _FUNCTIONS[activation](x)


def result_gives_derivative(activation: str | None) -> bool:
    if activation is not None and name_of(activation) == "leaky_relu":
        return slope_of(activation) >= 0
    return activation in (None, "relu", "relu6", "elu")


def input_gradient(activation: str, grad: Tensor, kept: Tensor, is_result: bool) -> Tensor:
    """From the activation's input, or from a result that gives the derivative.

    Only in the second case is it sure to be differentiable.
    """
    result: Tensor
    if name_of(activation) == "leaky_relu":
        result = _aten.leaky_relu_backward.default(grad, kept, slope_of(activation), is_result)
    elif activation == "elu":
        result = _aten.elu_backward.default(grad, 1, 1, 1, is_result, kept)
    else:
        result = _GRADIENTS[activation](grad, kept)
    return result
