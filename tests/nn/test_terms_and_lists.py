"""A block's graph reaches past a term that is computed on the way, and into lists of layers."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.nn.chains import Chain
from convolt.nn.patterns import Activation
from nn.layer_checks import assert_same_run, twins
from nn.test_replays import image, nodes_between

pytestmark = pytest.mark.usefixtures("fresh_plans")
in_both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


@pytest.fixture(autouse=True)
def _on_our_kernels():
    with convolt.options(vendor=False):
        yield


class Timed(nn.Module):
    """As in a diffusion model."""

    def __init__(self, in_place=False, swaps=False, projects=None):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)
        self.act, self.time_act = nn.SiLU(), nn.SiLU(in_place)
        self.projects, self.swaps = projects or nn.Linear(3, 4), swaps

    def forward(self, x, time):
        y = self.conv1(self.act(self.norm1(x)))
        term = self.projects(self.time_act(time))[:, :, None, None]
        y = term + y if self.swaps else y + term
        return self.conv2(self.act(self.norm2(y)))


def our_nodes(result):
    found, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None:
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum(node.name() == "_FunctionBackward" for node in found)


def two_orders_of_gradients(model, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    sources, y = [*inputs, *model.parameters()], model(*inputs)
    first = torch.autograd.grad(y.sin().sum(), sources, retain_graph=True)
    again = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    penalty = sum(each.square().sum() for each in again)
    return y, *first, *torch.autograd.grad(penalty, sources, materialize_grads=True)


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("samples", [1, 2])
def test_a_time_step_does_not_split_the_node(swaps, samples, device):
    ours, theirs = twins(Timed(swaps=swaps), device)
    x, time = image(device), torch.randn(samples, 3, device=device)
    first, later = (two_orders_of_gradients(ours, x, time) for _ in range(2))
    assert our_nodes(later[0]) == 1 and torch.equal(first[0], later[0])
    expected = two_orders_of_gradients(theirs, x, time)
    assert later[0].stride() == expected[0].stride()
    scale = max(each.abs().max().item() for each in expected)
    torch.testing.assert_close(later, expected, rtol=1e-3, atol=1e-4 * scale)


@in_both_modes
@pytest.mark.parametrize("form", ["frozen term", "wider term", "larger term", "overwritten"])
def test_other_terms(form, trains, device):
    block = Timed(in_place=form == "overwritten")
    block.projects.requires_grad_(form != "frozen term")
    ours, theirs = twins(block.train(trains), device)
    x, time = image(device), torch.randn(2, 3, device=device)
    if form == "wider term":
        for model in (ours, theirs):
            for layer in (model.projects, model.norm2, model.conv2):
                layer.double()
        time = time.double()
    with torch.set_grad_enabled(trains):
        for _ in ("recorded", "replayed"):
            assert_same_run(ours, theirs, x[:1] if form == "larger term" else x, time)


def test_a_hook_or_a_random_layer_keeps_its_turn(device):
    (ours, _), seen = twins(Timed(), device), []
    x, time = image(device), torch.randn(2, 3, device=device)
    ours(x, time), ours(x, time)
    ours.projects.register_forward_hook(lambda *_: seen.append(ours.conv1.bias.data.add_(1)))
    theirs = convolt.restore(twins(Timed(), device)[0])
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x, time), theirs(x, time), atol=1e-3, rtol=1e-3)
    assert len(seen) == 1

    noisy = twins(Timed(projects=nn.Sequential(nn.Linear(3, 4), nn.Dropout())), device)[0]
    assert [our_nodes(noisy(x, time)) for _ in range(2)][1] == 2


class Overwriting(nn.Module):
    def forward(self, x):
        x /= torch.sqrt(x.square().sum(1, keepdim=True))
        return x


class Reread(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.conv = norm, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        alias = x[:]
        return self.conv(self.norm(x)) + F.relu(alias)


@pytest.mark.parametrize("norm", [Overwriting, lambda: nn.GroupNorm(2, 4)])
def test_no_term_moves_past_a_norm_that_may_write(norm, device):
    ours, theirs = twins(Reread(norm()), device)
    with torch.no_grad():
        assert_same_run(ours, theirs, image(device))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.first, self.last = (nn.Conv2d(4, n, 1) for n in (1, 4, 4))

    def forward(self, x):
        term = self.gate(x)
        return self.last(self.first(x) + term)


def test_a_backward_pass_under_autocast_keeps_a_terms_dtype(device):
    (ours, theirs), x = twins(Gated(), device), image(device).half()

    def gradients(model):
        with torch.autocast(device.type, torch.float16):
            return torch.autograd.grad(model(x).float().sum(), [*model.parameters()])

    for _ in range(3):
        torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=0.02, atol=0.1)


class Looped(nn.Module):
    """As in a vocoder."""

    def __init__(self):
        super().__init__()
        self.first = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=n, dilation=n) for n in (1, 2))
        self.second = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))

    def forward(self, x):
        for first, second in zip(self.first, self.second):  # noqa: B905
            x = second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1)) + x
        return x


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        units = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(3))
        self.units = nn.ModuleList(units)

    def forward(self, x):
        for index in range(len(self.units) - 1):
            x = self.units[index](x).relu()
        for unit in reversed(self.units[1:]):
            x = unit(x)
        return self.units[-1](x) + x


@in_both_modes
@pytest.mark.parametrize("block", [Looped, Indexed])
def test_layers_in_a_list_join(block, trains, device):
    ours, theirs = twins(block().train(trains), device)
    with torch.set_grad_enabled(trains):
        for _ in ("recorded", "replayed"):
            ran = assert_same_run(ours, theirs, image(device), tolerance=2e-3)
    if trains:
        x = image(device).requires_grad_()
        ours(x)
        assert nodes_between(ours(x)) < nodes_between(theirs(x)) - 2
    else:
        assert ran["aten::leaky_relu"] <= 2 and not ran["aten::relu"] + ran["aten::batch_norm"]


class Asking(nn.Module):
    def __init__(self, asks):
        super().__init__()
        self.last, self.asks = nn.Conv2d(4, 4, 1), asks
        self.layers = nn.ModuleList([self.last, nn.Conv2d(4, 4, 1), self.last])
        self.chosen = nn.ModuleList([self.layers[1]])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
            if self.asks == "==":
                x = x + 1 if layer == self.last else x
            elif self.asks == "in":
                x = x + 1 if layer in self.chosen else x
            else:
                x = x + 1 if "Conv" in str(layer) else x
        return x


@pytest.mark.parametrize("asks", ["==", "in", "str"])
def test_code_that_asks_which_layer_it_has_runs_as_written(asks, device):
    with torch.no_grad():
        assert_same_run(*twins(Asking(asks), device), image(device))


def test_an_activation_before_a_group_is_freed_within_it(device, monkeypatch):
    ours, activated, alive = twins(Looped(), device)[0], [], []
    apply, finish = Activation.apply, Chain.finish

    def watched(activation, input):
        activated.append(weakref.ref(result := apply(activation, input)))
        return result

    def finishing(chain, input, other):
        if chain.addition:
            alive.append(sum(each() is not None for each in activated))
        return finish(chain, input, other)

    monkeypatch.setattr(Activation, "apply", watched)
    monkeypatch.setattr(Chain, "finish", finishing)
    monkeypatch.setattr("convolt.nn.chains._can_fuse", lambda *_: False)
    with torch.no_grad():
        ours(image(device)), ours(image(device))
    assert len(activated) == 8 and alive == [0] * 4


def hooked(model):
    model.first[1].register_forward_hook(lambda _, __, result: result * 2)


def appended(model):
    model.first.append(model.first[0])
    model.second.append(model.second[1])


def shortened(model):
    del model.first[0]


def replaced(model):
    model.second[0] = nn.Tanh()


def restrided(model):
    model.first[1].dilation, model.first[1].padding = (1, 1), (1, 1)


@pytest.mark.parametrize("change", [hooked, appended, shortened, replaced, restrided])
def test_a_change_to_a_list_is_noticed(change, device):
    ours, theirs = twins(Looped(), device)
    with torch.no_grad():
        assert_same_run(ours, theirs, image(device))
        change(ours), change(theirs)
        for _ in range(2):
            assert_same_run(ours, theirs, image(device))


def test_a_patch_of_the_lists_class_is_noticed(device, monkeypatch):
    ours, theirs = twins(Looped(), device)
    with torch.no_grad():
        assert_same_run(ours, theirs, image(device))
        monkeypatch.setattr(
            nn.ModuleList, "__iter__", lambda self: reversed(self._modules.values())
        )
        assert_same_run(ours, theirs, image(device))
