"""Convolution of a sharded input."""

import dataclasses
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from convolt.convolution import api
from convolt.convolution.call import FORMS, check_broadcasts
from convolt.convolution.request import Settings, read_request
from convolt.core.arguments import Array, Padding, PaddingMode, PerAxis, check_tensor
from convolt.core.dtypes import LARGEST
from convolt.core.foreign import is_foreign, to_tensors
from convolt.core.geometry import Shape
from convolt.core.layouts import Layout
from convolt.distributed.partition import Axis, Piece, Sides, shard_of
from convolt.distributed.sharding import Sharding, has_channels_innermost, memory_order, own_shard
from convolt.distributed.sliding import eager_only, slide


@eager_only
def conv(
    input: DTensor,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: DTensor | None = None,
    scale: Array | float | None = None,
    residual: Array | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> DTensor:
    """`convolt.conv` of a DTensor that is sharded along one spatial axis, as the result then is.

    Every rank of the mesh must make the same call. `weight`, `bias`, `scale` and `residual` are
    replicated DTensors, or plain tensors that are the same on all ranks; each rank gets their whole
    gradients. `residual` may instead be sharded like the result, as `out` must be.
    """
    sharding = Sharding.of_input(input, "conv")
    sharding.check_shards(input=input, residual=residual, out=out)
    weight = _as_tensor("weight", weight)
    bias = None if bias is None else _as_tensor("bias", bias)
    residual = None if residual is None else _as_tensor("residual", residual)
    settings = Settings(stride, padding, dilation, groups, padding_mode, flip, layout)
    bias_shape = None if bias is None else bias.shape
    request = read_request(FORMS["conv"], input.shape, weight.shape, bias_shape, settings)
    window, shape = request.task.geometry.window, request.shape
    input_layout, weight_layout, result_layout = (
        request.layouts or (Layout.torch_axes(window.rank),) * 3
    )
    index = sharding.spatial_axis(input_layout)
    # A layout without C gives the result one more axis.
    dim = result_layout.letters.index(input_layout.letters[sharding.dim])
    result_sharding = dataclasses.replace(sharding, dim=dim)
    axis = Axis(
        size=input.shape[sharding.dim],
        span=window.span[index],
        stride=window.stride[index],
        padding=Sides(window.before[index], window.after[index]),
        mode=window.mode[index],
        ranks=sharding.ranks,
    )

    replicated = {"weight": weight, "bias": bias, "scale": scale, "residual": residual}
    sharded, residual_outputs = {}, range(shape[dim])
    if residual is not None:
        check_broadcasts(residual, shape)
        if isinstance(residual, DTensor) and any(p.is_shard() for p in residual.placements):
            sharded["residual"] = _residual_shard(residual, result_sharding, shape)
            residual_outputs = shard_of(shape[dim], sharding.ranks, sharding.rank)
            del replicated["residual"]
    replicated = {name: sharding.replica(name, value) for name, value in replicated.items()}
    if out is not None:
        if out_dtype is None and input.dtype in LARGEST:
            out_dtype = getattr(out, "dtype", None)
        operands = [each for each in (weight, bias, scale, residual) if isinstance(each, Tensor)]
        result_sharding.check_out(out, shape, out_dtype or input.dtype, input, *operands)

    def convolve(piece: Piece, cells: Tensor, residual: Tensor | None, **operands: Any) -> Tensor:
        widths: list[tuple[int, int]] = list(zip(window.before, window.after, strict=True))
        modes = list(window.mode)
        widths[index] = (piece.padding.before, piece.padding.after)
        if not piece.cells or not any(piece.padding):
            modes[index] = "zeros"
        if residual is not None:
            residual = _residual_of(piece, residual, residual_outputs, shape, dim)
        result = api.conv(
            cells,
            stride=window.stride,
            padding=tuple(widths),
            dilation=window.dilation,
            groups=groups,
            padding_mode=tuple(modes),
            flip=flip,
            layout=layout,
            residual=residual,
            activation=activation,
            out_dtype=out_dtype,
            **operands,
        )
        if any(piece.surplus):
            return result.narrow(dim, piece.surplus.before, len(piece.outputs))
        return result

    channels_last = has_channels_innermost(input, input_layout)
    channels_last |= has_channels_innermost(weight, weight_layout)
    order = memory_order(result_layout, channels_last)
    shard = own_shard(input)
    # As on one device, `out` turns autocast off.
    with nullcontext() if out is None else torch.autocast(shard.device.type, enabled=False):
        local = slide(convolve, sharding, axis, shard, replicated, sharded, dim, order)
    result = result_sharding.wrap(local, shape, order)
    if out is None:
        return result
    out.copy_(result)
    return out


def _residual_shard(residual: DTensor, result_sharding: Sharding, shape: Shape) -> Tensor:
    dim, size = result_sharding.dim - len(shape) + residual.dim(), shape[result_sharding.dim]
    if dim < 0 or residual.shape[dim] != size:
        raise ValueError(
            f"residual of shape {tuple(residual.shape)} is sharded, but broadcasts along the "
            f"sharded axis of the result, {shape}; redistribute it to Replicate."
        )
    dataclasses.replace(result_sharding, dim=dim).check("residual", residual)
    return own_shard(residual)


def _residual_of(piece: Piece, residual: Tensor, held: range, shape: Shape, dim: int) -> Tensor:
    """A piece's part of a residual for the outputs `held`, with zeros for the piece's surplus."""
    spread = residual.expand(*shape[:dim], len(held), *shape[dim + 1 :])
    part = spread.narrow(dim, piece.outputs.start - held.start, len(piece.outputs))
    if not any(piece.surplus):
        return part
    return torch.nn.functional.pad(part, (0, 0) * (len(shape) - 1 - dim) + tuple(piece.surplus))


def _as_tensor(name: str, value: Any) -> Tensor:
    tensor: Tensor = to_tensors(name, value) if is_foreign(value) else value
    check_tensor(name, tensor)
    return tensor
