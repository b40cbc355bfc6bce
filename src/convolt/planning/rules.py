"""The default choice of algorithm."""

from convolt.problems.conv import ConvProblem


def preference(problem: ConvProblem) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    return ("vendor",)
