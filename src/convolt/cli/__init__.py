"""The `convolt` command."""

import importlib.util
import sys

_NEEDED = ("matplotlib", "rich", "typer")


def main() -> None:
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"The convolt command needs its `cli` extra: pip install {' '.join(missing)}")

    from convolt.cli.app import app

    app(prog_name="convolt")
