"""A layer that meets ever new sizes stops compiling. Planning needs no GPU."""

import random
from dataclasses import replace

import pytest
import torch

from convolt.convolution import planner
from convolt.convolution.planner import SIZES_TO_STOP_COMPILING, Variety
from convolt.convolution.problem import Geometry, Pass
from convolt.convolution.select import choose
from convolt.core.options import Options
from convolt.core.plans import Context
from convolution.kernels.kernel_cases import GPUS, Case

DENSE = Case((), (128, 128), before=1, batch=16, order="first")
DEPTHWISE = replace(DENSE, channels=(1, 1), groups=512)


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(planner, "_variety", Variety())


def problems(case, count=80):
    side = random.Random(0).randint
    sized = (replace(case, size=(side(40, 90), side(40, 90))) for _ in range(count))
    return [each.problem(Pass.FORWARD, GPUS["sm_90"]) for each in sized]


def decide(problem, *, is_deterministic=False, **options):
    switches = False, True, is_deterministic, False, False
    return planner.decide(problem, Context(problem.device, Options(**options), *switches))


def builds(choices):
    return {build for choice in choices for build in choice.program.builds}


def test_nothing_compiles_once_a_layer_has_settled():
    settled = [decide(problem) for problem in problems(DENSE)]
    free = [choose(problem, Options()) for problem in problems(DENSE)]
    assert builds(settled) == builds(free[:SIZES_TO_STOP_COMPILING]) < builds(free)
    assert sum(choice.algorithm == "vendor" for choice in settled) < len(settled) / 4


@pytest.mark.parametrize(
    ("case", "options"),
    [(DENSE, {"vendor": False}), (DENSE, {"algorithm": "implicit_gemm"}), (DEPTHWISE, {})],
    ids=["no vendor", "forced", "groups"],
)
def test_it_compiles_where_the_vendor_will_not_do(case, options):
    for size in range(SIZES_TO_STOP_COMPILING):  # aligned rows, whose kernels cannot run the others
        decide(replace(case, size=(80 + size, 96)).problem(Pass.FORWARD, GPUS["sm_90"]), **options)
    assert "vendor" not in {decide(each, **options).algorithm for each in problems(case, 20)}


def test_sizes_that_went_to_torch_count():
    def problem(width):
        return replace(DENSE, size=(28, width)).problem(Pass.FORWARD, GPUS["sm_90"])

    for small in map(problem, range(32 - SIZES_TO_STOP_COMPILING, 32)):
        shapes = (small.input.shape, small.weight.shape, small.output.shape)
        planner.note_small(Geometry(small.window, 1, *shapes))
    assert choose(problem(48), Options()).algorithm == "implicit_gemm"
    assert decide(problem(48)).algorithm == "vendor"


def test_a_far_larger_input_gets_its_best_kernels():
    for size in range(SIZES_TO_STOP_COMPILING):
        decide(replace(DENSE, size=(4, 4 + size)).problem(Pass.FORWARD, GPUS["sm_90"]))
    assert decide(problems(DENSE, 1)[0]).algorithm == "implicit_gemm"


def test_a_deterministic_choice_ignores_earlier_calls():
    for problem in problems(DENSE, 40):
        decide(problem)
        repeatable = decide(problem, is_deterministic=True)
        assert repeatable.program.builds == choose(problem, Options()).program.builds
