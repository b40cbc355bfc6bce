"""`options`, `set_options` and `plan`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import convolt
from convolt.convolution import reference, select
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.convolution.vendor import Vendor
from convolt.core.algorithm import Program
from convolt.core.plans import forget_plans
from convolution.api.checks import Layer, assert_matches, raises

X, W = torch.randn(2, 3, 9), torch.randn(4, 3, 3)


class Spy(Vendor):
    """The vendor under another name, with a workspace, and a log of the passes that it runs."""

    def __init__(self, name, workspace_bytes, objection=None):
        self.name, self.workspace_bytes, self.objection = name, workspace_bytes, objection
        self.prepared, self.ran = 0, []

    def why_not(self, problem):
        return self.objection

    def prepare(self, problem, config):
        self.prepared += 1
        run = super().prepare(problem, config).run

        def logged(*tensors):
            self.ran.append(problem.computes)
            return run(*tensors)

        return Program(logged, self.workspace_bytes)


@pytest.fixture
def spies(monkeypatch):
    """Rules that prefer "picky", which never applies, then "vendor", "large" and "small"."""
    spies = [Spy("picky", 0, "needs a miracle"), Spy("vendor", 500)]
    spies = {spy.name: spy for spy in [*spies, Spy("large", 1000), Spy("small", 100)]}
    for name, spy in spies.items():
        monkeypatch.setitem(ALGORITHMS, name, spy)
    monkeypatch.setattr(select, "preference", lambda *_: tuple(spies))
    forget_plans()
    yield spies
    forget_plans()
    convolt.set_options(algorithm=None, vendor=True, workspace_limit=None)


def chosen():
    return convolt.plan(convolt.conv, X, W).algorithm


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_contexts_nest_and_inherit(spies):
    with convolt.options(vendor=False):
        assert chosen() == "large"
        with convolt.options(workspace_limit=600):
            assert chosen() == "small"
            with convolt.options(vendor=True):
                assert chosen() == "vendor"
        assert chosen() == "large"
    assert chosen() == "vendor"


def test_a_context_ends_with_an_exception(spies):
    with pytest.raises(KeyError), convolt.options(algorithm="small"):
        raise KeyError
    assert chosen() == "vendor"


def test_contexts_are_per_thread_and_set_options_is_not(spies):
    with convolt.options(workspace_limit=600):
        convolt.set_options(vendor=False, workspace_limit=2000)
        assert (chosen(), in_another_thread(chosen)) == ("small", "large")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_backward_keeps_the_options_of_forward(compiled, spies):
    torch.compiler.reset()
    conv = (
        torch.compile(convolt.conv, fullgraph=True, backend="aot_eager")
        if compiled
        else convolt.conv
    )
    for name in ("small", "large"):
        with convolt.options(algorithm=name):
            y = conv(X.clone().requires_grad_(), W.clone().requires_grad_())
        in_another_thread(y.sum().backward)
        assert sorted(spies[name].ran, key=list(Pass).index) == list(Pass)
    assert not spies["vendor"].ran


def test_an_exported_program_follows_the_options_where_it_runs(spies):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return convolt.conv(x, w)

    with convolt.options(algorithm="large"):
        program = torch.export.export(Model(), (X, W)).module()
    with convolt.options(algorithm="small"):
        program(X, W)
    assert (spies["small"].ran, spies["large"].ran) == ([Pass.FORWARD], [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"algorithm": "picky"}, ["algorithm='picky'", "needs a miracle"]),
        ({"algorithm": "large", "workspace_limit": 999}, ["'large'", "1000 bytes"]),
        ({"algorithm": "vendor", "vendor": False}, ["algorithm='vendor'", "vendor=False"]),
        ({"workspace_limit": 99}, ["workspace_limit=99", "at least 100 bytes"]),
    ],
)
def test_no_quiet_substitute(changes, words, spies):
    with convolt.options(**changes), raises(ValueError, *words):
        convolt.conv(X, W)


def test_torch_is_the_last_resort_unless_it_is_excluded(spies):
    for spy in spies.values():
        spy.objection = "is off"
    assert chosen() == "vendor"
    with convolt.options(vendor=False), raises(ValueError, "vendor=False", "small: is off"):
        convolt.conv(X, W)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"algorithm": "fastest"}, ValueError, ["algorithm='fastest'", "vendor"]),
        ({"vendor": "no"}, TypeError, ["vendor='no'"]),
        ({"workspace_limit": 1e9}, TypeError, ["workspace_limit=1000000000.0"]),
        ({"workspace_limit": -1}, ValueError, ["workspace_limit=-1"]),
        ({"speed": 11}, TypeError, ["speed=11", "workspace_limit"]),
    ],
)
def test_bad_options_change_nothing(changes, kind, words, spies):
    changes = {"vendor": False, **changes}
    with raises(kind, *words):
        convolt.set_options(**changes)
    with raises(kind, *words), convolt.options(**changes):
        pass
    assert chosen() == "vendor"


def test_a_call_is_planned_once_and_planning_runs_nothing(spies):
    convolt.plan(convolt.conv, X, W, padding=[1])
    assert not spies["vendor"].ran
    for _ in range(3):
        convolt.conv(X.clone(), W.clone(), padding=[1])
    assert (spies["vendor"].prepared, len(spies["vendor"].ran)) == (1, 3)


def test_a_plan_keeps_its_options_and_lists_every_algorithm(spies):
    with convolt.options(workspace_limit=600, algorithm="small"):
        plan = convolt.plan(convolt.conv, X, W)
    plan(X, W)
    assert (plan.workspace_bytes, spies["small"].ran) == (100, [Pass.FORWARD])
    assert str(plan).splitlines()[1:] == [
        "  picky   does not apply: needs a miracle",
        "  vendor  applies; workspace 500 bytes",
        "  large   does not apply: needs 1000 bytes, over workspace_limit=600",
        "  small   chosen; workspace 100 bytes",
    ]


@pytest.mark.usefixtures("either_route")
def test_a_plan_runs_again_on_new_tensors(device):
    layer = Layer((2, 3, 9), (4, 3, 3), stride=2, padding=1)
    old, new = layer.tensors(device), layer.tensors(device)
    new[2] = old[2]  # the plan keeps its bias
    passes = zip(layer.passes(*old), layer.passes(*new), strict=True)
    for (name, planned, _), (_, call, expected) in passes:
        plan = convolt.plan(planned.func, *planned.args, **planned.keywords)
        assert plan.output_shape == expected.shape
        assert_matches(
            plan(*[arg for arg in call.args if torch.is_tensor(arg)][:2]), expected, name
        )


def test_plan_errors():
    with raises(TypeError, "function", "convolt.conv"):
        convolt.plan(torch.conv1d, X, W)
    with raises(ValueError, "input", "(1, 3, 9)", "(2, 3, 9)"):
        convolt.plan(convolt.conv, X, W)(X[:1], W)


@pytest.mark.usefixtures("either_route")
def test_nothing_derived_from_a_weight_is_cached(device):
    layer = Layer((2, 8, 5, 5), (8, 8, 3, 3))
    x, w, _, _ = layer.tensors(device)
    convolt.conv(x, w)
    w.data.normal_()
    assert_matches(convolt.conv(x, w), reference.forward(x, w, layer.window, 1))


def test_threads_share_the_cache():
    def run(size):
        x = torch.ones(1, 1, 3 + size % 7)
        return convolt.conv(x, torch.ones(1, 1, 3)).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(200))) == [3 * (1 + size % 7) for size in range(200)]


def test_importing_loads_no_compiler():
    code = "import sys, convolt; print({'triton', 'torch._dynamo'} & set(sys.modules))"
    folder = Path(convolt.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True) == "set()\n"


@pytest.mark.gpu
def test_without_cudnn(device, monkeypatch):
    layer = Layer((2, 8, 6, 7), (16, 8, 3, 3), padding=1)
    x, w, bias, grad = layer.tensors(device)
    with convolt.options(algorithm="vendor"):
        convolt.conv(x, w)  # its plan must not outlive the switch
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        with raises(ValueError, "algorithm='vendor'", "cuDNN", "off"):
            convolt.conv(x, w)
    for name, call, expected in layer.passes(x, w, bias, grad):
        assert convolt.plan(call.func, *call.args, **call.keywords).algorithm != "vendor"
        assert_matches(call(), expected, name)


@pytest.mark.gpu
def test_tf32_follows_torchs_switch(device, monkeypatch):
    x, w = X.to(device), W.to(device)
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert convolt.plan(convolt.conv, x, w).plan.problem.tf32 is allowed
        assert not convolt.plan(convolt.conv, x.half(), w.half()).plan.problem.tf32
