"""Gaussian blur of a sharded input."""

import dataclasses

import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.distributed.tensor import DTensor

from convolt.core.arguments import PaddingMode
from convolt.core.dispatch import is_intercepted
from convolt.core.layouts import Layout
from convolt.core.options import current_options
from convolt.distributed.partition import Axis, Piece, Sides
from convolt.distributed.sharding import Sharding, has_channels_innermost, memory_order, own_shard
from convolt.distributed.sliding import eager_only, slide
from convolt.filters.api import Values
from convolt.filters.call import FilterCall, stage_filter
from convolt.filters.op import filter_samples


@eager_only
def gaussian_blur(
    input: DTensor,
    kernel_size: Values | None = None,
    sigma: Values | None = None,
    *,
    layout: str | None = None,
    padding_mode: PaddingMode = "reflect",
    out_dtype: torch.dtype | DTypeLike | None = None,
    out: DTensor | None = None,
) -> DTensor:
    """`convolt.gaussian_blur` of a DTensor that is sharded along one filtered axis.

    The result is sharded alike, as `out` must be. Every rank of the mesh must make the same call,
    and gets the whole gradient of `sigma`.
    """
    sharding = Sharding.of_input(input, "gaussian_blur")
    sharding.check_shards(input=input, out=out)
    parameters = (sharding.replica("kernel_size", kernel_size), sharding.replica("sigma", sigma))
    call = FilterCall("gaussian_blur", parameters, layout, padding_mode, out_dtype)
    # Staging reads no cells, and takes only the whole input's shape, which all ranks agree on.
    whole = torch.empty((), dtype=input.dtype, device=input.device).expand(input.shape)
    task, terms = stage_filter(call, [whole], False, None, direct=not is_intercepted())
    named = Layout.of("HW"[-input.dim() :] if layout is None else layout)
    index = sharding.spatial_axis(named)
    shape, dim, radius = tuple(input.shape), sharding.dim, terms.longest[index] // 2
    axis = Axis(
        size=shape[dim],
        span=2 * radius + 1,
        stride=1,
        padding=Sides(radius, radius),
        mode=task.modes[index],
        ranks=sharding.ranks,
    )
    if out is not None:
        sharding.check_out(out, shape, task.dtype, input, terms.taps)
    channels_last = "C" in named.letters[:-1] and has_channels_innermost(input, named)
    task, options = task._replace(channels_last=channels_last), current_options()

    def blur(piece: Piece, cells: Tensor, taps: Tensor) -> Tensor:
        own_terms = dataclasses.replace(terms, taps=taps) if taps.requires_grad else terms
        (result,) = filter_samples(task, own_terms, options, [cells])
        # A filter pads both ends, so it has an output for each cell. Those over halos are wrong.
        first = piece.outputs.start - piece.cells.start if piece.outputs else 0
        return result.narrow(dim, first, len(piece.outputs))

    order, shard = memory_order(named, channels_last), own_shard(input)
    local = slide(blur, sharding, axis, shard, {"taps": terms.taps}, {}, dim, order)
    result = sharding.wrap(local, shape, order)
    if out is None:
        return result
    out.copy_(result)
    return out
