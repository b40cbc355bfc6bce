"""What a run found, its summaries, and their JSON form.

Saved results must stay readable, so fields may be added, with defaults, but never changed.
"""

import itertools
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from convolt.tools.bench.layers import FILTER_OPS, MODEL_PASSES, ORDERS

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
    convolt_busy_us: float | None = None  # of a model's step, in which the GPU ran something
    torch_busy_us: float | None = None
    speedup_error: float | None = None  # of a model: the relative standard error
    error_ratio: float | None = None  # of a model: ours over PyTorch's, where that is largest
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


@dataclass(frozen=True)
class LayerResult:
    name: str
    family: str
    op: str
    dtype: str
    definition: dict[str, Any]  # the layer as it ran, with the keys of a layer file
    measurements: list[Measurement]
    skipped: str | None = None  # why it has no measurements

    def by_order(self, pass_name: str) -> dict[str, Measurement]:
        return {each.order: each for each in self.measurements if each.pass_name == pass_name}


@dataclass(frozen=True)
class BenchReport:
    environment: dict[str, Any]
    settings: dict[str, Any]
    layers: list[LayerResult]

    @property
    def failures(self) -> list[tuple[LayerResult, Measurement]]:
        return [(layer, m) for layer in self.layers for m in layer.measurements if m.failure]


@dataclass(frozen=True)
class Summary:
    """Geometric means over some layers and their passes; None where nothing counts towards one."""

    family: str | None  # None for all the layers together
    layers: int
    cases: int
    failed: int  # these count towards no mean
    by_vendor: int  # cases in which convolt ran PyTorch's own kernel
    default_speedup: float | None
    best_speedup: float | None
    layout_speedup: float | None
    copy_share: float | None
    worst_copy_share: float | None
    times_copy: float | None  # of filters, as is the next
    peer_speedup: float | None  # over the fastest other library in each case


@dataclass(frozen=True)
class ModelSummary:
    """The speed-ups of all the models in one pass."""

    pass_name: str
    order: str  # of both sides; or "best", for each side's faster one
    models: int
    slower: int  # than PyTorch
    mean: float
    worst: float
    worst_model: str


def summarize(layers: Sequence[LayerResult], family: str | None = None) -> Summary:
    measurements = [each for layer in layers for each in layer.measurements]
    passes = [
        layer.by_order(name)
        for layer in layers
        if layer.op not in ("layout", *FILTER_OPS)
        for name in dict.fromkeys(each.pass_name for each in layer.measurements)
    ]
    changes = [each for layer in layers if layer.op == "layout" for each in layer.measurements]
    shares = [each.share_of_floor for each in changes if each.share_of_floor]
    blurs = [each for layer in layers if layer.op in FILTER_OPS for each in layer.measurements]
    return Summary(
        family=family,
        layers=len(layers),
        cases=len(measurements),
        failed=sum(each.failure is not None for each in measurements),
        by_vendor=sum(each.algorithm == "vendor" for each in measurements),
        default_speedup=_mean(orders["first"].speedup for orders in passes if "first" in orders),
        best_speedup=_mean(map(_best_speedup, passes)),
        layout_speedup=_mean(each.speedup for each in changes),
        copy_share=_mean(shares),
        worst_copy_share=min(shares, default=None),
        times_copy=_mean(each.times_floor for each in blurs),
        peer_speedup=_mean(map(_peer_speedup, blurs)),
    )


def summarize_families(layers: Sequence[LayerResult]) -> list[Summary]:
    """A summary for each family, and last one for them all."""
    families: dict[str, list[LayerResult]] = {}
    for layer in layers:
        families.setdefault(layer.family, []).append(layer)
    return [*(summarize(group, name) for name, group in families.items()), summarize(layers)]


def summarize_models(results: Sequence[LayerResult]) -> list[ModelSummary]:
    summaries = []
    for name, order in itertools.product(MODEL_PASSES, (*ORDERS, "best")):
        speedups = {}
        for model in results:
            orders = model.by_order(name)
            same = orders[order].speedup if order in orders else None
            if speedup := _best_speedup(orders) if order == "best" else same:
                speedups[model.name] = speedup
        if speedups:
            ratios, worst = speedups.values(), min(speedups, key=speedups.__getitem__)
            slower, mean = sum(ratio < 1 for ratio in ratios), statistics.geometric_mean(ratios)
            summaries.append(
                ModelSummary(name, order, len(ratios), slower, mean, speedups[worst], worst)
            )
    return summaries


def _best_speedup(orders: dict[str, Measurement]) -> float | None:
    """Each side gets its own better order, so both orders must have been timed."""
    ours = [each.convolt_us for each in orders.values() if each.convolt_us]
    theirs = [each.torch_us for each in orders.values() if each.torch_us]
    return min(theirs) / min(ours) if len(ours) == len(theirs) == len(ORDERS) else None


def _peer_speedup(found: Measurement) -> float | None:
    return min(filter(None, map(found.speedup_over, found.peer_us)), default=None)


def _ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


def _mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def to_json(report: BenchReport) -> str:
    summary = [asdict(row) for row in summarize_families(report.layers)]
    document = {"format": FORMAT, "version": VERSION, **asdict(report), "summary": summary}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def load_report(path: Path) -> BenchReport:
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
        return BenchReport(dict(document["environment"]), dict(document["settings"]), layers)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error


def _layer_result(stored: dict[str, Any]) -> LayerResult:
    known = _known(LayerResult, stored)
    measurements = [Measurement(**_known(Measurement, each)) for each in known.pop("measurements")]
    return LayerResult(**known, measurements=measurements)


def _known(kind: type[Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that a later release has added."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}
