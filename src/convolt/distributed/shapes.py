"""Whether the ranks' shards add up to the shapes that their DTensors claim.

`DTensor.from_local` takes that on trust. Ranks that disagree would wait for each other for ever, or
read the wrong cells, and none can tell by itself.
"""

import functools
from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from convolt.core.geometry import Shape
from convolt.distributed.partition import shard_of


def check_shards(tensors: Mapping[str, tuple[DTensor, int]], group: dist.ProcessGroup) -> None:
    """Of tensors with their sharded axes. All ranks raise the same error, or none does."""
    device = next(iter(tensors.values()))[0].device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # the host cannot wait now, and the run that warmed the graph up was checked
    with torch.no_grad():
        shapes = [shape for t, _ in tensors.values() for shape in (t.shape, t.to_local().shape)]
    columns = iter(zip(*_of_all_ranks(shapes, group, device), strict=True))
    for name, (_, dim) in tensors.items():
        wholes, shards = list(next(columns)), list(next(columns))
        if len(set(wholes)) > 1:
            raise ValueError(
                f"the ranks disagree about the shape of {name}: {wholes}, from shards of {shards}. "
                "If shards are uneven, give DTensor.from_local the whole shape and stride."
            )
        implied = _shard_shapes(wholes[0], dim, len(shards))
        if shards != implied:
            raise ValueError(
                f"{name} of shape {wholes[0]} has shards of {shards}, where Shard({dim}) implies "
                f"{implied}; split it as torch.chunk does."
            )


def _shard_shapes(whole: Shape, dim: int, ranks: int) -> list[Shape]:
    lengths = [len(shard_of(whole[dim], ranks, rank)) for rank in range(ranks)]
    return [(*whole[:dim], length, *whole[dim + 1 :]) for length in lengths]


def _of_all_ranks(
    shapes: list[torch.Size], group: dist.ProcessGroup, device: torch.device
) -> list[list[Shape]]:
    # On a stream of its own, so that the host does not wait for the kernels that it has queued.
    with torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext():
        own = torch.tensor([size for shape in shapes for size in shape], device=device)
        rows = own.new_empty(group.size(), len(own))
        dist.all_gather(list(rows), own, group)
        rows = rows.cpu()
    lengths = [len(shape) for shape in shapes]
    return [[tuple(sizes.tolist()) for sizes in row.split(lengths)] for row in rows]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
