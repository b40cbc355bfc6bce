import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian

import convolt
from convolt.convolution import trials, tuning
from convolt.convolution.select import ALGORITHMS
from convolt.core import tuning_cache
from convolt.runtime import compiler
from convolution.api.checks import Layer, assert_matches, channels_last, raises
from convolution.tuning.stand_ins import Config, install

FAST, SLOW = Config(device_us=5), Config(device_us=20)


@pytest.fixture
def tensors(device):
    return torch.randn(2, 4, 9, 9, device=device), torch.randn(4, 4, 3, 3, device=device)


def winner(log, x, w, **options):
    """What a tuned call runs. Its result must be right."""
    with convolt.options(**{"tune": True} | options):
        result = convolt.conv(x, w)
    assert_matches(result, F.conv2d(x.double(), w.double()))
    return log[-1]


def test_the_fastest_configuration_wins(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[Config()], implicit_gemm=[SLOW, FAST], banded=[SLOW])
    assert winner(log, *tensors) == ("implicit_gemm", FAST)
    with convolt.options(tune=True):
        text = str(convolt.plan(convolt.conv, *tensors))
    assert "chosen; workspace 0 bytes; timed at 5.0 us, the best of 2" in text
    assert "timed at 10.0 us" in text


@pytest.mark.parametrize("ours", [Config(device_us=5, host_us=11), Config(device_us=9.9), SLOW])
def test_host_time_counts_and_a_tie_changes_nothing(ours, monkeypatch, tensors):
    log = install(monkeypatch, vendor=[Config()], implicit_gemm=[ours])
    assert winner(log, *tensors)[0] == "vendor"


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("cell", "is off by"),
        ("idle", "is off by inf"),
        ("overrun", "wrote outside"),
        ("compiler", "PassManager"),
    ],
)
def test_a_faulty_candidate_is_dropped_for_good(flaw, words, monkeypatch, tensors, restart):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[Config(1, flaw=flaw), FAST])
    with pytest.warns(UserWarning, match=f"dropped implicit_gemm.*{words}"):
        assert winner(log, *tensors, vendor=False) == ("implicit_gemm", FAST)
    restart()
    log.clear()
    winner(log, *tensors, vendor=False)
    assert log == [("implicit_gemm", FAST)]


def test_nothing_runs_if_nothing_is_right(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[Config(flaw="cell")])
    with pytest.warns(UserWarning), raises(RuntimeError, "No algorithm gives the right result"):
        winner(log, *tensors, vendor=False)


def test_options_bound_the_search(monkeypatch, tensors):
    hungry = Config(device_us=1, workspace=100)
    log = install(monkeypatch, vendor=[FAST], implicit_gemm=[SLOW, hungry], banded=[SLOW, Config()])
    assert winner(log, *tensors) == ("implicit_gemm", hungry)
    assert winner(log, *tensors, workspace_limit=99)[0] == "vendor"
    assert winner(log, *tensors, workspace_limit=99, vendor=False) == ("banded", Config())
    assert winner(log, *tensors, algorithm="banded") == ("banded", Config())


def test_nearby_sizes_share_a_result(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    x, w = tensors
    winner(log, x, w)

    def is_timed(x, w):
        log.clear()
        winner(log, x, w)
        return len(log) > 1

    assert not is_timed(x.new_ones(2, 4, 15, 11), w)
    assert is_timed(x.new_ones(2, 4, 17, 11), w)
    assert is_timed(x.new_ones(3, 4, 9, 9), w)
    assert is_timed(channels_last(x), w)
    assert is_timed(x, w[:3])


def test_a_size_that_lacks_the_winning_tiles_takes_the_next_best(monkeypatch, tensors, restart):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[Config(), FAST])
    winner(log, *tensors)
    restart()
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[Config(device_us=11)])
    winner(log, *tensors)
    assert log == [("implicit_gemm", Config(device_us=11))]


@pytest.mark.parametrize("why", ["off", "deterministic", "cudnn"])
def test_neither_timings_nor_the_cache_count(why, monkeypatch, tensors, request):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    winner(log, *tensors)
    log.clear()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(why == "deterministic", warn_only=True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", why == "cudnn")
    winner(log, *tensors, tune=why != "off")
    assert log == [("vendor", SLOW)]


def test_without_time_only_the_untuned_choice_and_the_vendor_run(monkeypatch, tensors):
    monkeypatch.setattr("convolt.convolution.rules._beats_vendor", lambda *_: True)
    monkeypatch.setenv("CONVOLT_TUNE_SECONDS", "0")
    log = install(monkeypatch, vendor=[Config()], implicit_gemm=[SLOW, FAST], im2col=[FAST])
    assert winner(log, *tensors)[0] == "vendor"
    assert FAST not in [config for _, config in log]


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_budget_is_named(text, monkeypatch, tensors):
    monkeypatch.setenv("CONVOLT_TUNE_SECONDS", text)
    with raises(ValueError, "CONVOLT_TUNE_SECONDS", text):
        winner([], *tensors)


@pytest.mark.parametrize("flaw", ["memory", "disk"])
def test_a_search_that_meets_a_mishap_goes_on_but_is_not_stored(flaw, monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[Config(1, flaw=flaw), FAST])
    with pytest.warns(UserWarning, match="could not finish"):
        assert winner(log, *tensors) == ("implicit_gemm", FAST)
    assert not list(tuning_cache.files())


def test_a_call_runs_untuned_if_triton_cannot_start(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    monkeypatch.setattr(trials, "compile_for", Mock(side_effect=RuntimeError("no ptxas")))
    with pytest.warns(UserWarning, match="runs untuned: no ptxas"):
        assert winner(log, *tensors)[0] == "vendor"


def test_a_rough_trusted_result_drops_nothing(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    exact = trials._trusted
    monkeypatch.setattr(
        trials, "_trusted", lambda *args: [exact(*args)[0] + (args[2] is torch.float32)]
    )
    assert winner(log, *tensors) == ("implicit_gemm", FAST)


def test_a_search_without_the_vendor_does_not_bind_one_with_it(monkeypatch, tensors, restart):
    log = install(monkeypatch, vendor=[FAST], implicit_gemm=[SLOW, Config()])
    with monkeypatch.context() as patch:
        patch.setattr(ALGORITHMS["vendor"], "why_not", lambda _: "needs cuDNN, which is off")
        assert winner(log, *tensors)[0] == "implicit_gemm"
    restart()
    assert winner(log, *tensors)[0] == "vendor"


def test_each_kind_of_residual_is_tuned(monkeypatch, tensors):
    install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    whole = convolt.conv(*tensors)
    with convolt.options(tune=True):
        for residual in (whole, whole.half(), whole[:1, :1]):
            convolt.conv(*tensors, residual=residual)
    assert len(tuning_cache.read(*tuning_cache.files()).results) == 3


def test_batched_gradients(monkeypatch, tensors):
    install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    x, w = tensors[0][:1, :, :4, :4], tensors[1]
    with convolt.options(tune=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "convolt")
        found = jacobian(lambda x: convolt.conv(x, w), x, vectorize=True)
    torch.testing.assert_close(found, jacobian(lambda x: F.conv2d(x, w), x))


def test_the_expanded_gradient_of_a_large_float16_sum(monkeypatch, device):
    install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    x = torch.randn(2, 1, 2048, 2048, device=device).half()
    w, bias = x.new_ones(1, 1, 1, 1, requires_grad=True), x.new_ones(1, requires_grad=True)
    with convolt.options(tune=True):
        y = convolt.conv(x, w, bias)
    y.backward(x.new_tensor(2.0**-13).expand_as(y))
    assert bias.grad.item() == 1024


def test_threads_tune_a_problem_once(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (start.wait(), winner(log, *tensors)), range(4)))
    assert log.count(("vendor", SLOW)) == 2  # the trusted result, and the vendor's own trial


@pytest.fixture
def real_kernels(monkeypatch):
    """Few of them, since each is compiled or interpreted; and none may be dropped."""
    monkeypatch.setattr(tuning, "_MOST_CONFIGS", 1)
    monkeypatch.setattr(trials, "_TIMING_MS", 0)
    monkeypatch.setattr("convolt.runtime.timing._FEWEST_RUNS", 1)
    monkeypatch.setenv("CONVOLT_TUNE_SECONDS", "100")
    with warnings.catch_warnings(), convolt.options(tune=True, vendor=False):
        warnings.filterwarnings("error", "convolt")
        yield


def test_training_is_right_and_leaves_the_caller_alone(real_kernels, device):
    layer = Layer((1, 16, 8), (16, 16, 1))
    *leaves, grad = tensors = layer.tensors(device, torch.float16)
    expected = [values for *_, values in layer.passes(*tensors)] + [grad.double().sum((0, 2))]
    copies = [each.clone() for each in tensors]
    generator = torch.cuda if device.type == "cuda" else torch
    state = generator.get_rng_state()

    y = convolt.conv(*(each.requires_grad_() for each in leaves))
    for found, right in zip((y, *torch.autograd.grad(y, leaves, grad)), expected, strict=True):
        assert_matches(found, right)
    assert all(map(torch.equal, tensors, copies))
    assert torch.equal(generator.get_rng_state(), state)
    (path,) = tuning_cache.files()
    results = tuning_cache.read(path).results
    assert [name.split()[0] for name in results] == ["forward", "input_grad", "weight_grad"]
    assert all(
        {"pointwise", "direct"} <= {t.algorithm for t in found} for found in results.values()
    )


def test_an_int8_layer_with_an_epilogue_passes_its_trials(real_kernels, device):
    x, w = (torch.randint(-9, 9, shape, device=device) for shape in ((1, 32, 8), (16, 32, 1)))
    y = convolt.conv(x.char(), w.char(), scale=0.25, activation="relu", out_dtype=torch.int8)
    assert torch.equal(y, (F.conv1d(x.double(), w.double()) / 4).round().clamp(0, 127).char())
    assert list(tuning_cache.files())


@pytest.mark.gpu
def test_a_script_whose_first_call_is_tuned_drops_nothing():
    script = """
import torch, convolt
x, w = (torch.randn(shape, device="cuda").half() for shape in ((2, 64, 16, 16), (64, 64, 3, 3)))
with convolt.options(tune=True, algorithm="implicit_gemm"):
    convolt.conv(x, w)
"""
    subprocess.run([sys.executable, "-W", "error:convolt", "-c", script], check=True)


def test_compiles_stop_starting_when_the_time_is_up(monkeypatch):
    events = []
    monkeypatch.setattr(compiler, "_attempt", lambda b: (events.append(b), time.sleep(0.05)))
    ended = compiler.compile_for(0.01, range(10_000))
    assert 0 in ended and set(events) == ended
    assert len(ended) < 10_000


@pytest.mark.gpu
def test_capture_uses_stored_results_and_times_nothing(monkeypatch, tensors):
    log = install(monkeypatch, vendor=[SLOW], implicit_gemm=[FAST])
    x, w = tensors
    winner(log, x, w)
    F.conv2d(x[:1], w)
    log.clear()
    with convolt.options(tune=True), torch.cuda.graph(torch.cuda.CUDAGraph()):
        convolt.conv(x, w)
        convolt.conv(x[:1], w)
    assert log == [("implicit_gemm", FAST), ("vendor", SLOW)]
    assert winner(log, x[:1], w) == ("implicit_gemm", FAST)
