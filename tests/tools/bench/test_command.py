"""`convolt bench` from end to end, on small layers."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import convolt
from convolt.core.devices import Device
from convolt.tools.bench.conv_cases import ConvCases
from convolt.tools.bench.switches import switched
from tools.bench.saved_results import measurements

LAYERS = """\
[tiny]
plain = { input = [2, 4, 6, 5], weight = [8, 4, 3, 3], padding = 1, bias = true }
up = { op = "conv_transpose", input = [2, 4, 5], weight = [4, 3, 4], stride = 2, padding = 1 }

[copies]
bytes = { op = "layout", input = [2, 3, 5, 7], dtype = "uint8" }
"""

pytestmark = pytest.mark.usefixtures("layer_file")


def test_a_run_reports_every_case_and_can_be_shown_again(bench, device):
    result = bench("layers.toml", "--json", "out.json", "--plot", "out.png")
    assert result.exit_code == 0, result.output
    found = measurements()
    assert len(found) == 6 + 6 + 2
    for each in found.values():
        assert each["failure"] is None
        assert each["error"] <= each["tolerance"]
        assert None not in (each["floor_us"], each["convolt_us"], each["torch_us"])
        assert (each["convolt_peak_bytes"] is not None) == (device.type == "cuda")
    forward, size = found["plain", "forward", "last"], 2 if device.type == "cuda" else 4
    assert (forward["operand_bytes"], forward["result_bytes"]) == (536 * size, 480 * size)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir()) == ["layers.toml", "out.json", "out.png"]
    assert not torch.backends.cudnn.benchmark

    assert bench("--load", "out.json").stdout == result.stdout
    assert "plain" not in bench("--load", "out.json", "--exclude", "plain").stdout


def test_options_reach_the_run(bench):
    only = ["--name", "pl*", "--pass", "input_grad", "--order", "last", "--dtype", "float64"]
    result = bench("layers.toml", *only, "--algorithm", "vendor", "--json", "out.json")
    assert result.exit_code == 0, result.output
    ((case, found),) = measurements().items()
    assert case == ("plain", "input_grad", "last")
    assert (found["algorithm"], found["result_bytes"]) == ("vendor", 240 * 8)
    assert "'vendor' is PyTorch's own kernel" in result.stdout


def test_no_vendor_runs_our_kernels(bench):
    only = ["--name", "plain", "--pass", "forward", "--order", "last", "--dtype", "float16"]
    result = bench("layers.toml", *only, "--no-vendor", "--json", "out.json")
    assert result.exit_code == 0, result.output
    assert measurements()["plain", "forward", "last"]["algorithm"] != "vendor"


def test_quick_shrinks_one_layer_of_each_family_for_a_cpu(bench):
    families = ["--family", "dense2d", "--family", "dense3d", "--pass", "forward"]
    result = bench("--quick", "--device", "cpu", *families, "--json", "out.json")
    assert result.exit_code == 0, result.output
    layers = json.loads(Path("out.json").read_text())["layers"]
    assert [layer["name"] for layer in layers] == ["rn50-3x3-c64", "wan-c96"]
    assert layers[0]["definition"]["input"] == [2, 64, 56, 56]
    assert "shrunk" in result.stdout


def spoil_one_element(result):
    result[0, 0, 0] += 1
    return result


def run_out_of_memory(result):
    raise torch.OutOfMemoryError("no [bold]room")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (spoil_one_element, "Wrong result: error"),
        (lambda result: result.fill_(torch.nan), "Wrong result: error inf"),
        (lambda result: result[:1], "Wrong result: error inf"),
        (torch.Tensor.double, "Wrong result: torch.float64"),
        (run_out_of_memory, "OutOfMemoryError: no [bold]room"),
    ],
)
def test_a_faulty_case_is_reported_and_the_rest_go_on(bench, monkeypatch, fault, message):
    real = ConvCases.case

    def case(self, pass_name, order):
        right = real(self, pass_name, order)
        if (pass_name, order) != ("forward", "first"):
            return right
        return replace(right, convolt=lambda: fault(right.convolt()))

    monkeypatch.setattr(ConvCases, "case", case)
    result = bench("layers.toml", "--name", "up", "--json", "out.json", "--plot", "out.svg")
    assert result.exit_code == 1
    assert f"up forward first: {message}" in result.stdout
    untimed = [case for case, each in measurements().items() if each["convolt_us"] is None]
    assert untimed == [("up", "forward", "first")]


def test_a_layout_change_that_changes_nothing_is_wrong(bench, monkeypatch):
    monkeypatch.setattr(convolt, "to_channels_last", torch.clone)
    result = bench("layers.toml", "--family", "copies")
    assert result.exit_code == 1
    assert "bytes to_channels_last first: Wrong result" in result.stdout


def test_names_stay_text(bench):
    name = "[/red] :smile: $\\nonsense$ <b>"
    entry = "{ input = [1, 1, 4], weight = [1, 1, 2] }"
    Path("layers.toml").write_text(f"['[bold]']\n'{name}' = {entry}")
    result = bench("layers.toml", "--name", name, "--algorithm", "vendor", "--plot", "out.svg")
    assert result.exit_code == 0, result.output
    assert name in result.stdout
    assert "[bold]" in result.stdout
    assert "<b>" not in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "absent.toml"),
        (["layers.toml", "--family", "huge"], "No family matches 'huge'"),
        (["layers.toml", "--algorithm", "fastest"], "fastest"),
        (["layers.toml", "--algorithm", "vendor", "--no-vendor"], "contradicts"),
        (["layers.toml", "--device", "cuda:99"], "--device cuda:99"),
        (["layers.toml", "--dtype", "int8"], "int8"),
        (["layers.toml", "--plot", "out.txt"], "must end in"),
        (["layers.toml", "--json", "absent/out.json"], "Cannot write"),
        (["layers.toml", "--json", "."], "not a regular file"),
        (["layers.toml", "--json", "layers.toml"], "would replace the input"),
        (["layers.toml", "--json", "out.svg", "--plot", "out.svg"], "named twice"),
        (["--load", "layers.toml"], "not JSON"),
        (["--load", "layers.toml", "--quick"], "--load takes only"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(bench, monkeypatch, arguments, message):
    monkeypatch.setattr("convolt.tools.cli.bench.LayerRunner", None)
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert os.listdir() == ["layers.toml"]
    assert Path("layers.toml").read_text() == LAYERS


def test_an_algorithm_is_refused_where_it_cannot_run(bench, monkeypatch):
    monkeypatch.setattr("convolt.tools.cli.bench.LayerRunner", None)
    monkeypatch.setattr("convolt.tools.cli.bench.describe", lambda device: Device(device, "plain"))
    result = bench("--algorithm", "banded")
    assert result.exit_code == 2
    assert "need Triton and an NVIDIA GPU" in result.stderr


def test_a_full_disk_keeps_the_old_file_and_still_shows_the_results(bench, monkeypatch):
    def write_half(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    Path("out.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    result = bench("layers.toml", "--family", "copies", "--json", "out.json")
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert "to_channels_last" in result.stdout
    assert Path("out.json").read_text() == "old"
    assert sorted(os.listdir()) == ["layers.toml", "out.json"]


def test_an_interrupt_shows_what_finished_and_saves_nothing(bench, monkeypatch):
    def interrupt(tensor):
        raise KeyboardInterrupt

    monkeypatch.setattr(convolt, "to_channels_last", interrupt)
    result = bench("layers.toml", "--exclude", "plain", "--json", "out.json")
    assert result.exit_code == 130
    assert "weight_grad" in result.stdout
    assert "after 1 of 2 layers" in result.stderr
    assert not Path("out.json").exists()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    with pytest.raises(SystemExit, match="pip install rich"):
        convolt.tools.cli.main()


def test_the_package_runs_as_a_module():
    environment = os.environ | {"PYTHONPATH": str(Path(convolt.__file__).parents[1])}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "convolt", "bench", "layers.toml", "--budget-ms", "0"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "to_channels_first" in done.stdout


def test_torchs_newer_tf32_switch(bench):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    only = "--name", "plain", "--pass", "forward", "--order", "last", "--dtype", "float32"
    # Torch then refuses to read either `allow_tf32`.
    with switched(conv, "fp32_precision", "tf32"), switched(matmul, "fp32_precision", "tf32"):
        result = bench("layers.toml", *only, "--json", "out.json")
        assert conv.fp32_precision == matmul.fp32_precision == "tf32"
    assert result.exit_code == 0, result.output
    assert [each["failure"] for each in measurements().values()] == [None]


def test_a_terminal_without_utf8():
    saved = Path(__file__).with_name("results-v1.json")
    command = [sys.executable, "-m", "convolt", "bench", "--load", saved]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert b" us " in shown and b"?" not in shown
