"""A warp's own instructions, on tensors that have one element for each lane of the program."""

import triton
import triton.language as tl

from convolt.kernels.gpu.hardware import INTERPRETED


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
def multiply(left: tl.tuple, right: tl.tuple, sums: tl.tuple) -> tl.tuple:
    """Each warp's float32 `sums` [16, 8], plus its float16 `left` [16, 16] @ `right` [16, 8].

    Lane `4 * quad + member` holds, with `pair` for the two indices from `2 * member`:

        left[i]   row `quad + i % 2 * 8`, depths `pair + i // 2 * 8`
        right[i]  column `quad`, depths `pair + i * 8`
        sums[i]   row `quad + i // 2 * 8`, column `2 * member + i % 2`
    """
    if INTERPRETED:
        columns = _rows(right[0], right[1]).permute(0, 2, 1)
        for half in tl.static_range(2):
            product = tl.sum(_rows(left[half], left[half + 2])[:, :, :, None] * columns[:, None], 2)
            even, odd = product.reshape(product.numel // 2, 2).split()
            sums = sums[2:] + (sums[0] + even, sums[1] + odd)
    else:
        sums = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            left + right + sums,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return sums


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
