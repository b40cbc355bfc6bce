"""Index arithmetic that all kernels share: division, offsets, chained launches and padding."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.compat.triton import gdc_launch_dependents, gdc_wait, knobs
from convolt.core.geometry import PADDING_MODES
from convolt.runtime.arguments import Const, Scalar

INTERPRETED = tl.constexpr(knobs.runtime.interpret)

# Kernels know the modes by number, since Triton cannot take the length of a tuple that holds text.
UNPADDED = tl.constexpr(-1)
ZEROS = tl.constexpr(PADDING_MODES.index("zeros"))
REFLECT = tl.constexpr(PADDING_MODES.index("reflect"))
SYMMETRIC = tl.constexpr(PADDING_MODES.index("symmetric"))
REPLICATE = tl.constexpr(PADDING_MODES.index("replicate"))
CIRCULAR = tl.constexpr(PADDING_MODES.index("circular"))


class Divisor(NamedTuple):
    """Granlund and Montgomery's round-up multiplier; exact for dividends in [0, 2**31)."""

    value: int
    multiplier: int  # 32 unsigned bits, held as a signed integer
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        multiplier = 2**32 * (2**shift - value) // value + 1
        return cls(value, (multiplier + 2**31) % 2**32 - 2**31, shift)


class Digit(NamedTuple):
    """One digit of a mixed-radix number: `number // place % radix`."""

    place: Divisor
    radix: Divisor


def digits(radices: Sequence[int], fastest_first: Sequence[int] | None = None) -> tuple[Digit, ...]:
    """A digit for each radix; by default the last one changes fastest."""
    places, place = {}, 1
    for index in fastest_first or reversed(range(len(radices))):
        places[index] = place
        place *= radices[index]
    return tuple(Digit(Divisor.of(places[i]), Divisor.of(n)) for i, n in enumerate(radices))


@triton.jit
def divide(number: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder."""
    unsigned = tl.cast(number, tl.uint32)
    high = tl.umulhi(unsigned, divisor.multiplier.to(tl.uint32, bitcast=True))
    quotient = ((high + unsigned) >> divisor.shift.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor.value


@triton.jit
def digit(number: tl.tensor, of: Digit) -> tl.tensor:
    return divide(divide(number, of.place)[0], of.radix)[1]


@triton.jit
def is_within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= index < size`, by one comparison."""
    unsigned: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    return index.to(unsigned) < size.to(unsigned)


@triton.jit
def tile_offsets(rows: tl.tensor, columns: tl.tensor, ALONG_COLUMNS: tl.constexpr) -> tl.tensor:
    """`rows + columns`, where ALONG_COLUMNS says that columns lie closer, if not contiguous.

    Triton lays a warp along the most contiguous axis, and else the first. With no alignment beside
    it, the claim of contiguity widens no access.
    """
    offsets = rows + columns
    if ALONG_COLUMNS:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 1]), [1, 2])
    return offsets


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Wait for the kernel before. A CHAINED kernel may start while that one still runs."""
    if CHAINED:
        gdc_wait()


@triton.jit
def admit_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel take SMs as they come free, which hides its launch."""
    if CHAINED:
        gdc_launch_dependents()


def mode_argument(mode: str | None) -> Const:
    return Const(PADDING_MODES.index(mode) if mode else UNPADDED.value)


class Repeats(NamedTuple):
    """The copies of an axis that its padding overlaps. Copy 0 is the axis itself."""

    first: Scalar
    copies: Scalar

    @classmethod
    def of(cls, mode: str, size: int, before: int, after: int) -> "Repeats":
        if mode == "zeros":
            return cls(Const(0), Const(1))
        if mode == "replicate":
            return cls(-before, before + 1 + max(after, 0))
        length = max(size - 1, 1) if mode == "reflect" else size
        first = -before // length
        return cls(first, (size - 1 + max(after, 0)) // length - first + 1)


def count_copies(repeats: Iterable[Repeats]) -> int:
    """Over all axes."""
    return math.prod(each.copies for each in repeats if isinstance(each.copies, int))


@triton.jit
def repeated_pixel(pixel: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """The pixel whose value `pixel` holds; with zeros, padding pixels stay outside [0, size)."""
    if MODE == REPLICATE:
        pixel = tl.minimum(tl.maximum(pixel, 0), size - 1)
    elif MODE == CIRCULAR:
        pixel = pixel % size
        pixel = tl.where(pixel < 0, pixel + size, pixel)
    elif MODE == SYMMETRIC:
        pixel = tl.where(pixel < 0, -1 - pixel, pixel)
        pixel = tl.where(pixel // size % 2 == 0, pixel % size, size - 1 - pixel % size)
    elif MODE == REFLECT:
        length = tl.maximum(size - 1, 1)
        pixel = tl.abs(pixel)
        pixel = tl.where(pixel // length % 2 == 0, pixel % length, size - 1 - pixel % length)
    return pixel


@triton.jit
def repeat_of(
    pixel: tl.tensor, size: tl.tensor, copy: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where one of `Repeats`' copies holds `pixel`, and whether it holds it at all."""
    held = pixel < size
    if MODE == REPLICATE:
        held &= ((copy >= 0) | (pixel == 0)) & ((copy <= 0) | (pixel == size - 1))
        pixel += copy
    elif MODE == CIRCULAR:
        pixel += copy * size
    elif MODE == SYMMETRIC:
        pixel = copy * size + tl.where(copy % 2 == 0, pixel, size - 1 - pixel)
    elif MODE == REFLECT:
        # Neighbouring copies share an edge pixel, which counts for the later one.
        length = tl.maximum(size - 1, 1)
        pixel = tl.where(copy % 2 == 0, pixel, size - 1 - pixel)
        held &= pixel < length
        pixel += copy * length
    return pixel, held
