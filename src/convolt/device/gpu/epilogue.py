"""The epilogue: from a tile of accumulators to results, in the registers that hold it."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.epilogue import Epilogue, Norm
from convolt.core.views import View
from convolt.device.gpu.activations import KernelActivation, activated
from convolt.device.gpu.indexing import INTERPRETED, Divisor, divide
from convolt.runtime.arguments import Const, Int, Scalar, float_bits, pitches


@triton.constexpr_function
def accumulator_type(operand: tl.dtype) -> tl.dtype:
    """As `sum_dtype` on the host. int8 operands accumulate exactly."""
    return tl.int32 if operand == tl.int8 else tl.float64 if operand == tl.float64 else tl.float32


@triton.constexpr_function
def _conversion(source: tl.dtype, target: tl.dtype) -> tuple[str, str]:
    """The instruction, and its registers."""
    kind = f"{'s' if target.is_int_signed() else 'u'}{target.primitive_bitwidth}"
    bits = source.primitive_bitwidth
    return f"cvt.rni.{kind}.f{bits} $0, $1;", "=r,d" if bits == 64 else "=r,f"


@triton.jit
def rounded(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """For an integer ELEMENT, floats as int32; anything else as it is.

    They round to nearest, with ties to even; they saturate, and NaN becomes 0.
    """
    if ELEMENT.is_int() and values.dtype.is_floating():
        if INTERPRETED or values.dtype == tl.float64:  # the instruction does it for float32 only
            values = tl.where(values == values, values, 0)
        if INTERPRETED:
            lowest, highest = ELEMENT.get_int_min_value(), ELEMENT.get_int_max_value()
            values = tl.clamp(values.to(tl.float64), lowest, highest) + 1.5 * 2**52
            values = values.to(tl.int64, bitcast=True).to(tl.int32)  # its lowest bits
        else:
            text: tl.constexpr = _conversion(values.dtype, ELEMENT)
            values = tl.inline_asm_elementwise(text[0], text[1], [values], tl.int32, True, 1)
    return values


@triton.jit
def rounded_bytes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two floats as uint8, in the low half of an int32. This assembles to one instruction."""
    if INTERPRETED:
        pair = rounded(low, tl.uint8) | rounded(high, tl.uint8) << 8
    else:
        halves = [rounded(low, tl.int32), rounded(high, tl.int32)]
        text: tl.constexpr = "cvt.pack.sat.u8.s32.b32 $0, $2, $1, 0;"
        pair = tl.inline_asm_elementwise(text, "=r,r,r", halves, tl.int32, True, 1)
    return pair


@triton.jit
def narrowed(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """As ELEMENT. Integers and fp8 saturate."""
    if ELEMENT.is_int() and values.dtype.is_int():
        if values.dtype != ELEMENT:
            values = tl.maximum(values, ELEMENT.get_int_min_value())
            values = tl.minimum(values, ELEMENT.get_int_max_value())
    elif ELEMENT.is_fp8():
        values = values.to(tl.float32)
        if INTERPRETED:  # whose cast neither saturates nor carries into the exponent
            bits = tl.clamp(values, -448.0, 448.0).to(tl.int32, bitcast=True)
            values = ((bits + 0x7FFFF + (bits >> 20 & 1)) & -0x100000).to(tl.float32, bitcast=True)
    return rounded(values, ELEMENT).to(ELEMENT)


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
        present = Const(weight is not None), Const(bias is not None)
        return cls(mean, variance, weight or mean, bias or mean, *present, float_bits(eps))


class KernelEpilogue(NamedTuple):
    """An `Epilogue` as a kernel takes it. Terms that may be None are arguments of their own."""

    activation: KernelActivation
    keeps_integers: Const
    has_channels: Const  # false where one value of each term serves the whole tensor
    bias_pitch: Scalar
    scale_pitch: Scalar
    norm: NormTerms | tuple[()]
    repeats: tuple[Divisor, ...]  # if channels repeat: a group's rows, and its channels


def epilogue_arguments(epilogue: Epilogue[View]) -> dict[str, Any]:
    bias, scale, residual, activation, norm, _, repeats = epilogue
    terms = [view for view in (bias, scale, norm and norm.mean) if view]
    divisors = (math.prod(repeats), repeats[1]) if repeats and terms else ()
    described = KernelEpilogue(
        KernelActivation.of(activation),
        Const(epilogue.keeps_integers()),
        Const(any(view.numel > 1 for view in terms)),
        pitches(bias, 0)[0] if bias else Const(0),
        pitches(scale, 0)[0] if scale else Const(0),
        NormTerms.of(norm) if norm else (),
        tuple(map(Divisor.of, divisors)),
    )
    return {"bias": bias, "scale": scale, "residual": residual, "epilogue": described}


@triton.jit
def apply_epilogue(
    acc: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    added: tl.tensor,  # the residual's values
    epilogue: KernelEpilogue,
    channel: tl.tensor,
    live: tl.tensor,  # where the channel exists
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    """`activation(norm(acc * scale + bias) + added)`, rounded once. Any term may be None."""
    if acc.dtype.is_int() and epilogue.keeps_integers:
        if bias is not None or added is not None:
            acc = acc.to(tl.int64)  # the accumulator alone may fill int32
    elif acc.dtype != tl.float64:
        acc = acc.to(tl.float64 if ELEMENT.is_fp64() else tl.float32)
    if len(epilogue.repeats) > 0:
        group, row = divide(channel, epilogue.repeats[0])
        channel = group * epilogue.repeats[1].value + divide(row, epilogue.repeats[1])[1]
    factor = None
    shift = None
    if scale is not None:
        factor = tl.load(scale + channel * epilogue.scale_pitch, live).to(acc.dtype)
    if bias is not None:
        shift = tl.load(bias + channel * epilogue.bias_pitch, live).to(acc.dtype)
    if len(epilogue.norm) > 0:
        factor, shift = _with_norm(factor, shift, epilogue.norm, channel, live, acc.dtype)
    if factor is not None:
        acc *= factor
    if shift is not None:
        acc += shift
    if added is not None:
        acc += added.to(acc.dtype)
    is_coarse: tl.constexpr = ELEMENT.primitive_bitwidth <= 16 and acc.dtype == tl.float32
    return narrowed(activated(acc, epilogue.activation, is_coarse), ELEMENT)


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
def round_to_tf32(tile: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low bits, which would shrink every product."""
    nearest = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tile == tile, nearest.to(tl.float32, bitcast=True), float("nan"))
