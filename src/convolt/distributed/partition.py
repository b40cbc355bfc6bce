"""Which pixels of the sharded axis each rank holds, computes, and needs from its neighbours.

Every rank works this out for all ranks from the global sizes, so all refuse the same calls, and
none has to ask another how much to send.
"""

import functools
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from convolt.core.geometry import ceil_div
from convolt.core.plans import CAPACITY

_T = TypeVar("_T")


class Sides(NamedTuple, Generic[_T]):
    before: _T
    after: _T


class Piece(NamedTuple):
    """Consecutive outputs that one call of a single-device operator computes.

    If `inputs` are padded by `padding` in the axis's mode, a window that slides over them gives
    `surplus.before` unwanted outputs, then `outputs`, then `surplus.after` unwanted ones.
    """

    outputs: range
    inputs: range  # on a ring they may run past either end of the axis
    padding: Sides[int]
    surplus: Sides[int]


class Share(NamedTuple):
    """One rank's part of a call."""

    inputs: range  # its shard of the input
    outputs: range  # its shard of the result
    neighbours: Sides[int | None]
    halos: Sides[int]  # the number of pixels that it receives from each
    interior: Piece  # needs no halo, and may have no outputs
    borders: tuple[Piece, ...]


@dataclass(frozen=True)
class Axis:
    """How a window slides along the sharded axis."""

    size: int
    span: int
    stride: int
    padding: Sides[int]
    mode: str
    ranks: int

    @property
    def outputs(self) -> int:
        return (self.size + sum(self.padding) - self.span) // self.stride + 1

    @property
    def is_ring(self) -> bool:
        """Whether the first and the last rank are neighbours."""
        return self.mode == "circular" and self.ranks > 1

    def reach(self, outputs: range) -> range:
        """The pixels under the windows of these outputs. Those outside the axis are padding."""
        start = outputs.start * self.stride - self.padding.before
        return range(start, start + (len(outputs) - 1) * self.stride + self.span)

    def repeated(self, width: int) -> int:
        """How many pixels, counted from an end of the axis, fill this much padding there."""
        counts = {"zeros": 0, "replicate": 1, "symmetric": width, "reflect": width + 1}
        return min(counts.get(self.mode, self.size), self.size)


def shard_of(size: int, ranks: int, rank: int) -> range:
    """The rule of `torch.chunk`, which DTensor's `Shard` implies: the last shards may be empty."""
    step = ceil_div(size, ranks)
    return range(min(rank * step, size), min((rank + 1) * step, size))


@functools.lru_cache(maxsize=CAPACITY)
def partition(axis: Axis) -> tuple[Share, ...]:
    """Every rank's share, or an error if a halo does not fit in the shard that it comes from."""
    return tuple([_share(axis, rank) for rank in range(axis.ranks)])


def _share(axis: Axis, rank: int) -> Share:
    inputs = shard_of(axis.size, axis.ranks, rank)
    outputs = shard_of(axis.outputs, axis.ranks, rank)
    neighbours = Sides(_neighbour(axis, rank - 1), _neighbour(axis, rank + 1))
    # A rank with no interior still makes a call, which checks the arguments and ties its result to
    # the operands for autograd.
    nothing = Piece(outputs[:0], inputs[:0], Sides(axis.span, 0), Sides(1, 0))
    if not outputs:
        return Share(inputs, outputs, neighbours, Sides(0, 0), nothing, ())

    whole, reach = _piece(axis, outputs), axis.reach(outputs)
    halos = Sides(
        max(inputs.start - whole.inputs.start, 0), max(whole.inputs.stop - inputs.stop, 0)
    )
    overhangs = (inputs.start - reach.start, reach.stop - inputs.stop)
    for neighbour, halo, overhang in zip(neighbours, halos, overhangs, strict=True):
        if neighbour is not None:
            _check_halo(axis, rank, neighbour, max(halo, overhang))

    # The outputs whose windows start within the shard, and those whose windows stop within it.
    first, stop = outputs.start, outputs.stop
    if halos.before:
        first = max(first, ceil_div(inputs.start + axis.padding.before, axis.stride))
    if halos.after:
        stop = min(stop, (inputs.stop + axis.padding.before - axis.span) // axis.stride + 1)
    interior = _piece(axis, range(first, stop)) if first < stop else None
    # Mirrored padding can repeat a neighbour's pixels.
    if (
        interior is None
        or interior.inputs.start < inputs.start
        or interior.inputs.stop > inputs.stop
    ):
        return Share(inputs, outputs, neighbours, halos, nothing, (whole,))
    rests = (range(outputs.start, first), range(stop, outputs.stop))
    borders = tuple([_piece(axis, rest) for rest in rests if rest])
    return Share(inputs, outputs, neighbours, halos, interior, borders)


def _neighbour(axis: Axis, rank: int) -> int | None:
    return rank % axis.ranks if axis.is_ring or 0 <= rank < axis.ranks else None


def _piece(axis: Axis, outputs: range) -> Piece:
    reach, size = axis.reach(outputs), axis.size
    if axis.is_ring:
        return Piece(outputs, reach, Sides(0, 0), Sides(0, 0))
    # The operator pads for itself, so a piece includes the pixels that its padding repeats.
    start, stop = min(max(reach.start, 0), size), min(max(reach.stop, 0), size)
    if reach.start < 0:
        stop = max(stop, axis.repeated(-reach.start))
    if reach.stop > size:
        start = min(start, size - axis.repeated(reach.stop - size))
    # If that moved the start back, whole strides lead from the padded start to the first window.
    skipped = max(ceil_div(reach.start - start, axis.stride), 0)
    padding = Sides(start - reach.start + skipped * axis.stride, max(reach.stop - stop, 0))
    surplus = Sides(skipped, max(stop - reach.stop, 0) // axis.stride)
    return Piece(outputs, range(start, stop), padding, surplus)


def _check_halo(axis: Axis, rank: int, neighbour: int, halo: int) -> None:
    held = len(shard_of(axis.size, axis.ranks, neighbour))
    if halo > held:
        raise ValueError(
            f"a shard is thinner than its halo: rank {rank} needs a halo of {halo} from rank "
            f"{neighbour}, which holds {held} of the sharded axis's {axis.size} pixels (the window "
            f"spans {axis.span}, with stride {axis.stride} and padding {tuple(axis.padding)}). "
            f"Shard a longer axis, use fewer than {axis.ranks} ranks, or use a smaller window."
        )
