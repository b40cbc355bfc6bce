"""What a run found, and its JSON form. Fields may be added, with defaults, but never changed."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

FORMAT = "convolt-bench"
VERSION = 1


@dataclass(frozen=True)
class Measurement:
    """One pass of one layer in one memory order. Only a result that was right has times."""

    pass_name: str
    order: str
    algorithm: str | None = None
    failure: str | None = None
    error: float | None = None
    tolerance: float | None = None
    floor_us: float | None = None
    convolt_us: float | None = None
    torch_us: float | None = None
    operand_bytes: int | None = None
    result_bytes: int | None = None
    convolt_peak_bytes: int | None = None
    torch_peak_bytes: int | None = None
    host_us: float | None = None
    uniform_us: float | None = None  # convolt's time for a ragged batch's pixels as one tensor
    peer_us: dict[str, float] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)

    def judged(self, error: float, tolerance: float) -> Self:
        failure = f"Wrong result: error {error:.2g}, tolerance {tolerance:.2g}."
        return replace(
            self,
            error=error if math.isfinite(error) else None,
            tolerance=tolerance if math.isfinite(tolerance) else None,
            failure=failure if error > tolerance or math.isinf(error) else None,
        )

    @property
    def speedup(self) -> float | None:
        return _ratio(self.torch_us, self.convolt_us)

    def speedup_over(self, peer: str) -> float | None:
        return _ratio(self.peer_us.get(peer), self.convolt_us)

    @property
    def share_of_floor(self) -> float | None:
        """Our speed over the floor's; for a layout change, over a plain copy's."""
        return _ratio(self.floor_us, self.convolt_us)

    @property
    def times_floor(self) -> float | None:
        return _ratio(self.convolt_us, self.floor_us)

    @property
    def times_uniform(self) -> float | None:
        return _ratio(self.convolt_us, self.uniform_us)


def _ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


@dataclass(frozen=True)
class LayerResult:
    name: str
    family: str
    op: str
    dtype: str
    definition: dict[str, Any]  # the layer as it ran, with the keys of a layer file
    measurements: list[Measurement]


@dataclass(frozen=True)
class Report:
    environment: dict[str, Any]
    settings: dict[str, Any]
    layers: list[LayerResult]

    @property
    def failures(self) -> list[tuple[LayerResult, Measurement]]:
        return [(layer, m) for layer in self.layers for m in layer.measurements if m.failure]


def to_json(report: Report, summary: list[dict[str, Any]]) -> str:
    document = {"format": FORMAT, "version": VERSION, **asdict(report), "summary": summary}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def load_report(path: Path) -> Report:
    """Read the JSON of any release up to this one."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `convolt bench --json`.")
    if document.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {document.get('version')!r}, and this release reads "
            f"version {VERSION}; upgrade convolt."
        )
    try:
        layers = [_layer_result(layer) for layer in document["layers"]]
        return Report(dict(document["environment"]), dict(document["settings"]), layers)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error


def _layer_result(stored: dict[str, Any]) -> LayerResult:
    known = _known(LayerResult, stored)
    measurements = [Measurement(**_known(Measurement, each)) for each in known.pop("measurements")]
    return LayerResult(**known, measurements=measurements)


def _known(kind: type[Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that a later release has added."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}
