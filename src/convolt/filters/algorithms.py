"""The ways to run a filter: with Triton, with Numba, or with torch's operators.

Each runs one *pass*: as a rule a single term, between tensors that do not overlap, in dtypes that
kernels take. Any other problem is made of such passes, in the same way for all three.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convolt.core.algorithm import Algorithm, Program
from convolt.core.devices import why_no_numba, why_no_triton
from convolt.core.dtypes import rounded
from convolt.core.reference import fold_inside
from convolt.core.torch_ops import without_padding
from convolt.core.views import Operand
from convolt.filters import reference
from convolt.filters.problem import (
    AXES,
    CONVERTED_DTYPES,
    FRAME,
    NO_SHORTCUT,
    SAMPLE,
    FilterProblem,
    PackedTaps,
    Tensors,
    Terms,
    grown,
)

_ROUNDING_COPIES = 3  # of a target's accumulator, which `reference.rounded` holds at once

# Torch works in blocks. On a CPU one should stay in cache between taps; elsewhere it should outlast
# a launch.
_CPU_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 2**18, 2**24
# An axis's input, its accumulator, and up to twice their elements both before and after a cast.
_LIVE_BLOCKS = 6
# More are summed in halves: over 300 equal taps, a float32 sum drifts by a 16-bit level.
_TAPS_AT_ONCE = 96
_MOST_HELD_TERMS = 3  # since a GPU keeps each in scratch between a volume's two launches


def with_results(problem: FilterProblem, program: Program) -> Program:
    """Around a program that fills targets: it returns them, and allocates them if given None."""
    batch, device, fill = problem.targets, problem.device.torch_device, program.run
    keeps_shapes = batch.shapes is problem.sources.shapes

    def run(
        _: Tensor, sources: Tensors, targets: Tensors | None, taps: Tensor, spans: Tensor
    ) -> Tensors:
        if targets is None:
            targets = batch.allocate(device, sources if keeps_shapes else None)
        fill(sources, targets, taps, spans)
        return targets

    return Program(run, program.workspace_bytes, program.builds)


class FilterAlgorithm(Algorithm[FilterProblem]):
    def takes_all_terms(self, problem: FilterProblem) -> bool:
        """In one pass."""
        return False

    def prepare_pass(self, problem: FilterProblem) -> Program:
        """A program that takes (sources, targets, taps, spans), and fills the targets."""
        raise NotImplementedError

    def prepare(self, problem: FilterProblem, config: None) -> Program:
        prepare = self._adding_terms if problem.margins is None else self._folding_margins
        return with_results(problem, prepare(problem))

    def _folding_margins(self, problem: FilterProblem) -> Program:
        """An adjoint: the gradient of the padded samples, whose margins are then folded in."""
        assert problem.margins is not None
        batch, modes, device = problem.targets, problem.modes, problem.device.torch_device
        padded = batch.packed(
            problem.acc_dtype, shapes=grown(problem.sources.shapes, problem.margins)
        )
        zeros = ("zeros",) * len(modes)
        inner = self._adding_terms(replace(problem, targets=padded, modes=zeros, margins=None))

        def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
            grads = padded.allocate(device)
            inner.run(sources, grads, taps, spans)
            for grad, target in zip(padded.views(grads), batch.views(targets), strict=True):
                if target.numel():
                    _fold(grad, target, modes)

        return Program(fill, padded.buffer_bytes + inner.workspace_bytes, inner.builds)

    def _adding_terms(self, problem: FilterProblem) -> Program:
        """Unless one pass takes all terms, the first fills a total. Each later one fills a second
        buffer, which is then added, or for a magnitude its square.

        A last pass casts the total to the targets, unless those can hold it themselves.
        """
        (count, *term_shape), batch = problem.taps.shape, problem.targets
        at_once = count if count > 1 and self.takes_all_terms(problem) else 1
        terms = count // at_once
        if terms == 1 and not problem.overlapping:
            return self._converting(problem)
        device, rank = problem.device.torch_device, len(problem.modes)
        scratch = batch.packed(batch.dtype if terms == 1 else problem.acc_dtype)
        casts = problem.overlapping or scratch.dtype != batch.dtype or len(batch.shapes) > 1
        term = replace(
            problem,
            taps=Operand.dense((at_once, *term_shape), problem.taps.dtype),
            overlapping=False,
            is_magnitude=problem.is_magnitude and terms == 1,
        )
        squares = problem.is_magnitude and terms > 1
        later = self._converting(replace(term, targets=scratch))
        first, identity = later if casts else self._converting(term), _identity(rank)
        passes = [first, *[later] * (terms - 1)]
        if casts:
            copy = replace(
                term,
                sources=scratch,
                taps=Operand.of(identity.taps),
                longest=(1,) * rank,
                shortcut=NO_SHORTCUT,
                is_magnitude=False,
            )
            passes.append(self._converting(copy))

        def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
            total = scratch.allocate(device, targets) if casts else targets
            addend = scratch.allocate(device, targets) if terms > 1 else ()
            first.run(sources, total, taps[:at_once], spans[:at_once])
            if squares:
                _whole(total).square_()
            for index in range(1, terms):
                later.run(sources, addend, taps[index : index + 1], spans[index : index + 1])
                whole, part = _whole(total), _whole(addend)
                whole.addcmul_(part, part) if squares else whole.add_(part)
            if squares:
                _whole(total).sqrt_()
            if casts:
                passes[-1].run(total, targets, *identity)

        held = scratch.buffer_bytes * (casts + (terms > 1))
        builds = tuple([build for each in passes for build in each.builds])
        return Program(fill, held + max([each.workspace_bytes for each in passes]), builds)

    def _converting(self, problem: FilterProblem) -> Program:
        """One pass, with a copy before or after it for a dtype that no kernel takes."""
        read, written = problem.sources, problem.targets
        copies_in, copies_out = read.dtype in CONVERTED_DTYPES, written.dtype in CONVERTED_DTYPES
        if not (copies_in or copies_out):
            return self.prepare_pass(problem)
        dtype, device, held = problem.acc_dtype, problem.device.torch_device, 0
        if copies_in:
            read = read.packed(dtype)
            held += read.buffer_size
        if copies_out:
            written = written.packed(dtype)
            held += written.buffer_size + _ROUNDING_COPIES * int(written.shapes.prod(1).max())
        inner = self.prepare_pass(replace(problem, sources=read, targets=written))

        def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
            if copies_in:
                sources = list(map(Tensor.copy_, read.allocate(device, sources), sources))
            accs = written.allocate(device, targets) if copies_out else targets
            inner.run(sources, accs, taps, spans)
            if copies_out:
                for target, acc in zip(targets, accs, strict=True):
                    target.copy_(reference.rounded(acc, target.dtype))

        return Program(fill, held * dtype.itemsize + inner.workspace_bytes, inner.builds)


class Triton(FilterAlgorithm):
    name = "triton"

    def why_not(self, problem: FilterProblem) -> str | None:
        return why_no_triton(problem.device)

    def takes_all_terms(self, problem: FilterProblem) -> bool:
        is_light = problem.terms <= _MOST_HELD_TERMS and max(problem.longest) <= _TAPS_AT_ONCE
        return is_light or bool(problem.shortcut.stencil_taps)

    def prepare_pass(self, problem: FilterProblem) -> Program:
        from convolt.filters import gpu

        return gpu.prepare(problem)


class Numba(FilterAlgorithm):
    name = "numba"

    def why_not(self, problem: FilterProblem) -> str | None:
        return why_no_numba(problem.device)

    def takes_all_terms(self, problem: FilterProblem) -> bool:
        return bool(problem.shortcut.stencil_taps)

    def prepare_pass(self, problem: FilterProblem) -> Program:
        from convolt.filters import cpu

        return cpu.prepare(problem)


class Torch(FilterAlgorithm):
    """Sums a block of a target one axis and one tap at a time.

    No convolution or matrix product is called, so there is no TF32, and no zero that could carry a
    NaN out of its footprint.
    """

    name = "torch"

    def prepare_pass(self, problem: FilterProblem) -> Program:
        dtype, outer = problem.acc_dtype, AXES - len(problem.modes)
        shapes = [_block_shape(problem, index) for index in range(len(problem.targets.shapes))]

        def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
            pairs = zip(problem.sources.views(sources), problem.targets.views(targets), strict=True)
            for index, (source, target) in enumerate(pairs):
                for block in itertools.product(*map(_cuts, target.shape, shapes[index])):
                    row = 0 if problem.shares_taps else index + block[SAMPLE].start
                    values = source[block[:outer]]
                    for axis, mode in enumerate(problem.modes):
                        own = taps[0, row, axis, : problem.longest[axis]], spans[0, row, axis]
                        place = outer + axis
                        values = _filter_axis(values, place, block[place], *own, mode, dtype)
                    target[block] = rounded(values, target.dtype)

        halvings = ((max(problem.longest) - 1) // _TAPS_AT_ONCE).bit_length()
        return Program(
            fill, (_LIVE_BLOCKS + halvings) * max(map(math.prod, shapes)) * dtype.itemsize
        )


@functools.cache
def _identity(axes: int) -> PackedTaps:
    taps = torch.ones((1, 1, axes, 1), dtype=torch.float32, device="cpu")
    return Terms(taps, taps[..., 0].int(), (1,) * axes).packed


def _whole(tensors: Tensors) -> Tensor:
    """One tensor with all the elements of a single one, or of a packed batch."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    return first.as_strided((first.untyped_storage().nbytes() // first.itemsize,), (1,), 0)


def _fold(padded: Tensor, target: Tensor, modes: tuple[str, ...]) -> None:
    """Add each pixel of the margins to the one that it stands for. Overwrites `padded`."""
    for axis, mode in enumerate(modes, AXES - len(modes)):
        size = target.shape[axis]
        padded = without_padding(padded, axis, mode, size, (padded.shape[axis] - size) // 2)
    target.copy_(padded)


def _block_shape(problem: FilterProblem, index: int) -> list[int]:
    """Only samples, frames and the outermost filtered axis are cut, so nothing is summed twice."""
    outer = AXES - len(problem.modes)
    shape: list[int] = problem.targets.shapes[index].tolist()
    inner = problem.sources.shapes[index, outer + 1 :].tolist()
    shape[outer + 1 :] = map(max, shape[outer + 1 :], inner)
    if not problem.shares_taps:
        shape[SAMPLE] = min(shape[SAMPLE], 1)
    is_cpu = problem.device.torch_device.type == "cpu"
    budget = _CPU_BLOCK_ELEMENTS if is_cpu else _DEVICE_BLOCK_ELEMENTS
    for place in (SAMPLE, FRAME, outer):
        if (elements := math.prod(shape)) > budget:
            shape[place] = max(shape[place] * budget // elements, 1)
    return shape


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, max(step, 1))]


def _filter_axis(
    values: Tensor,
    axis: int,
    results: slice,
    taps: Tensor,
    span: Tensor,
    mode: str,
    dtype: torch.dtype,
) -> Tensor:
    """Those `results` of filtering one axis. Taps on a device are used without being read."""
    count = results.stop - results.start
    length, before = span.tolist() if span.is_cpu else span
    weights: Any = taps[:length].tolist() if span.is_cpu else taps.to(dtype)
    positions = torch.arange(results.start, results.stop + len(weights) - 1, device=values.device)
    positions -= before

    def sum_taps(first: int, end: int) -> Tensor:
        acc: Tensor | None = None
        for tap in range(first, end):
            if (shift := (tap - first) % count) == 0:  # in steps, or the taps could dwarf the block
                reached = positions[tap : min(tap + count, end) + count - 1]
                reach = _gather(values, axis, reached, mode).to(dtype)
            shifted, weight = reach.narrow(axis, shift, count), weights[tap]
            if not span.is_cpu:
                product = torch.where(tap < length, shifted * weight, 0)
                acc = product if acc is None else acc.add_(product)
            else:
                acc = shifted * weight if acc is None else acc.add_(shifted, alpha=weight)
        assert acc is not None
        return acc

    return _in_halves(sum_taps, 0, len(weights))


def _in_halves(sum_taps: Callable[[int, int], Tensor], first: int, end: int) -> Tensor:
    if end - first <= _TAPS_AT_ONCE:
        return sum_taps(first, end)
    middle = (first + end) // 2
    return _in_halves(sum_taps, first, middle).add_(_in_halves(sum_taps, middle, end))


def _gather(values: Tensor, axis: int, positions: Tensor, mode: str) -> Tensor:
    size, dtype = values.shape[axis], values.dtype
    if dtype is torch.uint16:  # torch cannot index it on every device
        values = values.view(torch.int16)
    inside = fold_inside(positions, size, mode).clamp(0, size - 1)
    index: list[slice | Tensor] = [slice(None)] * AXES
    index[axis] = inside
    gathered = values[tuple(index)]
    if mode == "zeros":
        gathered.masked_fill_((inside != positions).view(-1, *[1] * (AXES - 1 - axis)), 0)
    return gathered.view(dtype)
