"""Norms by torch's operators: on a CPU, for compilers and exports, and for higher derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core.activations import activated
from convolt.core.dtypes import sum_dtype
from convolt.core.torch_ops import pulled_back
from convolt.norm.problem import Normalization, Over, Terms


def normalized(norm: Normalization, terms: Terms[Tensor], dtype: torch.dtype) -> Tensor:
    """In whichever memory order torch gives it. Running statistics are updated."""
    input, weight, bias, residual, running_mean, running_var, batches = terms
    # With 16 bits throughout, each operator would round, where the kernels do so once.
    present = [each.dtype for each in terms[:6] if each is not None]
    is_uniform = all(each == dtype for each in present)
    is_one_step = residual is None and norm.activation in (None, "relu") and norm.center
    is_narrow = is_uniform and is_one_step and not input.is_cpu  # a CPU's gradients sum in 16 bits
    wide = dtype if is_narrow else _widest([*present, dtype])
    input = input.to(wide)
    weight, bias, mean, variance = [
        None if each is None else _as_vector(each, wide)
        for each in (weight, bias, running_mean, running_var)
    ]
    if batches is not None:
        batches.add_(1)
    if input.numel() == 0:  # torch's norms would fail, or give the weight a gradient of NaN
        result = sum((each.sum() for each in (weight, bias) if each is not None), input.clone())
    elif norm.over is Over.CHANNELS:
        result = _over_channels(norm, input, weight, bias)
    elif norm.over is Over.GROUP:
        result = _over_groups(norm, input, weight, bias)
    else:
        is_training = norm.over is Over.BATCH
        # Not `F.batch_norm`, which in some versions refuses an eps of 0.
        settings = is_training, norm.momentum, norm.eps, torch.backends.cudnn.enabled
        result = torch.batch_norm(input, weight, bias, mean, variance, *settings)
        for running, updated in ((running_mean, mean), (running_var, variance)):
            if is_training and running is not None and updated is not None:
                if running.dtype != wide:
                    running.copy_(updated.view_as(running))
    if residual is not None:
        result = result + residual.to(wide)
    return activated(result, norm.activation).to(dtype)


def _widest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def _as_vector(term: Tensor, dtype: torch.dtype) -> Tensor:
    return (term if term.dim() == 1 else term.flatten()).to(dtype)


def _over_groups(norm: Normalization, input: Tensor, weight: Any, bias: Any) -> Tensor:
    # Torch's channels-last CPU kernel lets the variance cancel. Its backward pass needs a weight.
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return torch.group_norm(input.contiguous(), norm.groups, weight, bias, norm.eps)


def _over_channels(norm: Normalization, input: Tensor, weight: Any, bias: Any) -> Tensor:
    last = input.movedim(1, -1)
    if norm.center:
        return F.layer_norm(last, last.shape[-1:], weight, bias, norm.eps).movedim(-1, 1)
    square = last.square().mean(-1, keepdim=True)
    result = last * (square.clamp(min=norm.eps) if norm.eps_is_floor else square + norm.eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).movedim(-1, 1)


def statistics(norm: Normalization, input: Tensor) -> Tensor:
    """The means and then the biased variances, as the kernels lay them out."""
    values = input.to(sum_dtype(input.dtype)).reshape(*input.shape[:2], -1)
    if norm.over is Over.GROUP:
        values = values.reshape(len(input), norm.groups, -1)
    axes = {Over.BATCH: (0, 2), Over.GROUP: (2,), Over.CHANNELS: (1,)}[norm.over]
    variance, mean = torch.var_mean(values, axes, correction=0)
    if not norm.center:
        variance, mean = variance + mean.square(), torch.zeros_like(mean)
    return torch.stack([mean.flatten(), variance.flatten()])


def gradients(
    norm: Normalization,
    needs: Sequence[bool],
    grad: Tensor,
    terms: Terms[Tensor],
    rectified: Tensor | None,
) -> list[Tensor | None]:
    """Of input, weight, bias and residual, by differentiating the call anew.

    `terms` holds running statistics only if they are read.
    """
    if rectified is not None:
        grad, norm = grad.masked_fill(rectified <= 0, 0), norm._replace(activation=None)
    places = [place for place, need in enumerate(needs) if need and terms[place] is not None]

    def call(*sources: Tensor) -> Tensor:
        given = dict(enumerate(terms)) | dict(zip(places, sources, strict=True))
        return normalized(norm, Terms._make(given.values()), grad.dtype)

    grads: list[Tensor | None] = [None, None, None, grad if needs[3] else None]
    found = pulled_back(call, [terms[place] for place in places], grad) if places else ()
    for place, each in zip(places, found, strict=True):
        grads[place] = each
    return grads
