"""Convolution and Gaussian blur of a sharded input, as calls of the single-device operators."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.distributed.tensor import DTensor

from convolt.convolution import api
from convolt.convolution.call import FORMS, check_broadcasts
from convolt.convolution.request import Settings, read_request
from convolt.core.activations import Activation
from convolt.core.arguments import Array, Padding, PaddingMode, PerAxis, check_tensor
from convolt.core.dispatch import is_intercepted, is_transformed
from convolt.core.dtypes import LARGEST
from convolt.core.foreign import is_foreign, to_tensors
from convolt.core.geometry import Shape
from convolt.core.layouts import Layout
from convolt.core.options import current_options
from convolt.distributed.halos import slide
from convolt.distributed.partition import Axis, Piece, Sides, shard_of
from convolt.distributed.sharding import Sharding, has_channels_innermost, memory_order, own_shard
from convolt.filters.api import FilterCall, Values, stage_filter
from convolt.filters.op import filter_samples

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _eager_only(function: _Function) -> _Function:
    """Nothing can trace messages that are under way: `torch.compile` breaks its graph here."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if is_transformed():
            raise RuntimeError(
                f"convolt.distributed.{function.__name__} supports neither forward mode nor "
                "torch.func; take gradients with backward() or torch.autograd.grad."
            )
        return function(*args, **kwargs)

    disable: Callable[[Any], _Function] = torch.compiler.disable
    return disable(checked)


@_eager_only
def conv(
    input: DTensor,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    upsample: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: str | None = None,
    out: DTensor | None = None,
    scale: Array | float | None = None,
    residual: Array | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> DTensor:
    """`convolt.conv` of a DTensor that is sharded along one spatial axis, as the result then is.

    Every rank of the mesh must make the same call. `weight`, `bias`, `scale` and `residual` are
    replicated DTensors, or plain tensors that are the same on all ranks; each rank gets their whole
    gradients. `residual` may instead be sharded like the result, as `out` must be. `upsample` must
    be 1 on the sharded axis.
    """
    sharding = Sharding.of_input(input, "conv")
    sharding.check_shards(input=input, residual=residual, out=out)
    weight = _as_tensor("weight", weight)
    bias = None if bias is None else _as_tensor("bias", bias)
    residual = None if residual is None else _as_tensor("residual", residual)
    settings = Settings(
        stride, padding, dilation, groups, padding_mode, flip, layout, upsample=upsample
    )
    bias_shape = None if bias is None else bias.shape
    request = read_request(FORMS["conv"], input.shape, weight.shape, bias_shape, settings)
    window, shape = request.task.geometry.window, request.shape
    input_layout, weight_layout, result_layout = (
        request.layouts or (Layout.torch_axes(window.rank),) * 3
    )
    index = sharding.spatial_axis(input_layout)
    if request.enlarging is not None and request.enlarging.factors[index] != 1:
        raise ValueError(
            f"upsample={upsample!r} enlarges the sharded axis, {sharding.dim}; pass 1 for that "
            "axis, or shard another."
        )
    # A layout without C gives the result one more axis.
    dim = result_layout.letters.index(input_layout.letters[sharding.dim])
    result_sharding = dataclasses.replace(sharding, dim=dim)
    length, pads = input.shape[sharding.dim], Sides(window.before[index], window.after[index])
    span, step, mode = window.span[index], window.stride[index], window.mode[index]
    axis = Axis(length, span, step, pads, mode, sharding.ranks)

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

    def convolve(piece: Piece, slab: Tensor, residual: Tensor | None, **operands: Any) -> Tensor:
        widths: list[tuple[int, int]] = list(zip(window.before, window.after, strict=True))
        modes = list(window.mode)
        widths[index] = (piece.padding.before, piece.padding.after)
        if not piece.inputs or not any(piece.padding):
            modes[index] = "zeros"
        if residual is not None:
            residual = _residual_of(piece, residual, residual_outputs, shape, dim)
        result = api.conv(
            slab,
            stride=window.stride,
            padding=tuple(widths),
            dilation=window.dilation,
            groups=groups,
            upsample=upsample,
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
    return result_sharding.wrap(local, shape, order, out)


@_eager_only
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
    # Staging reads no values, and takes only the whole input's shape, which all ranks agree on.
    whole = torch.empty((), dtype=input.dtype, device=input.device).expand(input.shape)
    task, terms = stage_filter(call, [whole], False, None, direct=not is_intercepted())
    named = Layout.of("HW"[-input.dim() :] if layout is None else layout)
    index = sharding.spatial_axis(named)
    shape, dim, radius = tuple(input.shape), sharding.dim, terms.longest[index] // 2
    padding, mode = Sides(radius, radius), task.modes[index]
    axis = Axis(shape[dim], 2 * radius + 1, 1, padding, mode, sharding.ranks)
    if out is not None:
        sharding.check_out(out, shape, task.dtype, input, terms.taps)
    channels_last = "C" in named.letters[:-1] and has_channels_innermost(input, named)
    task, options = task._replace(channels_last=channels_last), current_options()

    def blur(piece: Piece, slab: Tensor, taps: Tensor) -> Tensor:
        own_terms = dataclasses.replace(terms, taps=taps) if taps.requires_grad else terms
        (result,) = filter_samples(task, own_terms, options, [slab])
        # A filter pads both ends, so it has an output for each pixel. Those over halos are wrong.
        first = piece.outputs.start - piece.inputs.start if piece.outputs else 0
        return result.narrow(dim, first, len(piece.outputs))

    order, shard = memory_order(named, channels_last), own_shard(input)
    local = slide(blur, sharding, axis, shard, {"taps": terms.taps}, {}, dim, order)
    return sharding.wrap(local, shape, order, out)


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
