"""Reads any form of packing into one mark for each token.

A token's *depth* counts the tokens that its window may use: 1 at the start of a sequence, up to
the kernel's width. Padding has depth 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import ALIGNMENT, View
from convolt.device.gpu.indexing import Divisor, admit_next, divide
from convolt.runtime.arguments import Int
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_LANES = 128


class Marks(NamedTuple):
    depths: View  # (batch, tokens), in rows that end in padding
    # The others serve states.
    owners: View | None  # likewise: each token's sequence, or -1 if it has no state
    lasts: View | None  # each sequence's last token, as its place in those two


@triton.jit
def mark_tokens(
    seq_idx: tl.tensor,
    cu_seqlens: tl.tensor,
    depths: tl.tensor,
    owners: tl.tensor,
    lasts: tl.tensor,
    pitches: tl.tuple,  # of whichever of the first two is present
    length: tl.tensor,
    row_length: Divisor,  # of the marks
    count: tl.tensor,
    sequences: tl.tensor,
    search_steps: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Without `seq_idx` or `cu_seqlens`, each row is a sequence. No value leads out of bounds."""
    admit_next(CHAINED)
    place = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row, token = divide(place, row_length)
    inside = (place < count) & (token < length)
    if seq_idx is not None:
        seq_idx += row * pitches[0] + token * pitches[1]
        owner = tl.load(seq_idx, inside, -1)
        is_same = owner >= 0
        depth = is_same.to(tl.int32)
        for back in tl.static_range(1, WIDTH):
            is_same &= tl.load(seq_idx - back * pitches[1], inside & (token >= back), -1) == owner
            depth += is_same.to(tl.int32)
        is_last = tl.load(seq_idx + pitches[1], inside & (token + 1 < length), -1) != owner
    else:
        owner, start, stop = row, 0, length
        if cu_seqlens is not None:  # the last sequence that starts here or before
            for step in range(search_steps):
                later = owner + (1 << (search_steps - 1 - step))
                starts = tl.load(cu_seqlens + later * pitches[0], later < sequences, length)
                owner = tl.where(inside & (starts <= token), later, owner)
            bounds = cu_seqlens + owner * pitches[0]
            start = tl.maximum(tl.load(bounds, inside, 0), 0)
            stop = tl.minimum(tl.load(bounds + pitches[0], inside, 0), length)
        is_held = inside & (start <= token) & (token < stop)
        depth = tl.where(is_held, tl.minimum(token - start + 1, WIDTH), 0)
        is_last = token + 1 == stop
    tl.store(depths + place, depth, place < count)
    if owners is not None:
        has_state = (depth > 0) & (owner < sequences)
        tl.store(owners + place, tl.where(has_state, owner, -1), place < count)
        tl.store(lasts + owner, place, has_state & is_last)


@triton.jit
def last_token(
    depths: tl.tensor,
    owners: tl.tensor,
    lasts: tl.tensor,
    count: tl.tensor,
    sequence: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Its place and its depth, which is 0 for an empty sequence.

    That one's entry was never written. Whatever it holds, no token there is the sequence's own.
    """
    place = tl.load(lasts + sequence, live, -1)
    exists = tl.load(owners + place, (place >= 0) & (place < count), -1) == sequence
    return tl.where(exists, place, 0), tl.load(depths + place, exists, 0).to(tl.int32)


def mark(recorder: Recorder, views: dict[str, View], states: View | None) -> Marks | None:
    """None if the call is not packed, and has no states."""
    (batch, _, length), boundaries = views["x"].shape, views.get("cu_seqlens")
    packing = views.get("seq_idx") or boundaries
    if not (packing or states):
        return None
    sequences = boundaries.shape[0] - 1 if boundaries else states.shape[0] if states else 0
    shape = batch, round_up(length, ALIGNMENT)
    marks = Marks(
        recorder.scratch(shape, torch.uint8),
        states and recorder.scratch(shape, torch.int32),
        states and recorder.scratch((sequences,), torch.int32),
    )
    recorder.launch(
        mark_tokens,
        ceil_div(marks.depths.numel, _LANES),
        Resources(),
        seq_idx=views.get("seq_idx"),
        cu_seqlens=boundaries,
        **marks._asdict(),
        pitches=packing and tuple(Int(stride, wide=True) for stride in packing.strides),
        length=length,
        row_length=Divisor.of(shape[1]),
        count=marks.depths.numel,
        sequences=sequences,
        search_steps=max(sequences - 1, 0).bit_length(),
        WIDTH=views["weight"].shape[-1],
        LANES=_LANES,
    )
    return marks
