import pytest
from typer.testing import CliRunner

from convolt.tools.cli.app import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _quickly(blurred_by_torch):
    """These tests are about files."""


@pytest.fixture
def blur():
    """Runs the command and checks its exit status. Later options override the usual ones."""

    def blur(*arguments, status=0):
        command = ["blur", "--sigma", "1", "-o", "out", *arguments]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return blur
