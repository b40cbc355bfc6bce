"""`convolt tune`, `info` and `check`."""

import shlex

import pytest
import torch
from typer.testing import CliRunner

import convolt
from convolt.tools.bench.switches import switched
from convolt.tools.check import Checker
from convolt.tools.cli.app import app
from convolution.tuning.stand_ins import Config, install

LAYERS = """
[mine]
"[red]stem" = { input = [2, 4, 12, 12], weight = [8, 4, 3, 3], padding = 1, bias = true }
"""


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "layers.toml").write_text(LAYERS)
    return tmp_path / "layers.toml"


def test_a_model_trains_on_what_tune_stored(file, monkeypatch, restart, device):
    log = install(monkeypatch, vendor=[Config()], implicit_gemm=[Config(device_us=1)])
    result = run("tune", file, "--dtype", "float32")
    assert result.exit_code == 0
    assert "[red]stem, channels last" in result.output
    assert "6 problems, in use" in run("info").output
    assert run("info", "--entries").output.count("implicit_gemm, 1 µs") == 6

    restart()
    log.clear()
    layer = convolt.accelerate(torch.nn.Conv2d(4, 8, 3, padding=1, device=device))
    with convolt.options(tune=True):
        y = layer(torch.randn(2, 4, 16, 16, device=device, requires_grad=True))
    y.backward(torch.randn_like(y))
    assert [name for name, _ in log] == ["implicit_gemm"] * 3


@pytest.mark.filterwarnings("ignore:convolt cannot save")
def test_tune_fails_if_it_cannot_save(file, folder, monkeypatch):
    install(monkeypatch, vendor=[Config()], implicit_gemm=[Config()])
    folder.touch()
    result = run("tune", file, "--dtype", "float32")
    assert result.exit_code == 1
    assert "cannot save" in result.output


def test_tune_fails_if_a_search_cannot_finish(file, monkeypatch):
    install(monkeypatch, vendor=[Config()], implicit_gemm=[Config(flaw="memory")])
    result = run("tune", file, "--dtype", "float32")
    assert result.exit_code == 1
    assert "out of memory" in result.output and "results are in" not in result.output


def test_bad_usage_is_named(file):
    file.write_text('[mine]\na = { op = "layout", input = [2, 4, 8, 8] }')
    for arguments, words in {
        ("tune", file): "no convolution",
        ("tune", file.with_name("absent.toml")): "absent.toml",
        ("check", "--algorithm", "quickest"): "implicit_gemm",
        ("check", "--device", "tpu"): "tpu",
    }.items():
        result = run(*arguments)
        assert (result.exit_code, words in result.output) == (2, True), result.output


def test_info_names_a_damaged_file_and_leaves_it(folder):
    folder.mkdir()
    (folder / "tuning-1-abc.json").write_text("{")
    output = run("info").output
    assert f"torch {torch.__version__}" in output
    assert "tuning-1-abc.json: unreadable" in output
    assert (folder / "tuning-1-abc.json").read_text() == "{"


@pytest.mark.parametrize("sizes", [1, 2])
def test_check_prints_a_command_that_repeats_a_mismatch(sizes, monkeypatch):
    install(monkeypatch, banded=[Config(), Config(flaw="idle")], vendor=[Config()])
    result = run("check", "--seed", 5, "--first", 3, "--problems", 2, "--sizes", sizes)
    assert result.exit_code == 1
    assert "MISMATCH vendor" not in result.output
    report = result.output.splitlines()[:3]
    assert report[0].startswith("MISMATCH banded")
    again = run(*shlex.split(report[2])[1:])
    assert again.exit_code == 1
    assert again.output.splitlines()[:3] == report


def test_check_can_run_a_layer_at_several_sizes(device):
    checker = Checker(device, seed=0, algorithm="vendor", most_configs=1, sizes=3)
    titles = [checker.case(number).title for number in range(6)]
    assert len(set(titles)) == 6
    assert len({title.partition("input=")[0] for title in titles}) == 2


def test_check_fails_if_it_ran_nothing(monkeypatch):
    install(monkeypatch)
    result = run("check", "--problems", 2, "--algorithm", "banded")
    assert result.exit_code == 1
    assert "applies to none" in result.output


def test_check_follows_torchs_newer_tf32_switch():
    with switched(torch.backends.cudnn.conv, "fp32_precision", "tf32"):
        result = run("check", "--problems", 2, "--algorithm", "vendor")
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert result.exit_code == 0, result.output
