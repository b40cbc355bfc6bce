"""Which problems share a tuning result."""

from convolt.planning.choice import objection_to
from convolt.planning.options import Options
from convolt.problems.conv import ConvProblem
from convolt.problems.integers import next_power_of_2
from convolt.problems.operand import ALIGNMENT, Operand


def bucket(problem: ConvProblem, options: Options) -> str:
    """A name for all problems that differ from this one only by nearby batch and image sizes.

    Those round up to powers of two. Channels do not, since 96 and 128 want different tiles.
    """
    window = problem.window
    batch, _, *size = map(next_power_of_2, problem.input.shape)
    tensors = (problem.input, problem.weight, problem.output)
    terms = {name: getattr(problem, name) for name in ("bias", "scale", "residual", "history")}
    parts = {
        "batch": batch,
        "size": _joined(*size),
        "weight": _joined(*problem.weight.shape),
        "groups": problem.groups,
        "stride": _joined(*window.stride),
        "dilation": _joined(*window.dilation),
        "before": _joined(*window.before),
        "after": _joined(*window.after),
        "mode": _joined(*window.mode),
        "flip": window.flip,
        "dtype": "tf32" if problem.tf32 else problem.dtype,
        "result": problem.result_dtype,
        "order": _joined(*(_order(each, problem) for each in tensors)),
        **{name: each and _term(each, problem) for name, each in terms.items()},
        "norm": problem.norm is not None,
        "activation": problem.activation,
        "algorithm": options.algorithm,
        "no_vendor": objection_to("vendor", problem, options) is not None,
        "workspace_limit": options.workspace_limit,
    }
    named = (f"{k}={v}" for k, v in parts.items() if v is not None and v is not False)
    return " ".join([problem.computes.value, *named]).replace("torch.", "")


def _joined(*values: object) -> str:
    return ",".join(map(str, values))


def _term(operand: Operand, problem: ConvProblem) -> str:
    steps = enumerate(zip(operand.shape, operand.strides, strict=True))
    repeated = [f"repeats{axis}" for axis, (length, step) in steps if length > 1 and not step]
    return _joined(operand.dtype or problem.dtype, _order(operand, problem), *repeated)


def _order(operand: Operand, problem: ConvProblem) -> str:
    """Its innermost axis, and whether that is read in whole vectors."""
    axes = [axis for axis, length in enumerate(operand.shape) if length > 1]
    inner = next((axis for axis in axes if operand.strides[axis] == 1), None)
    if inner is None:
        return "strided"
    itemsize = (operand.dtype or problem.dtype).itemsize
    pitches = (operand.strides[axis] * itemsize for axis in axes if axis != inner)
    is_aligned = operand.aligned and all(pitch % ALIGNMENT == 0 for pitch in pitches)
    return ("last" if inner == 1 else "first") + ("" if is_aligned else "-unaligned")
