"""The backward pass: every gradient from one walk over the input and the output's gradient."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from convolt.causal.gpu import packing, states, windows
from convolt.causal.gpu.states import pointers_to
from convolt.causal.gpu.windows import Reach
from convolt.causal.problem import Backward, has_channels_last
from convolt.convolution import strips
from convolt.convolution.strips import Layout
from convolt.core.algorithm import config_name
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import ALIGNMENT, View
from convolt.device.gpu.activations import KernelActivation, activation_grad
from convolt.device.gpu.copy import copy
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import (
    Digit,
    Divisor,
    await_previous,
    digit,
    digits,
    divide,
    is_within,
)
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_SUMMED_ROWS, _SUMMED_CHANNELS = 32, 32  # a tile of partial sums
_WARPS = 4
_LANES = 32 * _WARPS
_FEWEST_STEPS = 8  # of a lane, which repay its warming up and its partial sums


@dataclass(frozen=True)
class BackwardConfig:
    strip: int
    vector: int  # a lane's channels, at most; 0 for channels-first
    lanes_per_sm: int  # that the split aims for
    carries: bool
    blocks_per_sm: int = 1

    @property
    def name(self) -> str:
        return config_name(**vars(self))


def config_for(problem: Backward) -> BackwardConfig:
    """Channels-last, the lanes are one wave, since each has partial sums of its own to store."""
    width, itemsize = problem.weight.shape[-1], problem.x.dtype.itemsize
    strip = 8 if width <= 16 else 4
    if not has_channels_last(problem.x.strides):
        return BackwardConfig(min(strip, ALIGNMENT // itemsize), 0, 8192, width > 8)
    vector = (4 if width <= 4 else 2 if width <= 8 else 1) if itemsize == 2 else 1 + (width <= 4)
    blocks = 4 if width <= 8 else 1  # a wider kernel needs all the registers
    return BackwardConfig(strip, vector, 4 * _LANES, True, blocks)


@triton.jit
def causal_grad_strips(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    depths: tl.tensor,
    owners: tl.tensor,
    heads: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    head_grads: tl.tensor,
    partials: tl.tensor,  # (split, channel, tap), with the bias as one more tap
    x_reach: Reach,
    depth_reach: Reach,
    owner_reach: Reach,
    grad_reach: Reach,
    target: Layout,
    filter_pitches: tl.tuple,
    head_pitches: tl.tuple,
    partial_pitches: tl.tuple,
    activation: KernelActivation,
    places: "tuple[Digit, ...]",  # of a lane: its split of the strips, and its channels
    lanes: tl.tensor,
    row_strips: Divisor,
    strip_count: tl.tensor,  # in all rows
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    SKIPPED: tl.constexpr,
    STRIP: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    CARRIES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Walk `steps` strips in each lane, from the last to the first.

    A token's gradient needs the *slopes*, the gradients before the activation, of the next
    WIDTH - 1 tokens too. A lane that CARRIES keeps them from its previous step, after some steps of
    warming up. Otherwise it computes them again, and neighbouring lanes take neighbouring strips.

    Fast because: the activation's input is computed anew, and neither it nor a slope is stored.
    """
    within = tl.arange(0, LANES)[:, None]
    lane = tl.program_id(0) * LANES + within
    split = digit(lane, places[0])
    channel = digit(lane, places[1]) * VECTOR + tl.arange(0, VECTOR)[None, :]
    dtype: tl.constexpr = accumulator_type(x.dtype.element_ty)
    weights, start = windows.load_filter(weight, bias, filter_pitches, channel, WIDTH, dtype)
    await_previous(CHAINED)
    WARM_UP: tl.constexpr = triton.cdiv(WIDTH - 1, STRIP) if CARRIES else 0
    TOKENS: tl.constexpr = STRIP if CARRIES else STRIP + WIDTH - 1
    COARSE: tl.constexpr = grad.dtype.element_ty.primitive_bitwidth == 16
    sums = (tl.zeros((LANES, VECTOR), dtype),) * (WIDTH + 1)
    later = sums[2:]
    for step in range(steps + WARM_UP):
        ahead = steps + WARM_UP - 1 - step
        index = split * steps + ahead if CARRIES else split + ahead * places[0].radix.value
        row, strip = divide(index, row_strips)
        live = (lane < lanes) & (index < strip_count)
        is_own = live & (ahead < steps)
        where = (channel, (row,), strip, live)
        values = windows.load(x, x_reach, where, dtype)
        grads = windows.load(grad, grad_reach, where, dtype)
        depth = () if depths is None else windows.load_marks(depths, depth_reach, where)
        owner = () if heads is None else windows.load_marks(owners, owner_reach, where)

        slopes = ()
        for i in tl.static_range(TOKENS):
            window = windows.window_of(values, depth, i, WIDTH)
            total = windows.weighted(window, weights, start)
            if heads is not None:
                head, is_head = windows.locate_head(
                    head_pitches, channel, owner[i], depth[i], WIDTH
                )
                total += tl.load(heads + head, is_head, 0.0)
            if depths is None:
                exists = is_within(strip * STRIP + (i - SKIPPED), grad_reach.layout.sizes[1])
            else:
                exists = depth[i] > 0
            slope = tl.where(exists, activation_grad(grads[i], total, activation, COARSE), 0.0)
            slopes += (slope,)
            if i < STRIP:
                sums = _with_products(sums, slope, window, exists & is_own)
                if heads is not None:
                    tl.store(head_grads + head, slope, is_head & is_own)
        if CARRIES:
            for i in tl.static_range(WIDTH - 1):
                slopes += (tl.where(strip + 1 < row_strips.value, later[i], 0.0),)
            later = slopes[: WIDTH - 1]

        results = ()
        for i in tl.static_range(STRIP):
            total = weights[WIDTH - 1] * slopes[i]
            for gap in tl.static_range(1, WIDTH):
                added = tl.fma(weights[WIDTH - 1 - gap], slopes[i + gap], total)
                total = added if depths is None else tl.where(depth[i + gap] > gap, added, total)
            results += (total,)
        strips.store(x_grad, target, (channel, (row,), strip, is_own), results, CHANNELS_FIRST)

    is_stored = lane < lanes
    if CHANNELS_FIRST:  # all of a CTA's lanes have one channel
        split, is_stored = split // LANES, within == 0
    for tap in tl.static_range(WIDTH + 1):
        total = tl.sum(sums[tap], 0, keep_dims=True) if CHANNELS_FIRST else sums[tap]
        tl.store(pointers_to(partials, partial_pitches, (split, channel, tap)), total, is_stored)


@triton.jit
def _with_products(
    sums: tl.tuple, slope: tl.tensor, window: tl.tuple, wanted: tl.tensor
) -> tl.tuple:
    """A slope of 0 would not do for a token that is not wanted, whose window may hold NaN."""
    updated = ()
    for tap in tl.static_range(len(sums)):
        added = sums[tap] + slope if tap == len(window) else tl.fma(slope, window[tap], sums[tap])
        updated += (tl.where(wanted, added, sums[tap]),)
    return updated


@triton.jit
def _column_sums(
    partials: tl.tensor, pitch: tl.tensor, rows: tl.tensor, live: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((ROWS, partials.shape[1]), partials.dtype.element_ty)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(partials + row * pitch, live & (row < rows), 0.0)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def sum_filter_grads(
    partials: tl.tensor,
    state_partials: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    partial_pitches: tl.tuple,
    state_pitches: tl.tuple,
    splits: tl.tensor,
    sequences: tl.tensor,
    channels: tl.tensor,
    tiles: Divisor,  # of channels
    width: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Add the partial sums in a fixed order. Unlike `sum_axes`, it is one kernel for any count."""
    await_previous(CHAINED)
    tap, tile = divide(tl.program_id(0), tiles)
    channel = tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    live = channel < channels
    partials = pointers_to(partials, partial_pitches, (0, channel, tap))
    total = _column_sums(partials, partial_pitches[0], splits, live, ROWS)
    if state_partials is not None:
        state_partials = pointers_to(state_partials, state_pitches, (0, channel, tap))
        rows = tl.where(tap < width - 1, sequences, 0)
        total += _column_sums(state_partials, state_pitches[0], rows, live, ROWS)
    tl.store(weight_grad + channel * width + tap, total, live & (tap < width))
    if bias_grad is not None:
        tl.store(bias_grad + channel, total, live & (tap == width))


def lower(recorder: Recorder, problem: Backward, config: BackwardConfig) -> None:
    views = windows.views_of_pass(problem)
    x, x_grad, width = views["x"], views["x_grad"], views["weight"].shape[1]
    marks = packing.mark(recorder, views, views.get("initial_states") or views.get("final_grad"))
    heads, head_grads = states.like_heads(recorder, views), states.like_heads(recorder, views)
    if marks:
        states.carry(recorder, views, marks, heads)
    if (grad := windows.in_order_of(recorder, x, views["grad"])) is not views["grad"]:
        copy(recorder, views["grad"], grad)

    (batch, channels, length), strip = x.shape, config.strip
    row_strips = ceil_div(max(length, grad.shape[2] + problem.skipped), strip)
    tokens = strip if config.carries else strip + width - 1
    variants = [*windows.accesses(recorder, [x, x_grad, grad], strip, config.vector)]
    vector = variants[0][0].vector or 1
    splits, steps = _split(recorder, config, channels // vector, batch * row_strips)
    shape = splits if config.vector else splits // _LANES, width + 1, channels
    partials = recorder.scratch(shape, sum_dtype(x.dtype)).move(1, 2)
    counts = splits, channels // vector
    for access, runs in variants:
        recorder.launch(
            causal_grad_strips,
            ceil_div(math.prod(counts), _LANES) * runs,
            Resources(_WARPS, blocks_per_sm=config.blocks_per_sm),
            early=True,
            **windows.shared_arguments(views, marks, heads, access, strip + width - 1),
            grad=grad,
            x_grad=x_grad,
            head_grads=head_grads,
            partials=partials,
            x_reach=access.reach(x, 1 - width, tokens + width - 1),
            grad_reach=access.reach(grad, -problem.skipped, tokens),
            target=access.layout(x_grad),
            partial_pitches=windows.row_pitches(partials, vector),
            activation=KernelActivation.of(problem.activation),
            places=digits(counts, (1, 0) if config.vector else (0, 1)),
            lanes=math.prod(counts),
            row_strips=Divisor.of(row_strips),
            strip_count=batch * row_strips,
            steps=steps,
            SKIPPED=problem.skipped,
            LANES=_LANES,
            CARRIES=config.carries,
        )
    of_states = marks and states.add_gradients(recorder, views, marks, head_grads)
    _sum(recorder, views, partials, of_states)


def _split(
    recorder: Recorder, config: BackwardConfig, owners: int, strip_count: int
) -> tuple[int, int]:
    """The lanes that share the strips of one owner's channels, and the steps of each."""
    splits = max(config.lanes_per_sm * recorder.device.sm_count // owners, 1)
    splits = ceil_div(strip_count, max(ceil_div(strip_count, splits), _FEWEST_STEPS))
    if not config.vector:
        splits = round_up(splits, _LANES)
    return splits, ceil_div(strip_count, splits)


def _sum(
    recorder: Recorder, views: dict[str, View], partials: View, of_states: View | None
) -> None:
    splits, channels, taps = partials.shape
    tiles = ceil_div(channels, _SUMMED_CHANNELS)
    recorder.launch(
        sum_filter_grads,
        tiles * taps,
        Resources(),
        early=True,
        partials=partials,
        state_partials=of_states,
        weight_grad=views["weight_grad"],
        bias_grad=views.get("bias_grad"),
        partial_pitches=windows.row_pitches(partials, 1),
        state_pitches=of_states and windows.row_pitches(of_states, 1),
        splits=splits,
        sequences=of_states.shape[0] if of_states else 0,
        channels=channels,
        tiles=Divisor.of(tiles),
        width=taps - 1,
        ROWS=_SUMMED_ROWS,
        CHANNELS=_SUMMED_CHANNELS,
    )
