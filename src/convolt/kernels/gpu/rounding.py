"""From float sums to a result's dtype."""

import triton
import triton.language as tl

from convolt.kernels.gpu.hardware import INTERPRETED


@triton.constexpr_function
def _conversion(source: tl.dtype, target: tl.dtype) -> tuple[str, str]:
    """The instruction, and its registers."""
    kind = f"{'s' if target.is_int_signed() else 'u'}{target.primitive_bitwidth}"
    bits = source.primitive_bitwidth
    return f"cvt.rni.{kind}.f{bits} $0, $1;", "=r,d" if bits == 64 else "=r,f"


@triton.jit
def rounded(sums: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """For an integer ELEMENT, float sums as int32; anything else as it is.

    They round to nearest, with ties to even; they saturate, and NaN becomes 0.
    """
    if ELEMENT.is_int() and sums.dtype.is_floating():
        if INTERPRETED or sums.dtype == tl.float64:  # the instruction does it for float32 only
            sums = tl.where(sums == sums, sums, 0)
        if INTERPRETED:
            lowest, highest = ELEMENT.get_int_min_value(), ELEMENT.get_int_max_value()
            sums = tl.clamp(sums.to(tl.float64), lowest, highest) + 1.5 * 2**52
            sums = sums.to(tl.int64, bitcast=True).to(tl.int32)  # its lowest bits
        else:
            text: tl.constexpr = _conversion(sums.dtype, ELEMENT)
            sums = tl.inline_asm_elementwise(text[0], text[1], [sums], tl.int32, True, 1)
    return sums


@triton.jit
def rounded_bytes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two float32 sums as uint8, in the low half of an int32. This assembles to one instruction."""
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
