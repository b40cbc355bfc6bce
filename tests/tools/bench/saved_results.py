"""Reading what a run saved with `--json`."""

import json
from pathlib import Path


def measurements(path="out.json"):
    """By layer, pass and order."""
    layers = json.loads(Path(path).read_text())["layers"]
    return {(x["name"], m["pass_name"], m["order"]): m for x in layers for m in x["measurements"]}
