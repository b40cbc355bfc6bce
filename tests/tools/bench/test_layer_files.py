import collections
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

from convolt.tools.bench.layers import (
    DTYPES,
    SUITES,
    first_of_each_family,
    load_layers,
    load_suite,
    select,
)

CLEAN = """\
# Größe
[mine]
down = { input = [2, 4, 9, 8], weight = [6, 2, 3, 2], stride = [2, 1], padding = [[0, 1], 2], groups = 2 }

[mine."up 1.5"]
op = "conv_transpose"
input = [1, 4, 5]
weight = [4, 3, 3]
stride = 2
output_padding = 1
bias = true
"""  # noqa: E501


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "layers.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_layers(path)

    return load


def test_shorthand_is_spelled_out(load):
    down, up = load(CLEAN)
    assert (down.name, down.family, down.bias, down.dtype) == ("down", "mine", False, None)
    assert (down.stride, down.dilation, down.padding) == ((2, 1), (1, 1), ((0, 1), (2, 2)))
    assert down.output == (2, 6, 4, 11)
    assert down.flops == 2 * (2 * 6 * 4 * 11) * (2 * 3 * 2)
    assert (up.name, up.transposed, up.output) == ("up 1.5", True, (1, 3, 12))
    assert up.flops == 2 * (4 * 5) * (3 * 3)


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(CLEAN.replace("\n", "\r\n").encode("utf-8-sig")) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ('[{"name": "a"}]', "not a TOML file"),
        ("", "holds no layers"),
        ("a = { input = [1, 1, 4], weight = [1, 1, 1] }", "not a table of layers"),
        ("[f]\na.b = { input = [1, 1, 4], weight = [1, 1, 1] }", "name with a dot"),
        ('[f]\n"\\u001b[2J" = { op = "layout", input = [1, 1, 4] }', "printable"),
        (CLEAN + '[other]\ndown = { op = "layout", input = [1, 2, 4] }', "named 'down'"),
        ('[f]\na = { op = "layout", input = [2, 1, 4] }', "orders are the same"),
    ],
)
def test_a_bad_file_is_explained(load, content, message):
    with pytest.raises(ValueError, match=f"layers.toml.*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": None}, "weight is missing"),
        ({"strides": "2"}, "key 'strides' is not one of"),
        ({"output_padding": "1"}, "key 'output_padding' is not one of"),
        ({"op": '"pool"'}, "op 'pool' is not one of"),
        ({"op": "[]"}, "op [] is not one of"),
        ({"dtype": '"int8"'}, "dtype 'int8' is not one of"),
        ({"model": "5"}, "model=5"),
        ({"input": "[4, 8]"}, "input=[4, 8] must list"),
        ({"input": "[0, 4, 8, 8]"}, "input takes whole numbers from 1 up, not 0"),
        ({"stride": "1.5"}, "not 1.5"),
        ({"stride": "true"}, "not True"),
        ({"dilation": "[1, 1, 1]"}, "each of 2 spatial axes"),
        ({"padding": "[[0, -1], 0]"}, "not -1"),
        ({"padding": '"same"'}, "not 'same'"),
        ({"bias": '"no"'}, "true or false"),
        ({"groups": "2"}, "do not fit"),
        ({"weight": "[3, 2, 3, 3]", "groups": "2"}, "do not fit"),
        ({"weight": "[4, 4, 3]"}, "do not fit"),
        ({"dilation": "4"}, "no output"),
        ({"op": '"conv_transpose"', "output_padding": "1"}, "must be below stride"),
    ],
)
def test_a_bad_layer_is_explained(load, change, message):
    entry = {"input": "[1, 4, 8, 8]", "weight": "[4, 4, 3, 3]"} | change
    lines = [f"{key} = {value}" for key, value in entry.items() if value]
    with pytest.raises(ValueError, match=f"layer 'a' in 'f'.*{re.escape(message)}"):
        load("\n".join(["[f.a]", *lines]))


def test_the_model_suite_is_whole():
    families = collections.Counter(layer.family for layer in load_suite())
    assert families == {
        "dense2d": 15,
        "dense3d": 8,
        "dense1d": 5,
        "transposed": 6,
        "thin": 10,
        "grouped": 5,
        "depthwise": 11,
    }


def test_the_layout_suite_has_large_tensors_of_every_rank_and_element_size():
    layers = load_suite("layout")
    kinds = {(len(layer.input) - 2, DTYPES[layer.dtype].itemsize) for layer in layers}
    assert kinds == {(rank, size) for rank in (1, 2, 3) for size in (1, 2, 4, 8)}
    assert min(math.prod(each.input) * DTYPES[each.dtype].itemsize for each in layers) >= 2**24


@pytest.mark.parametrize("suite", SUITES)
def test_shrinking_keeps_channels_and_leaves_an_output(suite):
    for layer in load_suite(suite):
        small = layer.shrunk(1)
        assert (small.input[1], small.output[1]) == (layer.input[1], layer.output[1])
        assert min(small.output) >= 1
        assert small.flops < 5e9
        assert math.prod(small.input) < 2**22


def test_filters_combine():
    layers = load_suite()
    chosen = select(layers, ["transposed", "thin"], ["nnunet-*", "dcgan-up-rgb"], ["*c256", "*c1"])
    assert [layer.name for layer in chosen] == ["nnunet-up-c64", "dcgan-up-rgb", "nnunet-c32"]
    assert select(layers) == layers
    assert len({layer.family for layer in first_of_each_family(layers)}) == 7


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"families": ["dense"]}, "No family matches 'dense'.*dense2d"),
        ({"names": ["rn50-*", "typo"]}, "No layer matches 'typo'"),
        ({"excluded": ["typo"]}, "No layer matches 'typo'"),
        ({"families": ["dense1d"], "names": ["rn50-*"]}, "all the filters"),
    ],
)
def test_a_filter_that_matches_nothing_is_an_error(filters, message):
    with pytest.raises(ValueError, match=message):
        select(load_suite(), **filters)


def test_no_collected_layer_is_both_fitted_to_and_judged_on():
    folder = Path(__file__).parents[3] / "benchmarks" / "layers"
    fitting, unseen = (
        {replace(layer, name="", family="") for layer in load_layers(folder / f"{half}.toml")}
        for half in ("fitting", "unseen")
    )
    assert min(len(fitting), len(unseen)) >= 200
    assert not fitting & unseen
