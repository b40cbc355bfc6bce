"""The tiles of the kernels of patches and pooling. They depend on no batch or image size.

Rows share a column's arithmetic, so a kernel that has much of it wants many. With few, a program
needs fewer registers, and reads longer runs of memory.
"""

from typing import NamedTuple

from convolt.algorithms.lowering.windowed import MOST_UNROLLED_TAPS, Windowed, is_planar
from convolt.problems.integers import next_power_of_2

_WARP = 32
_LINE_BYTES = 128
_WIDE_STRIDE = 8  # from here on, a row of taps is the better run of an image


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4

    def for_rows(self, count: int) -> "Tile":
        """With as many elements, and no more rows than `count` needs."""
        rows = min(self.rows, next_power_of_2(count))
        return Tile(rows, self.rows * self.columns // rows, self.warps)


PLANES = Tile(4, 512)
SHARED_TAPS = Tile(32, 32)  # [taps, windows]
_TAP_RUNS = Tile(4, 512)
_TURNED_TAPS = Tile(64, 32)
_TURNED_CHANNELS = Tile(16, 128)
_STREAM_WARPS = 8
_APART_CELLS = 2
_ROWS = (2, 4, 8)


def has_long_tap_rows(work: Windowed) -> bool:
    last = work.slides[-1]
    return min(last.stride, last.taps) >= _WIDE_STRIDE


def has_distant_windows(work: Windowed) -> bool:
    last = work.slides[-1]
    return last.stride >= _WIDE_STRIDE or last.output_size == 1


def copying(work: Windowed) -> Tile:
    """[channels and taps, positions]"""
    if has_long_tap_rows(work):
        tile = _TURNED_TAPS
    else:
        tile = _TAP_RUNS if is_planar(work.image) and is_planar(work.windows) else _TURNED_CHANNELS
    return tile.for_rows(work.image.shape[0] * work.taps)


def pooling(work: Windowed) -> Tile:
    """[channels, windows]"""
    if work.taps > MOST_UNROLLED_TAPS and has_distant_windows(work) and not is_planar(work.image):
        rows = min(_LINE_BYTES // work.image.dtype.itemsize, next_power_of_2(work.image.shape[0]))
        return Tile(rows, 4 * _WARP * _APART_CELLS // rows)  # few results must fill the GPU
    return _by_channels(work, _ROWS[1] if _overlaps(work) else _ROWS[0])


def spreading(work: Windowed) -> Tile:
    """[channels, blocks]"""
    if not _overlaps(work):
        return _by_channels(work, _ROWS[0])
    return _by_channels(work, _ROWS[1] if work.divisor is None else _ROWS[2])


def gathering(work: Windowed) -> Tile:
    """[channels, cells]"""
    if work.divisor is not None or is_planar(work.image) != is_planar(work.windows):
        return _by_channels(work, _ROWS[2])
    is_stream = work.keeps_taps and all(slide.stride == 1 for slide in work.slides)
    if is_stream and is_planar(work.image) and work.windows.dtype.itemsize >= 4:
        return Tile(1, _STREAM_WARPS * _WARP, _STREAM_WARPS)
    return _by_channels(work, _ROWS[1])


def _overlaps(work: Windowed) -> bool:
    return any(slide.span > slide.stride for slide in work.slides)


def _by_channels(work: Windowed, share: int) -> Tile:
    """A lane takes `share` channels of one column, or a whole vector of them."""
    channels, vector, lanes = work.image.shape[0], work.vector, 4 * _WARP
    if is_planar(work.image) and is_planar(work.windows):
        return Tile(min(share, next_power_of_2(channels)), lanes)
    rows = min(_LINE_BYTES // work.image.dtype.itemsize, next_power_of_2(channels))
    while rows > max(vector, 8) and -channels % rows > channels // 4:
        rows //= 2
    if is_planar(work.image) or is_planar(work.windows):  # a warp must fit along the columns too
        rows = min(rows, 16)
    return Tile(rows, lanes * max(vector, share) // rows)
