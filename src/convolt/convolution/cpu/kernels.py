"""The three passes of a convolution on the CPU, one *plane* at a time: one channel of one sample.

A plane is copied to flat scratch memory, with its zero padding and with each phase of a stride
apart. A tap is then a constant offset, so the kernels know nothing of rank, stride or dilation.

Work goes by *bundles* of SIMD registers that lie a gap apart, and by *chains* of taps that do. From
one tap of a chain to the next, a bundle slides on by one register, so it needs only one new load.
Between bundles the next planes are prefetched, so that their copies need not wait for memory.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from convolt.core.devices import CPU_LINE_BYTES
from convolt.device.cpu import vectors
from convolt.device.cpu.casts import call_llvm
from convolt.device.cpu.compiler import HAS_MASK_REGISTERS, REGISTER_BYTES, inlined, operation
from convolt.device.cpu.launch import claims
from convolt.device.cpu.pointers import Pointer, address_of, clear, pointer_to, prefetch
from convolt.device.cpu.vectors import (
    add,
    add_lanes,
    half_zeros,
    lanes,
    load,
    multiply_add,
    splat,
    store,
    zeros,
)

BUNDLE = 8  # accumulators that keep two FMA units busy; faster than 4 even where some spill
_BLOCK = 1024  # bundles, whose sum loses little in the operands' dtype

Array = Any


class Planes(NamedTuple):
    """A tensor's planes, and where their pixels lie in flat memory."""

    sample_stride: int
    channel_stride: int
    channels: int  # of a group
    step: int  # between the tensor's pixels of one run
    runs: Array  # rows of (offset in the plane, offset in flat memory, pixels)
    lines: int  # of the cache, to prefetch for each bundle


class Job(NamedTuple):
    source: Planes  # over which the taps slide
    target: Planes  # the result; for a weight gradient, the output's gradient
    source_size: int  # elements of one flat plane
    target_size: int
    gap: int  # elements between the registers of a bundle
    taps: int
    chains: Array  # rows of (offset, first tap, end of the taps)
    tap_indices: Array  # of the chains' taps, within a filter
    parts: Array  # (first chain, first run) for each phase of the target, and then their ends
    bundles: Array  # rows of (offset, lanes that hold the target), which cover a flat target
    singles: Array  # the same of lone registers, for a cover that must not overhang
    samples: int
    groups: int
    chunk: int  # target channels of one task
    tasks_per_claim: int
    scratch_size: int
    filter_strides: tuple[int, int, int]  # in the weight: of a group, a target and a source channel


def convolve(
    job: Job,
    unclaimed: Pointer,
    flat: Pointer,
    source_start: Pointer,
    target_start: Pointer,
    weights: Pointer,
    bias: Pointer,
    has_bias: bool,
) -> None:
    """Fill the target of a forward pass or an input gradient."""
    source, target = job.source, job.target
    clear(flat, job.scratch_size)
    results = flat + source.channels * job.source_size
    chunks = -(-target.channels // job.chunk)
    for task in claims(unclaimed, job.samples * job.groups * chunks, job.tasks_per_claim):
        sample, group = divmod(task // chunks, job.groups)
        _stage_group(job, source_start, sample, group, flat)
        following = source_start + _offset(source, sample, (group + 1) * source.channels)
        first = task % chunks * job.chunk
        for member in range(first, min(first + job.chunk, target.channels)):
            channel = group * target.channels + member
            plane = target_start + _offset(target, sample, channel)
            filters = weights + (group * job.filter_strides[0] + member * job.filter_strides[1])
            own_bias = bias[channel] if has_bias else 0
            for part in range(len(job.parts) - 1):
                _sum_taps(job, part, flat, filters, results, following, plane)
                first_run, end_run = job.parts[part, 1], job.parts[part + 1, 1]
                _copy_runs(target, first_run, end_run, plane, results, False, own_bias)


def weight_grad(
    job: Job,
    unclaimed: Pointer,
    flat: Pointer,
    source_start: Pointer,
    target_start: Pointer,
    totals: Pointer,
) -> None:
    """Add to the float64 weight gradient."""
    source, target = job.source, job.target
    clear(flat, job.scratch_size)
    grads = flat + source.channels * job.source_size
    chunks = -(-target.channels // job.chunk)
    for task in claims(unclaimed, job.groups * chunks, job.tasks_per_claim):
        group, first = task // chunks, task % chunks * job.chunk
        for sample in range(job.samples):  # in order, so that threads do not change the bits
            _stage_group(job, source_start, sample, group, flat)
            is_last = sample + 1 >= job.samples
            next_sample, next_group = (0, group + 1) if is_last else (sample + 1, group)
            for member in range(first, min(first + job.chunk, target.channels)):
                channel = group * target.channels + member
                _stage(target, target_start + _offset(target, sample, channel), grads)
                ahead = (
                    source_start + _offset(source, next_sample, next_group * source.channels),
                    target_start + _offset(target, next_sample, next_group * target.channels),
                )
                for plane in range(source.channels):
                    values = flat + plane * job.source_size
                    into = totals + (channel * source.channels + plane) * job.taps
                    _sum_pixels(job, job.bundles, zeros(flat, BUNDLE), values, grads, into, ahead)
                    _sum_pixels(job, job.singles, zeros(flat, 1), values, grads, into, ahead)


@inlined
def _sum_taps(
    job: Job,
    part: int,
    flat: Pointer,
    filters: Pointer,
    results: Pointer,
    next_source: Pointer,
    target: Pointer,
) -> None:
    chains, tap_indices = _pointer(job.chains), _pointer(job.tap_indices)
    first_chain, end_chain = job.parts[part, 0], job.parts[part + 1, 0]
    gap, one = job.gap, zeros(flat, 1)
    for bundle in range(len(job.bundles)):
        _prefetch_lines(job.source, next_source, part * len(job.bundles) + bundle)
        _prefetch_lines(job.target, target, part * len(job.bundles) + bundle)
        start, acc = job.bundles[bundle, 0], zeros(flat, BUNDLE)
        for plane in range(job.source.channels):
            weights = filters + plane * job.filter_strides[2]
            for chain in range(first_chain, end_chain):
                place = flat + (plane * job.source_size + start + chains[3 * chain])
                values = load_bundle(place, gap, acc)
                for tap in range(chains[3 * chain + 1], chains[3 * chain + 2]):
                    acc = multiply_add(values, weights[tap_indices[tap]], acc)
                    values, place = slid(values, load(place + BUNDLE * gap, one)), place + gap
        store_bundle(results + start, gap, acc)


@inlined
def _sum_pixels(
    job: Job,
    cover: Array,
    like: Any,
    flat: Pointer,
    grads: Pointer,
    totals: Pointer,
    ahead: tuple[Pointer, Pointer],
) -> None:
    """Lanes past the end of a row are left out, since their zero gradient would spread a NaN."""
    chains, tap_indices = _pointer(job.chains), _pointer(job.tap_indices)
    gap, one = job.gap, zeros(flat, 1)
    accumulators = grads + job.target_size  # a register for each tap
    reach = lanes(like) // lanes(one) * gap
    for block in range(0, len(cover), _BLOCK):
        for bundle in range(block, min(block + _BLOCK, len(cover))):
            if lanes(like) > lanes(one):
                _prefetch_lines(job.source, ahead[0], bundle)
                _prefetch_lines(job.target, ahead[1], bundle)
            start, real_lanes = cover[bundle, 0], cover[bundle, 1]
            grad = load_bundle(grads + start, gap, like)
            for chain in range(len(job.chains)):
                place = flat + (start + chains[3 * chain])
                values = load_bundle(place, gap, like)
                for tap in range(chains[3 * chain + 1], chains[3 * chain + 2]):
                    acc = accumulators + tap * lanes(one)
                    store(acc, add_products(load(acc, one), values, grad, real_lanes))
                    values, place = slid(values, load(place + reach, one)), place + gap
        for tap in range(job.taps):
            acc = accumulators + tap * lanes(one)
            add_lanes(totals + tap_indices[tap], load(acc, one))
            store(acc, one)


@inlined
def _prefetch_lines(planes: Planes, plane: Pointer, bundle: int) -> None:
    for line in range(bundle * planes.lines, (bundle + 1) * planes.lines):
        prefetch(address_of(plane) + line * CPU_LINE_BYTES)


@inlined
def _stage_group(job: Job, start: Pointer, sample: int, group: int, flat: Pointer) -> None:
    source = job.source
    for member in range(source.channels):
        plane = start + _offset(source, sample, group * source.channels + member)
        _stage(source, plane, flat + member * job.source_size)


@inlined
def _stage(planes: Planes, plane: Pointer, flat: Pointer) -> None:
    """The padding is never written, so it keeps the zeros that the kernel began with."""
    _copy_runs(planes, 0, len(planes.runs), plane, flat, True, -0.0)


@inlined
def _copy_runs(
    planes: Planes, first: int, end: int, plane: Pointer, flat: Pointer, inward: bool, plus: float
) -> None:
    """From a plane to flat memory if `inward`; else back, adding `plus`."""
    runs, step = _pointer(planes.runs), planes.step
    wide, narrow = splat(zeros(flat, 1), plus), splat(zeros(flat, 0), plus)
    half = splat(half_zeros(wide), plus)
    for run in range(first, end):
        in_plane, in_flat = plane + runs[3 * run], flat + runs[3 * run + 1]
        count = runs[3 * run + 2]
        if step == 1 and count >= lanes(wide):
            _copy(in_plane, 1, in_flat, count, inward, wide)
        elif step == 2 and count >= lanes(wide):
            _copy(in_plane, 2, in_flat, count, inward, wide)
        elif step == 1 and count >= lanes(half):
            _copy(in_plane, 1, in_flat, count, inward, half)
        else:
            for pixel in range(count):
                _move(in_plane + pixel * step, 1, in_flat + pixel, inward, narrow)


@inlined
def _copy(plane: Pointer, step: int, flat: Pointer, count: int, inward: bool, plus: Any) -> None:
    pixel, last = 0, count - lanes(plus)
    while pixel < last:
        _move(plane + pixel * step, step, flat + pixel, inward, plus)
        pixel += lanes(plus)
    _move(plane + last * step, step, flat + last, inward, plus)  # it overlaps the one before


@inlined
def _move(plane: Pointer, step: int, flat: Pointer, inward: bool, plus: Any) -> None:
    """One vector, between a tensor's pixels at a step of 1 or 2 and flat memory."""
    if inward:
        store(flat, load(plane, plus) if step == 1 else load_alternate(plane, plus))
    elif step == 1:
        store(plane, add(load(flat, plus), plus))
    else:
        store_alternate(plane, add(load(flat, plus), plus))


@inlined
def _offset(planes: Planes, sample: int, channel: int) -> int:
    return sample * planes.sample_stride + channel * planes.channel_stride


@inlined
def _pointer(array: Array) -> Any:
    return pointer_to(array.ctypes.data, array.dtype)


@operation(returns="like")
def load_bundle(
    builder: ir.IRBuilder, pointer: ir.Value, gap: ir.Value, like: ir.Value
) -> ir.Value:
    """Register `i` of a vector like the one given comes from `pointer + i * gap`."""
    register = _register_type(like)
    places = vectors.spaced(builder, pointer, gap, like.type.count // register.count)
    return _joined(builder, [vectors.read(builder, place, register) for place in places])


@operation()
def store_bundle(builder: ir.IRBuilder, pointer: ir.Value, gap: ir.Value, vector: ir.Value) -> None:
    registers = _registers(builder, vector)
    for index, place in enumerate(vectors.spaced(builder, pointer, gap, len(registers))):
        vectors.write(builder, place, registers[index])


@operation(returns="like")
def load_alternate(builder: ir.IRBuilder, pointer: ir.Value, like: ir.Value) -> ir.Value:
    """Every second element. Nothing past the last of them is read."""
    count = like.type.count
    halves = [vectors.read(builder, place, like.type) for place in _halves(builder, pointer, count)]
    chosen = [index + (index >= count) for index in range(0, 2 * count, 2)]
    return builder.shuffle_vector(*halves, vectors.int32_vector(chosen))


@operation()
def store_alternate(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    """To every second element. Those between are written back, so no other thread may own them."""
    count = vector.type.count
    places = _halves(builder, pointer, count)
    halves = [vectors.read(builder, place, vector.type) for place in places]
    for place, half, first in zip(places, halves, (0, count - 1), strict=True):
        indices = enumerate(range(first, first + count))
        chosen = vectors.int32_vector(lane if i % 2 else count + i // 2 for lane, i in indices)
        vectors.write(builder, place, builder.shuffle_vector(half, vector, chosen))


@operation(returns="vector")
def slid(builder: ir.IRBuilder, vector: ir.Value, register: ir.Value) -> ir.Value:
    """Without its first register, and with another after its last."""
    return _joined(builder, [*_registers(builder, vector)[1:], register])


@operation(returns="total")
def add_products(
    builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value, real_lanes: ir.Value
) -> ir.Value:
    """One register, plus the products of two vectors' registers in its first `real_lanes`."""
    pairs = list(zip(_registers(builder, left), _registers(builder, right), strict=True))
    acc = total if HAS_MASK_REGISTERS else builder.fmul(*pairs.pop(0))
    for pair in pairs:
        acc = call_llvm(builder, "fmuladd", *pair, acc)
    limit = vectors.broadcast_int32(builder, real_lanes, total.type.count)
    is_real = builder.icmp_signed("<", vectors.int32_vector(range(total.type.count)), limit)
    if HAS_MASK_REGISTERS:
        return builder.select(is_real, acc, total)
    # LLVM would turn that choice into AVX's masked store, which takes a dozen clocks on Zen.
    return builder.fadd(total, builder.select(is_real, acc, acc.type(None)))


def _register_type(vector: ir.Value) -> ir.VectorType:
    itemsize = 8 if vector.type.element == ir.DoubleType() else 4
    return ir.VectorType(vector.type.element, REGISTER_BYTES // itemsize)


def _registers(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return vectors.split(builder, vector, _register_type(vector).count)


def _halves(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> list[ir.Value]:
    """The places of two vectors that share one element."""
    return vectors.spaced(builder, pointer, ir.IntType(64)(lanes - 1), 2)


def _joined(builder: ir.IRBuilder, registers: list[ir.Value]) -> ir.Value:
    """Of a power of two of registers. LLVM takes them apart again at no cost."""
    while len(registers) > 1:
        both = vectors.int32_vector(range(2 * registers[0].type.count))
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [builder.shuffle_vector(low, high, both) for low, high in pairs]
    return registers[0]
