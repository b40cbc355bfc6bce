"""Shared memory that a kernel addresses itself, which Triton has no words for.

Every tensor that passes through here must have one element for each lane of the program. Triton's
interpreter runs one program at a time, so there a scratch tensor, the `stand_in`, does the same.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 16 .b8 cells[{size}]; mov.u32 $0, cells; }}"


@triton.constexpr_function
def _bytes(element: tl.dtype) -> int:
    return int(element.primitive_bitwidth) // 8


@triton.jit
def reserve(stand_in: tl.tensor, CELLS: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """The place of the first of CELLS, of 4 or 8 bytes each and 48 KiB in all. Call it once."""
    if stand_in is None:
        text: tl.constexpr = _declaration(CELLS * _bytes(ELEMENT))
        start = tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)
    else:
        start = stand_in
    return start


@triton.jit
def advanced(place: tl.tensor, cells: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return place + (cells if place.dtype.is_ptr() else cells * _bytes(ELEMENT))


@triton.jit
def read(place: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if place.dtype.is_ptr():
        value = tl.load(place)
    elif _bytes(ELEMENT) == 8:
        value = tl.inline_asm_elementwise(
            "ld.shared.f64 $0, [$1];", "=d,r", [place], tl.float64, False, 1
        )
    else:
        value = tl.inline_asm_elementwise(
            "ld.shared.f32 $0, [$1];", "=f,r", [place], tl.float32, False, 1
        )
    return value


@triton.jit
def write(place: tl.tensor, value: tl.tensor) -> None:
    if place.dtype.is_ptr():
        tl.store(place, value)
    elif value.dtype == tl.float64:
        tl.inline_asm_elementwise(
            "st.shared.f64 [$1], $2;", "=r,r,d", [place, value], tl.int32, False, 1
        )
    else:
        tl.inline_asm_elementwise(
            "st.shared.f32 [$1], $2;", "=r,r,f", [place, value], tl.int32, False, 1
        )


@triton.jit
def first_lane(stand_in: tl.tensor) -> tl.tensor:
    """Of this warp, as a scalar: a branch on it lets a warp skip work, but never a barrier."""
    if stand_in is None:
        text: tl.constexpr = "mov.u32 $0, %tid.x; and.b32 $0, $0, -32;"
        lane = tl.inline_asm_elementwise(text, "=r", [], tl.int32, True, 1)
    else:
        lane = tl.zeros((), tl.int32)
    return lane
