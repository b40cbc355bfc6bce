import json
from pathlib import Path

import pytest

from convolt.tools.bench.results import (
    BenchReport,
    LayerResult,
    Measurement,
    load_report,
    summarize,
    summarize_families,
    to_json,
)

STORED = Path(__file__).with_name("results-v1.json")


def layer(family, *measurements, op="conv"):
    return LayerResult(f"{family}-layer", family, op, "float32", {}, list(measurements))


def timed(pass_name, order, ours, theirs, floor=1.0, algorithm="direct"):
    return Measurement(
        pass_name, order, algorithm, floor_us=floor, convolt_us=ours, torch_us=theirs
    )


def test_best_gives_each_side_its_own_better_order():
    summary = summarize(
        [
            layer(
                "a",
                timed("forward", "first", 10, 80),
                timed("forward", "last", 20, 30),
                timed("input_grad", "first", 50, 100),
                timed("input_grad", "last", 10, 120, algorithm="vendor"),
            )
        ]
    )
    assert summary.default_speedup == pytest.approx((8 * 2) ** 0.5)
    assert summary.best_speedup == pytest.approx((3 * 10) ** 0.5)
    assert (summary.cases, summary.by_vendor, summary.failed) == (4, 1, 0)


def test_the_overall_mean_weighs_layers_and_not_families():
    fast, even = timed("forward", "first", 1, 8), timed("forward", "first", 1, 1)
    rows = summarize_families([layer("a", even), layer("b", fast), layer("a", even)])
    assert [(row.family, row.layers) for row in rows] == [("a", 2), ("b", 1), (None, 3)]
    assert [row.default_speedup for row in rows] == pytest.approx([1, 8, 2])


def test_a_failed_order_leaves_no_best():
    failed = Measurement("forward", "last", failure="Wrong result")
    summary = summarize([layer("a", timed("forward", "first", 1, 2), failed)])
    assert (summary.default_speedup, summary.best_speedup, summary.failed) == (2, None, 1)


def test_layout_changes_have_means_of_their_own():
    there = timed("to_channels_last", "first", 10, 40, floor=9)
    back = timed("to_channels_first", "last", 10, 10, floor=4)
    summary = summarize([layer("a", there, back, op="layout")])
    assert summary.default_speedup is None
    assert summary.layout_speedup == pytest.approx(2)
    assert (summary.copy_share, summary.worst_copy_share) == pytest.approx((0.6, 0.4))


def test_blurs_are_set_against_a_copy_and_the_fastest_peer():
    random = Measurement("random", "last", floor_us=5, convolt_us=10, peer_us={"a": 90, "b": 30})
    photos = Measurement("photos", "last", floor_us=5, convolt_us=40, peer_failures={"a": "no"})
    summary = summarize([layer("a", random, photos, op="blur")])
    assert (summary.times_copy, summary.peer_speedup) == pytest.approx((4, 3))
    assert summary.default_speedup is summary.copy_share is None


def test_json_keeps_everything(tmp_path):
    report = BenchReport({"device": "cpu"}, {}, [layer("größe", timed("forward", "first", 1.5, 2))])
    path = tmp_path / "results.json"
    path.write_text(to_json(report))
    assert load_report(path) == report


def test_results_of_version_1_still_open():
    report = load_report(STORED)
    assert [each.op for each in report.layers] == ["conv", "layout"]
    stored_total = json.loads(STORED.read_text())["summary"][-1]
    total = vars(summarize(report.layers))
    assert {key: total[key] for key in stored_total} == pytest.approx(stored_total)


def test_added_fields_and_a_byte_order_mark_do_no_harm(tmp_path):
    document = json.loads(STORED.read_text())
    document["layers"][0]["added"] = document["layers"][0]["measurements"][0]["added"] = 1
    path = tmp_path / "results.json"
    path.write_text(json.dumps(document), encoding="utf-8-sig")
    assert load_report(path) == load_report(STORED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "convolt-be', "not JSON"),
        ("[]", "not written by"),
        ('{"format": "convolt-bench", "version": 2}', "upgrade convolt"),
        ('{"format": "convolt-bench", "version": 1, "layers": [{}]}', "damaged"),
    ],
)
def test_other_files_are_explained(tmp_path, content, message):
    path = tmp_path / "results.json"
    path.write_text(content)
    with pytest.raises(ValueError, match=message):
        load_report(path)
