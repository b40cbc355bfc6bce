"""A problem as views, which algorithms rewrite until a kernel fits them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.epilogue import Epilogue
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FLOATS, LARGEST, Norm
from convolt.problems.integers import ceil_div, next_power_of_2, round_up
from convolt.problems.operand import Operand
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

KERNEL = 3  # a weight's first axis of taps
TIME = BATCH + 1  # an activation's first spatial axis

LONGEST_AXIS = 2**30  # cells, padding included, that 32-bit coordinates are sure to cover

_NOMINAL_AXIS = 64  # cells, from which an axis is long enough for any strip or block
_SMALL_LAYER, _LARGE_LAYER = 2**24, 2**27  # elements of both activations
_BIAS_SLOT, _SCALE_SLOT, _RESIDUAL_SLOT, _HISTORY_SLOT, _FIRST_NORM_SLOT = 2, 4, 5, 6, 7
# The slots of (input, weight, output), in the order of a `Runner`'s arguments.
_SLOTS = {Pass.FORWARD: (0, 1, 3), Pass.INPUT_GRAD: (3, 1, 0), Pass.WEIGHT_GRAD: (0, 3, 1)}


@dataclass(frozen=True)
class Layer:
    """The batch counts as the first spatial axis, with one tap."""

    computes: Pass
    input: View  # (group, in, batch, *size)
    weight: View  # (group, out, in, 1, *kernel)
    output: View  # (group, out, batch, *output size)
    slides: tuple[Slide, ...]
    tf32: bool
    epilogue: Epilogue
    bias_grad: View | None  # one axis, over all groups; a weight gradient may fill it, or leave it
    history: View | None  # the input's axes; it takes the place of the last padding before TIME

    @classmethod
    def of(cls, problem: ConvProblem) -> "Layer":
        window, dtype = problem.window, problem.dtype
        input_slot, weight_slot, output_slot = _SLOTS[problem.computes]

        def activation(slot: int, operand: Operand) -> View:
            view = View.of(slot, operand, dtype)
            return view.split(1, operand.shape[1] // problem.groups).move(0, BATCH)

        weight = View.of(weight_slot, problem.weight, dtype)
        weight = weight.split(0, problem.group_out_channels).expand(KERNEL)
        batch = problem.input.shape[0]
        sizes = (problem.input.shape[2:], problem.output.shape[2:])
        geometry = (window.kernel, window.stride, window.dilation, window.before, window.mode)
        bias = problem.bias and View.of(_BIAS_SLOT, problem.bias, dtype)
        sums_pixels = problem.computes is Pass.WEIGHT_GRAD
        epilogue = Epilogue(
            None if sums_pixels else bias,
            problem.scale and View.of(_SCALE_SLOT, problem.scale, dtype),
            problem.residual and activation(_RESIDUAL_SLOT, problem.residual),
            problem.activation,
            problem.norm and _norm_views(problem.norm, dtype),
        )
        return cls(
            problem.computes,
            activation(input_slot, problem.input),
            weight.flip(range(KERNEL, weight.rank)) if window.flip else weight,
            activation(output_slot, problem.output),
            (Slide(batch, batch), *map(Slide, *sizes, *geometry)),
            problem.tf32 and dtype == torch.float32,
            epilogue,
            bias if sums_pixels else None,
            problem.history and activation(_HISTORY_SLOT, problem.history),
        )

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def out_channels(self) -> int:
        """In a group."""
        return self.weight.shape[1]

    @property
    def in_channels(self) -> int:
        """In a group."""
        return self.weight.shape[2]

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[KERNEL:])

    @property
    def borders(self) -> dict[int, tuple[int, str]]:
        """The input's axes whose padding is not zeros, with their cells before and their mode."""
        return {
            axis: (slide.before, slide.mode)
            for axis, slide in enumerate(self.slides, BATCH)
            if slide.repeats_cells or (self.history and axis == TIME)
        }

    def with_borders_inside(self) -> tuple[Slide, ...]:
        """The slides over an input that holds its `borders` as cells."""
        return tuple(
            replace(slide, size=slide.before + slide.size + slide.after, before=0, mode="zeros")
            if axis in self.borders
            else slide
            for axis, slide in enumerate(self.slides, BATCH)
        )

    def simplified(self, *, keep_batch: bool = False) -> "Layer":
        """The same layer without the input cells that it skips, on as few axes as possible."""
        layer = self
        if self.computes is not Pass.INPUT_GRAD:  # which has to fill the skipped cells
            for index, slide in enumerate(self.slides):
                if slide.taps == 1 and not slide.is_padded:
                    size = slide.output_size
                    cut = (BATCH + index, 0, size, slide.stride)
                    input, history = (v and v.slice(*cut) for v in (layer.input, layer.history))
                    assert input
                    layer = replace(layer, input=input, history=history)
                    layer = layer.with_slides(index, 1, Slide(size, size))
        for index in reversed(range(keep_batch, len(self.slides) - 1)):
            layer = layer._merged(index) or layer
        return layer

    def nominal(self) -> "Layer":
        """With round sizes of the same alignment, for a choice that many sizes should share."""
        *outer, last = self.slides[1:]
        slides = [*(_nominal_slide(slide, 1) for slide in outer), _nominal_slide(last, 8)]
        sizes = [slide.size for slide in slides], [slide.output_size for slide in slides]
        views = self.input, self.output
        sample = sum(math.prod((*v.shape[:BATCH], *n)) for v, n in zip(views, sizes, strict=True))
        is_small = self.input.numel + self.output.numel < 2 * _SMALL_LAYER
        batch = ceil_div(_SMALL_LAYER if is_small else _LARGE_LAYER, sample)
        input, output = (
            replace(view, shape=(*view.shape[:BATCH], batch, *size))
            for view, size in zip(views, sizes, strict=True)
        )
        return replace(self, input=input, output=output, slides=(Slide(batch, batch), *slides))

    @property
    def can_swap(self) -> bool:
        """Whether `swapped` exists, and reads all of the output."""
        return all(s.stride == 1 and s.reads_input_in_every_window for s in self.slides)

    def swapped(self) -> "Layer":
        """The layer from the output to the input, with the same weight gradient."""
        slides = tuple(
            Slide(s.output_size, s.size, s.taps, 1, s.dilation, s.span - 1 - s.before)
            for s in self.slides
        )
        weight = self.weight.flip(range(KERNEL, self.weight.rank)).move(1, 2)
        return replace(
            self, input=self.output, weight=weight, output=self.input, bias_grad=None, slides=slides
        )

    def with_slides(self, start: int, count: int, slide: Slide) -> "Layer":
        """Put one slide in the place of `count`."""
        return replace(self, slides=(*self.slides[:start], slide, *self.slides[start + count :]))

    def reshaped(self, change: Callable[[View], View], weight: View) -> "Layer":
        """With one change to every activation, and the weight that suits them then."""
        return replace(
            self,
            input=change(self.input),
            weight=weight,
            output=change(self.output),
            epilogue=self.epilogue.reshaped(change),
            history=self.history and change(self.history),
        )

    def _merged(self, index: int) -> "Layer | None":
        outer, inner = self.slides[index : index + 2]
        size = outer.size * inner.size
        if not (outer.is_identity and inner.is_identity and size < LONGEST_AXIS):
            return None
        axes = BATCH + index, BATCH + index + 2
        views = (self.input, self.output, self.history, self.epilogue.residual)
        if not all(view.merge(*axes) for view in views if view):
            return None
        weight = self.weight.flatten(KERNEL + index, KERNEL + index + 2)
        layer = self.reshaped(lambda view: view.flatten(*axes), weight)
        return layer.with_slides(index, 2, Slide(size, size))


def _norm_views(norm: Norm[Operand], dtype: torch.dtype) -> Norm[View]:
    terms = enumerate(norm.terms, _FIRST_NORM_SLOT)
    mean, variance, weight, bias = (term and View.of(slot, term, dtype) for slot, term in terms)
    assert mean and variance
    return Norm(mean, variance, weight, bias, norm.eps)


def _nominal_slide(slide: Slide, vector: int) -> Slide:
    """Each size keeps its common factor with `vector`."""
    cells = min(next_power_of_2(slide.output_size), _NOMINAL_AXIS)
    if cells <= vector:
        return slide
    size = cells * slide.stride - math.gcd(slide.size, vector) % vector
    output_size = cells - math.gcd(slide.output_size, vector) % vector
    return replace(slide, size=size, output_size=output_size)


def channels_last_scratch(
    program: Program, shape: tuple[int, ...], dtype: torch.dtype, pitch_multiple: int = 1
) -> View:
    """An activation in scratch memory, each group's channels starting at a multiple."""
    groups, channels, *size = shape
    view = program.scratch((*size, groups, round_up(channels, pitch_multiple)), dtype)
    return view.move(-1, 0).move(-1, 0).slice(CHANNEL, 0, channels)


def why_no_kernels(problem: ConvProblem) -> str | None:
    """What keeps all of our GPU kernels from a problem."""
    device = problem.device
    if not device.capability:
        return f"needs Triton and an NVIDIA GPU from Ampere on, got {device.name}"
    if problem.dtype not in (*FLOATS, *LARGEST):
        return f"has no kernel for {problem.dtype}"
    terms = (problem.result, problem.bias, problem.scale, problem.residual)
    norm = problem.norm.terms if problem.norm else ()
    dtypes = (problem.dtype, *(operand.dtype for operand in (*terms, *norm) if operand))
    if device.interpreted and torch.bfloat16 in dtypes:
        return "Triton's interpreter cannot compute in bfloat16"
    return None


def why_not_padded(problem: ConvProblem) -> str | None:
    """For the algorithms that cannot add a padding cell's gradient to the cell that it repeats."""
    if problem.computes is Pass.INPUT_GRAD and not problem.window.pads_with_zeros:
        return f"needs zero padding for an input gradient, got {problem.window.mode}"
    return None


def record(problem: ConvProblem, lower: Callable[[Program, Layer], None]) -> Prepared:
    """Turn the launches that `lower` records for a problem into something that runs."""
    program = Program(problem.device)
    layer = Layer.of(problem)
    lower(program, layer)
    if program.alarm:
        from convolt.algorithms.lowering.repair import repair

        repair(program, layer, program.alarm)
    shape, strides = problem.result.shape, problem.result.strides
    dtype, device = problem.result_dtype, problem.device.torch_device

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *fused: Any) -> Tensor:
        if out is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        program.run(a, b, bias, out, *fused)
        return out

    sums_bias = problem.computes is Pass.WEIGHT_GRAD and program.uses(_BIAS_SLOT)
    return Prepared(run, program.scratch_bytes, program.builds, sums_bias)
