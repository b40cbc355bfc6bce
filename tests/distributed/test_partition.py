"""The division of an axis, for more ranks and sizes than processes could try."""

import itertools

import numpy as np
import pytest
import torch

from convolt.distributed.partition import Axis, Sides, partition, shard_of

NUMPY_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


def windows(pixels, padding, axis):
    """The pixels under each window. They are numbered from 1, so that 0 is zero padding."""
    mode = NUMPY_MODES[axis.mode] if len(pixels) else "constant"
    padded = np.pad(np.array(pixels, int), padding, mode).tolist()
    return [padded[i : i + axis.span] for i in range(0, len(padded) - axis.span + 1, axis.stride)]


def test_shards_follow_torch_chunk():
    for size, ranks in itertools.product(range(1, 20), range(1, 7)):
        chunks = [chunk.tolist() for chunk in torch.arange(size).chunk(ranks)]
        shards = [list(shard_of(size, ranks, rank)) for rank in range(ranks)]
        assert shards == chunks + [[]] * (ranks - len(chunks))


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_pieces_see_the_windows_of_the_whole_axis(mode):
    grid = itertools.product((2, 7, 12, 31), (1, 2, 5), (1, 2, 3), (0, 2, 7), (0, 1, 7), (1, 2, 5))
    fitting = 0
    for size, span, stride, before, after, ranks in grid:
        axis = Axis(size, span, stride, Sides(before, after), mode, ranks)
        if axis.outputs < 1:
            continue
        try:
            shares = partition(axis)
        except ValueError:
            assert ranks > 1 and size // ranks < span + before + after + ranks * stride, axis
            continue
        fitting += 1
        seen = []
        for share in shares:
            assert set(share.interior.inputs) <= set(share.inputs), axis
            start, stop = (
                share.inputs.start - share.halos.before,
                share.inputs.stop + share.halos.after,
            )
            for piece in sorted((share.interior, *share.borders), key=lambda p: p.outputs.start):
                assert set(piece.inputs) <= set(range(start, stop)), axis
                found = windows([pixel % size + 1 for pixel in piece.inputs], piece.padding, axis)
                seen += found[piece.surplus.before : len(found) - piece.surplus.after]
            assert len(seen) == share.outputs.stop, axis
        assert seen == windows(range(1, size + 1), axis.padding, axis), axis
    assert fitting > 500
