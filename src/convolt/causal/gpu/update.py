"""A step of decoding, in one launch."""

from typing import Any

import triton
import triton.language as tl

from convolt.causal.gpu.states import pointers_to, wide_pitches
from convolt.causal.problem import Update
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.device.gpu.activations import KernelActivation, activated
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Divisor, divide
from convolt.device.gpu.registers import columns_of, tile_of
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, views_of

_WARPS = 4


@triton.jit
def update_states(
    x: tl.tensor,
    conv_state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cache_seqlens: tl.tensor,
    conv_state_indices: tl.tensor,
    output: tl.tensor,
    x_pitches: tl.tuple,
    conv_state_pitches: tl.tuple,
    weight_pitches: tl.tuple,
    bias_pitches: tl.tuple,
    cache_seqlens_pitches: tl.tuple,
    conv_state_indices_pitches: tl.tuple,
    output_pitches: tl.tuple,
    activation: KernelActivation,
    channels: Divisor,
    lanes: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    held: tl.tensor,  # tokens of a state
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROW: tl.constexpr,  # `held` if one access moves a channel's state, or else 0
    TAPS_AT_ONCE: tl.constexpr,
) -> None:
    """Convolve each sequence's new tokens, and put them into its state.

    One thread has all of a channel of a sequence, so its own order keeps reads before writes.
    """
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    row, channel = divide(lane, channels)
    live = lane < lanes
    slot, has_slot = row, live
    if conv_state_indices is not None:
        slot = tl.load(pointers_to(conv_state_indices, conv_state_indices_pitches, (row,)), live)
        has_slot = live & (slot >= 0) & (slot < slots)
    state = pointers_to(conv_state, conv_state_pitches, (slot, channel))
    pitch = conv_state_pitches[2]
    x = pointers_to(x, x_pitches, (row, channel))
    end = tl.zeros((LANES, 1), tl.int32) + held  # of the tokens so far
    if cache_seqlens is not None:
        seen = tl.load(pointers_to(cache_seqlens, cache_seqlens_pitches, (row,)), live, 0)
        end = ((seen % held + held) % held).to(tl.int32)

    dtype: tl.constexpr = accumulator_type(x.dtype.element_ty)
    start = tl.zeros((LANES, 1), dtype)
    if bias is not None:
        start += tl.load(pointers_to(bias, bias_pitches, (channel,)), live)
    taps = pointers_to(weight, weight_pitches, (channel,))
    weights = ()
    if TAPS_AT_ONCE:
        weights = columns_of(tl.load(taps + tl.arange(0, WIDTH)[None, :], live).to(dtype))
    else:
        for tap in tl.static_range(WIDTH):
            weights += (tl.load(taps + tap * weight_pitches[1], live).to(dtype),)
    earlier = ()
    if ROW:
        state += tl.arange(0, ROW)[None, :]
        earlier = columns_of(tl.load(state, has_slot).to(dtype))
    else:
        for age in tl.static_range(1, WIDTH):
            place = tl.where(end < age, end + held, end) - age
            earlier = (tl.load(state + place * pitch, has_slot).to(dtype),) + earlier

    for token in range(tokens):
        window = earlier + (tl.load(x + token * x_pitches[2], live).to(dtype),)
        total = start
        for tap in tl.static_range(WIDTH):
            total = tl.fma(weights[tap], window[len(window) - WIDTH + tap], total)
        total = activated(total, activation, output.dtype.element_ty.primitive_bitwidth == 16)
        target = pointers_to(output, output_pitches, (row, channel, token))
        tl.store(target, tl.where(has_slot, total, 0.0), live)
        earlier = window[1:]

    if ROW:
        tl.store(state, tile_of(earlier), has_slot)
    else:
        if cache_seqlens is None:
            for kept in range(held - tokens):
                moved = tl.load(state + (kept + tokens) * pitch, has_slot)
                tl.store(state + kept * pitch, moved, has_slot)
        for token in range(tl.maximum(tokens - held, 0), tokens):
            place = end + token - tokens if cache_seqlens is None else (end + token) % held
            tl.store(state + place * pitch, tl.load(x + token * x_pitches[2], live), has_slot)


def lower(recorder: Recorder, problem: Update) -> None:
    views = views_of(problem)
    if views["x"].rank == 2:
        views |= {name: views[name].expand(2) for name in ("x", "output")}
    batch, channels, tokens = views["x"].shape
    slots, _, held = problem.conv_state.shape
    operands: dict[str, Any] = {name: views.get(name) for name in problem.operands}
    operands |= {f"{name}_pitches": wide_pitches(view) for name, view in operands.items()}
    row = _whole_row(views["conv_state"]) if problem.cache_seqlens is None else 0
    taps = _whole_row(views["weight"])
    for name, vector in (("conv_state", row), ("weight", taps)):
        if vector:
            operands[f"{name}_pitches"] = pitches(views[name], -1, vector)
    recorder.launch(
        update_states,
        ceil_div(batch * channels, 32 * _WARPS),
        Resources(_WARPS),
        **operands,
        activation=KernelActivation.of(problem.activation),
        channels=Divisor.of(channels),
        lanes=batch * channels,
        tokens=tokens,
        slots=slots,
        held=held,
        WIDTH=problem.weight.shape[-1],
        LANES=32 * _WARPS,
        ROW=row,
        TAPS_AT_ONCE=bool(taps),
    )


def _whole_row(view: View) -> int:
    """The last axis's length if one access covers it, or else 0."""
    return view.shape[-1] if 1 < view.shape[-1] == view.vector(-1) else 0
