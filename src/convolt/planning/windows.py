"""From a map without weights, and its tensors, to a cached way of running it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.algorithms.windows import Runner, torch_route, triton_route
from convolt.compat.private import profiled
from convolt.planning.cache import CAPACITY
from convolt.planning.fallback import fallback
from convolt.problems.operand import ALIGNMENT, Operand
from convolt.problems.sliding import Direction, Kind, Sliding, SlidingProblem
from convolt.runtime.devices import describe

# (strides, whether the address is aligned)
_Placement = tuple[tuple[int, ...], bool]

# In the profiler: of the map, and of its adjoint
_NAMES = {
    Kind.PATCHES: ("convolt.unfold", "convolt.fold"),
    Kind.MEAN_PATCHES: ("convolt.unfold", "convolt.fold"),
    Kind.AVERAGE: ("convolt.avg_pool", "convolt.avg_pool_backward"),
    Kind.PICK: ("convolt.max_pool", "convolt.max_pool_backward"),
}


class _Choice(NamedTuple):
    result: Operand
    run: Runner | None  # None if there is nothing to read or to write


def apply(
    sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor, winners: Tensor | None
) -> Tensor:
    """The linear map or its adjoint, on plain tensors that have its shapes and one device."""
    if sliding.kind is Kind.MEAN_PATCHES and not adjoint:
        input = input / torch_route.coverage(sliding, input.device)
    input = input.resolve_conj()
    direction = Direction.ADJOINT if adjoint else Direction.FORWARD
    placements = _placement(input), None if winners is None else _placement(winners)
    operand, run = _choose(
        sliding, direction, channels_last, *placements, input.dtype, input.device
    )
    result = input.new_empty_strided(operand.shape, operand.strides)
    if run is None:
        return result.zero_()
    with profiled(_NAMES[sliding.kind][adjoint], (input,)):
        run(*((result, input) if adjoint else (input, result)), winners, None)
    return result


def search(
    sliding: Sliding, channels_last: bool, input: Tensor, with_winners: bool, with_indices: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each window's maximum; and if wanted the tap that holds it, and the cell."""
    is_bool = input.dtype is torch.bool
    input = input.view(torch.uint8) if is_bool else input
    operand, run = _choose(
        sliding,
        Direction.SEARCH,
        channels_last,
        _placement(input),
        with_winners,
        input.dtype,
        input.device,
        with_indices,
    )
    form = operand.shape, operand.strides
    result = input.new_empty_strided(*form)
    winners = input.new_empty_strided(*form, dtype=sliding.winner_dtype) if with_winners else None
    indices = input.new_empty_strided(*form, dtype=torch.int64) if with_indices else None
    if run is not None:
        with profiled("convolt.max_pool", (input,)):
            run(input, result, winners, indices)
    return result.view(torch.bool) if is_bool else result, winners, indices


def _placement(tensor: Tensor) -> _Placement:
    return tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0


@functools.lru_cache(maxsize=CAPACITY)
def _choose(
    sliding: Sliding,
    direction: Direction,
    channels_last: bool,
    input: _Placement,
    winners: _Placement | bool | None,  # a search makes its own, if it is asked to
    dtype: torch.dtype,
    device: torch.device,
    has_indices: bool = False,
) -> _Choice:
    shapes = [sliding.image, sliding.windows]
    given, made = reversed(shapes) if direction is Direction.ADJOINT else shapes
    source, result = Operand(given, *input), Operand.dense(made, channels_last=channels_last)
    if device.type == "meta" or not (source.numel and result.numel):
        return _Choice(result, None)
    image, windows = (result, source) if direction is Direction.ADJOINT else (source, result)
    taps = Operand(sliding.windows, *winners) if isinstance(winners, tuple) else None
    taps = result if winners is True else taps
    problem = SlidingProblem(
        sliding, direction, image, windows, taps, has_indices, dtype, describe(device)
    )
    run = _route_for(problem)(problem)

    def with_fallback(*tensors: Any) -> None:
        with fallback:
            return run(*tensors)
        torch_route.prepare(problem)(*tensors)

    return _Choice(result, with_fallback)


def _route_for(problem: SlidingProblem) -> Callable[[SlidingProblem], Runner]:
    if triton_route.applies(problem):
        return triton_route.prepare
    is_cpu = problem.device.torch_device.type == "cpu"
    if is_cpu and prefers_numba(problem.sliding, problem.direction, problem.dtype):
        from convolt.algorithms.windows import numba_route

        return numba_route.prepare
    return torch_route.prepare


def prefers_numba(sliding: Sliding, direction: Direction, dtype: torch.dtype) -> bool:
    """On the CPU, to the route of torch operations."""
    from convolt.algorithms.windows import numba_route

    call = sliding, direction, dtype
    return numba_route.gains(*call) and numba_route.applies(*call)  # which imports Numba


@functools.lru_cache(maxsize=CAPACITY)
def beats_torch_on_cpu(sliding: Sliding, dtype: torch.dtype) -> bool:
    """Whether a search of a contiguous image is faster than torch's own max pooling."""
    from convolt.algorithms.windows import numba_route

    is_interpreted = describe(torch.device("cpu")).interpreted
    return not is_interpreted and numba_route.beats_torch_pooling(sliding, dtype)
