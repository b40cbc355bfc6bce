"""Taking a flat index apart, with multiplications in place of run-time divisions."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl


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
