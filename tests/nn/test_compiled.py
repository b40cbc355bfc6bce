"""Under `torch.compile` on a GPU, layers take the form that suits Inductor."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from torch._inductor.fx_passes import post_grad
from torch._inductor.utils import run_and_get_code
from torch.export.experimental import _export_forward_backward

import convolt
from convolt.convolution import compiled as compiling
from convolt.convolution import rules
from convolt.core import tracing
from convolt.core.tracing import is_free_to_choose
from convolt.core.views import is_channels_last
from nn.layer_checks import assert_matches, in_float64, operators_of
from nn.test_accelerate import build
from nn.test_deferred_padding import Cached
from nn.test_norms import NORMS, holder, image

OURS = torch.ops.convolt._packed_convolution.default
COPIES = {torch.ops.aten.cat.default, torch.ops.aten.constant_pad_nd.default}


@pytest.fixture(autouse=True)
def _as_on_a_measured_gpu(monkeypatch):
    is_free = is_free_to_choose
    constant = torch.compiler.assume_constant_result
    on_gpu = constant(lambda _, options: is_free(torch.device("cuda"), options))
    for module in (compiling, tracing):
        monkeypatch.setattr(module, "is_free_to_choose", on_gpu)
    monkeypatch.setattr(compiling, "is_measured", constant(lambda _: True))
    torch.compiler.reset()


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(compiling, "_is_short", lambda *_: False)


def compiled(model, **settings):
    """The compiled model, and the list that gets the steps of its forward and backward graphs."""
    steps = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: steps.extend(graph.graph.nodes) or make_boxed_func(graph)
    )
    return torch.compile(model, fullgraph=True, backend=backend, **settings), steps


def edited(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def has_ours(steps):
    return any(getattr(step.target, "namespace", None) == "convolt" for step in steps)


@pytest.mark.parametrize(
    ("layer", "shape", "is_ours"),
    [
        (lambda: nn.Conv2d(256, 256, 3), (64, 256, 56, 56), False),
        (lambda: nn.Conv2d(32, 192, 1), (64, 32, 112, 112), False),
        (lambda: nn.Conv2d(256, 256, 3, dilation=2), (64, 256, 56, 56), True),
        (lambda: nn.Conv2d(3, 64, 7, 2), (64, 3, 224, 224), True),
        (lambda: nn.Conv2d(96, 96, 7, groups=96), (64, 96, 56, 56), True),
        (lambda: nn.Conv2d(96, 96, 7, groups=96), (1, 96, 8, 8), False),
        (lambda: nn.ConvTranspose2d(256, 128, 4, 2), (64, 256, 56, 56), True),
        (lambda: nn.Conv3d(128, 128, 3), (2, 128, 32, 32, 32), True),
        (lambda: nn.MaxPool2d(3, 2, 1), (64, 64, 112, 112), False),
        (lambda: nn.AvgPool2d(2), (64, 64, 112, 112), False),
        (lambda: convolt.nn.MaxPool2d(2, 1, "same"), (64, 64, 112, 112), True),
    ],
)
def test_which_layers_stay_ours(layer, shape, is_ours):
    with torch.device("meta"):
        model, steps = compiled(convolt.accelerate(layer().bfloat16()))
        x = torch.empty(shape, dtype=torch.bfloat16)
    with torch.no_grad():
        model(x)
    assert has_ours(steps) == is_ours


@pytest.mark.parametrize("name", ["network", "Causal", "Standardised", "Trimmed"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("by_torch", [False, True])
def test_values_gradients_and_strides_are_eagers(
    name, channels_last, by_torch, device, monkeypatch
):
    monkeypatch.setattr(compiling, "torch_keeps_up", lambda *_: by_torch)
    model, reference, x = build(name, device)
    fast, steps = compiled(convolt.accelerate(model, channels_last=channels_last))
    assert_matches(fast, reference, x)
    assert any(step.target is OURS for step in steps) != by_torch
    x = x.detach().requires_grad_()
    assert fast(x).stride() == model(x).stride()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 1, 3, padding=1, padding_mode="reflect"),
        lambda: convolt.nn.Conv2d(4, 4, 2, 2, "same", padding_mode="symmetric"),
        lambda: nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
        lambda: edited(nn.Conv2d(4, 4, 3, 2), padding="same"),
        lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_torchs_operators_state_the_same_layer(layer, order, device):
    model = convolt.accelerate(layer().to(device))
    x = torch.randn(2, 4, 5, 6, device=device).to(memory_format=order).requires_grad_()
    fast, steps = compiled(model)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    assert not has_ours(steps)


@pytest.mark.usefixtures("nothing_is_small")
def test_our_2d_passes_are_channels_last(device):
    layer = nn.Conv2d(4, 4, 3, groups=4)
    reference = in_float64(layer)
    fast, steps = compiled(convolt.accelerate(layer.to(device)))
    assert_matches(fast, reference, torch.randn(2, 4, 5, 6, device=device))
    forward, input_grad, weight_grad = (step.args for step in steps if step.target is OURS)
    images = (forward[0], input_grad[0], *weight_grad[:2])
    assert all(is_channels_last(n.meta["val"].shape, n.meta["val"].stride()) for n in images)


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("trains", [False, True])
def test_the_bias_is_apart_only_in_inference(trains, device):
    fast, steps = compiled(convolt.accelerate(nn.Conv3d(4, 4, 3).to(device)))
    with torch.set_grad_enabled(trains):
        fast(torch.randn(2, 4, 3, 5, 6, device=device))
    (forward,) = (step for step in steps if step.target is OURS)
    assert (forward.args[2] is not None) == trains


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_is_told_only_static_strides(dynamic, device):
    """It fails to sort symbolic ones."""
    fast, steps = compiled(lambda x, w: convolt.conv2d(x, w, stride=2), dynamic=dynamic)
    x, w = torch.randn(2, 4, 7, 9, device=device), torch.randn(5, 4, 3, 3, device=device)
    fast(x, w.requires_grad_()).sum().backward()
    assert any("force_stride_order" in str(step.target) for step in steps) != dynamic


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_inductor_trains_on_sizes_that_vary(channels_last, device):
    model = nn.Sequential(nn.Conv3d(4, 4, 3, 2, 1), nn.Tanh())
    reference = in_float64(model)
    fast = torch.compile(
        convolt.accelerate(model.to(device), channels_last=channels_last), dynamic=True
    )
    assert_matches(fast, reference, torch.randn(2, 4, 7, 9, 11, device=device))


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_traced_gradient_penalty(device):
    def penalty_grad(x, w):
        (grad,) = torch.autograd.grad(convolt.conv2d(x, w).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)[0].detach()

    x, w = (torch.randn(2, 4, n, n, device=device, requires_grad=True) for n in (5, 3))
    torch.testing.assert_close(compiled(penalty_grad)[0](x, w), penalty_grad(x, w))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_masked_batch_trains_channels_last(device):
    def loss(x, w):
        return convolt.conv2d(x[x[:, 0, 0, 0] > 0], w).sum()

    x = torch.randn(5, 4, 5, 6, device=device)
    w = convolt.to_channels_last(torch.randn(2, 4, 3, 3, device=device)).requires_grad_()
    ours, eager = (torch.autograd.grad(each(x, w), w) for each in (compiled(loss)[0], loss))
    torch.testing.assert_close(ours, eager)


def test_an_exported_backward_pass_holds_no_private_operator(device):
    class Loss(convolt.nn.Conv2d):
        def forward(self, x):
            return super().forward(x).sin().sum()

    x = torch.randn(2, 4, 5, 6, device=device)
    program = _export_forward_backward(torch.export.export(Loss(4, 4, 3).to(device), (x,)))
    names = {str(node.target) for node in program.graph.nodes}
    assert {n for n in names if re.match("convolt|prims", n)} == {"convolt.convolution.default"}


@pytest.mark.gpu
@pytest.mark.usefixtures("nothing_is_small")
def test_inductor_writes_an_outputs_gradient_once(device):
    model = nn.Sequential(nn.Conv3d(8, 8, 3), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU())
    fast = torch.compile(convolt.accelerate(model.to(device, torch.bfloat16), fuse=False))
    x = torch.randn(2, 8, 12, 12, 12, device=device, dtype=torch.bfloat16, requires_grad=True)
    _, (_, backward) = run_and_get_code(lambda: fast(x).square().sum().backward())
    input_grad, weight_grad = re.findall(r"convolution\.default\((\w+), (\w+),", backward)
    assert input_grad[0] == weight_grad[1]


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("groups", [1, 4])
def test_autocast(groups, device):
    layer = nn.Conv2d(4, 4, 1, groups=groups).to(device)
    fast, _ = compiled(convolt.accelerate(copy.deepcopy(layer)))
    x = torch.randn(2, 4, 5, 6, device=device)
    with torch.autocast(device.type, torch.float16):
        torch.testing.assert_close(fast(x), layer(x), rtol=0.01, atol=0.01)


def test_other_options_and_export_keep_our_operators(device):
    model, _, x = build("network", device)
    fast, steps = compiled(convolt.accelerate(model))
    with convolt.options(vendor=True, algorithm=None):
        fast(x)
    assert not any(step.target is OURS for step in steps)
    with convolt.options(vendor=False):
        fast(x)
    assert any(step.target is OURS for step in steps)
    assert has_ours(torch.export.export(model, (x,), strict=True).graph.nodes)


def test_dynamic_sizes_need_one_graph():
    with torch.device("meta"):
        layers = nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 8, 3, 2)
        model = convolt.accelerate(nn.Sequential(*layers))
    counter = CompileCounter()
    fast = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 8, 12, 14), (64, 8, 500, 400)]:
        x = torch.empty(shape, device="meta")
        assert fast(x).shape == model(x).shape
    assert counter.frame_count == 1


def test_each_layer_has_its_own_route_and_an_edit_recompiles():
    with torch.device("meta"):
        layers = nn.Conv2d(3, 64, 7), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 5, groups=64)
        model = convolt.accelerate(nn.Sequential(*layers).bfloat16())
        x = torch.empty(64, 3, 128, 128, dtype=torch.bfloat16)
    fast, steps = compiled(model)
    with torch.no_grad():
        assert fast(x).shape == model(x).shape
        assert sum(step.target is OURS for step in steps) == 2
        model[2].stride, model[0].padding = (2, 1), (3, 3)
        assert fast(x).shape == model(x).shape
        for size in (100, 90):
            assert fast(x[..., :size]).shape == model(x[..., :size]).shape


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv3d(4, 4, (1, 1, 3), padding=(0, 0, 1), padding_mode="replicate"),
        lambda: nn.ConvTranspose3d(4, 4, (1, 1, 3), (1, 1, 2), (0, 0, 1), (0, 0, 1)),
        lambda: Cached(4, 4, 3),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_static_layer_is_routed_without_tracing_its_checks(
    layer, channels_last, device, monkeypatch
):
    """Also where Inductor has no say. Dynamo would take several times as long over them."""
    model = convolt.accelerate(layer().to(device), channels_last=channels_last)
    x = torch.randn(1, 4, 2, 2, 3, device=device)
    with convolt.options(vendor=False):
        expected = model(x)
        monkeypatch.setattr("convolt.convolution.call.stage", None)
        fast, steps = compiled(model)
        torch.testing.assert_close(fast(x), expected, check_stride=True)
    assert has_ours(steps)


class OwnWindow(nn.Conv2d):
    """Calls torch's function as a layer does, with a padding that it works out itself."""

    def forward(self, x):
        padding = self.padding_of(x)
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


@pytest.mark.parametrize(
    "padding_of",
    [
        lambda x: (2, 0),
        lambda x: [2, 0],
        lambda x: "same",
        lambda x: (x.shape[2] // 4, 1),
    ],
)
def test_a_subclass_convolves_by_the_window_that_it_passes(padding_of, device):
    theirs = edited(OwnWindow(4, 4, 3, padding=1).to(device), padding_of=padding_of)
    ours = convolt.accelerate(copy.deepcopy(theirs))
    fast, steps = compiled(ours, dynamic=True)
    with convolt.options(vendor=False):
        for height in (8, 13):
            assert_matches(fast, in_float64(theirs), torch.randn(2, 4, height, 7, device=device))
    assert has_ours(steps)


def test_a_volume_is_channels_last_whatever_torchs_kernel_gives(device):
    layer = convolt.accelerate(nn.Conv3d(4, 4, 3).to(device), channels_last=True)
    x = convolt.to_channels_last(torch.randn(1, 4, 5, 5, 5, device=device))
    torch.testing.assert_close(compiled(layer)[0](x), layer(x), check_stride=True)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_compiles_to_its_own_code(name, device):
    ours, theirs = holder(NORMS[name](), device)
    x = image(device)
    with operators_of() as ran:
        torch.testing.assert_close(
            torch.compile(ours, backend="eager", fullgraph=True)(x), theirs(x)
        )
    assert not ran["convolt.norm"]


def test_groups_that_numpy_has_counted(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=np.int64(4)), nn.ReLU()).to(device)
    x, counter = torch.randn(2, 4, 5, 6, device=device), CompileCounter()
    expected = model(x)
    torch.testing.assert_close(
        torch.compile(convolt.accelerate(model), backend=counter)(x), expected
    )
    assert counter.frame_count == 1


def test_an_output_size_may_vary_alone(device):
    layer = convolt.accelerate(nn.ConvTranspose2d(4, 4, 3, 3).to(device))
    fast, x = compiled(layer)[0], torch.randn(2, 4, 3, 3, device=device)
    for size in ([9, 9], [10, 9], [11, 9]):
        torch.testing.assert_close(fast(x, size), layer(x, size))


def test_a_bad_input_gets_eagers_error(device):
    fast = torch.compile(convolt.accelerate(nn.Conv2d(4, 4, 3).to(device)), backend="eager")
    with pytest.raises(ValueError, match="has 3 channels"):
        fast(torch.ones(2, 3, 5, 5, device=device))


def test_a_refusal_at_run_time_is_raised(device):
    fast = torch.compile(convolt.accelerate(nn.Conv2d(4, 4, 3).to(device)), backend="eager")
    with convolt.options(algorithm="depthwise"), pytest.raises(ValueError, match="depthwise"):
        fast(torch.ones(2, 4, 5, 5, device=device))


@pytest.mark.usefixtures("nothing_is_small")
def test_vmap(device):
    layer = nn.Conv2d(4, 4, 3, groups=4).to(device)
    x = torch.randn(3, 2, 4, 5, 6, device=device)
    expected = torch.vmap(layer)(x)
    convolt.accelerate(layer)
    fast, _ = compiled(torch.vmap(lambda sample: layer(sample)))
    torch.testing.assert_close(fast(x), expected)


class Edits(nn.Conv3d):
    def forward(self, x, edit):
        return super().forward(edit(x))


def with_padding_pass(layer):
    """The layer after Inductor's pass, and the list that gets its operators."""
    operators = []

    def backend(graph, _):
        post_grad.pass_patterns[1].apply(graph)
        graph.recompile()
        operators.extend(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    fast = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=backend))
    return fast, operators


def clip(frames, height, device):
    return torch.randn(2, 4, frames, height, 6, device=device, dtype=torch.float16)


@torch.no_grad()
@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("order", [convolt.to_channels_first, convolt.to_channels_last])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_cache_and_zero_padding_are_read_in_place(channels_last, order, device):
    layer = Cached(4, 4, 3).to(device, torch.float16)
    fast, operators = with_padding_pass(
        convolt.accelerate(copy.deepcopy(layer), channels_last=channels_last)
    )
    for frames, cached, height in [(3, 0, 5), (3, 1, 5), (4, 2, 7)]:  # the last with dynamic sizes
        x = order(clip(frames, height, device))
        cache = order(clip(cached, height, device)) if cached else None
        torch.testing.assert_close(fast(x, cache), layer(x, cache), rtol=0.01, atol=0.01)
    assert operators.count(torch.ops.convolt.fused_convolution.default) == 3
    assert not COPIES & set(operators)


@torch.no_grad()
@pytest.mark.usefixtures("quantizing_always_pays")
def test_they_are_quantised_in_place_too(device):
    layer = convolt.accelerate(Cached(4, 4, 3).to(device, torch.float16).eval(), precision="int8")
    fast, operators = with_padding_pass(layer)
    for cached, height in [(0, 5), (1, 5), (2, 7)]:
        x, cache = clip(3, height, device), clip(cached, height, device) if cached else None
        torch.testing.assert_close(fast(x, cache), layer(x, cache), rtol=0.02, atol=0.02)
    assert operators.count(torch.ops.convolt._quantize.default) == 3
    assert not COPIES & set(operators)


@torch.no_grad()
@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize(
    ("edit", "mode", "is_copied"),
    [
        (lambda x: F.pad(x, (1, 2)), "zeros", False),
        (lambda x: F.pad(torch.cat([x, x], 3), (1, 2)), "zeros", False),
        (lambda x: F.pad(torch.cat([x, -x, x], 2), (1, 2)), "zeros", False),
        (lambda x: F.pad(torch.cat([x, -x], -3), (0, 0, 0, 0, 1, 1)), "zeros", False),
        (lambda x: F.pad(x, (1, 2)), "reflect", True),
        (lambda x: F.pad(x, (1, 2), value=1), "zeros", True),
        (lambda x: F.pad(x, (1, -1)), "zeros", True),
        (lambda x: F.pad(x[:, 1:], (0, 0, 0, 0, 0, 0, 1, 0)), "zeros", True),
        (lambda x: F.pad(x, (1, 2)).add_(1), "zeros", True),
    ],
)
def test_only_zero_padding_moves_into_the_convolution(edit, mode, is_copied, device):
    layer = Edits(4, 4, 3, stride=2, padding=1, padding_mode=mode).to(device, torch.float16)
    fast, operators = with_padding_pass(convolt.accelerate(copy.deepcopy(layer)))
    x = clip(3, 5, device)
    torch.testing.assert_close(fast(x, edit), layer(x, edit), rtol=0.01, atol=0.01)
    assert (torch.ops.aten.constant_pad_nd.default in operators) == is_copied


@torch.no_grad()
@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize(
    ("height", "allows_tf32", "is_copied"), [(4, True, False), (4, False, True), (3, True, True)]
)
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_float32_is_read_in_place_only_by_a_large_layer(
    is_dynamic, height, allows_tf32, is_copied, device, monkeypatch
):
    layer = Cached(64, 64, 3).to(device)
    x, cache = (torch.randn(1, 64, frames, height, 4, device=device) for frames in (1, 2))
    expected = layer(x, cache)
    for each in (x, cache) * is_dynamic:
        torch._dynamo.maybe_mark_dynamic(each, 3)
    monkeypatch.setattr(rules, "_FEWEST_TF32_MACS", 16 * layer.weight.numel())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
    fast, operators = with_padding_pass(convolt.accelerate(layer))
    torch.testing.assert_close(fast(x, cache), expected, rtol=0.003, atol=0.003)
    assert (torch.ops.aten.constant_pad_nd.default in operators) == is_copied


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.usefixtures("nothing_is_small", "quantizing_always_pays")
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_inductor_runs_the_padding_pass(precision, device):
    layer = Cached(4, 4, 3).to(device, torch.float16).eval()
    fast = torch.compile(convolt.accelerate(layer, precision=precision), dynamic=True)
    x, cache = clip(3, 5, device), clip(2, 5, device)
    result, (code,) = run_and_get_code(fast, x, cache)
    torch.testing.assert_close(result, layer(x, cache), rtol=0.05, atol=0.05)
    assert "convolt.fused_convolution.default(" in code
    assert "aten.constant_pad_nd" not in code
