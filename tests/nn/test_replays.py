"""A warm block replays its calls, in one autograd node, and still notices every change."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import convolt
from convolt.convolution import to_torch
from convolt.core.devices import is_measured
from convolt.nn import chains, fusion, tapes, watch
from nn.layer_checks import assert_same_run, operators_of, twins

pytestmark = pytest.mark.usefixtures("fresh_plans")


class Bottleneck(nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.relu, self.skips, self.shortcut = nn.ReLU(inplace=True), True, None
        if projects:
            self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.skips:
            y += x if self.shortcut is None else self.shortcut(x)
        return self.relu(y)


def image(device, size=3):
    return torch.randn(2, 4, size, 4, device=device)


@pytest.fixture(params=["our kernels", "torch's"])
def convolutions(request, monkeypatch):
    """A node also holds the convolutions that go to torch."""
    if request.param == "torch's":
        monkeypatch.setattr(to_torch, "is_cheaper", lambda *_: True)
    with convolt.options(vendor=False):
        yield


@pytest.fixture
def recorded(monkeypatch):
    """An entry for each chain that is run with checks."""
    seen, run = [], chains.Runner.run
    monkeypatch.setattr(chains.Runner, "run", lambda *args: seen.append(args[1]) or run(*args))
    return seen


def warm_twins(model, device):
    ours, theirs = twins(model, device)
    assert_same_run(ours, theirs, image(device))
    return ours, theirs


def nodes_between(result):
    found, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and not hasattr(node, "variable"):
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return len(found)


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum() + x.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("projects", [False, True])
def test_a_block_is_one_node_with_the_bits_of_its_first_call(
    projects, convolutions, recorded, device
):
    (ours, theirs), x = twins(Bottleneck(projects), device), image(device)
    first, checked = step(ours, x), len(recorded)
    for _ in range(2):
        later = step(ours, x)
        assert all(map(torch.equal, first, later))
    assert nodes_between(later[0]) == 1 < nodes_between(first[0]) and len(recorded) == checked
    torch.testing.assert_close(later, step(theirs, x), atol=2e-3, rtol=1e-3)


def test_a_node_under_autocast(convolutions, device):
    (ours, theirs), x = twins(Bottleneck(True), device), image(device).half()

    def under_autocast(model):
        with torch.autocast(device.type, torch.float16):
            y = model(x)
        model.conv2.weight.detach().add_(0)  # torch keeps the cast copy, so an optimiser may step
        weights = [model.conv1.weight, model.conv2.weight]
        return y, *torch.autograd.grad(y.float().square().sum(), weights)

    first, later = under_autocast(ours), under_autocast(ours)
    assert all(map(torch.equal, first, later)) and nodes_between(later[0]) == 1
    for found, wanted in zip(later, under_autocast(theirs), strict=True):
        assert found.dtype is wanted.dtype and (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_gradient_penalty_reaches_inside_a_node(autocast, convolutions, device):
    (ours, theirs), x = twins(Bottleneck(True), device), image(device)

    def penalty_grads(model):
        leaf = (x.half() if autocast else x.clone()).requires_grad_()
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            y = model(leaf).float()
        (grad,) = torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)
        penalty, weights = grad.float().square().mean(), [model.conv1.weight, model.bn1.weight]
        alone = torch.autograd.grad(penalty, weights, retain_graph=True)
        return *alone, *torch.autograd.grad(penalty + y.mean(), weights)

    penalty_grads(ours)
    for found, wanted in zip(penalty_grads(ours), penalty_grads(theirs), strict=True):
        assert (found - wanted).norm() < (0.1 if autocast else 1e-3) * wanted.norm()


ACTIVATIONS = [
    *(nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2, True), nn.LeakyReLU(-0.5), nn.ELU(inplace=True)),
    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(True), nn.Hardswish(), nn.Mish()),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_between_convolutions_joins_their_node(activation, device):
    layers = nn.Conv2d(4, 2, 1), activation, nn.Conv2d(2, 4, 1)
    (ours, theirs), x = twins(nn.Sequential(*layers), device), image(device) * 4

    def with_penalty(model):
        leaf = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(model(leaf).sin().sum(), leaf, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [leaf, model[0].weight, model[2].weight])

    with convolt.options(vendor=False):
        first, _, later = (step(ours, x) for _ in range(3))
        torch.testing.assert_close(with_penalty(ours), with_penalty(theirs), atol=1e-3, rtol=1e-3)
    assert nodes_between(later[0]) == 1 and all(map(torch.equal, first, later))
    torch.testing.assert_close(later, step(theirs, x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(True), nn.SiLU(True)], ids=str)
def test_such_an_activation_leaves_torchs_order_on_axes_of_size_one(activation, device):
    layers = nn.Conv2d(4, 1, 1), activation, nn.Conv2d(1, 4, 3, padding=1)
    ours, theirs = twins(nn.Sequential(*layers), device)
    for _ in range(2):
        assert_same_run(ours, theirs, image(device).contiguous(memory_format=torch.channels_last))


class AddsToAnActivation(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.activation, self.skip = nn.Conv2d(4, 4, 1), activation, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.activation(self.conv(x))
        y += self.skip(x)
        return y


@pytest.mark.parametrize("activation", [nn.LeakyReLU(), nn.ReLU6(), nn.ReLU6(True)], ids=str)
def test_an_activations_result_may_be_overwritten_where_torch_allows_it(activation, device):
    (ours, theirs), x = twins(AddsToAnActivation(activation), device), image(device) * 4
    with convolt.options(vendor=False):
        for _ in range(3):
            torch.testing.assert_close(step(ours, x), step(theirs, x), atol=1e-3, rtol=1e-3)


def test_a_saturated_elu_between_convolutions_keeps_its_slope(device):
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.ELU(), nn.Conv1d(1, 1, 1, bias=False))
    for weight in model.parameters():
        nn.init.ones_(weight)
    x = torch.full((1, 1, 2), -9.0, dtype=torch.float16, device=device, requires_grad=True)
    with convolt.options(vendor=False):
        (grad,) = torch.autograd.grad(convolt.accelerate(model.to(x))(x).sum(), x)
    torch.testing.assert_close(grad, x.detach().exp(), atol=0, rtol=0.01)


def test_a_retained_graph_runs_again_and_another_does_not(convolutions, device):
    ours, _ = warm_twins(Bottleneck(), device)
    loss = ours(image(device).requires_grad_()).sin().sum()
    first = torch.autograd.grad(loss, ours.conv1.weight, retain_graph=True)
    assert torch.equal(*first, *torch.autograd.grad(loss, ours.conv1.weight))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_gradients_in_any_layout(convolutions, device):
    ours, theirs = warm_twins(Bottleneck(), device)
    x, grad = image(device).requires_grad_(), image(device)
    misaligned = torch.randn(97, device=device)[1:].view_as(grad)
    for each in (grad, grad.mT.contiguous().mT, grad[:1].expand_as(grad), misaligned, grad):
        found, wanted = (torch.autograd.grad(model(x), x, each) for model in (ours, theirs))
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


def test_a_large_result_ends_a_node(monkeypatch, device):
    monkeypatch.setattr(tapes, "_MOST_HIDDEN_ELEMENTS", 95)
    ours, theirs = warm_twins(Bottleneck(True), device)
    assert_same_run(ours, theirs, image(device))
    with convolt.options(vendor=False):
        assert nodes_between(ours(image(device).requires_grad_())) == 6


def _tie(model):
    model.bn2.weight = model.bn1.weight


def _swap_as_fsdp_does(model):
    model.conv2._parameters["weight"] = nn.Parameter(model.conv2.weight.detach() * 2)


def _rename(model):
    children = model._modules
    renamed = {{"bn1": "bn2", "bn2": "bn1"}.get(name, name): m for name, m in children.items()}
    children.clear()
    children.update(renamed)


EDITS = {
    "frozen layer": lambda m: m.conv2.requires_grad_(False),
    "frozen norm": lambda m: m.bn1.eval().requires_grad_(False),
    "momentum": lambda m: setattr(m.bn1, "momentum", 0.5),
    "cumulative average": lambda m: setattr(m.bn1, "momentum", None),
    "no bias": lambda m: setattr(m.conv2, "bias", None),
    "new bias": lambda m: setattr(m.conv1, "bias", nn.Parameter(m.conv2.bias.detach().clone())),
    "dilation": lambda m: vars(m.conv2).update(dilation=(2, 2), padding=(2, 2)),
    "a list in place": lambda m: m.conv1.stride.__setitem__(0, 3) or setattr(m, "skips", False),
    "attribute by its dict": lambda m: vars(m.bn2).__setitem__("eps", 0.5),
    "buffer by its dict": lambda m: m.bn2._buffers.update(num_batches_tracked=None),
    "branch": lambda m: setattr(m, "skips", False),
    "activation": lambda m: setattr(m, "relu", nn.SiLU()),
    "shortcut": lambda m: setattr(m, "shortcut", nn.Tanh()),
    "longer shortcut": lambda m: m.shortcut.append(nn.Tanh()),
    "another norm": lambda m: setattr(m, "bn2", copy.deepcopy(m.bn1)),
    "renamed norms": _rename,
    "tied weights": _tie,
    "swapped weight": _swap_as_fsdp_does,
    "hook": lambda m: m.bn1.register_forward_hook(lambda _, __, y: y * 2),
    "inner hook": lambda m: m.shortcut[0].register_forward_hook(lambda _, __, y: y.sin()),
    "own method": lambda m: setattr(m.conv1, "_conv_forward", lambda x, *_: x.cos()),
    "order": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_a_replay(edit, trains, device):
    model = Bottleneck(True).train(trains)
    model.conv1.stride = [1, 1]
    with torch.set_grad_enabled(trains):
        ours, theirs = warm_twins(model, device)
        for twin in (ours, theirs):
            EDITS[edit](twin)
        for _ in range(2):
            assert_same_run(ours, theirs, image(device), tolerance=1e-3)


def test_a_list_changes_with_no_write_to_its_module(device):
    layer = nn.Conv2d(4, 4, 1)
    layer.stride = [1, 1]
    ours, theirs = warm_twins(nn.Sequential(layer, nn.BatchNorm2d(4), nn.ReLU()), device)
    assert_same_run(ours, theirs, image(device))
    ours[0].stride[0] = theirs[0].stride[0] = 2
    assert_same_run(ours, theirs, image(device))


def test_modules_that_nobody_wrote_to_are_not_read_again(monkeypatch, device):
    ours, theirs = warm_twins(Bottleneck(), device)
    assert_same_run(ours, theirs, image(device))  # the first call left a note in the block
    reads, read = [], watch.Watch._attributes_in
    monkeypatch.setattr(watch.Watch, "_attributes_in", lambda *args: reads.append(1) or read(*args))
    assert_same_run(ours, theirs, image(device))
    assert not reads
    ours.bn1.note = "anything"
    for _ in range(2):
        assert_same_run(ours, theirs, image(device))
    assert len(reads) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_short_convolutions_in_a_node_take_the_kernels_that_spare_the_host(dtype, order, device):
    layers = nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 64, 3, bias=False)
    model = nn.Sequential(*layers, nn.BatchNorm2d(64))
    ours, theirs = twins(model, device)
    x = torch.randn(4, 64, 16, 16, device=device).to(dtype, memory_format=order)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.bfloat16):
        results = [step(ours, x) for _ in range(3)]
        with torch.autograd.profiler.profile() as profile:
            step(ours, x)
        expected = step(theirs, x)
    is_ours = dtype is torch.bfloat16 and is_measured(device)
    assert ("aten::convolution" in {event.name for event in profile.function_events}) != is_ours
    assert not is_ours or all(map(torch.equal, results[0], results[2]))  # cuDNN's gradients vary
    for found, wanted in zip(results[2][:3], expected, strict=False):
        assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_weights_that_were_tied_may_part(device):
    model = Bottleneck()
    _tie(model)
    ours, theirs = warm_twins(model, device)
    assert_same_run(ours, theirs, image(device))
    for twin in (ours, theirs):
        twin.bn2.weight = nn.Parameter(twin.bn1.weight.detach() * 2)
    assert_same_run(ours, theirs, image(device))


class NoNorm(nn.Module):
    """It looks like one until it runs."""

    def forward(self, x):
        return F.normalize(x, dim=2)


def test_chains_replay_on_their_own_around_other_code(recorded, device):
    layers = nn.Conv2d(4, 4, 1), NoNorm(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
    ours, theirs = warm_twins(nn.Sequential(*layers), device)
    assert_same_run(ours, theirs, image(device))
    recorded.clear()
    assert assert_same_run(ours, theirs, image(device))["convolt.norm"] == 1
    assert not recorded


def test_each_mode_and_size_is_recorded_once(recorded, device):
    ours, theirs = twins(Bottleneck(), device)
    for _ in range(2):
        recorded.clear()
        for trains, size in ((True, 3), (False, 3), (True, 2)):
            with torch.set_grad_enabled(trains):
                assert_same_run(ours.train(trains), theirs.train(trains), image(device, size))
    assert not recorded


def test_a_block_keeps_no_layer_and_no_tensor_alive(device):
    ours, _ = warm_twins(Bottleneck(), device)
    with convolt.options(vendor=False):
        y = ours(x := image(device).requires_grad_())
    gone = [weakref.ref(each) for each in (x, y, ours.conv1, ours.conv1.weight, ours.bn2.bias)]
    gc.disable()
    try:
        ours.conv1 = ours.bn2 = x = y = None
        assert [each() for each in gone] == [None] * len(gone)
    finally:
        gc.enable()


def test_a_block_keeps_no_hook_of_a_replaced_child(device):
    ours, _ = warm_twins(Bottleneck(), device)
    ours.conv2.register_forward_hook(lambda *_, layer=ours.conv2: None)
    for _ in range(2):
        ours(image(device))
    gone = weakref.ref(ours.conv2.weight)
    ours.conv2 = nn.Identity()
    gc.collect()
    assert gone() is None


def test_a_hook_may_edit_a_later_layer(device):
    model = nn.Sequential(
        nn.Sequential(nn.Tanh()), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
    )
    ours, theirs = twins(model, device)
    for twin in (ours, theirs):
        modes = iter([True, True, False, False, True])
        twin[0][0].register_forward_hook(lambda *_, m=twin[2], n=modes: m.train(next(n)) and None)
    for _ in range(5):
        assert_same_run(ours, theirs, image(device))


FEATURES = []
LOWEST = np.float32(-0.1)


class Collects(nn.Module):
    def forward(self, x):
        FEATURES.append(x)
        return x


def test_a_child_may_keep_results_in_a_global(recorded, device):
    ours, _ = warm_twins(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), Collects()), device)
    recorded.clear()
    with convolt.options(vendor=False):
        kept = weakref.ref(ours(image(device).requires_grad_() * 1))
        ours(image(device).requires_grad_() * 1)
    FEATURES.clear()
    assert kept() is None and not recorded


class Clamps(Bottleneck):
    def forward(self, x):
        y = self.bn1(self.conv1(x)) * 1
        y.clamp_(LOWEST, 6)
        return y


def test_a_global_that_no_graph_can_hold(device):
    assert_same_run(*warm_twins(Clamps(), device), image(device))


def test_a_parametrized_child_that_is_replaced_is_freed(device):
    ours, _ = warm_twins(nn.Sequential(Bottleneck().conv1, nn.ReLU(), nn.Conv2d(4, 4, 1)), device)
    weight = weakref.ref(weight_norm(ours[2]).bias)
    ours(image(device))
    ours[2] = nn.Identity()
    gc.collect()
    assert weight() is None


def test_a_shared_weights_gradient_repeats_under_autocast(convolutions, device):
    ours, _ = twins(Bottleneck(), device)
    levels, grads = [image(device, size).half() for size in (2, 3, 4)], []
    for _ in range(2):
        with torch.autocast(device.type, torch.float16):
            loss = sum(ours(x).float().sin().sum() for x in levels)
        grads += torch.autograd.grad(loss, ours.conv2.weight)
    assert torch.equal(*grads)


def test_a_pass_computes_only_the_gradients_that_it_wants(device):
    ours, theirs = warm_twins(Bottleneck(), device)
    x = image(device).requires_grad_()
    for name, passes in (("", (2, 0)), ("conv2.weight", (0, 1)), ("bn2.bias", (0, 0))) * 2:
        sources = [model.get_parameter(name) if name else x for model in (ours, theirs)]
        with operators_of() as ran:
            found = torch.autograd.grad(ours(x).sin().sum(), sources[0])
        assert (ran["convolt.conv_input_grad"], ran["convolt.conv_weight_grad"]) == passes
        wanted = torch.autograd.grad(theirs(x).sin().sum(), sources[1])
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)


def test_a_backward_pass_under_vmap(convolutions, device):
    ours, theirs = warm_twins(Bottleneck(), device)
    x, grads = image(device).requires_grad_(), torch.stack([image(device), image(device)])

    def rows(model):
        y = model(x)
        return torch.vmap(lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True))(grads)

    torch.testing.assert_close(rows(ours), rows(theirs), atol=2e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_the_older_backward_hook_sees_one_gradient(device):
    (ours, _), seen = warm_twins(Bottleneck(), device), []
    ours.register_backward_hook(lambda _, __, grads: seen.append(len(grads)))
    with convolt.options(vendor=False):
        for _ in range(2):
            step(ours, image(device))
    assert seen == [1, 1]


class MayBlur(nn.Module):
    """As timm's `ConvNormAct`, which opens pickles that lack the attribute."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.bn(self.conv(x))
        blur = getattr(self, "blur", None)
        return x if blur is None else self.blur(x)


def test_an_attribute_that_may_be_absent(device):
    ours, theirs = warm_twins(MayBlur(), device)
    x = image(device).requires_grad_()
    with convolt.options(vendor=False):
        assert nodes_between(ours(x)) == 1
    theirs(x)  # for its running statistics
    ours.blur = theirs.blur = nn.Tanh()
    assert_same_run(ours, theirs, image(device))


def test_an_absent_attribute_may_come_by_an_update_of_an_empty_dict(device):
    class MayScale(MayBlur):
        def forward(self, x):
            x, scale = self.bn(self.conv(x)), getattr(self, "scale", None)
            return x if scale is None else x * scale

    ours, theirs = warm_twins(MayScale(), device)
    assert_same_run(ours, theirs, image(device))
    for twin in (ours, theirs):
        twin._buffers.update({"scale": torch.tensor(2.0, device=device)})
    assert_same_run(ours, theirs, image(device))


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_block_trains_on_only_its_first_small_sizes(is_deterministic, monkeypatch, device):
    monkeypatch.setattr(fusion, "may_leave", lambda _: True)
    monkeypatch.setattr(fusion, "_MOST_SMALL_SIZES", 1)
    monkeypatch.setattr(fusion, "_LARGE_INPUT", image(device, 4).numel())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    ours, theirs = twins(Bottleneck(), device)
    for size, is_fused in ((2, not is_deterministic), (3, False), (4, True)) * 2:
        assert ("aten::relu_" not in assert_same_run(ours, theirs, image(device, size))) == is_fused


def test_blocks_that_are_alike_are_edited_apart(device):
    ours, theirs = warm_twins(nn.Sequential(Bottleneck(), Bottleneck()), device)
    for twin in (ours, theirs):
        twin[1].bn1.eps = 0.5
    for _ in range(2):
        assert_same_run(ours, theirs, image(device))


def test_units_of_one_convolution_join_into_nodes_of_a_bounded_length(device):
    units = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU()) for _ in range(5)]
    ours, theirs = warm_twins(nn.Sequential(*units[:4], *units[4]), device)
    assert_same_run(ours, theirs, x := image(device), tolerance=1e-3)
    for twin in (ours, theirs):
        with convolt.options(vendor=False):
            assert nodes_between(twin(x.clone().requires_grad_())) == (2 if twin is ours else 15)
        twin[2][0].register_forward_hook(lambda _, __, y: y.sin())
    assert_same_run(ours, theirs, x, tolerance=1e-3)
