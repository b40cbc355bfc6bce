"""Two and three gloo processes give what one device does."""

import random

import pytest
import torch

from convolt.core.geometry import PADDING_MODES
from distributed import rank_checks as checks

on_two_and_three = pytest.mark.parametrize("ranks", [2, 3])


@on_two_and_three
@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_modes_on_uneven_shards(pool, ranks, mode):
    layer = (checks.conv_matches, (2, 4, 23, 6), (6, 2, 5, 3), 2)
    for settings in (
        {"padding": "same"},
        {"padding": "same", "stride": 2, "flip": True},
        {"padding": "causal", "stride": (3, 1)},
        {"padding": ((4, 3), (0, 2)), "dilation": (2, 1)},
        {"padding": "valid"},
    ):
        pool.run(ranks, *layer, groups=2, padding_mode=mode, **settings)
    pool.run(ranks, checks.blur_matches, (23, 6), 0, sigma=(1.2, 0.7), padding_mode=mode)


@on_two_and_three
def test_random_layers_on_thin_shards(pool, ranks):
    draw = random.Random(ranks)
    cases = []
    while len(cases) < 100:
        size, taps, dilation = draw.randint(1, 16), draw.randint(1, 4), draw.randint(1, 2)
        padding = (draw.randint(0, 5), draw.randint(0, 5))
        settings = {"stride": draw.randint(1, 4), "padding": (padding,), "dilation": dilation}
        if size + sum(padding) > dilation * (taps - 1):
            cases.append((size, taps, {**settings, "padding_mode": draw.choice(PADDING_MODES)}))
    pool.run(ranks, checks.conv_matches_or_refuses, cases)


@pytest.mark.parametrize(
    ("shape", "kernel", "dim", "settings"),
    [
        ((2, 11), (3, 2, 3), 1, {}),
        ((1, 2, 5, 11), (3, 2, 3, 3), 3, {"padding_mode": ("reflect", "circular")}),
        ((1, 2, 4, 11, 4), (3, 2, 3, 3, 3), 3, {"stride": (1, 2, 2)}),
        ((1, 11, 4, 4, 2), (3, 3, 3, 3, 2), 1, {"layout": "NDHWC"}),
        ((2, 2, 3, 11, 4), (3, 2, 3, 3), 3, {"layout": "NCFHW"}),
        ((2, 4, 11), (3, 1, 3, 3), 2, {"layout": "NHW", "result_dim": 3}),
        ((0, 2, 11), (3, 2, 3), 2, {}),
        ((1, 2, 11, 3), (3, 2, 3, 3), 2, {"upsample": (1, 2)}),
    ],
)
def test_ranks_and_layouts(pool, shape, kernel, dim, settings):
    pool.run(3, checks.conv_matches, shape, kernel, dim, padding=1, **settings)


@pytest.mark.parametrize("learned", [(), ("input",), ("weight",), ("bias",)])
def test_frozen_operands(pool, learned):
    pool.run(3, checks.conv_matches, (2, 2, 11), (3, 2, 3), 2, padding="causal", learned=learned)


def test_empty_shards(pool):
    pool.run(3, checks.conv_matches, (2, 2, 4), (3, 2, 1), 2)
    pool.run(3, checks.conv_matches, (2, 2, 8), (3, 2, 3), 2, stride=2, padding=1)
    pool.run(3, checks.blur_matches, (4, 9), 0, sigma=(0, 1))
    pool.run(3, checks.sigma_is_learned, 4, (1, 3), {"input": 1})


@pytest.mark.parametrize("ranks", [1, ((0,), (1,), (2,)), ((0, 1, 2),)])
def test_meshes_of_one_rank_or_two_axes(pool, ranks):
    settings = {"padding_mode": "circular"}
    pool.run(ranks, checks.conv_matches, (2, 2, 11), (3, 2, 3), 2, padding=2, **settings)
    pool.run(ranks, checks.blur_matches, (11,), 0, kernel_size=5, **settings)


@pytest.mark.parametrize(
    ("shape", "dim", "settings"),
    [
        ((17, 6, 3), 0, {"sigma": 1, "layout": "HWC", "dtype": torch.uint8}),
        ((5, 17), 1, {"sigma": 1, "dtype": torch.uint16, "out_dtype": torch.float32}),
        ((2, 4, 17, 4), 2, {"sigma": [[0.5], [1.5]], "layout": "NDHW"}),
        ((17, 5, 4), 0, {"kernel_size": (5, 1, 3), "layout": "DHW", "dtype": torch.float32}),
    ],
)
def test_blurs(pool, shape, dim, settings):
    pool.run(3, checks.blur_matches, shape, dim, **settings)


@pytest.mark.parametrize("dims", [{"input": 1}, {"input": 1, "sigma": None}])
def test_sigma_is_learned(pool, dims):
    pool.run(3, checks.sigma_is_learned, 11, 5, dims)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2, 4, 13, 5), {"residual": 2}),
        ((13, 1), {"residual": 0}),
        ((2, 4, 13, 5), {}),
        ((4, 1, 1), {"residual": None}),
    ],
)
def test_epilogues(pool, shape, dims):
    pool.run(3, checks.epilogue_matches, 11, shape, dims, padding=(2, 0))
    # Padding that mirrors more pixels than the windows over it read makes surplus outputs.
    for padding in ((6, 0), (0, 6)):
        settings = {"padding": (padding, (0, 0)), "padding_mode": "reflect"}
        pool.run(2, checks.epilogue_matches, 9, shape, dims, **settings)


@on_two_and_three
@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_chain(pool, ranks, checkpointed):
    pool.run(ranks, checks.layers_chain, checkpointed)


@on_two_and_three
@pytest.mark.parametrize(
    "check",
    [
        checks.int8_matches,
        checks.out_may_be_the_input,
        checks.memory_order_is_kept,
        checks.compiled_code_may_call_them,
        checks.redistributed_operands_are_awaited,
        checks.only_halos_travel_while_the_interior_runs,
        checks.bad_calls_fail_on_every_rank,
    ],
)
def test_behaviour(pool, ranks, check):
    pool.run(ranks, check)
