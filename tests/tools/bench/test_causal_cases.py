"""The benchmark's short causal convolutions."""

import functools
from pathlib import Path

import pytest

import convolt
from convolt.tools.bench.layers import load_layers, load_suite
from core.test_fallback import break_kernels
from tools.bench.saved_results import measurements

LAYERS = """\
[causal]
whole = { op = "causal_conv1d_fn", input = [2, 4, 9], bias = true, activation = "silu", dtype = "float32" }
packed = { op = "causal_conv1d_fn", input = [2, 4, 9], kernel_size = 3, mean_length = 3, dtype = "float32" }
step = { op = "causal_conv1d_update", input = [2, 4, 1], activation = "silu", dtype = "float32" }
"""  # noqa: E501

pytestmark = pytest.mark.usefixtures("layer_file")


def test_a_run_checks_and_times_every_pass_and_can_be_shown_again(bench):
    result = bench("layers.toml", "--order", "last", "--json", "out.json")
    assert result.exit_code == 0, result.output
    rows = [*measurements().values()]
    assert all(row["error"] <= row["tolerance"] and row["convolt_us"] for row in rows)
    assert [row["torch_us"] is not None for row in rows] == [True, True, False, False, True]
    assert bench("--load", "out.json").stdout == result.stdout


@pytest.mark.parametrize("name", ["causal_conv1d_fn", "causal_conv1d_update"])
def test_a_wrong_result_is_not_timed(name, bench, monkeypatch):
    right = getattr(convolt, name)
    wrong = functools.wraps(right)(lambda *args, **kwargs: right(*args, **kwargs) * 1.5)
    monkeypatch.setattr(convolt, name, wrong)
    layer = "step" if "update" in name else "packed"
    assert bench("layers.toml", "--name", layer, "--json", "out.json").exit_code == 1
    assert all("Wrong result" in row["failure"] for row in measurements().values())


def test_a_kernel_that_cannot_run_fails_each_of_its_cases(bench, monkeypatch, fresh_plans):
    break_kernels(monkeypatch)
    assert bench("layers.toml", "--json", "out.json").exit_code == 1
    assert all("could not load" in row["failure"] for row in measurements().values())


def test_the_floor_counts_passes_over_the_tokens_and_the_state():
    whole, _, step = load_layers(Path("layers.toml"))
    assert [whole.moved_elements(name) // 72 for name in ("forward", "training")] == [2, 5]
    assert step.moved_elements("decode") == 2 * 8 + 2 * 32


def test_each_packed_layer_of_the_suite_has_a_twin():
    layers = {layer.name: layer for layer in load_suite("causal")}
    packed = [name for name, layer in layers.items() if layer.mean_length]
    assert packed and all(
        layers[n].input == layers[n.removesuffix("-packed")].input for n in packed
    )


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('op = "causal_conv1d_fn", input = [1, 4, 8, 8]', "batch, channels and tokens"),
        ('op = "causal_conv1d_fn", input = [1, 4, 8], kernel_size = 0', "kernel_size"),
        ('op = "causal_conv1d_fn", input = [1, 4, 8], bias = 1', "true or false"),
        ('op = "causal_conv1d_update", input = [1, 4, 1], mean_length = 2', "key 'mean_length'"),
    ],
)
def test_a_bad_layer_names_its_cause(entry, cause):
    Path("bad.toml").write_text(f"[family]\nlayer = {{ {entry} }}")
    with pytest.raises(ValueError, match=cause):
        load_layers(Path("bad.toml"))
