"""A pass as transforms around a grouped GEMM, in which each of a tile's points is a group.

Axes that are not transformed stay a convolution, which the GEMM runs on points that hold their
padding. Points take up to 2.25 times the room of their pixels, so a pass goes in *slabs*.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from convolt.convolution import repair
from convolt.convolution.gemm import forward, wgrad
from convolt.convolution.layer import TIME, LayerViews, channels_last_scratch
from convolt.convolution.problem import Pass
from convolt.convolution.winograd.matrices import TAPS, matrices
from convolt.convolution.winograd.scales import Scaling
from convolt.convolution.winograd.tiles import Tiling
from convolt.convolution.winograd.transforms import record_from_points, record_to_points
from convolt.core.devices import Device
from convolt.core.epilogue import Epilogue, channel_numbers
from convolt.core.geometry import Shape, Slide, ceil_div, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.copy import copy, fold, staged
from convolt.runtime.recorder import Recorder

# The exponents that an amax may have. With these, products that are summed in float16 rarely come
# near either end of its range, and one that does is repaired. A weight gradient's are float32.
_INPUT_EXPONENTS, _GRADIENT_EXPONENTS, _WEIGHT_EXPONENTS = (0, 6), (6, 6), (1, 1)
_MOST_SLABS = 64


@dataclass(frozen=True)
class Slabs:
    """A layer that is cut into equal slabs, and those into tiles. The batch is its first axis."""

    layer: LayerViews  # an input gradient as the forward pass that it equals
    form: Shape  # a tile's outputs on each axis; 1 on those that are not transformed
    extent: Shape  # a slab's
    is_input_grad: bool

    @classmethod
    def of(cls, layer: LayerViews, form: Shape, extent: Shape | None = None) -> "Slabs":
        """Without an extent, there is one slab."""
        is_input_grad = layer.computes is Pass.INPUT_GRAD
        if is_input_grad:
            layer = replace(layer, slides=layer.with_borders_inside()).swapped()
            layer = replace(layer, computes=Pass.FORWARD)
        whole = tuple(slide.output_size for slide in layer.slides)
        return cls(layer, form, extent or whole, is_input_grad)

    @property
    def is_weight_grad(self) -> bool:
        return self.layer.computes is Pass.WEIGHT_GRAD

    @property
    def starts(self) -> list[Shape]:
        """Of each slab's outputs."""
        axes = zip(self.layer.slides, self.extent, strict=True)
        return list(itertools.product(*(range(0, s.output_size, length) for s, length in axes)))

    @property
    def points(self) -> int:
        """Of a tile."""
        return math.prod(outputs + TAPS - 1 for outputs in self.form if outputs > 1)

    @property
    def slides(self) -> tuple[Slide, ...]:
        """Of the GEMM, over one slab's tiles."""
        return tuple(
            Slide(tiles := ceil_div(length, outputs), tiles)
            if outputs > 1
            else Slide((length - 1) * s.stride + s.span, length, s.taps, s.stride, s.dilation)
            for s, outputs, length in zip(self.layer.slides, self.form, self.extent, strict=True)
        )

    def buffers(self, recorder: Recorder) -> tuple[View, View, View]:
        """The points of the input, the weight and the output."""
        layer, slides = self.layer, self.slides

        def scratch(size: list[int], channels: int, dtype: torch.dtype = torch.float16) -> View:
            pitch = round_up(channels, ALIGNMENT // dtype.itemsize)
            shape = (self.points, layer.groups, *size, pitch)
            return recorder.scratch(shape, dtype).slice(-1, 0, channels)

        taps = [layer.out_channels, *(slide.taps for slide in slides[1:])]
        weight_dtype = torch.float32 if self.is_weight_grad else torch.float16
        return (
            scratch([slide.size for slide in slides], layer.in_channels),
            scratch(taps, layer.in_channels, weight_dtype),
            scratch([slide.output_size for slide in slides], layer.out_channels),
        )

    def product(self, input: View, weight: View, output: View) -> tuple[ModuleType, LayerViews]:
        """The GEMM's module, and its layer on those buffers."""
        input, output = (view.flatten(0, 2).move(-1, CHANNEL) for view in (input, output))
        weight = weight.flatten(0, 2).move(-1, 2).expand(3)
        views = LayerViews(
            self.layer.computes, input, weight, output, self.slides, False, Epilogue(), None, None
        )
        return wgrad if self.is_weight_grad else forward, views

    def ever_smaller(self) -> Iterator["Slabs"]:
        """These, and then others that are cut between tiles on the outermost axis that is left."""
        extent, count = list(self.extent), 1
        yield self
        for axis, (size, outputs) in enumerate(zip(self.extent, self.form, strict=True)):
            pieces = 1
            while extent[axis] > outputs:
                pieces += ceil_div(pieces, 3)
                length = round_up(ceil_div(size, pieces), outputs)
                if count * ceil_div(size, length) > _MOST_SLABS:
                    return
                if length < extent[axis]:
                    extent[axis] = length
                    yield replace(self, extent=tuple(extent))
            count *= ceil_div(size, extent[axis])

    def bytes_of_points(self, device: Device) -> tuple[int, int]:
        """Of one slab's two activations, and of the weight."""
        views = self.buffers(Recorder(device))
        input, weight, output = (view.numel * view.dtype.itemsize for view in views)
        return input + output, weight

    def best_gemm(self, device: Device) -> tuple[Any, float]:
        """Its config, and its likely clocks for one slab."""
        trial = Recorder(device)
        module, product = self.product(*self.buffers(trial))
        clocks: dict[Any, float] = module.candidates(trial, product)
        return min(clocks.items(), key=lambda each: each[1])

    def tilings(self, start: Shape) -> tuple[tuple[Tiling, ...], ...]:
        """Of the slab's input, the weight and the slab's output."""
        groups, rows = self.layer.groups, self.layer.out_channels
        found = [(Tiling(groups, groups),) * 3]
        axes = zip(self.layer.slides, self.slides, self.form, start, self.extent, strict=True)
        for slide, tiled, outputs, first, length in axes:
            of_input, of_partner, of_result = matrices(outputs, weight_grad=self.is_weight_grad)
            of_weight, of_output = (
                (of_result, of_partner) if self.is_weight_grad else (of_partner, of_result)
            )
            length = min(length, slide.output_size - first)
            read = (length - 1) * slide.stride + slide.span
            before = slide.before - first * slide.stride
            found.append(
                (
                    Tiling(tiled.size, read, of_input, outputs, before, slide.effective_mode),
                    Tiling(tiled.taps, slide.taps, of_weight),
                    Tiling(tiled.output_size, length, of_output, outputs),
                )
            )
        input, weight, output = zip(*found, strict=True)
        return input, (weight[0], Tiling(rows, rows), *weight[2:]), output

    def part(self, output: View, start: Shape) -> View:
        """A slab of a view that has the output's axes, with its channels last."""
        for axis, (first, length) in enumerate(zip(start, self.extent, strict=True), BATCH):
            output = output.slice(axis, first, min(length, output.shape[axis] - first))
        return _channels_last(output)


def lower(recorder: Recorder, layer: LayerViews, form: Shape, extent: Shape, gemm: Any) -> None:
    repair.arm(recorder, layer, is_likely=layer.computes is Pass.FORWARD)
    if layer.computes is Pass.WEIGHT_GRAD:
        _weight_grad(recorder, Slabs.of(layer, form, extent), gemm)
    elif layer.computes is Pass.INPUT_GRAD and layer.borders:
        result = layer.input
        shape = (*result.shape[:BATCH], *(slide.size for slide in layer.with_borders_inside()))
        padded = channels_last_scratch(recorder, shape, torch.float32)
        bare = replace(layer, input=padded, epilogue=Epilogue())
        _forward(recorder, Slabs.of(bare, form, extent), gemm)
        fold(recorder, padded, result, layer.borders, layer.epilogue, channel_numbers(result))
    else:
        _forward(recorder, Slabs.of(layer, form, extent), gemm)


def _forward(recorder: Recorder, slabs: Slabs, gemm: Any) -> None:
    layer, starts, time = slabs.layer, slabs.starts, slabs.layer.slides[TIME - BATCH]
    inputs, weights, outputs = buffers = slabs.buffers(recorder)
    groups, batch, tiled = layer.groups, slabs.extent[0], slabs.slides[1]
    # Frames that the GEMM convolves have to share a scale.
    by_frame = time.after == 0 and not slabs.is_input_grad and tiled.taps == tiled.stride == 1
    frames = tiled.size * slabs.form[1] + TAPS - 1 if by_frame else 1
    shapes = [(groups, layer.out_channels, 1), *[(groups, batch, frames)] * len(starts)]
    of_weight, *of_slabs = _zeros(recorder, shapes)

    weight = _as_pixels(layer.weight)
    if weight.strides[-1] != 1:
        weight = staged(recorder, weight)
    weight_scaling = Scaling.of(of_weight, *_WEIGHT_EXPONENTS)
    record_to_points(recorder, weight, None, weights, slabs.tilings(starts[0])[1], weight_scaling)

    exponents = _GRADIENT_EXPONENTS if slabs.is_input_grad else _INPUT_EXPONENTS
    for start, amaxes in zip(starts, of_slabs, strict=True):
        scaling = Scaling.of(amaxes, *exponents)
        of_input, _, of_output = slabs.tilings(start)
        _transform_input(recorder, layer, inputs, of_input, scaling)
        _multiply(recorder, slabs, buffers, gemm)
        result = slabs.part(layer.output, start)
        epilogue = layer.epilogue.reshaped(partial(slabs.part, start=start))
        record_from_points(
            *(recorder, outputs, result, epilogue, of_output, scaling, weight_scaling),
            doubts_small=not slabs.is_input_grad,  # a gradient is often zero in whole regions
        )


def _weight_grad(recorder: Recorder, slabs: Slabs, gemm: Any) -> None:
    """The GEMM sums over all of a slab's tiles, so they share their scales."""
    layer, starts = slabs.layer, slabs.starts
    inputs, weights, outputs = buffers = slabs.buffers(recorder)
    amaxes = _zeros(recorder, [(layer.groups, 1, 1)] * 2 * len(starts))
    weight, earlier = _as_pixels(layer.weight), None
    # The sum over the slabs so far, and the one before it. The last slab writes the result itself.
    totals = itertools.cycle([recorder.scratch(weight.shape, torch.float32) for _ in starts[1:3]])
    for start in starts:
        of_input, of_weight, of_output = slabs.tilings(start)
        scalings = (
            Scaling.of(next(amaxes), *_INPUT_EXPONENTS),
            Scaling.of(next(amaxes), *_GRADIENT_EXPONENTS),
        )
        _transform_input(recorder, layer, inputs, of_input, scalings[0])
        gradient = slabs.part(layer.output, start)
        record_to_points(recorder, gradient, None, outputs, of_output, scalings[1])
        _multiply(recorder, slabs, buffers, gemm)
        total = weight if start == starts[-1] else next(totals)
        epilogue = Epilogue[View](residual=earlier)
        record_from_points(recorder, weights, total, epilogue, of_weight, *scalings)
        earlier = total


def _transform_input(
    recorder: Recorder,
    layer: LayerViews,
    points: View,
    tilings: tuple[Tiling, ...],
    scaling: Scaling,
) -> None:
    history = layer.history and _channels_last(layer.history)
    record_to_points(recorder, _channels_last(layer.input), history, points, tilings, scaling)


def _multiply(
    recorder: Recorder, slabs: Slabs, buffers: tuple[View, View, View], gemm: Any
) -> None:
    module, product = slabs.product(*buffers)
    with recorder.temporary_scratch():
        module.lower(recorder, product, gemm)


def _zeros(recorder: Recorder, shapes: list[tuple[int, int, int]]) -> Iterator[View]:
    """Amaxes of these shapes, cleared in one launch. An axis of one serves every index."""
    sizes = [round_up(math.prod(shape), ALIGNMENT) for shape in shapes]
    words = recorder.scratch((sum(sizes),), torch.int32)
    copy(recorder, words.slice(0, 0, 0), words)
    found = []
    for shape, first in zip(shapes, itertools.accumulate([0, *sizes]), strict=False):
        view = words.slice(0, first, math.prod(shape)).unflatten(0, shape)
        strides = tuple(step * (n > 1) for n, step in zip(shape, view.strides, strict=True))
        found.append(replace(view, strides=strides))
    return iter(found)


def _channels_last(activation: View) -> View:
    return activation.move(CHANNEL, -1)


def _as_pixels(weight: View) -> View:
    """(group, out, *kernel, in)"""
    return weight.flatten(2, 4).move(2, -1)
