"""Speed-ups over PyTorch and other libraries, by layer and by family."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from convolt.tools.bench.layers import MODEL_PASSES, ORDERS
from convolt.tools.bench.results import LayerResult, Measurement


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
    times_copy: float | None  # of blurs, as is the next
    peer_speedup: float | None  # over the fastest other library in each case


@dataclass(frozen=True)
class ModelSummary:
    """One pass of a model, with the memory order in which each side is faster."""

    model: LayerResult
    ours: Measurement
    theirs: Measurement

    @property
    def speedup(self) -> float | None:
        return replace(self.ours, torch_us=self.theirs.torch_us).speedup


def summarize(layers: Sequence[LayerResult], family: str | None = None) -> Summary:
    measurements = [each for layer in layers for each in layer.measurements]
    passes = [
        _by_order(layer, name)
        for layer in layers
        if layer.op not in ("layout", "blur")
        for name in dict.fromkeys(each.pass_name for each in layer.measurements)
    ]
    changes = [each for layer in layers if layer.op == "layout" for each in layer.measurements]
    shares = [each.share_of_floor for each in changes if each.share_of_floor]
    blurs = [each for layer in layers if layer.op == "blur" for each in layer.measurements]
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
    """A pass that failed in either order has none."""
    summaries = []
    for model, name in itertools.product(results, MODEL_PASSES):
        orders = _by_order(model, name).values()
        if orders and not any(each.failure for each in orders):
            ours, theirs = (min(orders, key=attrgetter(key)) for key in ("convolt_us", "torch_us"))
            summaries.append(ModelSummary(model, ours, theirs))
    return summaries


def _by_order(layer: LayerResult, pass_name: str) -> dict[str, Measurement]:
    return {each.order: each for each in layer.measurements if each.pass_name == pass_name}


def _best_speedup(orders: dict[str, Measurement]) -> float | None:
    """Each side gets its own better order, so both orders must have been timed."""
    ours = [each.convolt_us for each in orders.values() if each.convolt_us]
    theirs = [each.torch_us for each in orders.values() if each.torch_us]
    return min(theirs) / min(ours) if len(ours) == len(theirs) == len(ORDERS) else None


def _peer_speedup(found: Measurement) -> float | None:
    return min(filter(None, map(found.speedup_over, found.peer_us)), default=None)


def _mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None
