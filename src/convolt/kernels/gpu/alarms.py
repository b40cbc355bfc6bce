"""How a kernel tells a later launch that some accumulator was NaN or Inf.

An alarm is a few words of scratch memory, and is raised if one of them holds a signature. So it
needs no launch to initialise it: leftover data that matches would only start a needless repair,
which changes no result. The launch that reads the alarm clears it.
"""

import triton
import triton.language as tl

# Each word has a cache line to itself, since every warp of a kernel may store to one.
_WORDS, _PITCH = tl.constexpr(32), tl.constexpr(16)
ALARM_LENGTH = _WORDS.value * _PITCH.value  # in int64

_SIGNATURE = tl.constexpr(0x5AC3_91E7_6D2B_0000)
_COUNT = tl.constexpr(0xFFFF)  # the bits below it count the programs that have read the alarm


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@triton.jit
def sum_of(tiles: tl.tuple) -> tl.tensor:
    total = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i]
    return total


@triton.jit
def raise_unless_finite(alarm: tl.tensor, checksums: tl.tensor) -> None:
    """Each checksum is a sum of accumulators. With one in each lane, no warp waits for another."""
    word = tl.full(checksums.shape, _PITCH, tl.int32) * (tl.program_id(0) % _WORDS)
    tl.store(alarm + word, _SIGNATURE, ~is_finite(checksums))


@triton.jit
def take_alarm(alarm: tl.tensor) -> tl.tensor:
    """Whether it is raised. Every program must ask once, and the last to do so clears it."""
    words = tl.arange(0, _WORDS) * _PITCH
    found = tl.load(alarm + words, cache_modifier=".cg")
    counter = tl.max(tl.where(found - (found & _COUNT) == _SIGNATURE, words, -1))
    if counter >= 0:
        tl.debug_barrier()  # each warp has loaded the words for itself
        readers = tl.atomic_add(alarm + counter, 1) & _COUNT
        tl.store(alarm + words, 0, readers == tl.num_programs(0) - 1)
    return counter >= 0
