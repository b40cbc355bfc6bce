"""Long signals as images. A few rows would leave most of each tile idle."""

from dataclasses import replace

import numpy as np

from convolt.core.geometry import round_up
from convolt.filters.problem import HEIGHT, WIDTH, Batch, FilterProblem, Table

_ROW = 2048  # pixels
_FEWEST_ROWS = 4  # that repay the host's work
_ENOUGH_SIGNALS = 64  # to fill a tile as they are
_ALIGNMENT = 32


def in_pieces(problem: FilterProblem) -> tuple[FilterProblem, Table | None]:
    """Each signal becomes three tensors, whose targets start so many pixels into their sources.

    The middle is an image whose rows overlap by the taps' reach. The two ends keep the padding.
    """
    sources, targets, sizes = problem.sources, problem.targets, problem.sources.largest
    if len(problem.longest) > 1 or not problem.shares_taps or max(sizes[:WIDTH]) >= _ENOUGH_SIGNALS:
        return problem, None
    reach = round_up(problem.longest[0] - 1, _ALIGNMENT)
    if sizes[WIDTH] < _FEWEST_ROWS * _ROW + 2 * reach or (sources.shapes != targets.shapes).any():
        return problem, None

    lengths = sources.shapes[:, WIDTH]
    head, rows = np.minimum(lengths, reach), np.maximum(lengths - 2 * reach, 0) // _ROW
    tail, zeros = head + rows * _ROW, np.zeros_like(lengths)
    read = _pieces(sources, rows, (zeros + _ROW + 2 * reach, lengths, lengths), (zeros,) * 3)
    written = _pieces(targets, rows, (zeros + _ROW, head, lengths - tail), (head, zeros, tail))
    return replace(problem, sources=read, targets=written), np.concatenate((head, zeros, tail))


def _pieces(
    batch: Batch, rows: Table, widths: tuple[Table, ...], starts: tuple[Table, ...]
) -> Batch:
    """The middles, the heads and then the tails."""
    shapes, strides = np.tile(batch.shapes, (3, 1)), np.tile(batch.strides, (3, 1))
    shapes[: len(rows), HEIGHT], shapes[:, WIDTH] = rows, np.concatenate(widths)
    strides[:, HEIGHT] = _ROW * strides[:, WIDTH]
    offsets = np.concatenate(starts) * strides[:, WIDTH] * batch.dtype.itemsize
    offsets += np.tile(batch.offsets, 3)
    return Batch(batch.dtype, batch.places, shapes, strides, batch.anchor, offsets)
