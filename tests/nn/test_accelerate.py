"""`accelerate` and `restore` change who convolves, and nothing else."""

import abc
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.utils import parametrizations, parametrize, prune

import convolt
from nn.layer_checks import (
    assert_close,
    assert_matches,
    convolves_with,
    in_float64,
    is_channels_last,
    reloaded,
)

OURS, TORCH = {"convolt"}, {"aten"}


class Named(nn.Conv2d):
    """Changes only the constructor."""

    def __init__(self, channels):
        super().__init__(channels, channels, 3, padding=1)


class Causal(nn.Conv3d):
    """Pads, or continues from earlier frames, and then calls torch's forward."""

    def forward(self, x, earlier=None):
        x = F.pad(x, (0, 0, 0, 0, 2, 0)) if earlier is None else torch.cat([earlier, x], 2)
        return super().forward(x)


class Standardised(nn.Conv2d):
    """Calls the function itself, by keyword, with a weight that it derives through `view`."""

    def forward(self, x):
        rows = self.weight.view(self.out_channels, -1)
        weight = F.layer_norm(rows, rows.shape[1:]).view_as(self.weight)
        return F.conv2d(input=x, weight=weight, bias=self.bias, padding=self.padding)


class Doubled(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class Trimmed(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x)[..., :-1]


class WithBranch(nn.Conv2d):
    """Holds another convolution layer, as adapters do."""

    def __init__(self):
        super().__init__(4, 4, 3, padding=1)
        self.branch = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return super().forward(x) + self.branch(x)


def network():
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.Sequential(nn.ConvTranspose2d(4, 4, 3, padding=1, bias=False)),
    )


# name: (rank, constructor)
MODELS = {
    "network": (2, network),
    "Conv1d": (1, lambda: nn.Conv1d(4, 4, 3, padding=1)),
    "Conv2d": (2, lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")),
    "Conv3d": (3, lambda: nn.Conv3d(4, 4, 3, padding="same")),
    "ConvTranspose1d": (1, lambda: nn.ConvTranspose1d(4, 4, 3, 2, output_padding=1)),
    "ConvTranspose2d": (2, lambda: nn.ConvTranspose2d(4, 4, 3, padding=1)),
    "ConvTranspose3d": (3, lambda: nn.ConvTranspose3d(4, 4, 3, padding=1)),
    "Named": (2, lambda: Named(4)),
    "Causal": (3, lambda: Causal(4, 4, 3, padding=(0, 1, 1))),
    "Standardised": (2, lambda: Standardised(4, 4, 3, padding=1)),
    "Doubled": (1, lambda: Doubled(4, 4, 3, padding=1)),
    "Trimmed": (1, lambda: Trimmed(4, 4, 3, 2)),
    "WithBranch": (2, WithBranch),
}
every_model = pytest.mark.parametrize("name", MODELS)
both_orders = pytest.mark.parametrize("channels_last", [False, True])


def build(name, device):
    """A model of torch's, its float64 reference and an input."""
    rank, constructor = MODELS[name]
    model = constructor().to(device)
    return model, in_float64(model), torch.randn(2, 4, *(5, 4, 3)[:rank], device=device)


@every_model
@both_orders
def test_the_same_values_come_from_convolt(name, channels_last, device):
    model, reference, x = build(name, device)
    assert convolt.accelerate(model, channels_last=channels_last) is model
    assert convolves_with(model, x) == OURS
    assert_matches(model, reference, x)


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose2d", "Standardised"])
@both_orders
def test_unbatched_input(name, channels_last, device):
    model, reference, x = build(name, device)
    assert_matches(convolt.accelerate(model, channels_last=channels_last), reference, x[0])


@pytest.mark.parametrize("name", ["network", "Standardised", "Trimmed"])
@both_orders
def test_models_run_without_the_vendor(name, channels_last, device):
    model, reference, x = build(name, device)
    convolt.accelerate(model, channels_last=channels_last)
    with convolt.options(vendor=False):
        assert_matches(model, reference, x)


@every_model
@both_orders
def test_layers_parameters_and_state_stay(name, channels_last, device):
    model, _, _ = build(name, device)
    modules, parameters = list(model.modules()), list(model.parameters())
    classes, text = [type(m) for m in modules], repr(model)
    state = copy.deepcopy(model.state_dict())

    convolt.accelerate(model, channels_last=channels_last)

    assert list(model.modules()) == modules
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert all(isinstance(m, cls) for m, cls in zip(modules, classes, strict=True))
    assert repr(model) == text
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@every_model
def test_tools_that_compare_classes_find_the_same_layers(name, device):
    """As does `type(m) == nn.Conv2d` in an initialiser, or a table of layers to quantise."""
    model, _, _ = build(name, device)
    classes = [*map(type, model.modules())]
    # Torch makes a class for each parametrized layer, so no tool can name it.
    named = {m: type(m) for m in model.modules() if not parametrize.is_parametrized(m)}
    convolt.accelerate(model)
    assert any(type(m) is not cls for m, cls in zip(model.modules(), classes, strict=True))
    assert all(type(m) in {cls} and type(m) not in (nn.Linear, None) for m, cls in named.items())


def test_an_equal_class_is_not_mistaken_for_an_accelerated_one(device):
    class Abstract(nn.Conv2d, abc.ABC):  # whose metaclass remembers subclasses by equality
        pass

    x = torch.randn(1, 2, 3, 3, device=device)
    ours, plain = (Abstract(2, 2, 1, device=device) for _ in range(2))
    with convolt.options(vendor=False):
        assert convolt.report(convolt.accelerate(ours)).taken
        assert convolves_with(ours, x) == OURS and not convolt.report(plain).taken
        assert convolves_with(convolt.accelerate(plain), x) == OURS


@pytest.mark.parametrize("accelerated", [0, 1])
def test_compiling_tells_a_layer_from_a_plain_one_of_an_equal_class(accelerated, device):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)).to(device)
    convolt.accelerate(model[accelerated])
    called = []

    def backend(graph, inputs):
        called.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compiler.reset()
    with convolt.options(vendor=False):
        torch.compile(model, backend=backend, fullgraph=True)(torch.randn(1, 2, 3, 3).to(device))
    are_ours = ["convolt" in name for name in called if "conv" in name]
    assert are_ours == [place == accelerated for place in range(2)]


@every_model
@both_orders
def test_restore_leaves_no_trace(name, channels_last, device):
    model, reference, x = build(name, device)

    def describe():
        layers = [(id(type(m)), set(vars(m))) for m in model.modules()]
        return layers, [(id(p), p.stride()) for p in model.parameters()]

    before = describe()
    for _ in range(2):
        convolt.accelerate(model, channels_last=channels_last)
    for _ in range(2):
        assert convolt.restore(model) is model
        assert describe() == before
    assert convolves_with(model, x) == TORCH
    assert_matches(model, reference, x)
    assert b"convolt" not in pickle.dumps(model)


@every_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_are_accelerated_and_independent(name, duplicate, device):
    model, reference, x = build(name, device)
    twin = duplicate(convolt.accelerate(model, channels_last=True))
    for parameter in convolt.restore(model).parameters():
        nn.init.zeros_(parameter)

    assert convolves_with(twin, x) == OURS
    assert_matches(twin, reference, x)
    assert convolves_with(convolt.restore(twin), x) == TORCH
    assert all(p.is_contiguous() for p in twin.parameters())


@pytest.mark.parametrize("name", ["network", "Causal", "Standardised", "Trimmed", "WithBranch"])
@both_orders
def test_compiles_to_one_graph_of_our_operators(name, channels_last, device):
    model, reference, x = build(name, device)
    convolt.accelerate(model, channels_last=channels_last)
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph)
    )
    torch.compiler.reset()
    with convolt.options(vendor=not x.is_cuda):  # or a GPU leaves such small layers to torch
        assert_matches(torch.compile(model, fullgraph=True, backend=backend), reference, x)

    assert len(graphs) == 2  # forward and backward
    assert all("ops.convolt" in code and "aten.convolution" not in code for code in graphs)


def test_a_model_that_is_already_compiled_follows(device):
    model, _, x = build("network", device)
    ran_ours = []

    def backend(graph, _):
        ours = not any(node.target is torch.conv2d for node in graph.graph.nodes)
        return lambda *args: ran_ours.append(ours) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with convolt.options(vendor=False):  # or a GPU would leave such small layers to torch
        compiled(x)
        convolt.accelerate(compiled)(x)
        convolt.restore(compiled)(x)
    assert ran_ours == [False, True, False]


@pytest.mark.parametrize("name", ["network", "Standardised"])
@both_orders
def test_symbolic_trace(name, channels_last, device):
    model, reference, x = build(name, device)
    convolt.accelerate(model, channels_last=channels_last)
    traced = torch.fx.symbolic_trace(nn.Sequential(model))
    assert convolves_with(traced, x) == OURS
    assert_close(traced(x), reference(x.cpu().double()))


@pytest.mark.parametrize("fuse", [False, True])
def test_symbolic_trace_gives_torchs_nodes(fuse):
    """Feature extractors pick nodes by name, and a second call of a leaf has a name of its own."""
    shared = [nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(1), nn.AvgPool2d(1)]
    others = [nn.ConvTranspose2d(4, 4, 1), nn.Unfold(1), nn.Fold(3, 1)]
    model = nn.Sequential(*shared, *shared, *others)
    expected = torch.fx.symbolic_trace(model).code
    assert torch.fx.symbolic_trace(convolt.accelerate(model, fuse=fuse)).code == expected


@pytest.mark.parametrize("layer", [nn.Conv2d(2, 2, 1), nn.MaxPool2d(1)], ids=["conv", "pool"])
def test_a_symbolic_trace_runs_the_layers_hooks_at_each_call(layer):
    model, x, seen = nn.Sequential(copy.deepcopy(layer)), torch.randn(1, 2, 3, 3), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    traced = torch.fx.symbolic_trace(convolt.accelerate(model))
    model[0].register_forward_hook(lambda module, args, output: -output)
    torch.testing.assert_close(traced(x), -layer(x))
    assert len(seen) == 1
    torch.testing.assert_close(seen[0], layer(x))


@pytest.mark.parametrize("name", ["network", "Standardised"])
def test_exports(name, device):
    model, reference, x = build(name, device)
    exported = torch.export.export(convolt.accelerate(model), (x,)).module()
    assert convolves_with(exported, x) == OURS
    assert_close(exported(x), reference(x.cpu().double()))


def test_a_subclass_gets_its_own_arguments(device):
    model, reference, x = build("Causal", device)
    earlier = torch.randn_like(x[:, :, :2])
    expected = reference(x.cpu().double(), earlier.cpu().double())
    convolt.accelerate(model)
    assert_close(model(x, earlier), expected)
    assert_close(model(x, earlier=earlier), expected)


@pytest.mark.usefixtures("subclasses_are_redirected")
def test_an_error_in_a_subclass_does_not_leave_torch_redirected(device):
    model, _, x = build("Standardised", device)
    convolt.accelerate(model)
    with pytest.raises(ValueError, match="channels"):
        model(x[:, :3])
    assert convolves_with(F.conv2d, x, model.weight) == TORCH


def test_other_instances_of_a_class_stay_on_torch(device):
    convolt.accelerate(build("Causal", device)[0])
    other, _, x = build("Causal", device)
    assert convolves_with(other, x) == TORCH


def test_our_own_layers_are_left_as_they_are(device):
    layer = convolt.nn.Conv1d(4, 4, 3, padding="causal", device=device)
    assert type(convolt.accelerate(layer)) is convolt.nn.Conv1d
    assert type(convolt.restore(layer)) is convolt.nn.Conv1d


def test_hooks_run_and_can_be_removed(device):
    model, reference, x = build("ConvTranspose2d", device)
    gradients = []
    handles = [
        model.register_forward_pre_hook(lambda _, args: 2 * args[0]),
        model.register_forward_hook(lambda _, args, y: y + 1),
        model.register_full_backward_hook(lambda *args: gradients.append(args[2][0])),
    ]
    convolt.accelerate(model)

    y = model(x.requires_grad_())
    y.sum().backward()
    assert_close(y, reference(2 * x.cpu().double()) + 1)
    torch.testing.assert_close(gradients, [torch.ones_like(y)])

    for handle in handles:
        handle.remove()
    assert_matches(model, reference, x)


@both_orders
def test_tied_weights_train_under_an_earlier_optimizer(channels_last, device):
    model, _, x = build("network", device)
    model[3][0].weight = model[0].weight
    model.append(model[0])
    reference = in_float64(model)
    runs = [(model, x), (reference, x.cpu().double())]
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m, _ in runs]

    for step in range(3):
        for (m, batch), optimizer in zip(runs, optimizers, strict=True):
            optimizer.zero_grad(set_to_none=False)
            m(batch).square().mean().backward()
            optimizer.step()
        if step == 0:
            convolt.accelerate(model, channels_last=channels_last)

    assert model[3][0].weight is model[0].weight
    assert model[0].weight.grad.stride() == model[0].weight.stride()
    assert_close(model[0].weight, reference[0].weight)


def _prune(layer):
    return prune.custom_from_mask(layer, "weight", layer.weight > 0)


def _remove_parametrizations(layer):
    return parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")
@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d", "Doubled"])
@pytest.mark.parametrize(
    ("apply", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (parametrizations.weight_norm, _remove_parametrizations),
        (_prune, lambda layer: prune.remove(layer, "weight")),
    ],
    ids=["hook", "parametrization", "pruning"],
)
@pytest.mark.parametrize("accelerate_first", [False, True])
@both_orders
def test_derived_weights(name, apply, remove, accelerate_first, channels_last, device):
    model, reference, x = build(name, device)
    original = type(model)
    apply(reference)
    if accelerate_first:
        apply(convolt.accelerate(model, channels_last=channels_last))
    else:
        convolt.accelerate(apply(model), channels_last=channels_last)
    with torch.no_grad():  # or the derived weight would equal the first one
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.add_(0.25)

    assert list(model.state_dict()) == list(reference.state_dict())
    assert convolves_with(model, x) == OURS
    assert_matches(model, reference, x)

    assert convolves_with(convolt.restore(model), x) == TORCH
    assert all(p.is_contiguous() for p in model.parameters())
    assert_matches(model, reference, x)

    convolt.accelerate(model)
    remove(model), remove(reference)
    assert convolves_with(model, x) == OURS
    assert_matches(model, reference, x)
    assert type(convolt.restore(model)) is original


def test_a_parametrized_layer_is_accelerated_apart_from_its_copy(device):
    model, _, x = build("Conv1d", device)
    twin = copy.deepcopy(parametrizations.weight_norm(model))
    convolt.accelerate(model)
    assert convolves_with(twin, x) == TORCH
    assert convolves_with(copy.deepcopy(model), x) == OURS
    torch.testing.assert_close(_remove_parametrizations(model)(x), twin(x))


class LazyWithForward(nn.LazyConv2d):
    def forward(self, x):
        return nn.Conv2d.forward(self, x)


@pytest.mark.parametrize(
    ("lazy", "becomes"),
    [
        (nn.LazyConv2d, nn.Conv2d),
        (nn.LazyConvTranspose2d, nn.ConvTranspose2d),
        (LazyWithForward, nn.Conv2d),
    ],
)
@both_orders
def test_lazy_layers(lazy, becomes, channels_last, device):
    model = convolt.accelerate(lazy(4, 3, padding=1, device=device), channels_last=channels_last)
    assert type(convolt.restore(copy.deepcopy(model))) is lazy
    x = torch.randn(2, 4, 5, 4, device=device)

    first = model(x)
    assert is_channels_last(first) == channels_last
    assert convolves_with(model, x) == OURS
    assert type(convolt.restore(model)) is becomes
    assert_close(first, in_float64(model)(x.cpu().double()))


@every_model
def test_memory_order_is_torchs_unless_asked(name, device):
    model, _, x = build(name, device)
    expected = model(x).stride()
    assert convolt.accelerate(model, channels_last=True)(x).stride(1) == 1
    assert convolt.accelerate(model)(x).stride() == expected


@every_model
def test_channels_last_leaves_parameters_alone(name, device):
    model, _, x = build(name, device)
    model(x).sum().backward()

    def placements():
        return [(t.data_ptr(), t.stride()) for p in model.parameters() for t in (p, p.grad)]

    before = placements()
    convolt.accelerate(model, channels_last=True)(x).sum().backward()
    assert placements() == before


@pytest.mark.parametrize("reloads", [False, True])
def test_a_fused_optimizers_state_still_fits(reloads, device):
    """It pairs a weight with its moments by their places in memory."""
    model, _, x = build("network", device)
    plain = copy.deepcopy(model)
    for each in (model, plain):
        optimizer = torch.optim.Adam(each.parameters(), lr=0.01, eps=1e-3, fused=True)
        for step in range(3):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
            if step == 0 and each is model:
                state = copy.deepcopy(optimizer.state_dict())
                convolt.accelerate(model, channels_last=True)
                if reloads:
                    optimizer.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


def test_restore_keeps_an_order_that_the_user_chose(device):
    model = build("Conv2d", device)[0].to(memory_format=torch.channels_last)
    convolt.restore(convolt.accelerate(model, channels_last=True))
    assert is_channels_last(model.weight)


def test_a_model_on_the_meta_device():
    model, _, x = build("Conv2d", "cpu")
    y = convolt.accelerate(model.to("meta"), channels_last=True)(x.to("meta"))
    assert y.shape == x.shape
    assert is_channels_last(y)


@pytest.mark.parametrize("function", [convolt.accelerate, convolt.restore])
def test_a_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"model is a list, not a torch\.nn\.Module"):
        function([nn.Conv1d(1, 1, 1)])


def test_a_bad_flag_changes_nothing():
    layer = nn.Conv1d(1, 1, 1)
    with pytest.raises(TypeError, match="channels_last='no'"):
        convolt.accelerate(layer, channels_last="no")
    assert type(layer) is nn.Conv1d


def test_onednn_takes_no_epilogue_that_would_cost_a_new_tensor():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()
    convolt.accelerate(model)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        model(torch.randn(2, 3, 5, 5))
    names = {event.name for event in profile.function_events}
    assert "aten::relu_" in names and "aten::relu" not in names
