"""The choice for a new problem: by rules, by measurement, or among the kernels at hand."""

from convolt.planning.choice import Choice, choose
from convolt.planning.options import Options
from convolt.planning.rules import is_small
from convolt.planning.tasks import Geometry
from convolt.planning.tuning.tuner import tuned
from convolt.planning.variety import Variety
from convolt.problems.conv import ConvProblem

_variety = Variety()


def leaves_to_torch(geometry: Geometry) -> bool:
    """Whether the layer is too small to plan. Its size still counts towards settling."""
    if not is_small(geometry):
        return False
    _variety.note_small(geometry)
    return True


def decide(
    problem: ConvProblem, options: Options, *, is_deterministic: bool, is_capturing: bool
) -> Choice:
    choice = choose(problem, options)
    if is_deterministic:  # timings and earlier calls differ, and with the choice the last bits
        return choice
    if options.tune:
        return tuned(choice, options, may_measure=not is_capturing)
    return _variety.limit(choice, options)
