"""Launching the passes that quantise an activation or a weight."""

import torch

from convolt.algorithms.epilogue import Epilogue
from convolt.algorithms.lowering.copies import convert, tiles_of
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.peaks import derive_scales, find_peaks, quantize_filters
from convolt.problems.epilogue import LARGEST
from convolt.problems.integers import next_power_of_2
from convolt.problems.operand import Operand
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import View

_RESIDENT = 8  # programs of a processor, whose loads together keep the memory busy
_FRAMES = 2  # the axis
_FILTER_BLOCK = 2048


def record_input(
    program: Program,
    input: Operand,
    history: Operand | None,
    weight_scale: Operand,
    source: torch.dtype,
    target: torch.dtype,
) -> Operand:
    """The slots are the three operands, the quantised tensor, which is returned, and its scale."""
    parts = [View.of(slot, each, source) for slot, each in ((1, history), (0, input)) if each]
    shape = list(input.shape)
    shape[_FRAMES] = sum(part.shape[_FRAMES] for part in parts)
    joined = Operand.dense(tuple(shape), channels_last=True)

    most = _RESIDENT * program.device.processors
    peaks, count = program.scratch((2 * most,), torch.float32), 0
    for part in parts:
        axes, tile, tiles = tiles_of(program, part)
        program.launch(
            find_peaks,
            min(tiles, most),
            Resources(resident=_RESIDENT),
            source=part,
            peaks=peaks.slice(0, count, most),
            axes=axes,
            tiles=tiles,
            ROWS=tile[0],
            COLUMNS=tile[1],
        )
        count += min(tiles, most)
    factor = program.scratch((1,), torch.float32)
    program.launch(
        derive_scales,
        1,
        Resources(warps=8),
        early=True,
        peaks=peaks,
        weight_scale=View.of(2, weight_scale, torch.float32),
        factor=factor,
        scale=View.of(4, Operand.dense(weight_scale.shape), torch.float32),
        count=count,
        channels=weight_scale.numel,
        weight_pitch=weight_scale.strides[0],
        BLOCK=next_power_of_2(peaks.numel),
        LARGEST=int(LARGEST[target]),
    )
    levels, start = View.of(3, joined, target), 0
    for part in parts:
        own = levels.slice(_FRAMES, start, part.shape[_FRAMES])
        convert(program, part, own, Epilogue(scale=factor))
        start += part.shape[_FRAMES]
    return joined


def record_weight(
    program: Program, weight: Operand, source: torch.dtype, target: torch.dtype
) -> Operand:
    """The slots are the weight, its levels, which are returned, and each output channel's step."""
    view = View.of(0, weight, source).move(1, -1)
    filters, *shape = view.shape
    filter_pitch, *others = pitches(view, None)
    levels = Operand.dense(weight.shape, channels_last=True)
    program.launch(
        quantize_filters,
        filters,
        Resources(warps=8),
        weight=view,
        levels=View.of(1, levels, target),
        steps=View.of(2, Operand.dense((filters,)), torch.float32),
        filter_pitch=filter_pitch,
        length=view.numel // filters,
        places=digits(shape),
        pitches=tuple(others),
        BLOCK=_FILTER_BLOCK,
        LARGEST=int(LARGEST[target]),
    )
    return levels
