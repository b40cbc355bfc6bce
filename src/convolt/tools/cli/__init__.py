"""The entry point of the `convolt` command. It needs no optional package, so it can name them."""

import importlib.util
import sys

# The package that provides each module.
_NEEDED = {
    "matplotlib": "matplotlib",
    "PIL": "pillow",
    "rich": "rich",
    "tifffile": "tifffile",
    "typer": "typer",
}


def main() -> None:
    missing = [name for module, name in _NEEDED.items() if not importlib.util.find_spec(module)]
    if missing:
        sys.exit(f"The convolt command needs its `cli` extra: pip install {' '.join(missing)}")

    from convolt.tools.cli.app import app
    from convolt.tools.cli.common import tolerate_any_encoding

    tolerate_any_encoding()
    app(prog_name="convolt")
