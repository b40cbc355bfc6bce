"""`tuning-0.1.json` was written by release 0.1 on an H100, for both passes of each of LAYERS."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS, best_of
from convolt.convolution.tuning import bucket
from convolt.core.options import Options
from convolt.core.tuning_cache import Store, Trial, read
from convolution.kernels.kernel_cases import GPUS, Case

STORED = Path(__file__).with_name("tuning-0.1.json")
SAVED = json.loads(STORED.read_text())
COMMON = {"size": (32, 32), "batch": 8, "bias": False, "dtype": torch.bfloat16}
LAYERS = {
    "dense": Case(channels=(128, 128), before=1, **COMMON),
    "depthwise": Case(channels=(1, 1), kernel=7, before=3, groups=96, order="first", **COMMON),
    "grouped": Case(channels=(8, 8), before=1, groups=8, order="first", **COMMON),
    "pointwise": Case(channels=(128, 256), kernel=1, **COMMON),
}


@pytest.fixture
def old_file(tmp_path):
    return Path(shutil.copy(STORED, tmp_path / "tuning-1-704fa9fc68ca0ac1.json"))


@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.WEIGHT_GRAD], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_stored_trial_names_a_config_of_today(layer, computes, old_file, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    problem = LAYERS[layer].problem(computes, GPUS["sm_90"])
    name = bucket(problem, Options())
    trials = Store(old_file.parent, SAVED["environment"]).get(name)
    assert [t.microseconds for t in trials] == [t["microseconds"] for t in SAVED["results"][name]]
    assert len({(t.algorithm, t.config) for t in trials}) == len(trials)
    names = {
        algorithm: [
            config.name if config else "" for config in ALGORITHMS[algorithm].configs(problem)
        ]
        for algorithm in {trial.algorithm for trial in trials}
    }
    for trial in trials:
        assert (names[trial.algorithm].index(trial.config) == 0) == trial.is_default
    winner = best_of(trials, problem, Options())
    assert (winner.algorithm, winner.config) == (trials[0].algorithm, trials[0].config)


def test_new_results_win_and_leave_the_old_file_as_it_was(old_file):
    first, *others = SAVED["results"]
    retuned = (Trial("vendor", "", True, 1.0),)
    Store(old_file.parent, SAVED["environment"]).put(first, retuned)
    store = Store(old_file.parent, SAVED["environment"])
    assert store.get(first) == retuned and read(store.path).results == {first: retuned}
    assert all(map(store.get, others)) and old_file.read_bytes() == STORED.read_bytes()
