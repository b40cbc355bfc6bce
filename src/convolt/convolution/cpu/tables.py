"""Where a convolution's pixels and taps lie in flat memory: the tables of `kernels.Job`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import dense_strides

Table = NDArray[np.int64]

_LOAD_COST = 3  # of a register that straddles two cache lines, in MACs


class Phase(NamedTuple):
    """Evenly spaced pixels of a tensor's axis, which are neighbours in flat memory."""

    first: int  # in the tensor
    start: int  # in flat memory
    length: int


class Tap(NamedTuple):
    number: int  # in the weight
    phase: int  # of the source
    shift: int


class Axis(NamedTuple):
    pixels: int  # in flat memory, padding included
    source_step: int
    sources: tuple[Phase, ...]
    target_step: int
    targets: tuple[Phase, ...]  # the first is the longest
    taps: tuple[tuple[Tap, ...], ...]  # for each target


def forward_axis(size: int, outputs: int, taps: int, stride: int, dilation: int, pad: int) -> Axis:
    """The source is the input, split into the phases that some tap reads."""
    reaches = [divmod(tap * dilation, stride) for tap in range(taps)]
    phases = {rest: number for number, rest in enumerate(sorted({rest for _, rest in reaches}))}
    pixels, sources = outputs + reaches[-1][0], []
    for rest in phases:
        start = max(ceil_div(pad - rest, stride), 0)
        end = min(ceil_div(size + pad - rest, stride), pixels)
        sources.append(Phase(start * stride + rest - pad, start, max(end - start, 0)))
    reads = tuple(Tap(tap, phases[rest], shift) for tap, (shift, rest) in enumerate(reaches))
    return Axis(pixels, stride, tuple(sources), 1, (Phase(0, 0, outputs),), (reads,))


def adjoint_axis(size: int, outputs: int, taps: int, stride: int, dilation: int, pad: int) -> Axis:
    """The source is the output's gradient. Each phase of the input has taps of its own."""
    targets = tuple(Phase(i, 0, ceil_div(size - i, stride)) for i in range(min(stride, size)))
    lowest, highest = (pad - (taps - 1) * dilation) // stride, ceil_div(pad, stride)  # shifts
    reads: list[list[Tap]] = [[] for _ in targets]
    for tap in range(taps):
        if (phase := (tap * dilation - pad) % stride) < size:
            reads[phase].append(Tap(tap, 0, (phase + pad - tap * dilation) // stride - lowest))
    pixels, first = targets[0].length + highest - lowest, max(lowest, 0)
    source = Phase(first, first - lowest, max(min(outputs, pixels + lowest) - first, 0))
    return Axis(pixels, 1, (source,), stride, targets, tuple(map(tuple, reads)))


class Flat(NamedTuple):
    """The layout of flat planes. Each phase of the source is one box of `lengths`."""

    axes: tuple[Axis, ...]
    lanes: int  # of a register
    bundle: int  # registers
    along: int  # the axis of the bundles and chains

    @classmethod
    def of(cls, axes: Sequence[Axis], lanes: int, bundle: int) -> "Flat":
        choices = (cls(tuple(axes), lanes, bundle, along) for along in range(len(axes)))
        return min(choices, key=cls._cost)

    def _cost(self) -> float:
        """Of a tap, counting the registers that overhang, and the loads that start each chain."""
        reads, count = self.axes[self.along].taps[0], self.counts[self.along]
        starts = len(self.chains(self.along, reads)) / len(reads) if reads else 1
        return round_up(count, self.bundle) / count * (1 + _LOAD_COST * starts)

    @property
    def counts(self) -> list[int]:
        """Of the registers that cover a target, along each axis."""
        *outer, row = (axis.targets[0].length for axis in self.axes)
        return [*outer, ceil_div(row, self.lanes)]

    @property
    def lengths(self) -> list[int]:
        """In registers, with room for whole bundles."""
        *outer, row = (axis.pixels for axis in self.axes)
        lengths = [*outer, ceil_div(row, self.lanes)]
        whole = round_up(self.counts[self.along], self.bundle)
        lengths[self.along] = max(lengths[self.along], whole)
        return lengths

    @property
    def gaps(self) -> list[int]:
        """In elements, between neighbouring registers along each axis."""
        return [pitch * self.lanes for pitch in dense_strides(self.lengths)]

    @property
    def pitches(self) -> list[int]:
        """In elements, between neighbouring pixels along each axis."""
        return [*self.gaps[:-1], 1]

    @property
    def target_size(self) -> int:
        return math.prod(self.lengths) * self.lanes

    @property
    def source_size(self) -> int:
        return math.prod(len(axis.sources) for axis in self.axes) * self.target_size

    def chains(self, axis: int, reads: Sequence[Tap]) -> list[list[Tap]]:
        if axis != self.along or axis == len(self.axes) - 1:  # taps of a row are no register apart
            return [[tap] for tap in reads]
        ordered = enumerate(sorted(reads, key=lambda tap: (tap.phase, tap.shift)))
        runs = itertools.groupby(ordered, lambda each: (each[1].phase, each[1].shift - each[0]))
        return [[tap for _, tap in run] for _, run in runs]


def source_runs(flat: Flat, strides: Sequence[int]) -> Table:
    """For a source with these spatial strides."""
    steps = [axis.source_step for axis in flat.axes]
    boxes = enumerate(itertools.product(*(axis.sources for axis in flat.axes)))
    return np.concatenate([_runs(flat, phases, steps, strides, box) for box, phases in boxes])


def target_tables(flat: Flat, kernel: Sequence[int], strides: Sequence[int]) -> tuple[Table, ...]:
    """For a target with these spatial strides: its runs, the chains, their taps, and the parts."""
    axes, pitches = flat.axes, flat.pitches
    steps = [axis.target_step for axis in axes]
    boxes = [flat.target_size * each for each in dense_strides([len(a.sources) for a in axes])]
    runs, chains, parts = [], [], [(0, 0)]
    indices: list[list[int]] = []
    for part in itertools.product(*(zip(axis.targets, axis.taps, strict=True) for axis in axes)):
        phases, reads = zip(*part, strict=True)
        runs.append(_runs(flat, phases, steps, strides, 0))
        for links in itertools.product(*itertools.starmap(flat.chains, enumerate(reads))):
            heads = zip(links, boxes, pitches, strict=True)
            offset = sum(taps[0].phase * box + taps[0].shift * pitch for taps, box, pitch in heads)
            chains.append((offset, len(indices), len(indices) + len(links[flat.along])))
            indices += [[tap.number for tap in taps] for taps in itertools.product(*links)]
        parts.append((len(chains), parts[-1][1] + len(runs[-1])))
    return (
        np.concatenate(runs),
        np.array(chains, np.int64).reshape(-1, 3),
        np.array(indices, np.int64).reshape(-1, len(axes)) @ dense_strides(kernel),
        np.array(parts, np.int64),
    )


def covers(flat: Flat, exact: bool) -> tuple[Table, Table]:
    """The bundles, and the lone registers. An `exact` cover holds only real rows."""
    counts, row = flat.counts, flat.axes[-1].targets[0].length
    count = bundled = counts[flat.along]
    if exact:
        whole = row // flat.lanes if flat.along == len(counts) - 1 else count
        bundled = whole - whole % flat.bundle

    def cover(along: range) -> Table:
        indices = [np.array(along if a == flat.along else range(n)) for a, n in enumerate(counts)]
        starts = _outer_sum([each * gap for each, gap in zip(indices, flat.gaps, strict=True)])
        real = np.minimum(row - indices[-1] * flat.lanes, flat.lanes).astype(np.int64)
        return np.stack([starts, np.resize(real, len(starts))], 1)

    return cover(range(0, bundled, flat.bundle)), cover(range(bundled, count))


def _outer_sum(terms: Sequence[Sequence[int] | Table]) -> Table:
    """Of one term from each axis, in every combination."""
    arrays = (np.asarray(each, np.int64) for each in terms)
    return functools.reduce(np.add.outer, arrays, np.zeros((), np.int64)).ravel()


def _runs(
    flat: Flat, phases: Sequence[Phase], steps: Sequence[int], strides: Sequence[int], box: int
) -> Table:
    """One for each row of a box."""
    indices = [*(np.arange(phase.length) for phase in phases[:-1]), np.zeros(1, np.int64)]
    axes = list(zip(phases, indices, steps, strides, flat.pitches, strict=True))
    in_plane = _outer_sum([(phase.first + i * step) * stride for phase, i, step, stride, _ in axes])
    in_flat = _outer_sum([(phase.start + i) * pitch for phase, i, _, _, pitch in axes])
    lengths = np.full_like(in_flat, phases[-1].length)
    return np.stack([in_plane, in_flat + box * flat.target_size, lengths], 1)
