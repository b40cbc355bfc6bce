"""The benchmark's calls of `convolt.ndimage`."""

from pathlib import Path

import pytest

from convolt import ndimage
from convolt.tools.bench.layers import load_layers, load_suite
from tools.bench.saved_results import measurements

LAYERS = """\
[arrays]
edges = { op = "ndimage", function = "gaussian_laplace", input = [1, 1, 50, 130], sigma = 1 }
dense = { op = "ndimage", function = "convolve", input = [1, 1, 9, 8, 7], size = 2 }
line = { op = "ndimage", function = "correlate1d", input = [1, 1, 200], axis = 0 }
"""

pytestmark = pytest.mark.usefixtures("layer_file", "blurred_by_torch")


def test_a_run_checks_and_times_both_orders_and_can_be_shown_again(bench):
    result = bench("layers.toml", "--json", "out.json", "--plot", "out.svg")
    assert result.exit_code == 0, result.output
    rows = [*measurements().values()]
    assert [row["order"] for row in rows] == [*"CFCFC"]
    assert all(row["error"] <= row["tolerance"] and row["peer_us"] for row in rows)
    assert bench("--load", "out.json").stdout == result.stdout


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(ndimage, "convolve", ndimage.correlate)
    assert bench("layers.toml", "--name", "dense", "--json", "out.json").exit_code == 1
    assert all("Wrong result" in row["failure"] for row in measurements().values())


@pytest.mark.parametrize("family", ["image", "volume", "small"])
def test_the_suite_has_every_function(family):
    layers = [layer for layer in load_suite("ndimage") if layer.family == family]
    assert {layer.function for layer in layers} == set(ndimage.__all__)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("input = [1, 1, 8]", "function None is not one of"),
        ('function = "sobel", input = [2, 1, 8]', "one array"),
        ('function = "sobel", input = [1, 1, 8], sigma = 2', "sobel takes no sigma"),
        ('function = "sobel", input = [1, 1, 8], axis = 1', "axis=1"),
        ('function = "convolve", input = [1, 1, 8], size = 0', "size"),
    ],
)
def test_a_bad_layer_names_its_cause(entry, cause):
    Path("bad.toml").write_text(f'[family]\nlayer = {{ op = "ndimage", {entry} }}')
    with pytest.raises(ValueError, match=cause):
        load_layers(Path("bad.toml"))
