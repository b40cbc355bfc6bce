"""The three passes of a convolution on the CPU, one channel's plane at a time.

A plane is copied to flat scratch memory, with its zero padding and with each phase of a stride
apart. A tap is then a constant offset, so the kernels know nothing of rank, stride or dilation.

Work goes by *bundles* of registers that lie a gap apart, and by *chains* of taps that do. From one
tap of a chain to the next, a bundle slides on by one register, so it needs only one new load.
"""

from typing import Any, NamedTuple

from convolt.kernels.cpu.arithmetic import add_lanes
from convolt.kernels.cpu.bundles import add_products, load_bundle, slid, store_bundle
from convolt.kernels.cpu.compiler import REGISTERS, inlined
from convolt.kernels.cpu.pointers import Pointer, claim, clear, pointer_to
from convolt.kernels.cpu.vectors import add, lanes, load, multiply_add, splat, store, zeros

BUNDLE = REGISTERS // 4  # two bundles are live at once
_BLOCK = 1024  # bundles, whose sum loses little in the operands' dtype

Array = Any


class Planes(NamedTuple):
    """A tensor's planes, and where their cells lie in flat memory."""

    sample_stride: int
    channel_stride: int
    channels: int  # of a group
    step: int  # between the tensor's cells of one run
    runs: Array  # rows of (offset in the plane, offset in flat memory, cells)


class Job(NamedTuple):
    source: Planes  # over which the taps slide
    target: Planes  # the result; for a weight gradient, the output's gradient
    source_cells: int  # of one flat plane
    target_cells: int
    gap: int
    taps: int
    chains: Array  # rows of (offset, first tap, end of the taps)
    parts: Array  # rows of (first chain, first run of the target); a last row holds their ends
    bundles: Array  # rows of (offset, lanes that hold the target), which cover a flat target
    singles: Array  # the same of lone registers, for a cover that must not overhang
    samples: int
    groups: int
    chunk: int  # target channels of one task
    scratch_cells: int


def convolve(
    job: Job,
    unclaimed: Pointer,
    flat: Pointer,
    source_start: Pointer,
    target_start: Pointer,
    weights: Pointer,
    bias: Pointer,
) -> None:
    """Fill the target. `weights` is (target channel, source channel of the group, tap)."""
    source, target = job.source, job.target
    clear(flat, job.scratch_cells)
    sums = flat + source.channels * job.source_cells
    chunks = -(-target.channels // job.chunk)
    while True:
        task = claim(unclaimed, 1)
        if task >= job.samples * job.groups * chunks:
            return
        sample, group = divmod(task // chunks, job.groups)
        _stage_group(job, source_start, sample, group, flat)
        first = task % chunks * job.chunk
        for member in range(first, min(first + job.chunk, target.channels)):
            channel = group * target.channels + member
            plane = target_start + _offset(target, sample, channel)
            filters = weights + channel * source.channels * job.taps
            for part in range(len(job.parts) - 1):
                _sum_taps(job, flat, filters, job.parts[part, 0], job.parts[part + 1, 0], sums)
                for run in range(job.parts[part, 1], job.parts[part + 1, 1]):
                    there, here = plane + target.runs[run, 0], sums + target.runs[run, 1]
                    _copy(here, 1, there, target.step, target.runs[run, 2], bias[channel])


def correlate(
    job: Job,
    unclaimed: Pointer,
    flat: Pointer,
    source_start: Pointer,
    target_start: Pointer,
    totals: Pointer,
) -> None:
    """Add to the float64 weight gradient."""
    source, target = job.source, job.target
    clear(flat, job.scratch_cells)
    grads = flat + source.channels * job.source_cells
    sums = grads + job.target_cells  # a register for each tap
    chunks = -(-target.channels // job.chunk)
    while True:
        task = claim(unclaimed, 1)
        if task >= job.groups * chunks:
            return
        group, first = task // chunks, task % chunks * job.chunk
        for sample in range(job.samples):  # in order, so that threads do not change the bits
            _stage_group(job, source_start, sample, group, flat)
            for member in range(first, min(first + job.chunk, target.channels)):
                channel = group * target.channels + member
                _stage(target, target_start + _offset(target, sample, channel), grads)
                for plane in range(source.channels):
                    cells = flat + plane * job.source_cells
                    into = totals + (channel * source.channels + plane) * job.taps
                    _sum_cells(job, job.bundles, zeros(flat, BUNDLE), cells, grads, sums, into)
                    _sum_cells(job, job.singles, zeros(flat, 1), cells, grads, sums, into)


@inlined
def _sum_taps(
    job: Job, flat: Pointer, filters: Pointer, first_chain: int, end_chain: int, sums: Pointer
) -> None:
    chains, gap, one = _pointer(job.chains), job.gap, zeros(flat, 1)
    for bundle in range(len(job.bundles)):
        start, total = job.bundles[bundle, 0], zeros(flat, BUNDLE)
        for plane in range(job.source.channels):
            weights = filters + plane * job.taps
            for chain in range(first_chain, end_chain):
                place = flat + (plane * job.source_cells + start + chains[3 * chain])
                cells = load_bundle(place, gap, total)
                for tap in range(chains[3 * chain + 1], chains[3 * chain + 2]):
                    total = multiply_add(cells, weights[tap], total)
                    cells, place = slid(cells, load(place + BUNDLE * gap, one)), place + gap
        store_bundle(sums + start, gap, total)


@inlined
def _sum_cells(
    job: Job, cover: Array, like: Any, flat: Pointer, grads: Pointer, sums: Pointer, totals: Pointer
) -> None:
    """Lanes past the end of a row are left out, since their zero gradient would spread a NaN."""
    chains, gap, one = _pointer(job.chains), job.gap, zeros(flat, 1)
    reach = lanes(like) // lanes(one) * gap
    for block in range(0, len(cover), _BLOCK):
        for bundle in range(block, min(block + _BLOCK, len(cover))):
            start, real_lanes = cover[bundle, 0], cover[bundle, 1]
            grad = load_bundle(grads + start, gap, like)
            for chain in range(len(job.chains)):
                place = flat + (start + chains[3 * chain])
                cells = load_bundle(place, gap, like)
                for tap in range(chains[3 * chain + 1], chains[3 * chain + 2]):
                    kept = sums + tap * lanes(one)
                    store(kept, add_products(load(kept, one), cells, grad, real_lanes))
                    cells, place = slid(cells, load(place + reach, one)), place + gap
        for tap in range(job.taps):
            kept = sums + tap * lanes(one)
            add_lanes(totals + tap, load(kept, one))
            store(kept, one)


@inlined
def _stage_group(job: Job, start: Pointer, sample: int, group: int, flat: Pointer) -> None:
    source = job.source
    for member in range(source.channels):
        plane = start + _offset(source, sample, group * source.channels + member)
        _stage(source, plane, flat + member * job.source_cells)


@inlined
def _stage(planes: Planes, plane: Pointer, flat: Pointer) -> None:
    """The padding is never written, so it keeps the zeros that the kernel began with."""
    runs = planes.runs
    for run in range(len(runs)):
        _copy(plane + runs[run, 0], planes.step, flat + runs[run, 1], 1, runs[run, 2], -0.0)


@inlined
def _copy(
    source: Pointer, source_step: int, target: Pointer, target_step: int, cells: int, plus: float
) -> None:
    wide = splat(zeros(source, 1), plus)
    if source_step == 1 and target_step == 1 and cells >= lanes(wide):
        for start in range(0, cells, lanes(wide)):
            cell = min(start, cells - lanes(wide))  # the last register overlaps the one before
            store(target + cell, add(load(source + cell, wide), wide))
    else:
        narrow = splat(zeros(source, 0), plus)
        for cell in range(cells):
            store(
                target + cell * target_step, add(load(source + cell * source_step, narrow), narrow)
            )


@inlined
def _offset(planes: Planes, sample: int, channel: int) -> int:
    return sample * planes.sample_stride + channel * planes.channel_stride


@inlined
def _pointer(array: Array) -> Any:
    return pointer_to(array.ctypes.data, array.dtype)
