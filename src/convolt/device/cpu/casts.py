"""LLVM code that converts vectors between dtypes.

The 16-bit floats are converted with integer operations: on many CPUs LLVM would call a runtime
library that Numba does not link.
"""

import math
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from convolt.core.dtypes import BITS

_NATIVE_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


def item_type(dtype: torch.dtype) -> Any:
    """Numba's type for one element. It has none for floats of 16 bits or fewer."""
    return getattr(types, str(dtype).removeprefix("torch."))


def element_type(dtype: torch.dtype) -> ir.Type:
    return _NATIVE_FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def call_llvm(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """One of LLVM's elementwise functions of floats."""
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), vectors)


def cast(
    builder: ir.IRBuilder, vector: ir.Value, source: torch.dtype, target: torch.dtype
) -> ir.Value:
    """Round once, to nearest with ties to even. One of the dtypes is float32 or float64."""
    result = _lanes_of(vector, element_type(target))
    if source == target:
        return vector
    if not source.is_floating_point:
        return (builder.sitofp if source.is_signed else builder.uitofp)(vector, result)
    if source not in _NATIVE_FLOATS:
        return cast(builder, _widen(builder, vector, source), torch.float32, target)
    if not target.is_floating_point:
        return _saturate(builder, vector, target)
    if target not in _NATIVE_FLOATS:
        return _narrow(builder, vector, source, target)
    return (builder.fpext if target == torch.float64 else builder.fptrunc)(vector, result)


def _saturate(builder: ir.IRBuilder, vector: ir.Value, target: torch.dtype) -> ir.Value:
    limits = torch.iinfo(target)
    if target.is_signed:  # otherwise the lower limit turns NaN into 0
        is_number = builder.fcmp_ordered("ord", vector, vector)
        vector = builder.select(is_number, vector, _full(vector, 0))
    for inside, limit in ((">", _full(vector, limits.min)), ("<", _full(vector, limits.max))):
        vector = builder.select(builder.fcmp_ordered(inside, vector, limit), vector, limit)
    whole = builder.fptosi(call_llvm(builder, "rint", vector), _lanes_of(vector, ir.IntType(32)))
    return builder.trunc(whole, _lanes_of(vector, element_type(target)))


def _widen(builder: ir.IRBuilder, vector: ir.Value, source: torch.dtype) -> ir.Value:
    """From the bits of a 16-bit float to float32."""
    floats = _lanes_of(vector, ir.FloatType())
    bits = builder.zext(vector, _lanes_of(vector, ir.IntType(32)))
    top = builder.shl(bits, _full(bits, 16))
    if source == torch.bfloat16:
        return builder.bitcast(top, floats)
    shift, rebias = _field_changes(torch.float32, source)
    limits = torch.finfo(source)
    size = builder.and_(bits, _full(bits, 0x7FFF))
    normal = builder.add(builder.shl(size, _full(bits, shift)), _full(bits, rebias))
    nonfinite = builder.or_(normal, _full(bits, _bits(math.inf, torch.float32)))
    steps = builder.sitofp(size, floats)
    subnormal = builder.fmul(steps, _full(steps, limits.tiny * limits.eps))
    is_finite = builder.icmp_signed("<", size, _full(bits, _bits(math.inf, source)))
    is_subnormal = builder.icmp_signed("<", size, _full(bits, _bits(limits.tiny, source)))
    wide = builder.select(is_finite, normal, nonfinite)
    wide = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), wide)
    sign = builder.and_(top, _full(bits, 1 << 31))
    return builder.bitcast(builder.or_(wide, sign), floats)


def _narrow(
    builder: ir.IRBuilder, vector: ir.Value, source: torch.dtype, target: torch.dtype
) -> ir.Value:
    """From float32 or float64 to the bits of a 16-bit float."""
    width = 8 * source.itemsize
    shift, rebias = _field_changes(source, target)
    limits = torch.finfo(target)
    size = call_llvm(builder, "fabs", vector)
    bits = builder.bitcast(size, _lanes_of(vector, ir.IntType(width)))

    # Just under half a step carries all but ties; the last bit that stays decides those.
    is_odd = builder.and_(builder.lshr(bits, _full(bits, shift)), _full(bits, 1))
    carried = builder.add(builder.add(bits, is_odd), _full(bits, (1 << shift - 1) - 1 - rebias))
    narrow = builder.lshr(carried, _full(bits, shift))

    # The last place of `anchor` is worth the least subnormal, so adding it rounds to a multiple.
    anchor = limits.tiny * 2**shift
    anchored = builder.bitcast(builder.fadd(size, _full(size, anchor)), bits.type)
    for applies, special in (
        (
            builder.fcmp_ordered("<", size, _full(size, limits.tiny)),
            builder.sub(anchored, _full(bits, _bits(anchor, source))),
        ),
        (
            builder.fcmp_ordered(">=", size, _full(size, _overflow(target))),
            _full(bits, _bits(math.inf, target)),
        ),
        (builder.fcmp_unordered("uno", size, size), _full(bits, 0x7FFF)),
    ):
        narrow = builder.select(applies, special, narrow)
    top = builder.lshr(builder.bitcast(vector, bits.type), _full(bits, width - 16))
    signed = builder.or_(narrow, builder.and_(top, _full(bits, 0x8000)))
    return builder.trunc(signed, _lanes_of(vector, element_type(target)))


def _overflow(dtype: torch.dtype) -> float:
    """The least number that rounds to infinity."""
    limits = torch.finfo(dtype)
    return limits.max / (2 - limits.eps) * (2 - limits.eps / 2)


def _field_changes(wide: torch.dtype, narrow: torch.dtype) -> tuple[int, int]:
    """(shift, rebias): a normal number's wide bits are `(narrow bits << shift) + rebias`."""
    shift = round(math.log2(torch.finfo(narrow).eps / torch.finfo(wide).eps))
    return shift, _bits(1.0, wide) - (_bits(1.0, narrow) << shift)


def _bits(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor(number, dtype=dtype, device="cpu").view(BITS[dtype.itemsize]))


def _lanes_of(vector: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, vector.type.count)


def _full(like: ir.Value, number: Any) -> ir.Constant:
    return ir.Constant(like.type, [number] * like.type.count)
