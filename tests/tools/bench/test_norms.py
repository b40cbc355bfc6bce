"""The benchmark's norms."""

import functools
import math
from pathlib import Path

import pytest

import convolt
from convolt.tools.bench.layers import load_layers, load_suite
from tools.bench.saved_results import measurements

LAYERS = """\
[norms]
summed = { op = "batch_norm", input = [2, 4, 9], residual = true, activation = "relu", dtype = "float32" }
frozen = { op = "batch_norm", input = [2, 4, 9], training = false, dtype = "float32" }
groups = { op = "group_norm", input = [2, 4, 9], groups = 2, activation = "silu", dtype = "float32" }
single = { op = "instance_norm", input = [2, 4, 9], activation = ["leaky_relu", 0.2], dtype = "float32" }
layer = { op = "channel_norm", input = [2, 4, 9], dtype = "float32" }
rms = { op = "channel_norm", input = [2, 4, 9], center = false, dtype = "float32" }
"""  # noqa: E501

pytestmark = pytest.mark.usefixtures("layer_file")


def test_a_run_checks_and_times_every_pass_and_can_be_shown_again(bench):
    result = bench("layers.toml", "--order", "last", "--json", "out.json")
    assert result.exit_code == 0, result.output
    assert len(measurements()) == 11
    for row in measurements().values():
        assert row["error"] <= row["tolerance"]
        assert None not in (row["floor_us"], row["convolt_us"], row["torch_us"])
    assert bench("--load", "out.json").stdout == result.stdout


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    right = convolt.channel_norm
    wrong = functools.wraps(right)(lambda *args, **kwargs: right(*args, **kwargs) * 1.5)
    monkeypatch.setattr(convolt, "channel_norm", wrong)
    assert bench("layers.toml", "--name", "rms", "--json", "out.json").exit_code == 1
    assert all("Wrong result" in row["failure"] for row in measurements().values())


def test_the_floor_counts_passes_over_the_input():
    passes = [
        [layer.moved_elements(name) // 72 for name, order in layer.cases if order == "last"]
        for layer in load_layers(Path("layers.toml"))
    ]
    assert passes == [[4, 7], [2], [3, 5], [3, 5], [2, 5], [2, 5]]


def test_the_suite_has_32_megabytes_in_each_input():
    assert all(2 * math.prod(layer.input) >= 32e6 for layer in load_suite("norms"))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('op = "group_norm", groups = 3', "must divide"),
        ('op = "batch_norm", groups = 2', "key 'groups'"),
        ('op = "batch_norm", residual = 1', "true or false"),
        ('op = "batch_norm", activation = "tanh"', "unknown"),
        ('op = "batch_norm", activation = ["leaky_relu", "steep"]', "slope"),
    ],
)
def test_a_bad_layer_names_its_cause(entry, cause):
    Path("bad.toml").write_text(f"[family]\nlayer = {{ input = [1, 4, 8, 8], {entry} }}")
    with pytest.raises(ValueError, match=cause):
        load_layers(Path("bad.toml"))
