"""What the states before and after each sequence add to the two passes.

An initial state adds a *head* to the first `width - 1` sums of its sequence. The passes read that
with one load for each token, and the backward pass leaves those sums' gradients in its place.
Each lane here has one element of a state, and every view is (sequence, channel, token).
"""

from typing import Any

import triton
import triton.language as tl

from convolt.causal.gpu.packing import Marks, last_token
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Digit, Divisor, digit, digits, divide
from convolt.runtime.arguments import Int
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_LANES = 128


def wide_pitches(view: View | None) -> tuple[Int, ...] | None:
    """With no promise, so that one kernel serves every layout of a small tensor."""
    return view and tuple(Int(stride, wide=True) for stride in view.strides)


@triton.jit
def pointers_to(data: tl.tensor, pitches: tl.tuple, indices: tl.tuple) -> tl.tensor:
    for axis in tl.static_range(len(indices)):
        data += indices[axis] * pitches[axis]
    return data


@triton.jit
def _element(places: "tuple[Digit, ...]", lanes: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    return digit(lane, places[0]), digit(lane, places[1]), digit(lane, places[2]), lane < lanes


@triton.jit
def carry_states(
    x: tl.tensor,
    weight: tl.tensor,
    initial: tl.tensor,
    heads: tl.tensor,
    final: tl.tensor,
    x_pitches: tl.tuple,
    weight_pitches: tl.tuple,
    initial_pitches: tl.tuple,
    head_pitches: tl.tuple,
    final_pitches: tl.tuple,
    depths: tl.tensor,
    owners: tl.tensor,
    lasts: tl.tensor,
    count: tl.tensor,  # of the marks
    row_length: Divisor,
    held: tl.tensor,  # tokens of a state
    places: "tuple[Digit, ...]",
    lanes: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Write the heads, and the final states. A short sequence's keeps part of its initial one."""
    sequence, channel, token, live = _element(places, lanes, LANES)
    dtype: tl.constexpr = accumulator_type(x.dtype.element_ty)
    if initial is not None:
        initial = pointers_to(initial, initial_pitches, (sequence, channel, token))
        head = tl.zeros((LANES,), dtype)
        for tap in range(held):
            reaches = live & (token + tap < held)
            factor = tl.load(pointers_to(weight, weight_pitches, (channel, tap)), reaches, 0.0)
            head += factor.to(dtype) * tl.load(initial + tap * initial_pitches[2], reaches, 0.0)
        tl.store(pointers_to(heads, head_pitches, (sequence, channel, token)), head, live)
    if final is not None:
        last, depth = last_token(depths, owners, lasts, count, sequence, live)
        row, last = divide(last, row_length)
        back = held - 1 - token
        source = pointers_to(x, x_pitches, (row, channel, last - back))
        value = tl.load(source, back < depth, 0.0).to(dtype)
        if initial is not None:
            older = tl.load(initial + depth * initial_pitches[2], live & (back >= depth), 0.0)
            value = tl.where(back < depth, value, older.to(dtype))
        tl.store(pointers_to(final, final_pitches, (sequence, channel, token)), value, live)


@triton.jit
def state_gradients(
    x_grad: tl.tensor,
    weight: tl.tensor,
    initial: tl.tensor,
    head_grads: tl.tensor,
    final_grad: tl.tensor,
    initial_grad: tl.tensor,
    partials: tl.tensor,  # of the weight's gradient
    x_pitches: tl.tuple,
    weight_pitches: tl.tuple,
    initial_pitches: tl.tuple,
    head_pitches: tl.tuple,
    final_pitches: tl.tuple,
    grad_pitches: tl.tuple,
    depths: tl.tensor,
    owners: tl.tensor,
    lasts: tl.tensor,
    count: tl.tensor,
    row_length: Divisor,
    held: tl.tensor,
    places: "tuple[Digit, ...]",
    lanes: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The adjoint of `carry_states`."""
    sequence, channel, token, live = _element(places, lanes, LANES)
    dtype: tl.constexpr = accumulator_type(x_grad.dtype.element_ty)
    last, depth = last_token(depths, owners, lasts, count, sequence, live)
    total = tl.zeros((LANES,), dtype)
    if final_grad is not None:
        final_grad = pointers_to(final_grad, final_pitches, (sequence, channel, token))
        row, last = divide(last, row_length)
        back = held - 1 - token
        target = pointers_to(x_grad, x_pitches, (row, channel, last - back))
        added = tl.load(final_grad, back < depth).to(dtype)
        tl.store(target, tl.load(target, back < depth).to(dtype) + added, back < depth)
        total += tl.load(final_grad - depth * final_pitches[2], live & (token >= depth), 0.0)
    if initial is not None:
        partial = tl.zeros((LANES,), dtype)
        for head in range(held):
            exists = head < depth
            grad = tl.load(pointers_to(head_grads, head_pitches, (sequence, channel, head)), exists)
            is_read = exists & (head <= token)
            factor = tl.load(pointers_to(weight, weight_pitches, (channel, token - head)), is_read)
            total += tl.where(is_read, grad * factor.to(dtype), 0.0)
            reaches = exists & (head + token < held)  # where `token` stands for a tap
            source = pointers_to(initial, initial_pitches, (sequence, channel, head + token))
            partial += tl.where(reaches, grad * tl.load(source, reaches).to(dtype), 0.0)
        tl.store(pointers_to(initial_grad, grad_pitches, (sequence, channel, token)), total, live)
        tl.store(pointers_to(partials, head_pitches, (sequence, channel, token)), partial, live)


def like_heads(recorder: Recorder, views: dict[str, View]) -> View | None:
    """Channels-last scratch, if there are initial states."""
    if initial := views.get("initial_states"):
        sequences, channels, held = initial.shape
        return recorder.scratch((sequences, held, channels), sum_dtype(views["x"].dtype)).move(1, 2)
    return None


def carry(recorder: Recorder, views: dict[str, View], marks: Marks, heads: View | None) -> None:
    final = views.get("final_states")
    _launch(
        recorder, carry_states, views, marks, views["x"], heads, final, heads=heads, final=final
    )


def add_gradients(
    recorder: Recorder, views: dict[str, View], marks: Marks, head_grads: View | None
) -> View | None:
    """Gives each sequence's part of the weight's gradient, for all taps but the last."""
    partials, final_grad = like_heads(recorder, views), views.get("final_grad")
    _launch(
        recorder,
        state_gradients,
        views,
        marks,
        views["x_grad"],
        head_grads,
        final_grad,
        x_grad=views["x_grad"],
        head_grads=head_grads,
        final_grad=final_grad,
        initial_grad=views.get("initial_grad"),
        partials=partials,
        grad_pitches=wide_pitches(views.get("initial_grad")),
    )
    return partials


def _launch(
    recorder: Recorder,
    kernel: Any,
    views: dict[str, View],
    marks: Marks,
    tokens: View,
    heads: View | None,
    final: View | None,
    /,
    **own: Any,
) -> None:
    if (states := heads or final) is None:
        return
    recorder.launch(
        kernel,
        ceil_div(states.numel, _LANES),
        Resources(),
        x=tokens,
        weight=views["weight"],
        initial=views.get("initial_states"),
        x_pitches=wide_pitches(tokens),
        weight_pitches=wide_pitches(views["weight"]),
        initial_pitches=wide_pitches(views.get("initial_states")),
        head_pitches=wide_pitches(heads),
        final_pitches=wide_pitches(final),
        **marks._asdict(),
        count=marks.depths.numel,
        row_length=Divisor.of(marks.depths.shape[1]),
        held=states.shape[2],
        places=digits(states.shape, (1, 2, 0)),
        lanes=states.numel,
        LANES=_LANES,
        **own,
    )
