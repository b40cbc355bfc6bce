"""A problem as views, which algorithms rewrite until a kernel fits them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.steps import with_bias_grad
from convolt.core.algorithm import Program
from convolt.core.devices import why_no_triton
from convolt.core.dtypes import FLOATS, LARGEST
from convolt.core.epilogue import TERMS, Epilogue
from convolt.core.geometry import Slide, ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, LONGEST_AXIS, View
from convolt.runtime.recorder import Recorder, views_of

KERNEL = 3  # a weight's first axis of taps
TIME = BATCH + 1  # an activation's first spatial axis

_NOMINAL_AXIS = 64  # pixels, from which an axis is long enough for any strip or block
_SMALL_LAYER, _LARGE_LAYER = 2**24, 2**27  # elements of both activations


@dataclass(frozen=True)
class LayerViews:
    """The batch counts as the first spatial axis, with one tap."""

    computes: Pass
    input: View  # (group, in, batch, *size)
    weight: View  # (group, out, in, 1, *kernel)
    output: View  # (group, out, batch, *output size)
    slides: tuple[Slide, ...]
    tf32: bool
    epilogue: Epilogue[View]
    bias_grad: View | None  # one axis, over all groups; a weight gradient may fill it, or leave it
    history: View | None  # the input's axes; it takes the place of the last padding before TIME

    @classmethod
    def of(cls, problem: ConvProblem) -> "LayerViews":
        window = problem.window
        grouped = functools.partial(by_group, groups=problem.groups)
        views = views_of(problem)
        weight = views["weight"].split(0, problem.group_out_channels).expand(KERNEL)
        batch = problem.input.shape[0]
        sizes = (problem.input.shape[2:], problem.output.shape[2:])
        geometry = (window.kernel, window.stride, window.dilation, window.before, window.mode)
        epilogue = problem.epilogue.with_terms(list(map(views.get, TERMS))).reshaped(grouped)
        is_weight_grad = problem.computes is Pass.WEIGHT_GRAD
        return cls(
            problem.computes,
            grouped(views["input"]),
            weight.flip(range(KERNEL, weight.rank)) if window.flip else weight,
            grouped(views["output"]),
            (Slide(batch, batch), *map(Slide, *sizes, *geometry)),
            problem.tf32 and problem.dtype == torch.float32,
            Epilogue() if is_weight_grad else epilogue,
            epilogue.bias if is_weight_grad else None,
            grouped(views["history"]) if problem.history else None,
        )

    @property
    def source(self) -> View:
        """The activation that taps read."""
        return self.output if self.computes is Pass.INPUT_GRAD else self.input

    @property
    def target(self) -> View:
        """The other one: the result, or the gradient that a weight's gradient sums over."""
        return self.input if self.computes is Pass.INPUT_GRAD else self.output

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
        """The input's axes whose padding is not zeros, with their pixels before and their mode."""
        return {
            axis: (slide.before, slide.mode)
            for axis, slide in enumerate(self.slides, BATCH)
            if slide.repeats_pixels or (self.history and axis == TIME)
        }

    def with_borders_inside(self) -> tuple[Slide, ...]:
        """The slides over an input that holds its `borders` as pixels."""
        return tuple(
            replace(slide, size=slide.before + slide.size + slide.after, before=0, mode="zeros")
            if axis in self.borders
            else slide
            for axis, slide in enumerate(self.slides, BATCH)
        )

    def simplified(self, *, keep_batch: bool = False) -> "LayerViews":
        """The same layer without the input pixels that it skips, on as few axes as possible."""
        layer = self
        if self.computes is not Pass.INPUT_GRAD:  # which has to fill the skipped pixels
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

    def nominal(self) -> "LayerViews":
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

    def swapped(self) -> "LayerViews":
        """The layer from the output to the input, with the same weight gradient."""
        slides = tuple(
            Slide(s.output_size, s.size, s.taps, 1, s.dilation, s.span - 1 - s.before)
            for s in self.slides
        )
        weight = self.weight.flip(range(KERNEL, self.weight.rank)).move(1, 2)
        return replace(
            self, input=self.output, weight=weight, output=self.input, bias_grad=None, slides=slides
        )

    def with_slides(self, start: int, count: int, slide: Slide) -> "LayerViews":
        """Put one slide in the place of `count`."""
        return replace(self, slides=(*self.slides[:start], slide, *self.slides[start + count :]))

    def reshaped(self, change: Callable[[View], View], weight: View) -> "LayerViews":
        """With one change to every activation, and the weight that suits them then."""
        return replace(
            self,
            input=change(self.input),
            weight=weight,
            output=change(self.output),
            epilogue=self.epilogue.reshaped(change),
            history=self.history and change(self.history),
        )

    def _merged(self, index: int) -> "LayerViews | None":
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


def _nominal_slide(slide: Slide, vector: int) -> Slide:
    """Each size keeps its common factor with `vector`."""
    pixels = min(next_power_of_2(slide.output_size), _NOMINAL_AXIS)
    if pixels <= vector:
        return slide
    size = pixels * slide.stride - math.gcd(slide.size, vector) % vector
    output_size = pixels - math.gcd(slide.output_size, vector) % vector
    return replace(slide, size=size, output_size=output_size)


def by_group(view: View, groups: int) -> View:
    """From torch's axes to those of a layer's activations."""
    return view.split(1, view.shape[1] // groups).move(0, BATCH)


def ungrouped(view: View) -> View:
    """With one axis for the channels of all groups."""
    return view.flatten(0, BATCH)


def is_channels_first(view: View) -> bool:
    """Whether the last axis of (group, channel, ...) is contiguous, and not the channels."""
    return view.strides[-1] == 1 and (view.strides[CHANNEL] != 1 or view.shape[CHANNEL] == 1)


def channels_last_scratch(
    recorder: Recorder, shape: tuple[int, ...], dtype: torch.dtype, *, aligned: bool = False
) -> View:
    """An activation in scratch memory. If `aligned`, each group's channels start a vector."""
    groups, channels, *size = shape
    pitch = round_up(channels, ALIGNMENT // dtype.itemsize if aligned else 1)
    view = recorder.scratch((*size, groups, pitch), dtype)
    return view.move(-1, 0).move(-1, 0).slice(CHANNEL, 0, channels)


def why_no_kernels(problem: ConvProblem) -> str | None:
    """What keeps all of our GPU kernels from a problem."""
    if problem.device.capability and problem.dtype not in (*FLOATS, *LARGEST):
        return f"has no kernel for {problem.dtype}"
    dtypes = [each.dtype for each in problem.operands.values() if each]
    return why_no_triton(problem.device, *dtypes)


def why_not_padded(problem: ConvProblem) -> str | None:
    """For the algorithms that cannot add the padding's gradient to the pixels that it repeats."""
    if problem.computes is Pass.INPUT_GRAD and not problem.window.pads_with_zeros:
        return f"needs zero padding for an input gradient, got {problem.window.mode}"
    return None


def record_layer(problem: ConvProblem, lower: Callable[[Recorder, LayerViews], None]) -> Program:
    """The program of the launches that `lower` records, and of any repair that they ask for."""
    recorder, layer = Recorder(problem.device, problem.operands), LayerViews.of(problem)
    lower(recorder, layer)
    if recorder.alarm:
        from convolt.convolution.repair import repair

        repair(recorder, layer, recorder.alarm)
    program, limit = recorder.program(problem), problem.workspace_limit
    if layer.bias_grad is None:
        return program
    if recorder.uses("bias"):
        if limit is None or program.workspace_bytes <= limit:
            return program
        program = record_layer(replace(problem, epilogue=Epilogue()), lower)
    return replace(program, run=with_bias_grad(problem, program.run), recording=None)
