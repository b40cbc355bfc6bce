"""Padding that torch's convolution cannot do, written out in memory, and its adjoint.

Borders are copied in slices, not gathered by index: the adjoint then needs no atomics, and neither
direction has a limit on the width or on the number of samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from convolt.problems.conv import ConvProblem
from convolt.problems.operand import Operand
from convolt.runtime.pages import prefer_huge_pages


class BorderRun(NamedTuple):
    """Neighbouring border cells whose sources are neighbours too, or one and the same cell."""

    axis: int
    start: int  # both count from the padded tensor's first cell
    source: int  # the lowest source
    length: int
    direction: int  # 1, -1 for a mirror image, or 0 for one repeated cell

    def border(self, padded: Tensor) -> Tensor:
        return padded.narrow(self.axis, self.start, self.length)

    def sources(self, padded: Tensor) -> Tensor:
        return padded.narrow(self.axis, self.source, self.length if self.direction else 1)

    def oriented(self, cells: Tensor) -> Tensor:
        return cells.flip(self.axis) if self.direction < 0 and self.length > 1 else cells

    def fill(self, padded: Tensor) -> None:
        self.border(padded).copy_(self.oriented(self.sources(padded)))

    def add_to_sources(self, padded: Tensor) -> None:
        border = self.border(padded)
        images = self.oriented(border) if self.direction else border.sum(self.axis, keepdim=True)
        self.sources(padded).add_(images)


class WrittenPadding:
    """Splits a window's padding into the part that torch does and the part to write out."""

    def __init__(self, problem: ConvProblem, *, leaves_zeros: bool = False) -> None:
        """`leaves_zeros` is for a pass that takes unequal zero padding too."""
        window, input = problem.window, problem.input
        shape, whole = list(input.shape), list(input.shape)
        interior = [slice(None), slice(None)]
        left_to_torch = []
        self._runs: list[BorderRun] = []
        self._zeros: list[tuple[slice, ...]] = []
        for index, mode in enumerate(window.mode):
            axis = index + 2
            length, outputs = input.shape[axis], problem.output.shape[axis]
            before, stride, span = window.before[index], window.stride[index], window.span[index]
            after = (outputs - 1) * stride + span - before - length  # as far as is really read
            reads_border = before > 0 or after > 0
            torch_outputs = (length + 2 * before - span) // stride + 1
            is_zeros = mode == "zeros" and not (problem.history and index == 0)
            if (leaves_zeros or torch_outputs == outputs) and (is_zeros or not reads_border):
                left_to_torch.append(before)
                interior.append(slice(None))
                continue
            left_to_torch.append(0)
            interior.append(slice(before, before + length))
            shape[axis] = before + length + after
            whole[axis] = before + length + max(after, 0)
            if mode == "zeros":
                borders = slice(0, before), slice(before + length, whole[axis])
                outer = (slice(None),) * axis
                self._zeros += [(*outer, each) for each in borders if each.start < each.stop]
            else:
                self._runs += border_runs(axis, mode, length, before, -before, 0)
                self._runs += border_runs(axis, mode, length, before, length, length + after)

        self.left_to_torch = tuple(left_to_torch)
        self.shape = tuple(shape)  # of the tensor that torch sees
        self.is_needed = any(part != slice(None) for part in interior)
        # Cells past the last window are cut off late, since a border may take its values from them.
        channels_last = input.strides[1] < input.strides[-1]
        self._whole = Operand.dense(tuple(whole), channels_last=channels_last)
        self._interior = tuple(interior)
        self._is_cpu = problem.device.torch_device.type == "cpu"
        self._read = tuple([slice(0, length) for length in shape])

    def pad(self, input: Tensor, history: Tensor | None = None) -> Tensor:
        padded = input.new_empty_strided(self._whole.shape, self._whole.strides)
        if padded.is_cpu:
            prefer_huge_pages(padded, padded.nbytes)
            for border in self._zeros:
                padded[border].zero_()
        elif self._zeros:
            padded.zero_()  # in one launch
        padded[self._interior] = input
        if history is not None:
            start = self._interior[2].start
            frames = slice(start - history.shape[2], start)
            padded[(*self._interior[:2], frames, *self._interior[3:])] = history
        for run in self._runs:
            run.fill(padded)
        return padded[self._read]

    def widens_to_fold(self, dtype: torch.dtype) -> bool:
        """Whether `fold` takes a float32 copy, so that it rounds no partial sum to 16 bits."""
        return self._is_cpu and dtype.itemsize == 2 and bool(self._runs)

    def fold(self, padded: Tensor) -> Tensor:
        """Add each border cell to its source. Overwrites `padded`."""
        if self.shape != self._whole.shape:
            whole = padded.new_empty_strided(self._whole.shape, self._whole.strides).zero_()
            whole[self._read] = padded
            padded = whole
        dtype = padded.dtype
        if self.widens_to_fold(dtype):
            padded = padded.float()
        for run in reversed(self._runs):
            run.add_to_sources(padded)
        interior = padded[self._interior]
        if not interior.is_cpu:
            return interior.clone()
        result = torch.empty_like(interior, dtype=dtype)
        prefer_huge_pages(result, result.nbytes)
        return result.copy_(interior)


def border_runs(
    axis: int, mode: str, length: int, before: int, start: int, stop: int
) -> Iterator[BorderRun]:
    """Cover the positions from `start` to `stop`, which all lie on one side of the input."""
    while start < stop:
        if mode == "replicate" or length == 1:
            source, count, direction = (0 if start < 0 else length - 1), stop - start, 0
        else:
            period = {"circular": length, "reflect": 2 * length - 2, "symmetric": 2 * length}[mode]
            phase = start % period
            if phase < length:
                source, count, direction = phase, min(length - phase, stop - start), 1
            else:
                count, direction = min(period - phase, stop - start), -1
                source = period - phase - count + (mode == "reflect")
        yield BorderRun(axis, before + start, before + source, count, direction)
        start += count
