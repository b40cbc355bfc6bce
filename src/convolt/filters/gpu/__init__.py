"""One pass of a filter on the GPU: one launch for an image, whatever the batch and the terms."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from convolt.compat import private
from convolt.core.algorithm import Program
from convolt.core.geometry import round_up
from convolt.core.views import ALIGNMENT
from convolt.filters.gpu.launch import launch_of
from convolt.filters.gpu.signals import in_pieces
from convolt.filters.gpu.sweeps import sweeps_of
from convolt.filters.gpu.tiles import STEP_TAPS
from convolt.filters.problem import FilterProblem, Table, Tensors

_Upload = Callable[[Tensor, Tensor], list[Tensor]]


def prepare(problem: FilterProblem) -> Program:
    anchors = problem.sources.anchor, problem.targets.anchor
    problem, shifts = in_pieces(problem)
    sweeps, dtype, device = sweeps_of(problem), problem.acc_dtype, problem.device.torch_device
    batches = [problem.sources]
    for sweep in sweeps[:-1]:  # each writes all its terms to scratch, which the next reads
        shapes = batches[-1].shapes.copy()
        shapes[:, sweep.filtered] = problem.targets.shapes[:, sweep.filtered]
        batches.append(problem.targets.packed(dtype, shapes=shapes))
    between = [problem.terms * batch.buffer_size for batch in batches[1:]]
    pairs = zip(sweeps, itertools.pairwise([*batches, problem.targets]), strict=True)
    launches = [launch_of(problem, sweep, *pair, shifts) for sweep, pair in pairs]
    tables = [each.table for each in launches]
    upload: _Upload = functools.partial(_upload, tables=tables, dtype=dtype, device=device)
    if problem.shortcut.is_constant and device.type == "cuda":
        upload = _once(upload, device)

    def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
        tensors = [sources[anchors[0]], targets[anchors[1]]]
        if between:
            scratch = torch.empty(sum(between), dtype=dtype, device=device)
            tensors[1:1] = scratch.split_with_sizes(between)
        taps, spans, *uploaded = upload(taps, spans)
        for each, ends, table in zip(launches, itertools.pairwise(tensors), uploaded, strict=True):
            each.recorder.queue(*ends, table, spans, taps, ctas=each.ctas)

    builds = tuple([build for each in launches for build in each.recorder.builds])
    return Program(fill, sum(between) * dtype.itemsize, builds)


def _once(upload: _Upload, device: torch.device) -> _Upload:
    """While the taps and the stream stay the same. A CUDA graph could outlive what is kept here."""
    kept: tuple[Tensor | None, int, list[Tensor]] = None, 0, []

    def recalling(taps: Tensor, spans: Tensor) -> list[Tensor]:
        nonlocal kept
        if private.current_device() != device.index or torch.cuda.is_current_stream_capturing():
            return upload(taps, spans)
        (last_taps, last_stream, uploaded), stream = kept, private.current_stream(device.index)
        if taps is not last_taps or stream != last_stream:
            kept = taps, stream, (uploaded := upload(taps, spans))
        return uploaded

    return recalling


def _upload(
    taps: Tensor, spans: Tensor, tables: list[Table], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Taps, spans and tables on the device. What the host holds goes in one copy, with no wait."""
    width = round_up(taps.shape[-1], STEP_TAPS.value)
    if taps.device == device:
        if taps.dtype != dtype or taps.shape[-1] != width:
            taps = torch.constant_pad_nd(taps.to(dtype), (0, width - taps.shape[-1]))
        elif taps.data_ptr() % ALIGNMENT:  # a kernel loads four at once
            taps = taps.clone()
        placed, arrays = [taps, spans], tables
    else:
        padded = np.zeros((*taps.shape[:-1], width), f"f{dtype.itemsize}")
        padded[..., : taps.shape[-1]] = taps.numpy()
        placed, arrays = [], [each.ravel().view(np.int64) for each in (padded, spans.numpy())]
        arrays += tables
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=staged.numpy())
    return [*placed, *staged.to(device, non_blocking=True).split_with_sizes(sizes)]
