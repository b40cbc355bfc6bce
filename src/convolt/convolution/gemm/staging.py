"""Choosing how the GEMM kernels load each operand, and copying those that they cannot.

TMA fills in only zeros. But on an axis where its boxes are one pixel long, a box's coordinate can
name whichever pixel the padding repeats, in whichever tensor holds it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from convolt.convolution.gemm import loads
from convolt.convolution.layer import TIME, LayerViews, channels_last_scratch, ungrouped
from convolt.convolution.problem import Pass
from convolt.convolution.strips import pixels_are_inner
from convolt.core.devices import Device
from convolt.core.geometry import Slide, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, GROUP, View
from convolt.device.gpu.copy import Borders, copy, staged
from convolt.device.gpu.walks import Walk, cover
from convolt.runtime.recorder import Recorder

FEWEST_CHANNELS = 16  # that a loader takes as a run; fewer share a step with other taps
_DEPTH = 3  # the axis of a `Product`'s weight that is summed; the taps follow it
# On a tile's overhang, which TMA fills slowly, the MACs that take as long as copying a byte.
_MACS_PER_COPIED_BYTE = 30
_MACS_PER_PADDED_BYTE = 250  # that the tensor cores finish while a copy moves it
_USUAL_BLOCK_N = 256
_FEWEST_PATCHED_BYTES = 2**25  # of an input; a smaller one is copied before `edges` has run
_FEWEST_PATCHED_PIXELS = 64  # of a row


def step_channels(dtype: torch.dtype) -> int:
    """The depth of one tensor-core instruction."""
    return 2 * FEWEST_CHANNELS if dtype.itemsize == 1 else FEWEST_CHANNELS


def readable_input(recorder: Recorder, layer: LayerViews) -> tuple[LayerViews, str]:
    """The layer with an input that a loader can read, and that loader."""
    if _follows_borders(recorder.device, layer):
        return layer, "box"
    slides = layer.with_borders_inside()
    walks = [Walk.forward(slide) for slide in slides]
    sizes = [slide.size for slide in slides]
    reuse = layer.out_channels * layer.taps
    input, loader = readable(recorder, layer, layer.input, walks, reuse, sizes, layer.borders)
    return replace(layer, input=input, history=None, slides=slides), loader


def readable_output(recorder: Recorder, layer: LayerViews) -> tuple[LayerViews, str]:
    """As `readable_input`, for the output, or rather its gradient."""
    if layer.computes is Pass.INPUT_GRAD:
        walks = [Walk.backward(slide) for slide in layer.slides]
    else:
        walks = [Walk(slide.output_size) for slide in layer.slides]
    reuse = layer.in_channels * layer.taps
    sizes = layer.output.shape[BATCH:]
    output, loader = readable(recorder, layer, layer.output, walks, reuse, sizes, {})
    return replace(layer, output=output), loader


def readable(
    recorder: Recorder,
    layer: LayerViews,
    view: View,
    walks: Sequence[Walk],
    reuse: int,
    sizes: Sequence[int],
    borders: Borders,
) -> tuple[View, str]:
    """An activation, or its copy of `sizes`, for a GEMM that reads each element `reuse` times."""
    groups, channels = view.shape[:BATCH]
    unit = ALIGNMENT // view.dtype.itemsize
    if channels < FEWEST_CHANNELS:
        loader, in_place, unit = "flat", True, 1
    elif not recorder.device.has_tma or view.dtype == torch.float64:
        loader, in_place = "gather", view.vector(CHANNEL) == unit
        channels += -channels % unit
    else:
        # The weight gradient does not sum over channels, so it just drops a tile's overhang.
        if layer.computes is not Pass.WEIGHT_GRAD and loads.needs_whole_blocks(view, walks):
            channels += -channels % step_channels(view.dtype)
        fits = channels == view.shape[CHANNEL] and not borders
        if fits and loads.channels_first_view(view, walks) and _pays_in_place(layer, view, reuse):
            return view, "channels_first"
        loader, in_place = "box", fits and loads.box_view(view, walks) is not None
        sizes = [
            size if walk.stays_inside(size) else round_up(size, walk.stride)
            for size, walk in zip(sizes, walks, strict=True)
        ]
        shape = (groups, channels, *sizes)
        trial = channels_last_scratch(Recorder(recorder.device), shape, view.dtype, aligned=True)
        if not in_place and loads.box_view(trial, walks) is None:  # a stride of over 2**31 elements
            loader, in_place = "gather", view.vector(CHANNEL) == unit
    if in_place and not borders:
        return view, loader
    # The gaps get zeros too. A tile may overhang them, and a leftover NaN would start a repair.
    filled = round_up(channels, unit)
    padded = channels_last_scratch(recorder, (groups, filled, *sizes), view.dtype)
    copy_padded(recorder, view, padded, borders, layer.history)
    return padded.slice(CHANNEL, 0, channels), loader


def _pays_in_place(layer: LayerViews, view: View, reuse: int) -> bool:
    """Whether the columns that overhang each channels-first row cost less than a transpose."""
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    if view.dtype.itemsize != 2 and not sums_pixels:
        return False  # tensor cores turn only 16-bit operands
    width = view.shape[-1]
    overhang = -width % (64 if sums_pixels else 128) / width
    return overhang * reuse < _MACS_PER_COPIED_BYTE * view.dtype.itemsize


def readable_weights(recorder: Recorder, weight: View, pixel_loader: str) -> tuple[View, str]:
    """A `Product`'s weight as a view that a loader can read, and that loader."""
    uses_tma = pixel_loader in loads.TMA_LOADERS
    unit = 1 if pixel_loader == "flat" else ALIGNMENT // weight.dtype.itemsize
    if view := _weight_matrix(weight):
        if not uses_tma and max(view.vector(loads.K_AXIS), view.vector(loads.M_AXIS)) >= unit:
            return view, "gather"
        if uses_tma and loads.weight_view(view, "k_major"):
            return view, "k_major"
        if uses_tma and weight.dtype.itemsize == 2 and loads.weight_view(view, "m_major"):
            return view, "m_major"

    # Reversed taps stay reversed, so that the copy still moves whole runs.
    tap_axes = range(_DEPTH + 1, weight.rank)
    is_reversed = all(weight.strides[axis] < 0 or weight.shape[axis] == 1 for axis in tap_axes)
    reversed_axes = tap_axes if is_reversed else ()
    source = weight.flip(reversed_axes).move(_DEPTH, -1)
    packed = staged(recorder, source, [round_up(source.shape[-1], unit)])
    view = _weight_matrix(packed.move(-1, _DEPTH).flip(reversed_axes))
    assert view is not None
    return view, "k_major" if uses_tma else "gather"


def _weight_matrix(weight: View) -> View | None:
    """As (group, tap, m, k), if the strides allow it."""
    view = weight.merge(_DEPTH + 1, weight.rank)
    view = view and view.merge(1, _DEPTH)
    return view and view.move(-1, 1)


def _reads_boxes_in_place(device: Device, layer: LayerViews) -> bool:
    loaded, loader = readable_input(Recorder(device), layer)
    return loader == "box" and loaded.input == layer.input


def _follows_borders(device: Device, layer: LayerViews) -> bool:
    """Whether there are borders, and boxes can read them in place for less than a copy costs."""
    if layer.computes is not Pass.FORWARD or not layer.borders:
        return False
    slides = tuple(replace(slide, mode="zeros") for slide in layer.slides)
    if not _reads_boxes_in_place(device, replace(layer, slides=slides, history=None)):
        return False
    thin = frozenset(axis - BATCH for axis in layer.borders)
    if len(thin) == len(slides) - 1 and slides[-1].output_size > 1:
        return False  # boxes along the batch alone have no two pixels near each other
    if any(slides[index].stride > 1 for index in thin):
        return False
    input, history, walks = layer.input, layer.history, [Walk.forward(slide) for slide in slides]
    if history:
        # Both descriptors reach these axes through one channel coordinate.
        axes = [axis for axis, slide in enumerate(slides, BATCH) if slide.stride > 1]
        axes += [GROUP] * (layer.groups > 1)
        is_alike = all(history.strides[axis] == input.strides[axis] for axis in axes)
        if not (is_alike and loads.box_view(history, walks)):
            return False
    extent = tuple(walk.pixels for walk in walks)
    growth = cover(extent, _USUAL_BLOCK_N, thin=thin).total / cover(extent, _USUAL_BLOCK_N).total
    macs = layer.output.numel * layer.in_channels * layer.taps
    return (growth - 1) * macs < _MACS_PER_PADDED_BYTE * input.numel * input.dtype.itemsize


def without_edges(device: Device, layer: LayerViews) -> LayerViews | None:
    """With zeros beside the last axis, if it may pay to run that and then correct its `edges`."""
    slide, input = layer.slides[-1], layer.input
    if (
        layer.computes is not Pass.FORWARD
        or not slide.repeats_pixels
        or max(slide.before, slide.after) > slide.stride
        or slide.output_size < _FEWEST_PATCHED_PIXELS
        or input.numel * input.dtype.itemsize < _FEWEST_PATCHED_BYTES
    ):
        return None
    inner = layer.with_slides(len(layer.slides) - 1, 1, replace(slide, mode="zeros"))
    return inner if _reads_boxes_in_place(device, inner.simplified()) else None


def edges(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """The first and the last result of each row, from a copy of their two windows."""
    *outer, _ = layer.with_borders_inside()
    slide, input = layer.slides[-1], layer.input
    shape = (*input.shape[:BATCH], *(each.size for each in outer), 2 * slide.span)
    windows = channels_last_scratch(recorder, shape, input.dtype, aligned=True)
    last = slide.output_size - 1
    for side in range(2):
        border = {input.rank - 1: (slide.before - side * last * slide.stride, slide.mode)}
        window = windows.slice(-1, side * slide.span, slide.span)
        copy_padded(recorder, input, window, layer.borders | border, layer.history)

    def ends(view: View) -> View:
        return view.slice(-1, 0, 2, last)

    return replace(
        layer,
        input=windows,
        history=None,
        output=ends(layer.output),
        epilogue=layer.epilogue.reshaped(ends),
        slides=(*outer, Slide(2 * slide.span, 2, slide.taps, slide.span, slide.dilation)),
    )


def written_out(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """The layer on a copy of its input, in the same memory order, that holds its borders."""
    if not layer.borders:
        return layer
    *outer, slide = layer.with_borders_inside()
    input = layer.input
    channels_first = pixels_are_inner(ungrouped(input))
    if channels_first and input.rank - 1 in layer.borders:
        slide = replace(slide, size=round_up(slide.size, ALIGNMENT // input.dtype.itemsize))
    shape = (*input.shape[:BATCH], *(each.size for each in (*outer, slide)))
    if channels_first:
        padded = recorder.scratch(shape, input.dtype)
    else:
        padded = channels_last_scratch(recorder, shape, input.dtype)
    copy_padded(recorder, input, padded, layer.borders, layer.history)
    return replace(layer, input=padded, history=None, slides=(*outer, slide))


def copy_padded(
    recorder: Recorder, source: View, target: View, borders: Borders, history: View | None
) -> None:
    """`copy`, with the history in the last of the padding before TIME."""
    if history is None:
        copy(recorder, source, target, borders)
        return
    before = borders[TIME][0]
    start = {TIME: (before - history.shape[TIME], "zeros")}
    copy(recorder, history, target.slice(TIME, 0, before), {**borders, **start})
    rest = target.slice(TIME, before, target.shape[TIME] - before)
    copy(recorder, source, rest, {axis: each for axis, each in borders.items() if axis != TIME})
