"""Activations and their gradients, on a tile of float32 or float64 in registers.

A COARSE result has up to 16 bits, so the hardware's tanh, good to 1e-5, will do for it.
"""

import math
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from convolt.core.activations import ACTIVATIONS, name_of, slope_of
from convolt.device.gpu.indexing import INTERPRETED
from convolt.runtime.arguments import Const, Int, float_bits

_RELU, _RELU6, _LEAKY_RELU, _GELU, _SILU, _HARDSWISH, _GELU_TANH, _ELU, _MISH = map(
    tl.constexpr, range(len(ACTIVATIONS))
)

_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
_LOG2_E = tl.constexpr(math.log2(math.e))
# Both forms of GELU are x * (1 + tanh(p(x))) / 2. These are the coefficients of x, x^3 and x^5.
_TANH_1 = tl.constexpr(math.sqrt(2 / math.pi))
_TANH_3 = tl.constexpr(math.sqrt(2 / math.pi) * 0.044715)
# A minimax fit, up to a square of 50, that keeps the result within 3e-5 of erf's.
_ERF_1, _ERF_3, _ERF_5 = map(tl.constexpr, (0.7975079, 0.03700565, -3.515168e-04))
_MISH_LINEAR = tl.constexpr(20.0)  # from here on mish(x) is x, even in float64


class KernelActivation(NamedTuple):
    """An activation as a kernel takes it."""

    kind: Const  # its place in ACTIVATIONS, or -1
    # The bits of a leaky_relu's slope, in both widths, so that no thread has to convert it
    slope32: Int | Const = Const(0)
    slope64: Int | Const = Const(0)

    @classmethod
    def of(cls, activation: str | None) -> "KernelActivation":
        if activation is None:
            return cls(Const(-1))
        name = name_of(activation)
        kind = Const(ACTIVATIONS.index(name))
        if name != "leaky_relu":
            return cls(kind)
        slope = slope_of(activation)
        with np.errstate(over="ignore"):
            narrow = int(np.float32(slope).view(np.int32))
        return cls(kind, Int(narrow), float_bits(slope))


@triton.jit
def activated(x: tl.tensor, activation: KernelActivation, COARSE: tl.constexpr) -> tl.tensor:
    """relu and relu6 also take integers."""
    if activation.kind == _RELU:
        x = tl.maximum(x, 0, tl.PropagateNan.ALL)
    elif activation.kind == _RELU6:
        x = tl.minimum(tl.maximum(x, 0, tl.PropagateNan.ALL), 6, tl.PropagateNan.ALL)
    elif activation.kind == _LEAKY_RELU:
        x = tl.where(x > 0, x, x * _slope(activation, x))
    elif activation.kind == _HARDSWISH:
        x *= tl.minimum(tl.maximum(x * _like(1 / 6, x) + 0.5, 0), 1)
    elif activation.kind == _SILU:
        if COARSE:
            x = _gated(x, 0.5 * x)
        else:
            x /= 1 + tl.exp(-x)
    elif activation.kind == _GELU:
        if COARSE:
            square = tl.minimum(x * x, 50.0)
            x = _gated(x, x * (_ERF_1 + square * (_ERF_3 + square * _ERF_5)))
        else:
            x *= 0.5 + 0.5 * tl.erf(x * _like(_ROOT_HALF, x))
    elif activation.kind == _GELU_TANH:
        angle = x * (_like(_TANH_1, x) + x * x * _like(_TANH_3, x))
        if COARSE:
            x = _gated(x, angle)
        else:
            x /= 1 + tl.exp(-2 * angle)
    elif activation.kind == _ELU:
        x = tl.where(x > 0, x, _expm1(x, COARSE))
    elif activation.kind == _MISH:
        # tanh(log(1 + e)) is a ratio of two quadratics in e.
        e = _exp(tl.minimum(x, _MISH_LINEAR), COARSE)
        above = e * (e + 2)
        x *= above * _reciprocal(above + 2, COARSE)
    return x


@triton.jit
def activation_grad(
    grad: tl.tensor, x: tl.tensor, activation: KernelActivation, COARSE: tl.constexpr
) -> tl.tensor:
    """The gradient of the activation's input `x`, in its dtype.

    At a kink, and at an `x` that is not finite, it is that of torch's CUDA kernels.
    """
    grad = grad.to(x.dtype)
    if activation.kind == _RELU:
        grad = tl.where(x <= 0, 0.0, grad)
    elif activation.kind == _RELU6:
        grad = tl.where((x <= 0) | (x >= 6), 0.0, grad)
    elif activation.kind == _LEAKY_RELU:
        grad = tl.where(x > 0, grad, grad * _slope(activation, x))
    elif activation.kind == _HARDSWISH:
        grad = tl.where(x <= -3, 0.0, tl.where(x < 3, grad * (x * _like(1 / 3, x) + 0.5), grad))
    elif activation.kind == _SILU:
        grad *= _gated_derivative(x, 0.5 * x, 0.5, COARSE)
    elif activation.kind == _GELU:
        if COARSE:
            square = tl.minimum(x * x, 50.0)
            angle = x * (_ERF_1 + square * (_ERF_3 + square * _ERF_5))
            rate = _ERF_1 + square * (3 * _ERF_3 + square * (5 * _ERF_5))
            grad *= _gated_derivative(x, angle, rate, COARSE)
        else:
            density = tl.exp(-0.5 * x * x) * _like(_NORMAL_PEAK, x)
            grad *= 0.5 + 0.5 * tl.erf(x * _like(_ROOT_HALF, x)) + x * density
    elif activation.kind == _GELU_TANH:
        square = tl.minimum(x * x, 100.0)  # where tanh is flat, lest the rate overflow
        angle = x * (_like(_TANH_1, x) + square * _like(_TANH_3, x))
        rate = _like(_TANH_1, x) + square * _like(3 * _TANH_3, x)
        grad *= _gated_derivative(x, angle, rate, COARSE)
    elif activation.kind == _ELU:
        grad = tl.where(x <= 0, grad * _exp(x, COARSE), grad)
    elif activation.kind == _MISH:
        capped = tl.minimum(x, _MISH_LINEAR)
        e = _exp(capped, COARSE)
        above = e * (e + 2)
        inverse = _reciprocal(above + 2, COARSE)
        # The last term restores a NaN or an Inf that the cap has hidden.
        grad *= inverse * (above + 4 * e * (e + 1) * inverse * capped) + 0 * x
    return grad


@triton.jit
def _like(VALUE: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """A bare constant would be rounded to float32."""
    return tl.full((), VALUE, x.dtype)


@triton.jit
def _slope(activation: KernelActivation, x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        slope = activation.slope64.to(tl.float64, bitcast=True)
    else:
        slope = activation.slope32.to(tl.float32, bitcast=True)
    return slope


@triton.jit
def _coarse_tanh(angle: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        tanh = 2 / (1 + tl.exp(-2 * angle)) - 1
    else:
        text: tl.constexpr = "tanh.approx.f32 $0, $1;"
        tanh = tl.inline_asm_elementwise(text, "=f,f", [angle], tl.float32, True, 1)
    return tanh


@triton.jit
def _gated(x: tl.tensor, angle: tl.tensor) -> tl.tensor:
    """`x * (1 + tanh(angle)) / 2`, with one special-function instruction in place of two."""
    tanh = _coarse_tanh(angle)
    half = 0.5 * x
    return tl.fma(half, tanh, half)


@triton.jit
def _gated_derivative(
    x: tl.tensor, angle: tl.tensor, rate: tl.tensor, COARSE: tl.constexpr
) -> tl.tensor:
    """Of `x * (1 + tanh(angle)) / 2`, where `rate` is the angle's derivative."""
    if COARSE:
        gate = 0.5 + 0.5 * _coarse_tanh(angle)
    else:
        gate = 1 / (1 + tl.exp(-2 * angle))
    return gate + (gate - gate * gate) * x * (2 * rate)


@triton.jit
def _exp(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results."""
    if COARSE and not INTERPRETED:
        text: tl.constexpr = "ex2.approx.ftz.f32 $0, $1;"
        power = tl.inline_asm_elementwise(text, "=f,f", [x * _LOG2_E], tl.float32, True, 1)
    else:
        power = tl.exp(x)
    return power


@triton.jit
def _reciprocal(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    if COARSE and not INTERPRETED:
        text: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        inverse = tl.inline_asm_elementwise(text, "=f,f", [x], tl.float32, True, 1)
    else:
        inverse = 1 / x
    return inverse


@triton.jit
def _expm1(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """For x <= 0. Near 0, where `exp(x) - 1` cancels, it is Taylor's series."""
    TERMS: tl.constexpr = 2 if COARSE else 14 if x.dtype == tl.float64 else 8
    REACH: tl.constexpr = 2**-7 if COARSE else 0.5
    series = _like(_inverse_factorial(TERMS), x)
    for power in tl.static_range(TERMS - 1, 0, -1):
        series = series * x + _like(_inverse_factorial(power), x)
    return tl.where(x > -REACH, series * x, _exp(x, COARSE) - 1)


@triton.constexpr_function
def _inverse_factorial(n: int) -> float:
    return 1 / math.factorial(n)
