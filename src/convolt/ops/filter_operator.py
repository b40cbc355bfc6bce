"""The operator `convolt::separable_filter`: its schema, and all its rules but autograd's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.algorithms.filters.base import ALL_DTYPES
from convolt.algorithms.filters.batches import AXES, SAMPLE, Batch
from convolt.algorithms.filters.terms import Terms
from convolt.ops import library
from convolt.planning.filters import FilterTask, execute
from convolt.planning.options import current_options
from convolt.planning.tasks import check_alike
from convolt.problems.window import PADDING_MODES

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "separable_filter(Tensor[] samples, Tensor taps, Tensor lengths, int[] longest, int[] places,"
    " str padding_mode, ScalarType dtype, bool channels_last, int[] growth, bool adjoint,"
    " str? options) -> Tensor[]"
)


class Settings(NamedTuple):
    """The schema's arguments after the tensors: the fields of `Terms` and `FilterTask`."""

    longest: Sequence[int]
    places: Sequence[int]
    padding_mode: str  # one per axis, with commas between
    dtype: torch.dtype
    channels_last: bool
    growth: Sequence[int]
    adjoint: bool
    options: str | None  # None: those in force when the operator runs

    def task(self) -> FilterTask:
        modes, growth = tuple(self.padding_mode.split(",")), tuple(self.growth)
        places = tuple(self.places)
        return FilterTask(places, modes, self.dtype, self.channels_last, growth, self.adjoint)

    def resolved_options(self) -> str:
        return current_options() if self.options is None else self.options


def _result_shape(task: FilterTask, shape: Sequence[int]) -> list[int]:
    sizes = list(shape)
    for place, cells in enumerate(task.growth, AXES - len(task.growth)):
        axis = task.places.index(place)
        if cells and sizes[axis] != 0:
            sizes[axis] += -2 * cells if task.adjoint else 2 * cells
    return sizes


def empty_results(task: FilterTask, samples: Sequence[Tensor]) -> list[Tensor]:
    """Each has its own memory, as the results of an operator must."""
    axes, device = [task.places.index(place) for place in task.order], samples[0].device
    shapes = [_result_shape(task, sample.shape) for sample in samples]
    return [torch.empty_permuted(shape, axes, dtype=task.dtype, device=device) for shape in shapes]


def _sample_count(places: Sequence[int], samples: Sequence[Tensor]) -> int:
    return samples[0].shape[places.index(SAMPLE)] if SAMPLE in places else len(samples)


def _check(samples: list[Tensor], taps: Tensor, lengths: Tensor, settings: Settings) -> None:
    """A traced program may be run on tensors that it was not traced for."""
    first, modes = samples[0], settings.padding_mode.split(",")
    for sample in samples:
        check_alike("a sample", sample, "the first", first)
    fits = (
        {sample.dim() for sample in samples} == {len(settings.places)}
        and {first.dtype, settings.dtype} <= set(ALL_DTYPES)
        and set(modes) <= set(PADDING_MODES)
        and (taps.dim(), lengths.shape, lengths.dtype) == (4, taps.shape[:3], torch.int32)
        and taps.dtype in (torch.float32, torch.float64)
        and taps.device == lengths.device
        and (taps.is_cpu or taps.device == first.device)
        and taps.shape[1] in (1, _sample_count(settings.places, samples))
        and taps.shape[2] == len(modes) == len(settings.longest) == len(settings.growth)
        and taps.shape[3] >= max(settings.longest)
    )
    if not fits:
        raise ValueError(
            f"convolt::separable_filter got tensors that do not fit its arguments: samples like "
            f"{tuple(first.shape)} in {first.dtype}, taps {tuple(taps.shape)}, {settings}. "
            "Trace the program again for these tensors."
        )


def kernel(samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any) -> list[Tensor]:
    settings = Settings(*args)
    _check(samples, taps, lengths, settings)
    task, terms = settings.task(), Terms(taps, lengths, tuple(settings.longest))
    results = empty_results(task, samples)
    sources, targets = Batch.of(samples, task.places), Batch.of(results, task.places)
    execute(task, terms, settings.resolved_options(), sources, targets)
    return results


def fake(samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any) -> list[Tensor]:
    return empty_results(Settings(*args).task(), samples)


def vmap(
    info: Any, dims: Sequence[Any], samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any
) -> tuple[list[Tensor], list[int]]:
    """The mapped axis joins the samples."""
    settings, count = Settings(*args), info.batch_size
    places = tuple(settings.places)

    def stacked(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    stacks = list(map(stacked, samples, dims[0]))
    if count == 0:
        shapes = [(0, *_result_shape(settings.task(), stack.shape[1:])) for stack in stacks]
        return [stacks[0].new_empty(s, dtype=settings.dtype) for s in shapes], [0] * len(stacks)
    rows = _sample_count(places, [stack[0] for stack in stacks])
    if dims[1] is not None or dims[2] is not None or taps.shape[1] != 1:

        def for_each_sample(table: Tensor, dim: int | None) -> Tensor:
            table = stacked(table, dim).transpose(0, 1)
            return table.expand(-1, -1, rows, *table.shape[3:]).flatten(1, 2)

        taps, lengths = for_each_sample(taps, dims[1]), for_each_sample(lengths, dims[2])

    if len(stacks) > 1:
        items = [stack[index] for index in range(count) for stack in stacks]
        results = OPERATOR(items, taps, lengths, *settings)
        return [torch.stack(results[index::rows]) for index in range(rows)], [0] * rows
    if SAMPLE not in places:
        return OPERATOR(stacks, taps, lengths, *settings._replace(places=(SAMPLE, *places))), [0]
    axis = places.index(SAMPLE)
    merged = stacks[0].movedim(0, axis).flatten(axis, axis + 1)
    (result,) = OPERATOR([merged], taps, lengths, *settings)
    return [result.unflatten(axis, (count, rows))], [axis]
