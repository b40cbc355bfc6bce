"""A filter's `input` and `out`, each one tensor or a list of hundreds."""

from collections.abc import Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.algorithms.filters.batches import Batch, Table
from convolt.functional import arguments
from convolt.functional.filter_parameters import SEQUENCES
from convolt.functional.outputs import check_out, check_writable, may_overlap
from convolt.ops.routing import all_run_directly, any_records_derivatives
from convolt.planning.filters import FilterTask
from convolt.planning.tasks import check_alike


def listed(input: Any, out: Any) -> tuple[Sequence[Any], Sequence[Any] | None, bool]:
    """(samples, outs, whether the caller gave lists)"""
    if not isinstance(input, SEQUENCES):
        return [input], None if out is None else [out], False
    if out is not None and not isinstance(out, SEQUENCES):
        raise TypeError(f"out is a {type(out).__name__} but input is a list; pass a list.")
    if out is not None and len(out) != len(input):
        raise ValueError(f"out has {len(out)} items; pass one for each sample, {len(input)}.")
    return input, out, True


def are_plain(samples: Sequence[Any], outs: Sequence[Any] | None) -> bool:
    """Whether these are all plain tensors, in a plain eager call."""
    lists = [samples] if outs is None else [samples, outs]
    # Only among three or fewer does None pass for an absent operand.
    return all(
        all_run_directly(each, alike=True) and type(None) not in map(type, each[:3])
        for each in lists
    )


def check_samples(samples: Sequence[Tensor], is_list: bool, direct: bool) -> None:
    if direct and _all_alike(samples, "dtype", "device", "ndim"):
        return
    for index, sample in enumerate(samples):
        name = f"input[{index}]" if is_list else "input"
        arguments.check_tensor(name, sample)
        check_alike(name, sample, "input[0]", samples[0])
        if sample.dim() != samples[0].dim():
            raise ValueError(
                f"{name} has {sample.dim()} axes but input[0] has {samples[0].dim()}; "
                "pass samples of one layout."
            )


def check_outs(
    outs: Sequence[Tensor],
    samples: Sequence[Tensor],
    dtype: torch.dtype,
    taps: Tensor,
    direct: bool,
) -> None:
    device = samples[0].device
    suspects = list(zip(outs, samples, strict=True))
    if (
        direct
        and len(outs) > 1
        and _all_alike(outs, "dtype", "device")
        and list(map(Tensor.size, outs)) == list(map(Tensor.size, samples))
        and not any_records_derivatives([*outs, *samples])
    ):
        suspects = suspects[:1]  # it stands for all
    for out, sample in suspects:
        check_out(out, tuple(sample.shape), sample, taps)
        if out.dtype != dtype:
            raise TypeError(
                f"out is {out.dtype} but the result is {dtype}; pass out_dtype={out.dtype} too."
            )
        if out.device != device:
            raise ValueError(f"out is on {out.device}; pass one on the input's device, {device}.")
    for out in outs if direct else ():
        check_writable(out)


def batches(
    task: FilterTask, samples: Sequence[Tensor], outs: Sequence[Tensor] | None
) -> tuple[Batch, Batch, bool]:
    """(sources, targets, whether a target may overlap any other tensor)"""
    sources = Batch.of(samples, task.places)
    if outs is None:
        return sources, sources.empty_like(task.dtype, task.order), False
    targets = Batch.of(outs, task.places)
    if len(samples) == 1:
        return sources, targets, may_overlap(outs[0], samples[0])
    return sources, targets, _any_overlap(sources, targets)


def _any_overlap(sources: Batch, targets: Batch) -> bool:
    """In the order of their addresses, no target may start before an earlier tensor stops, nor any
    tensor before an earlier target stops."""
    starts = np.concatenate([sources.addresses, targets.addresses])
    stops = starts + np.concatenate([_spanned_bytes(sources), _spanned_bytes(targets)])
    order = starts.argsort()
    order = order[(stops > starts)[order]]
    starts, stops, is_target = starts[order], stops[order], order >= len(sources.tensors)
    any_stop, target_stop = np.maximum.accumulate([stops, stops * is_target], axis=1)[:, :-1]
    return bool((starts[1:] < np.where(is_target[1:], any_stop, target_stop)).any())


def _spanned_bytes(batch: Batch) -> Table:
    cells: Table = ((batch.shapes - 1) * batch.strides).sum(1) + 1
    return np.where(batch.shapes.all(1), cells * batch.dtype.itemsize, 0)


def _all_alike(tensors: Sequence[Tensor], *attributes: str) -> bool:
    getters = map(attrgetter, attributes)
    return all(countOf(map(get, tensors), get(tensors[0])) == len(tensors) for get in getters)
