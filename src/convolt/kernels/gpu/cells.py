"""Loads, stores and products of one cell for each lane, as plain instructions.

There is nothing for Triton to vectorise in them, and the time that it spends on trying grows
steeply with their number: 20 seconds for a filter's 200.
"""

import triton
import triton.language as tl

from convolt.kernels.gpu.hardware import INTERPRETED


@triton.constexpr_function
def _register(element: tl.dtype) -> tl.dtype:
    return tl.int64 if element.primitive_bitwidth == 64 else tl.int32


@triton.constexpr_function
def _bits(element: tl.dtype) -> tl.dtype:
    return tl.core.get_int_dtype(element.primitive_bitwidth, signed=True)


@triton.constexpr_function
def _load(element: tl.dtype, result: tl.dtype) -> str:
    """An integer becomes a float at once, or LLVM would keep both in registers."""
    sign = "s" if element.is_int_signed() else "u"
    load = f"ld.global.nc.{sign}{element.primitive_bitwidth}"
    if element.is_floating() or result.is_int():
        return f"{load} $0, [$1];"
    convert = f"cvt.rn.f{result.primitive_bitwidth}.s32"
    return f"{{ .reg .b32 cell; {load} cell, [$1]; {convert} $0, cell; }}"


@triton.constexpr_function
def _store(element: tl.dtype) -> tuple[str, str]:
    """The instruction, and its registers."""
    bits = element.primitive_bitwidth
    text = f"{{ .reg .pred live; setp.ne.b32 live, $3, 0; @live st.global.b{bits} [$1], $2; }}"
    return text, "=r,l,l,r" if bits == 64 else "=r,l,r,r"


@triton.jit
def load_cell(pointers: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From memory that the kernel never writes."""
    element: tl.constexpr = pointers.dtype.element_ty
    if INTERPRETED:
        value = tl.load(pointers)
    else:
        text: tl.constexpr = _load(element, DTYPE)
        address = pointers.to(tl.int64, bitcast=True)
        loaded: tl.constexpr = element if element.is_floating() else DTYPE
        if loaded.primitive_bitwidth == 64:
            value = tl.inline_asm_elementwise(text, "=l,l", [address], tl.int64, False, 1)
        else:
            value = tl.inline_asm_elementwise(text, "=r,l", [address], tl.int32, False, 1)
        value = value.to(_bits(loaded)).to(loaded, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def store_cell(pointers: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    """An integer cell takes the lowest bits of an int32."""
    element: tl.constexpr = pointers.dtype.element_ty
    if INTERPRETED:
        tl.store(pointers, value.to(element), live)
    else:
        if element.is_floating():
            value = value.to(element).to(_bits(element), bitcast=True).to(_register(element))
        text: tl.constexpr = _store(element)
        operands = [pointers.to(tl.int64, bitcast=True), value, live.to(tl.int32)]
        tl.inline_asm_elementwise(text[0], text[1], operands, tl.int32, False, 1)


@triton.jit
def advanced(pointers: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """`pointers + pitch`. LLVM would turn a chain of these into multiplications."""
    if INTERPRETED:
        pointers += pitch
    else:
        step = pitch * (pointers.dtype.element_ty.primitive_bitwidth // 8)
        terms = [pointers.to(tl.int64, bitcast=True), step]
        total = tl.inline_asm_elementwise("add.s64 $0, $1, $2;", "=l,l,l", terms, tl.int64, True, 1)
        pointers = total.to(pointers.dtype, bitcast=True)
    return pointers


@triton.jit
def multiply_add(weight: tl.tensor, value: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`tl.fma`. LLVM would pack a sliding strip into a vector for each tap, and spill those."""
    if INTERPRETED or total.dtype == tl.float64:
        total = tl.fma(weight, value, total)
    else:
        text: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        terms = [weight, value, total]
        total = tl.inline_asm_elementwise(text, "=f,f,f,f", terms, tl.float32, True, 1)
    return total


@triton.jit
def load_four(pointer: tl.tensor) -> tl.tuple:
    """Neighbouring floats that all lanes share, from a multiple of 16 bytes."""
    if INTERPRETED or pointer.dtype.element_ty == tl.float64:
        values = ()
        for i in tl.static_range(4):
            values += (tl.load(pointer + i),)
    else:
        text: tl.constexpr = "ld.global.nc.L1::evict_last.v4.f32 {$0, $1, $2, $3}, [$4];"
        address = pointer.to(tl.int64, bitcast=True)
        values = tl.inline_asm_elementwise(
            text,
            "=f,=f,=f,=f,l",
            [address],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return values
