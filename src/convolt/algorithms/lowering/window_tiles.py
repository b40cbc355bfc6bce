"""The tiles of the kernels of patches and pooling. They depend on no batch or image size.

Rows share a column's arithmetic, so a kernel that has much of it wants many. With few, a program
needs fewer registers, and reads longer runs of memory.
"""

from typing import NamedTuple

from convolt.algorithms.lowering.windowed import MOST_UNROLLED_TAPS, Windowed, is_planar
from convolt.problems.integers import next_power_of_2
from convolt.problems.operand import LINE_BYTES

_LANES = 128
_FEW_TAPS = 9  # whose loads fit the registers for eight channels at once
_WIDE_STRIDE = 8  # from here on, a row of taps is the better run of an image


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4

    def for_rows(self, count: int) -> "Tile":
        """With as many elements, and no more rows than `count` needs."""
        rows = min(self.rows, next_power_of_2(count))
        return Tile(rows, self.rows * self.columns // rows, self.warps)


SHARED_TAPS = Tile(32, 32)  # [taps, windows]


def has_long_tap_rows(work: Windowed) -> bool:
    last = work.slides[-1]
    return min(last.stride, last.taps) >= _WIDE_STRIDE


def has_distant_windows(work: Windowed) -> bool:
    last = work.slides[-1]
    return last.stride >= _WIDE_STRIDE or last.output_size == 1


def copying(work: Windowed) -> Tile:
    """[channels and taps, positions]"""
    if has_long_tap_rows(work):
        tile = Tile(64, 32)
    elif is_planar(work.windows):
        tile = Tile(4, 512) if is_planar(work.image) else Tile(8, 256)
    else:
        tile = Tile(32, 64)
    return tile.for_rows(work.image.shape[0] * work.taps)


def copying_planes(work: Windowed) -> Tile:
    """[runs of planes, taps and positions]"""
    tile = Tile(4, 512) if work.image.dtype.itemsize >= 4 else Tile(8, 256)
    return tile.for_rows(work.image.shape[0])


def pooling(work: Windowed) -> Tile:
    """[channels, windows]"""
    if work.taps > MOST_UNROLLED_TAPS and has_distant_windows(work) and not is_planar(work.image):
        rows = min(LINE_BYTES // work.image.dtype.itemsize, next_power_of_2(work.image.shape[0]))
        return Tile(rows, _LANES // rows)  # few results must fill the GPU
    if not _overlaps(work):
        return _by_channels(work, 2)
    return _by_channels(work, 8 if work.taps <= _FEW_TAPS else 4)


def spreading(work: Windowed) -> Tile:
    """[channels, blocks]"""
    if not _overlaps(work):
        return _by_channels(work, 2)
    return _by_channels(work, 8 if work.divisor is None else 16)


def gathering(work: Windowed) -> Tile:
    """[channels, cells]"""
    if work.divisor is not None:
        return _by_channels(work, 16)
    if is_planar(work.image) != is_planar(work.windows):
        return _by_channels(work, 8)
    is_stream = work.keeps_taps and all(slide.stride == 1 for slide in work.slides)
    if is_stream and is_planar(work.image):
        return Tile(1 if work.windows.dtype.itemsize >= 4 else 2, 2 * _LANES, warps=8)
    return _by_channels(work, 4)


def _overlaps(work: Windowed) -> bool:
    return any(slide.span > slide.stride for slide in work.slides)


def _by_channels(work: Windowed, share: int) -> Tile:
    """A lane takes `share` channels of one column, or a vector of them if they are contiguous."""
    channels, vector = work.image.shape[0], work.vector
    if is_planar(work.image) and is_planar(work.windows):
        return Tile(_dividing(channels, share, 4), _LANES)
    rows = _dividing(channels, LINE_BYTES // work.image.dtype.itemsize, max(vector, 8))
    if is_planar(work.image) or is_planar(work.windows):  # a warp must fit along the columns too
        rows = min(rows, 16)
        return Tile(rows, _LANES * max(vector, min(share, 8)) // rows)
    return Tile(rows, _LANES * max(vector, 4) // rows)


def _dividing(channels: int, most: int, fewest: int) -> int:
    """Rows that leave little of the last tile empty."""
    rows = min(most, next_power_of_2(channels))
    while rows > fewest and -channels % rows > channels // 4:
        rows //= 2
    return rows
