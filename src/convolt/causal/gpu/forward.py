"""The forward pass."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from convolt.causal.gpu import packing, states, windows
from convolt.causal.gpu.windows import Reach
from convolt.causal.problem import Forward, has_channels_last
from convolt.convolution import strips
from convolt.convolution.strips import Layout
from convolt.core.algorithm import config_name
from convolt.core.geometry import ceil_div
from convolt.core.views import ALIGNMENT
from convolt.device.gpu.activations import KernelActivation, activated
from convolt.device.gpu.copy import copy
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Digit, await_previous, digit, digits
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_WARPS = 2
_LANES_PER_SM = 4096  # that a launch keeps, before any lane takes a second strip


@dataclass(frozen=True)
class ForwardConfig:
    strip: int
    vector: int  # a lane's channels, at most; 0 for channels-first
    steps: int  # strips of a lane, at most

    @property
    def name(self) -> str:
        return config_name(**vars(self))


def config_for(problem: Forward) -> ForwardConfig:
    """Steps share the loads of the weights, and in channels-first order the index arithmetic."""
    width = problem.weight.shape[-1]
    if has_channels_last(problem.x.strides):
        return ForwardConfig(8, 4 if width <= 8 else 2 if width <= 32 else 1, ceil_div(width, 4))
    return ForwardConfig(ALIGNMENT // max(problem.x.dtype.itemsize, 2), 0, 4)


@triton.jit
def causal_strips(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    depths: tl.tensor,
    owners: tl.tensor,
    heads: tl.tensor,
    output: tl.tensor,
    x_reach: Reach,
    depth_reach: Reach,
    owner_reach: Reach,
    target: Layout,
    filter_pitches: tl.tuple,
    head_pitches: tl.tuple,
    activation: KernelActivation,
    places: "tuple[Digit, ...]",  # of a lane: its row, its channels, and its part of the row
    lanes: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute `steps` strips in each lane.

    Layout: neighbouring lanes read neighbouring memory, which is the next strip if CHANNELS_FIRST.
    Fast because: each token is loaded and stored once, and a lane's weights serve all its steps.
    """
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    row, part = digit(lane, places[0]), digit(lane, places[2])
    channel = digit(lane, places[1]) * VECTOR + tl.arange(0, VECTOR)[None, :]
    dtype: tl.constexpr = accumulator_type(x.dtype.element_ty)
    weights, start = windows.load_filter(weight, bias, filter_pitches, channel, WIDTH, dtype)
    await_previous(CHAINED)
    for step in range(steps):
        strip = part + step * places[2].radix.value if CHANNELS_FIRST else part * steps + step
        where = (channel, (row,), strip, lane < lanes)
        values = windows.load(x, x_reach, where, dtype)
        depth = () if depths is None else windows.load_marks(depths, depth_reach, where)
        owner = () if heads is None else windows.load_marks(owners, owner_reach, where)
        results = ()
        for i in tl.static_range(STRIP):
            total = windows.weighted(windows.window_of(values, depth, i, WIDTH), weights, start)
            if heads is not None:
                head, is_head = windows.locate_head(
                    head_pitches, channel, owner[i], depth[i], WIDTH
                )
                total += tl.load(heads + head, is_head, 0.0)
            total = activated(total, activation, output.dtype.element_ty.primitive_bitwidth == 16)
            results += (total if depths is None else tl.where(depth[i] > 0, total, 0.0),)
        strips.store(output, target, where, results, CHANNELS_FIRST)


def lower(recorder: Recorder, problem: Forward, config: ForwardConfig) -> None:
    views = windows.views_of_pass(problem)
    x, result, width = views["x"], views["output"], views["weight"].shape[1]
    marks = packing.mark(recorder, views, views.get("initial_states") or views.get("final_states"))
    heads = states.like_heads(recorder, views)
    if marks:
        states.carry(recorder, views, marks, heads)
    (batch, channels, length), lanes = result.shape, 32 * _WARPS
    output = windows.in_order_of(recorder, x, result)
    for access, runs in windows.accesses(recorder, [x, output], config.strip, config.vector):
        rows, row_strips = (batch, channels // (access.vector or 1)), ceil_div(length, config.strip)
        spare = math.prod(rows) * row_strips // (_LANES_PER_SM * recorder.device.sm_count)
        steps = max(min(config.steps, spare, row_strips // (1 if access.vector else 32)), 1)
        counts = (*rows, ceil_div(row_strips, steps))
        recorder.launch(
            causal_strips,
            ceil_div(math.prod(counts), lanes) * runs,
            Resources(_WARPS),
            early=True,
            **windows.shared_arguments(views, marks, heads, access, config.strip),
            output=output,
            x_reach=access.reach(x, problem.skipped + 1 - width, config.strip + width - 1),
            target=access.layout(output),
            activation=KernelActivation.of(problem.activation),
            places=digits(counts, (1, 2, 0) if access.vector else (2, 1, 0)),
            lanes=math.prod(counts),
            steps=steps,
            LANES=lanes,
        )
    if output is not result:
        copy(recorder, output, result)
