from pathlib import Path

import pytest
from typer.testing import CliRunner

from convolt.tools.cli.app import app


@pytest.fixture
def bench(monkeypatch):
    # Starting compiler processes for each run would take most of these tests' time on a GPU.
    monkeypatch.setattr("convolt.tools.bench.runner.compile_in_parallel", lambda *_: None)
    monkeypatch.setattr("convolt.runtime.timing._FEWEST_RUNS", 1)  # the interpreter is slow

    def bench(*arguments):
        common = ["bench", "--budget-ms", "0"]
        return CliRunner().invoke(app, [*common, *arguments], catch_exceptions=False)

    return bench


@pytest.fixture
def layer_file(request, tmp_path, monkeypatch):
    """Work in an empty folder, with the test module's `LAYERS` in layers.toml."""
    monkeypatch.chdir(tmp_path)
    Path("layers.toml").write_text(request.module.LAYERS)
