"""Putting an end to the compiles of a layer that meets ever new sizes.

No size is compiled into a kernel, but sizes select tiles and vector widths, and a rare combination
could stall the ten-thousandth image. So a layer that has met many sizes *settles*: it makes do with
the kernels that earlier plans have chosen. Only this process's calls count, and not the cache on
disk, so that a program chooses alike on every run.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from convolt.planning.choice import Choice
from convolt.planning.options import Options
from convolt.planning.traits import is_channels_last
from convolt.planning.tuning.candidates import offered
from convolt.problems.conv import ConvProblem
from convolt.problems.epilogue import LARGEST
from convolt.runtime.compiler import KernelBuild

SIZES_TO_SETTLE = 12
_MOST_CONFIGS = 4  # of the chosen algorithm; later ones are slower than the vendor
_GROWTH = 2  # times a layer's largest input so far, which is a new use and not one more size


class Variety:
    """The sizes that each layer has met, and the kernels that were chosen for them."""

    def __init__(self) -> None:
        self._sizes: defaultdict[Hashable, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._builds: set[KernelBuild] = set()

    def limit(self, best: Choice, options: Options) -> Choice:
        """`best`, unless it would compile for a layer that has settled and has another way."""
        problem = best.problem
        sizes, input = self._sizes[_layer(problem)], problem.input
        is_settled = len(sizes) >= SIZES_TO_SETTLE and input.shape not in sizes
        if not is_settled or input.numel >= _GROWTH * max(sizes.values()):
            sizes[input.shape] = input.numel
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


def _layer(problem: ConvProblem) -> Hashable:
    """What stays the same from one image to the next. Padding such as "same" does not."""
    window = problem.window
    terms = map(bool, (problem.bias, problem.scale, problem.residual, problem.history))
    return (
        *(problem.computes, problem.weight.shape, problem.groups, is_channels_last(problem)),
        *(window.stride, window.dilation, window.mode, problem.device, problem.tf32),
        *(problem.dtype, problem.result_dtype, problem.activation, *terms),
    )
