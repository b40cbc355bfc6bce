"""Instructions that Triton has no words for, as inline PTX. Each has a form for the interpreter.

Global loads and stores are among them: there is nothing for Triton to vectorise, and the time that
it spends on trying grows steeply with their number: 20 seconds for a filter's 200.

Every tensor that passes through here has one element for each lane of the CTA. Triton's interpreter
runs one CTA at a time, so there a scratch tensor, the `stand_in`, serves as shared memory.
"""

import triton
import triton.language as tl

from convolt.device.gpu.indexing import INTERPRETED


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
def load_element(pointers: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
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
def store_element(pointers: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    """An integer element takes the lowest bits of an int32."""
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
        moved = tl.inline_asm_elementwise("add.s64 $0, $1, $2;", "=l,l,l", terms, tl.int64, True, 1)
        pointers = moved.to(pointers.dtype, bitcast=True)
    return pointers


@triton.jit
def multiply_add(weight: tl.tensor, value: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`tl.fma`. LLVM would pack a sliding strip into a vector for each tap, and spill those."""
    if INTERPRETED or acc.dtype == tl.float64:
        acc = tl.fma(weight, value, acc)
    else:
        text: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        terms = [weight, value, acc]
        acc = tl.inline_asm_elementwise(text, "=f,f,f,f", terms, tl.float32, True, 1)
    return acc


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


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 16 .b8 bytes[{size}]; mov.u32 $0, bytes; }}"


@triton.constexpr_function
def _store_to_shared(bits: int) -> str:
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
    text: tl.constexpr = _store_to_shared(ELEMENT.primitive_bitwidth)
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


@triton.jit
def first_lane() -> tl.tensor:
    """Of this warp, as a scalar: a branch on it lets a warp skip work, but never a barrier."""
    if INTERPRETED:
        lane = tl.zeros((), tl.int32)
    else:
        text: tl.constexpr = "mov.u32 $0, %tid.x; and.b32 $0, $0, -32;"
        lane = tl.inline_asm_elementwise(text, "=r", [], tl.int32, True, 1)
    return lane


@triton.jit
def await_warp() -> None:
    """Order the accesses of a warp's lanes to shared memory."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)


@triton.jit
def of_lane(values: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """The integer that one lane of each warp holds."""
    if INTERPRETED:
        values = tl.gather(values, tl.arange(0, values.numel) // 32 * 32 + LANE, 0)
    elif values.dtype == tl.int64:
        low = of_lane(values.to(tl.int32), LANE).to(tl.uint32).to(tl.int64)
        values = of_lane((values >> 32).to(tl.int32), LANE).to(tl.int64) << 32 | low
    else:
        text: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        lane = tl.full((), LANE, tl.int32)
        values = tl.inline_asm_elementwise(text, "=r,r,r", [values, lane], tl.int32, False, 1)
    return values


@triton.jit
def halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two float32, rounded to float16, as one int32."""
    if INTERPRETED:
        low = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        word = low | high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    else:
        text: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
        word = tl.inline_asm_elementwise(text, "=r,f,f", [low, high], tl.int32, True, 1)
    return word


@triton.jit
def spread_bytes(word: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    """Two neighbouring bytes of an int32, each as 16 bits."""
    if INTERPRETED:
        word >>= 8 * FIRST
        word = word & 0xFF | (word & 0xFF00) << 8
    else:
        order = tl.full((), 0x4140 + 0x0101 * FIRST, tl.int32)
        text: tl.constexpr = "prmt.b32 $0, $1, 0, $2;"
        word = tl.inline_asm_elementwise(text, "=r,r,r", [word, order], tl.int32, True, 1)
    return word


@triton.jit
def multiply(left: tl.tuple, right: tl.tuple, acc: tl.tuple) -> tl.tuple:
    """Each warp's float32 `acc` [16, 8], plus its float16 `left` [16, 16] @ `right` [16, 8].

    Lane `4 * quad + member` holds, with `pair` for the two indices from `2 * member`:

        left[i]   row `quad + i % 2 * 8`, depths `pair + i // 2 * 8`
        right[i]  column `quad`, depths `pair + i * 8`
        acc[i]    row `quad + i // 2 * 8`, column `2 * member + i % 2`
    """
    if INTERPRETED:
        columns = _rows(right[0], right[1]).permute(0, 2, 1)
        for half in tl.static_range(2):
            product = tl.sum(_rows(left[half], left[half + 2])[:, :, :, None] * columns[:, None], 2)
            even, odd = product.reshape(product.numel // 2, 2).split()
            acc = acc[2:] + (acc[0] + even, acc[1] + odd)
    else:
        acc = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            left + right + acc,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return acc


@triton.jit
def _rows(near: tl.tensor, far: tl.tensor) -> tl.tensor:
    """The halves of each quad, as [warps, 8, 16]."""
    words = tl.join(near, far)
    pairs = tl.join(words, words >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return pairs.to(tl.float32).reshape(near.numel // 32, 8, 16)


@triton.jit
def uniform(flag: tl.tensor) -> tl.tensor:
    """A scalar that all lanes hold alike, in a form that tells the assembler so.

    From Triton 3.8 on a sum ends in shuffles. Under a branch on those, the assembler would guard
    every warp-wide instruction and use no uniform register.
    """
    if not INTERPRETED:
        text: tl.constexpr = "redux.sync.or.b32 $0, $1, -1;"
        flag = tl.inline_asm_elementwise(text, "=r,r", [flag.to(tl.int32)], tl.int32, False, 1) != 0
    return flag
