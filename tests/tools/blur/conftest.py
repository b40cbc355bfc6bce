import pytest
from typer.testing import CliRunner

from convolt.filters import select
from convolt.tools.cli.app import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _blurred_by_torch(monkeypatch, device, fresh_plans):
    """These tests are about files, and Triton's interpreter would take most of their time."""
    if device.type == "cpu":
        monkeypatch.setattr(
            select, "ALGORITHMS", [r for r in select.ALGORITHMS if r.name == "torch"]
        )


@pytest.fixture
def blur():
    """Runs the command and checks its exit status. Later options override the usual ones."""

    def blur(*arguments, status=0):
        command = ["blur", "--sigma", "1", "-o", "out", *arguments]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return blur
