"""Choosing how the GEMM kernels load each operand, and copying those that they cannot."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import Borders, copy
from convolt.algorithms.lowering.padding import boxes_follow_borders, copy_padded
from convolt.kernels.gpu.sources import box_view, needs_whole_blocks, planar_view
from convolt.kernels.gpu.walks import Walk
from convolt.kernels.gpu.weights import DEPTH, ROW, weight_view
from convolt.problems.conv import Pass
from convolt.problems.device import Device
from convolt.problems.integers import round_up
from convolt.problems.operand import ALIGNMENT
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

FEWEST_CHANNELS = 16  # that a loader takes as a run; fewer share a step with other taps

# Multiply-adds on overhanging lanes, which TMA fills slowly, that take as long as copying a byte.
_PRODUCTS_PER_COPIED_BYTE = 30


def readable_input(program: Program, layer: Layer) -> tuple[Layer, str]:
    """The layer with an input that a loader can read, and that loader."""
    if follows_borders(program.device, layer):
        return layer, "box"
    slides = layer.with_borders_inside()
    walks = [Walk.forward(slide) for slide in slides]
    sizes = [slide.size for slide in slides]
    reuse = layer.out_channels * layer.taps
    input, loader = readable(program, layer, layer.input, walks, reuse, sizes, layer.borders)
    return replace(layer, input=input, history=None, slides=slides), loader


def follows_borders(device: Device, layer: Layer) -> bool:
    """Whether there are borders, and the box loader should read them in place."""
    if layer.computes is not Pass.FORWARD or not layer.borders:
        return False
    slides = tuple(replace(slide, mode="zeros") for slide in layer.slides)
    zero_padded = replace(layer, slides=slides, history=None)
    return reads_boxes_in_place(device, zero_padded) and boxes_follow_borders(layer)


def reads_boxes_in_place(device: Device, layer: Layer) -> bool:
    staged, loader = readable_input(Program(device), layer)
    return loader == "box" and staged.input == layer.input


def step_channels(dtype: torch.dtype) -> int:
    """The depth of one tensor-core instruction."""
    return 2 * FEWEST_CHANNELS if dtype.itemsize == 1 else FEWEST_CHANNELS


def readable_output(program: Program, layer: Layer) -> tuple[Layer, str]:
    """The same for the output, or rather its gradient."""
    if layer.computes is Pass.INPUT_GRAD:
        walks = [Walk.backward(slide) for slide in layer.slides]
    else:
        walks = [Walk(slide.output_size) for slide in layer.slides]
    reuse = layer.in_channels * layer.taps
    sizes = layer.output.shape[BATCH:]
    output, loader = readable(program, layer, layer.output, walks, reuse, sizes, {})
    return replace(layer, output=output), loader


def readable(
    program: Program,
    layer: Layer,
    view: View,
    walks: Sequence[Walk],
    reuse: int,
    sizes: Sequence[int],
    borders: Borders,
) -> tuple[View, str]:
    """An activation, or its copy of `sizes`, for sums that read each element `reuse` times."""
    groups, channels = view.shape[:BATCH]
    unit = ALIGNMENT // view.dtype.itemsize
    pitch_multiple = unit
    if channels < FEWEST_CHANNELS:
        loader, in_place, pitch_multiple = "flat", True, 1
    elif not program.device.has_tma or view.dtype == torch.float64:
        loader, in_place = "gather", view.vector(CHANNEL) == unit
        channels += -channels % unit
    else:
        # The weight gradient does not sum over channels, so it just drops a tile's overhang.
        if layer.computes is not Pass.WEIGHT_GRAD and needs_whole_blocks(view, walks):
            channels += -channels % step_channels(view.dtype)
        fits = channels == view.shape[CHANNEL] and not borders
        if fits and planar_view(view, walks) and _planar_pays(layer, view, reuse):
            return view, "planar"
        loader, in_place = "box", fits and box_view(view, walks) is not None
        sizes = [
            size if walk.stays_inside(size) else round_up(size, walk.stride)
            for size, walk in zip(sizes, walks, strict=True)
        ]
        trial = channels_last_scratch(
            Program(program.device), (groups, channels, *sizes), view.dtype, unit
        )
        if not in_place and box_view(trial, walks) is None:  # a stride spans over 2**31 elements
            loader, in_place = "gather", view.vector(CHANNEL) == unit
    if in_place and not borders:
        return view, loader
    # The gaps get zeros too. A tile may overhang them, and a leftover NaN would start a repair.
    filled = round_up(channels, pitch_multiple)
    staged = channels_last_scratch(program, (groups, filled, *sizes), view.dtype)
    copy_padded(program, view, staged, borders, layer.history)
    return staged.slice(CHANNEL, 0, channels), loader


def _planar_pays(layer: Layer, view: View, reuse: int) -> bool:
    """Whether the lanes that overhang each row cost less than a transpose would."""
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    if view.dtype.itemsize != 2 and not sums_pixels:
        return False  # tensor cores turn only 16-bit operands
    width = view.shape[-1]
    overhang = -width % (64 if sums_pixels else 128) / width
    return overhang * reuse < _PRODUCTS_PER_COPIED_BYTE * view.dtype.itemsize


def readable_weights(
    program: Program, weight: View, row_axes: int, pixel_loader: str
) -> tuple[View, str]:
    """Weights of (group, *rows, depth, *taps) as a view that a loader can read, and that loader."""
    depth_axis = 1 + row_axes
    tap_axes = range(depth_axis + 1, weight.rank)
    uses_tma = pixel_loader in ("box", "planar")
    unit = 1 if pixel_loader == "flat" else ALIGNMENT // weight.dtype.itemsize

    if view := _weight_matrix(weight, row_axes):
        if not uses_tma and max(view.vector(DEPTH), view.vector(ROW)) >= unit:
            return view, "gather"
        if uses_tma and weight_view(view, "depth"):
            return view, "depth"
        if uses_tma and weight.dtype.itemsize == 2 and weight_view(view, "row"):
            return view, "row"

    # Reversed taps stay reversed, so that the copy still moves whole runs.
    is_reversed = all(weight.strides[axis] < 0 or weight.shape[axis] == 1 for axis in tap_axes)
    reversed_axes = tap_axes if is_reversed else ()
    source = weight.flip(reversed_axes).move(depth_axis, -1)
    depth = source.shape[-1]
    packed = program.scratch((*source.shape[:-1], round_up(depth, unit)), weight.dtype)
    copy(program, source, packed)
    view = _weight_matrix(packed.move(-1, depth_axis).flip(reversed_axes), row_axes)
    assert view is not None
    return view, "depth" if uses_tma else "gather"


def _weight_matrix(weight: View, row_axes: int) -> View | None:
    """As (group, tap, row, depth), if the strides allow it."""
    view = weight.merge(2 + row_axes, weight.rank)
    view = view and view.merge(1, 1 + row_axes)
    return view and view.move(-1, 1)
