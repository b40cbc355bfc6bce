"""Seeded layers of the kinds that each algorithm rewrites, where its branches meet by chance."""

import random

import pytest
import torch

from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolution.kernels.kernel_cases import Case, check, problem_on


def random_case(algorithm, rng):
    rank = rng.randint(1, 3)

    def per_axis(outer, last):
        return (*(rng.choice(outer) for _ in range(rank - 1)), rng.choice(last))

    kernel, stride = per_axis((1, 2), (1, 2, 3, 5)), per_axis((1, 1, 2), (1, 1, 2, 3))
    dilation, before, after = per_axis((1, 2), (1, 1, 2)), *[per_axis((0, 1), (0, 1, 4))] * 2
    spans = [step * (taps - 1) + 1 for taps, step in zip(kernel, dilation, strict=True)]
    size = [span + extra for span, extra in zip(spans, per_axis((0, 2), range(20)), strict=True)]
    channels = (rng.choice((1, 3, 8, 16)), rng.choice((1, 5, 16, 24)))
    if algorithm == "pointwise":
        stride, dilation, before, after = kernel, 1, 0, 0
        size = [taps * rng.choice((1, 1, 2)) + (rng.random() < 0.2) for taps in kernel]
    elif algorithm == "depthwise":
        channels = (1, rng.choice((1, 1, 2)))
    elif algorithm == "split_k":
        channels = rng.choice(((128, 8), (8, 128), (192, 128)))
    return Case(
        *(tuple(size), channels, kernel, stride, dilation, before, after),
        groups=rng.choice((1, 1, 2, 4)),
        batch=rng.randint(1, 2),
        flip=rng.random() < 0.3,
        bias=rng.random() < 0.5,
        order=rng.choice(("first", "first", "last", "last", "gaps")),
        dtype=rng.choice((torch.float16, torch.float16, torch.float32)),
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "name", ["pointwise", "depthwise", "strip_gemm", "banded", "block_diagonal", "split_k"]
)
def test_random_layer(name, seed, device):
    rng, algorithm = random.Random(seed), ALGORITHMS[name]
    computes = list(Pass)[seed % len(Pass)]
    problems = (problem_on(random_case(name, rng), computes, device) for _ in range(100))
    problem = next(each for each in problems if algorithm.why_not(each) is None)
    check(name, problem, [rng.choice(algorithm.configs(problem))])
