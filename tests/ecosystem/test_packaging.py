"""What an install brings, and how convolt behaves without its extras."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from convolt.tools import cli

ROOT = Path(__file__).parents[2]
OPTIONAL = ("PIL", "cv2", "matplotlib", "numba", "rich", "scipy", "tifffile", "triton", "typer")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An unpacked wheel. It is built from a copy, since a build leaves files beside its source."""
    pytest.importorskip("setuptools", minversion="77")
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(target)
    return target


def test_the_wheel_holds_every_file(installed):
    def files(folder):
        paths = (path for path in folder.rglob("*.*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix() for path in paths if path.name[0] != "."}

    assert files(installed / "convolt") == files(ROOT / "src" / "convolt") > {"py.typed"}


def test_no_requirement_replaces_torch_or_triton(installed):
    requires = PathDistribution(next(installed.glob("*.dist-info"))).requires
    (torch,) = [Requirement(text) for text in requires if "torch" in text or "triton" in text]
    assert str(torch) == "torch>=2.11"


def test_the_wheel_installs_the_command(installed):
    (script,) = PathDistribution(next(installed.glob("*.dist-info"))).entry_points
    assert (script.group, script.name, script.load()) == ("console_scripts", "convolt", cli.main)


def test_the_library_works_without_extras(installed):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))  # so that importing one fails
import torch, convolt
assert convolt.__file__.startswith({str(installed)!r})
x = torch.randn(2, 4, 64, 64)
model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 7, groups=4), torch.nn.MaxPool2d(3, 2))
expected = model(x)
found = convolt.accelerate(model)(x)
torch.testing.assert_close(found, expected)
found.sum().backward()
torch.testing.assert_close(convolt.gaussian_blur(torch.ones(9, 9), 3), torch.ones(9, 9))
"""
    environment = os.environ | {"PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-c", script], cwd=installed, env=environment, check=True)


def test_the_command_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    with pytest.raises(SystemExit, match=r"`cli` extra: pip install typer$"):
        cli.main()
