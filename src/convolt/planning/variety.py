"""Putting an end to the compiles of a layer that meets ever new sizes.

No size is compiled into a kernel, but sizes select tiles and vector widths, and a rare combination
could stall the ten-thousandth image. So a layer that has met many sizes *settles*: it makes do with
the kernels that earlier plans have chosen. Only this process's calls count, and not the cache on
disk, so that a program chooses alike on every run.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable

from convolt.planning.choice import Choice
from convolt.planning.options import Options
from convolt.planning.tasks import Geometry, Shape
from convolt.planning.traits import is_channels_last
from convolt.planning.tuning.candidates import offered
from convolt.problems.conv import ConvProblem
from convolt.problems.epilogue import LARGEST
from convolt.problems.window import Window
from convolt.runtime.compiler import KernelBuild

SIZES_TO_SETTLE = 12
_MOST_CONFIGS = 4  # of the chosen algorithm; later ones are slower than the vendor
_GROWTH = 2  # times a layer's largest input so far, which is a new use and not one more size


class Variety:
    """The sizes that each layer has met, and the kernels that were chosen for them."""

    def __init__(self) -> None:
        self._planned: defaultdict[Hashable, set[Shape]] = defaultdict(set)
        self._small: defaultdict[Hashable, set[Shape]] = defaultdict(set)
        self._builds: set[KernelBuild] = set()

    def note_small(self, geometry: Geometry) -> None:
        """Count a size that went to torch without a plan."""
        small = self._small[_filters(geometry.weight, geometry.groups, geometry.window)]
        if len(small) < SIZES_TO_SETTLE:
            small.add(geometry.input)

    def limit(self, best: Choice, options: Options) -> Choice:
        """`best`, unless it would compile for a layer that has settled and has another way."""
        problem = best.problem
        filters, input = (
            _filters(problem.weight.shape, problem.groups, problem.window),
            problem.input,
        )
        planned = self._planned[filters, _use(problem)]
        sizes = planned | self._small[filters]
        is_settled = len(sizes) >= SIZES_TO_SETTLE and input.shape not in sizes
        if not is_settled or input.numel >= _GROWTH * max(map(math.prod, sizes)):
            planned.add(input.shape)
        elif not self._builds.issuperset(best.prepared.builds):
            best = self._at_hand(best, options) or best
        self._builds.update(best.prepared.builds)
        return best

    def _at_hand(self, best: Choice, options: Options) -> Choice | None:
        problem = best.problem
        own = itertools.islice(offered(best.algorithm, problem, options), _MOST_CONFIGS)
        # On groups and on 8 bits, the vendor can be a hundred times slower.
        vendor_will_do = problem.groups == 1 and problem.dtype not in LARGEST
        vendor = offered("vendor", problem, options) if vendor_will_do else ()
        for each in itertools.chain(own, () if options.algorithm else vendor):
            if self._builds.issuperset(each.prepared.builds):
                return Choice(problem, each.algorithm, each.prepared)
        return None


def _filters(weight: Shape, groups: int, window: Window) -> Hashable:
    """What stays the same from one image to the next. Padding such as "same" does not."""
    return weight, groups, window.stride, window.dilation, window.mode


def _use(problem: ConvProblem) -> Hashable:
    terms = map(
        bool, (problem.bias, problem.scale, problem.norm, problem.residual, problem.history)
    )
    return (
        *(problem.computes, is_channels_last(problem), problem.device, problem.tf32),
        *(problem.dtype, problem.result_dtype, problem.activation, *terms),
    )
