"""The benchmark's patches, pooling and deformable layers."""

import functools
from pathlib import Path

import pytest

import convolt
from convolt.tools.bench.layers import load_layers
from tools.bench.saved_results import measurements

LAYERS = """\
[windows]
patches = { op = "unfold", input = [2, 3, 7, 9], kernel_size = 3, stride = 2, padding = 1, dtype = "float32" }
cubes = { op = "unfold", input = [1, 2, 4, 5, 6], kernel_size = 2, dtype = "float32" }
largest = { op = "max_pool", input = [2, 3, 7, 9], kernel_size = 3, stride = 2, padding = 1, dtype = "float32" }
mean = { op = "avg_pool", input = [2, 3, 9], kernel_size = 3, dtype = "float32" }
deformed = { op = "deform_conv", input = [1, 4, 5, 6], weight = [4, 4, 3, 3], padding = 1, bias = true, dtype = "float32" }
"""  # noqa: E501

pytestmark = pytest.mark.usefixtures("layer_file")


def test_a_run_checks_and_times_every_pass_and_can_be_shown_again(bench):
    result = bench("layers.toml", "--json", "out.json", "--plot", "out.svg")
    assert result.exit_code == 0, result.output
    assert len(measurements()) == 2 * (2 + 2 + 3 + 3 + 2)
    for (name, *_), row in measurements().items():
        assert row["error"] <= row["tolerance"]
        assert None not in (row["floor_us"], row["convolt_us"])
        assert name == "deformed" or (row["torch_us"] is None) == (name == "cubes")
    assert bench("--load", "out.json").stdout == result.stdout


@pytest.mark.parametrize(
    ("function", "name"), [("unfold", "patches"), ("avg_pool", "mean"), ("deform_conv", "deformed")]
)
def test_a_wrong_result_is_not_timed(function, name, bench, monkeypatch):
    right = getattr(convolt, function)
    wrong = functools.wraps(right)(lambda *args, **kwargs: right(*args, **kwargs) * 1.5)
    monkeypatch.setattr(convolt, function, wrong)
    assert bench("layers.toml", "--name", name, "--json", "out.json").exit_code == 1
    failed = [row for row in measurements().values() if row["failure"]]
    assert failed and all(row["convolt_us"] is None for row in failed)
    assert all("Wrong result" in row["failure"] for row in failed)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('op = "unfold"', "kernel_size is missing"),
        ('op = "unfold", kernel_size = 9', "leaves no output"),
        ('op = "max_pool", kernel_size = 3, padding = 2', "at most half"),
        ('op = "deform_conv", weight = [4, 4, 3, 3], offset_groups = 3', "offset_groups"),
    ],
)
def test_a_bad_layer_names_its_cause(entry, cause):
    Path("bad.toml").write_text(f"[family]\nlayer = {{ input = [1, 4, 8, 8], {entry} }}")
    with pytest.raises(ValueError, match=cause):
        load_layers(Path("bad.toml"))
