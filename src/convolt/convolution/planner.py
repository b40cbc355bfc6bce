"""The plan for a new call: by rules, by measurement, or among the kernels already compiled.

No size is compiled into a kernel, but sizes select tiles and vector widths, and a rare combination
could stall the ten-thousandth image. So a layer that has met many sizes stops compiling new
variants, and makes do with those that earlier plans have chosen. Only this process's calls count,
and not the cache on disk, so that a program chooses alike on every run.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from convolt.convolution.problem import READS, ConvProblem, Geometry, Pass, Task, has_channels_last
from convolt.convolution.rules import PLAIN
from convolt.convolution.select import ConvPlan, choose, leader, offered
from convolt.convolution.tuning import tuned
from convolt.core.activations import name_of
from convolt.core.devices import check_precision
from convolt.core.dtypes import LARGEST
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Shape, Window
from convolt.core.plans import Context
from convolt.core.views import Operand, dense_strides, is_channels_last
from convolt.runtime.compiler import KernelBuild

SIZES_TO_STOP_COMPILING = 12
_MOST_CONFIGS = 4  # of the chosen algorithm; later ones are slower than the vendor
_GROWTH = 2  # times a layer's largest input so far, which is a new use and not one more size
_READ_WEIGHTS_LAST = {*PLAIN, "winograd"}


class Variety:
    """The sizes that each layer has met, and the kernels that were chosen for them."""

    def __init__(self) -> None:
        self._planned: defaultdict[Hashable, set[Shape]] = defaultdict(set)
        self._small: defaultdict[Hashable, set[Shape]] = defaultdict(set)
        self._builds: set[KernelBuild] = set()

    def note_small(self, geometry: Geometry) -> None:
        """Count a size that went to torch without a plan."""
        small = self._small[_filters(geometry.weight, geometry.groups, geometry.window)]
        if len(small) < SIZES_TO_STOP_COMPILING:
            small.add(geometry.input)

    def limit(self, best: ConvPlan) -> ConvPlan:
        """`best`, unless it needs new kernels for a layer that has stopped compiling."""
        problem = best.problem
        filters, input = (
            _filters(problem.weight.shape, problem.groups, problem.window),
            problem.input,
        )
        planned = self._planned[filters, _use(problem)]
        sizes = planned | self._small[filters]
        has_stopped = len(sizes) >= SIZES_TO_STOP_COMPILING and input.shape not in sizes
        if not has_stopped or input.numel >= _GROWTH * max(map(math.prod, sizes)):
            planned.add(input.shape)
        elif not self._builds.issuperset(best.program.builds):
            best = self._at_hand(best) or best
        self._builds.update(best.program.builds)
        return best

    def _at_hand(self, best: ConvPlan) -> ConvPlan | None:
        problem, options = best.problem, best.options
        own = itertools.islice(offered(best.algorithm, problem, options), _MOST_CONFIGS)
        # On groups and on 8 bits, the vendor can be a hundred times slower.
        vendor_will_do = problem.groups == 1 and problem.dtype not in LARGEST
        vendor = offered("vendor", problem, options) if vendor_will_do else ()
        for each in itertools.chain(own, () if options.algorithm else vendor):
            if self._builds.issuperset(each.program.builds):
                return each
        return None


def _filters(weight: Shape, groups: int, window: Window) -> Hashable:
    """What stays the same from one image to the next. Padding such as "same" does not."""
    return weight, groups, window.stride, window.dilation, window.mode


def _use(problem: ConvProblem) -> Hashable:
    terms = map(bool, (*problem.epilogue.terms, problem.history))
    return (
        *(problem.computes, has_channels_last(problem), problem.device, problem.tf32),
        *(problem.dtype, problem.result.dtype, name_of(problem.epilogue.activation), *terms),
    )


_variety = Variety()


def note_small(geometry: Geometry) -> None:
    _variety.note_small(geometry)


def with_order(task: Task, *operands: Operand) -> Task:
    """With the result's memory order settled."""
    if task.channels_last is not None:
        return task
    is_last = any(is_channels_last(each.shape, each.strides) for each in operands)
    return task._replace(channels_last=is_last)


def cast_weight(
    task: Task, context: Context, first: Operand, weight: Operand, needs: tuple[bool, ...]
) -> Operand:
    """Autocast's copy of a weight. It lies as our kernels would pack it, so that they need not."""
    is_last = is_channels_last(weight.shape, weight.strides)
    plain = Operand.dense(weight.shape, first.dtype, is_last)
    problem = problem_of(task, Epilogue(), context, first, plain, None, None, None)
    adjoint = Pass.INPUT_GRAD if task.computes is Pass.FORWARD else Pass.FORWARD
    readers = [problem, replace(problem, computes=adjoint)][: 1 + any(needs[:1])]
    leaders = {leader(each, context.options) for each in readers}
    if leaders == {"depthwise"} and has_channels_last(problem) and problem.device.capability:
        channels, *taps = weight.shape
        strides = dense_strides((*taps, channels))
        return replace(plain, strides=(1, *strides[:-1]))
    # Given a channels-last weight, the vendor would move the activations to that order.
    if leaders & _READ_WEIGHTS_LAST:
        if has_channels_last(problem) or (
            leaders <= _READ_WEIGHTS_LAST and max(problem.window.span) > max(problem.window.stride)
        ):
            return Operand.dense(weight.shape, first.dtype, True)
    return plain


def plan_pass(task: Task, operations: Epilogue[Any], context: Context, *operands: Any) -> ConvPlan:
    return decide(problem_of(task, operations, context, *operands), context)


def problem_of(
    task: Task,
    operations: Epilogue[Any],
    context: Context,
    first: Operand,
    second: Operand,
    out: Operand | None,
    history: Operand | None,
    *terms: Operand | None,
) -> ConvProblem:
    """`operations` is the call's epilogue without its tensors."""
    geometry, computes, channels_last = with_order(task, first, second)
    epilogue, shape = operations.with_terms(terms), geometry.shape(computes)
    dtype = epilogue.result_dtype(first.dtype)
    for each in (first.dtype, dtype):
        check_precision(each, context.device.torch_device)
    if (scale := epilogue.scale) and scale.numel == 1:
        scale = replace(scale, shape=shape[1:2], strides=(0,))
    tensors = first, second, out or Operand.dense(shape, dtype, bool(channels_last))
    by_role = dict(zip((*READS[computes], computes), tensors, strict=True))
    return ConvProblem(
        computes,
        geometry.window,
        geometry.groups,
        input=by_role[Pass.INPUT_GRAD],
        weight=by_role[Pass.WEIGHT_GRAD],
        output=by_role[Pass.FORWARD],
        epilogue=epilogue._replace(scale=scale, out_dtype=None),
        history=history,
        tf32=context.tf32,
        workspace_limit=context.options.workspace_limit,
        device=context.device,
    )


def decide(problem: ConvProblem, context: Context) -> ConvPlan:
    plan = choose(problem, context.options)
    if context.deterministic or context.cudnn_deterministic:
        return plan  # timings and earlier calls differ, and with the choice the last bits
    if context.options.tune:
        return tuned(plan, may_measure=not context.capturing)
    return _variety.limit(plan)
