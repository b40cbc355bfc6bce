"""From a tile of sums to results, in the registers that hold it."""

import math
import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.hardware import INTERPRETED
from convolt.kernels.gpu.rounding import narrowed
from convolt.problems.epilogue import ACTIVATIONS, LEAKY_SLOPE, Norm, keeps_integers
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.view import View

_RELU, _RELU6, _LEAKY_RELU, _GELU, _SILU, _HARDSWISH = map(tl.constexpr, range(len(ACTIVATIONS)))
_SLOPE = tl.constexpr(LEAKY_SLOPE)
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))


class NormTerms(NamedTuple):
    """A tuple holds no None, so the mean stands in for an absent weight or bias."""

    mean: View
    variance: View
    weight: View
    bias: View
    has_weight: Const
    has_bias: Const
    eps_bits: Int  # of a float64

    @classmethod
    def of(cls, norm: Norm[View]) -> "NormTerms":
        mean, variance, weight, bias, eps = norm
        bits = Int(*struct.unpack("q", struct.pack("d", eps)), wide=True)
        present = Const(weight is not None), Const(bias is not None)
        return cls(mean, variance, weight or mean, bias or mean, *present, bits)


class Finish(NamedTuple):
    activation: Const  # its place in ACTIVATIONS, or -1
    keeps_integers: Const
    has_channels: Const  # false where one value of each term serves the whole tensor
    bias_pitch: Scalar
    scale_pitch: Scalar
    norm: NormTerms | tuple[()]
    repeats: tuple[Divisor, ...]  # if channels repeat: a group's rows, and its channels


def epilogue_arguments(
    bias: View | None,
    scale: View | None,
    residual: View | None,
    activation: str | None,
    norm: Norm[View] | None,
    repeats: tuple[int, int] | None,
) -> dict[str, Any]:
    added = [view and view.dtype for view in (bias, residual)]
    terms = [view for view in (bias, scale, norm and norm.mean) if view]
    divisors = (math.prod(repeats), repeats[1]) if repeats and terms else ()
    finish = Finish(
        Const(ACTIVATIONS.index(activation) if activation else -1),
        Const(keeps_integers(scale or norm, added, activation)),
        Const(any(view.numel > 1 for view in terms)),
        pitches(bias, 0)[0] if bias else Const(0),
        pitches(scale, 0)[0] if scale else Const(0),
        NormTerms.of(norm) if norm else (),
        tuple(map(Divisor.of, divisors)),
    )
    return {"bias": bias, "scale": scale, "residual": residual, "finish": finish}


@triton.jit
def finished(
    total: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    added: tl.tensor,  # the residual's values
    finish: Finish,
    channel: tl.tensor,
    live: tl.tensor,  # where the channel exists
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    """`activation(norm(total * scale + bias) + added)`, rounded once. Any term may be None."""
    if total.dtype.is_int() and finish.keeps_integers:
        if bias is not None or added is not None:
            total = total.to(tl.int64)  # the sums alone may fill int32
    elif total.dtype != tl.float64:
        total = total.to(tl.float64 if ELEMENT.is_fp64() else tl.float32)
    if len(finish.repeats) > 0:
        group, row = divide(channel, finish.repeats[0])
        channel = group * finish.repeats[1].value + divide(row, finish.repeats[1])[1]
    factor = None
    shift = None
    if scale is not None:
        factor = tl.load(scale + channel * finish.scale_pitch, live).to(total.dtype)
    if bias is not None:
        shift = tl.load(bias + channel * finish.bias_pitch, live).to(total.dtype)
    if len(finish.norm) > 0:
        factor, shift = _with_norm(factor, shift, finish.norm, channel, live, total.dtype)
    if factor is not None:
        total *= factor
    if shift is not None:
        total += shift
    if added is not None:
        total += added.to(total.dtype)
    is_coarse: tl.constexpr = ELEMENT.primitive_bitwidth <= 16 and total.dtype == tl.float32
    return narrowed(_activated(total, finish.activation, is_coarse), ELEMENT)


@triton.jit
def _with_norm(
    scale: tl.tensor,
    bias: tl.tensor,
    norm: NormTerms,
    channel: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each channel's factor and shift, so that a result still takes one multiply-add."""
    eps = norm.eps_bits.to(tl.float64, bitcast=True).to(DTYPE)
    factor = 1 / tl.sqrt(tl.load(norm.variance + channel, live).to(DTYPE) + eps)
    if norm.has_weight:
        factor *= tl.load(norm.weight + channel, live).to(DTYPE)
    shift = -tl.load(norm.mean + channel, live).to(DTYPE)
    if bias is not None:
        shift += bias
    shift *= factor
    if norm.has_bias:
        shift += tl.load(norm.bias + channel, live).to(DTYPE)
    if scale is not None:
        factor *= scale
    return factor, shift


@triton.jit
def _activated(x: tl.tensor, KIND: tl.constexpr, COARSE: tl.constexpr) -> tl.tensor:
    """A COARSE result has up to 16 bits, so the hardware's tanh, good to 1e-5, will do for it."""
    if KIND == _RELU:
        x = tl.maximum(x, 0, tl.PropagateNan.ALL)
    elif KIND == _RELU6:
        x = tl.minimum(tl.maximum(x, 0, tl.PropagateNan.ALL), 6, tl.PropagateNan.ALL)
    elif KIND == _LEAKY_RELU:
        x = tl.maximum(x, x * tl.full((), _SLOPE, x.dtype), tl.PropagateNan.ALL)
    elif KIND == _HARDSWISH:
        x *= tl.minimum(tl.maximum(x * tl.full((), 1 / 6, x.dtype) + 0.5, 0), 1)
    elif KIND == _SILU:
        if COARSE:
            x = _gated(x, 0.5 * x)
        else:
            x /= 1 + tl.exp(-x)
    elif KIND == _GELU:
        if COARSE:
            # The odd polynomial is a minimax fit that keeps the result within 3e-5 of erf's.
            square = tl.minimum(x * x, 50.0)
            x = _gated(x, x * (0.7975079 + square * (0.03700565 - square * 3.515168e-04)))
        else:
            x *= 0.5 + 0.5 * tl.erf(x * tl.full((), _ROOT_HALF, x.dtype))
    return x


@triton.jit
def _gated(x: tl.tensor, angle: tl.tensor) -> tl.tensor:
    """`x * (1 + tanh(angle)) / 2`, with one special-function instruction in place of two."""
    if INTERPRETED:
        tanh = 2 / (1 + tl.exp(-2 * angle)) - 1
    else:
        text: tl.constexpr = "tanh.approx.f32 $0, $1;"
        tanh = tl.inline_asm_elementwise(text, "=f,f", [angle], tl.float32, True, 1)
    half = 0.5 * x
    return tl.fma(half, tanh, half)
