"""Shared memory that a kernel addresses itself, by the byte. Triton has no words for that.

Every tensor that passes through here has one element for each lane of the program. Triton's
interpreter runs one program at a time, so there a scratch tensor, the `stand_in`, does the same.
"""

import triton
import triton.language as tl

from convolt.kernels.gpu.hardware import INTERPRETED


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 16 .b8 bytes[{size}]; mov.u32 $0, bytes; }}"


@triton.constexpr_function
def _store(bits: int) -> str:
    return f"st.shared.b{bits} [$1], $2;"


@triton.jit
def reserve(stand_in: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """The address of up to 48 KiB. Call it once."""
    if INTERPRETED:
        start = stand_in
    else:
        start = tl.inline_asm_elementwise(_declaration(BYTES), "=r", [], tl.int32, False, 1)
    return start


@triton.jit
def read(address: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """An element of 4 or 8 bytes."""
    if INTERPRETED:
        value = tl.load(address.to(tl.pointer_type(ELEMENT)))
    elif ELEMENT.primitive_bitwidth == 64:
        wide: tl.constexpr = "ld.shared.b64 $0, [$1];"
        value = tl.inline_asm_elementwise(wide, "=l,r", [address], tl.int64, False, 1)
    else:
        text: tl.constexpr = "ld.shared.b32 $0, [$1];"
        value = tl.inline_asm_elementwise(text, "=r,r", [address], tl.int32, False, 1)
    return value.to(ELEMENT, bitcast=True)


@triton.jit
def read_words(address: tl.tensor) -> tl.tuple:
    """Four int32, from a multiple of 16."""
    if INTERPRETED:
        words = ()
        for i in tl.static_range(4):
            words += (read(address + 4 * i, tl.int32),)
    else:
        text: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
        words = tl.inline_asm_elementwise(
            text, "=r,=r,=r,=r,r", [address], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
        )
    return words


@triton.jit
def write(address: tl.tensor, value: tl.tensor, ELEMENT: tl.constexpr) -> None:
    """An ELEMENT narrower than 32 bits takes the lowest of an int32."""
    text: tl.constexpr = _store(ELEMENT.primitive_bitwidth)
    if INTERPRETED:
        tl.store(address.to(tl.pointer_type(ELEMENT)), value.to(ELEMENT))
    elif ELEMENT.primitive_bitwidth == 64:
        bits = value.to(tl.int64, bitcast=True)
        tl.inline_asm_elementwise(text, "=r,r,l", [address, bits], tl.int32, False, 1)
    else:
        bits = value.to(tl.int32, bitcast=True)
        tl.inline_asm_elementwise(text, "=r,r,r", [address, bits], tl.int32, False, 1)


@triton.jit
def write_words(address: tl.tensor, words: tl.tuple) -> None:
    if INTERPRETED:
        for i in tl.static_range(4):
            write(address + 4 * i, words[i], tl.int32)
    else:
        text: tl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $5};"
        tl.inline_asm_elementwise(text, "=r,r,r,r,r,r", (address,) + words, tl.int32, False, 1)
