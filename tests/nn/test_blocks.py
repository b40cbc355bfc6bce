"""Norms, additions, activations and upsampling join their neighbours, and no answer changes."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.nn import norm_calls
from nn.layer_checks import assert_same_run, operators_of, twins

ELEMENTWISE = ("aten::relu", "aten::relu_", "aten::silu", "aten::add", "aten::div")


def deprecate(message):
    warnings.warn(message, stacklevel=1)


def first_value(tensor):
    """Reads memory as an extension would, unseen by any mode."""
    with torch._C.DisableTorchFunction():
        return tensor.flatten()[0].item()


def conv(kernel=3):
    return nn.Conv2d(4, 4, kernel, padding=kernel // 2)


def image(device, order=torch.contiguous_format):
    return torch.randn(2, 4, 3, 4, device=device).contiguous(memory_format=order)


def warm_run(model, device, *args, order=torch.contiguous_format, **settings):
    """What the second call runs. The first also reads the norms."""
    ours, theirs = twins(model, device)
    assert_same_run(ours, theirs, image(device, order), *args, **settings)
    return assert_same_run(ours, theirs, image(device, order), *args, **settings)


# Code that a graph can hold, in training


class Residual(nn.Module):
    def __init__(self, shortcut=None):
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = (
            conv(),
            nn.BatchNorm2d(4),
            conv(1),
            nn.BatchNorm2d(4),
        )
        self.relu, self.shortcut = nn.ReLU(inplace=True), shortcut

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.shortcut is None else self.shortcut(x)
        return self.relu(y)


class KeepsTheNorm(Residual):
    def forward(self, x):
        y = self.bn1(self.conv1(x))
        return F.silu(y) + y


class OverwritesTheResidual(Residual):
    def forward(self, x):
        y = F.silu(self.bn1(self.conv1(x + 1)) + x)
        x *= 2
        return y, x


class SharesTheNorm(Residual):
    def forward(self, x):
        first, second = self.conv1(x), self.conv2(x)
        return self.relu(self.bn1(second)), self.relu(self.bn1(first))


class Broadcasts(Residual):
    def forward(self, x):
        mean = x.mean(0)
        return self.relu(self.bn1(self.conv1(x)) + mean)


@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_residual_block_trains_without_elementwise_kernels(projects, order, device):
    shortcut = nn.Sequential(conv(1), nn.BatchNorm2d(4)) if projects else None
    ours, theirs = twins(Residual(shortcut), device)
    assert_same_run(ours, theirs, x := image(device, order))
    with operators_of() as ran:
        ours(x)
    assert ran["convolt.norm"] == 2 + projects
    assert not any(ran[name] for name in (*ELEMENTWISE, "aten::add_", "aten::batch_norm"))


@pytest.mark.parametrize("block", [KeepsTheNorm, OverwritesTheResidual, SharesTheNorm, Broadcasts])
def test_awkward_code_in_training(block, device):
    assert warm_run(block(), device)["convolt.norm"]


def test_a_hook_sees_the_norms_own_result(device):
    ours, theirs = twins(Residual(), device)
    seen = []
    for model in (ours, theirs):
        model.bn1.register_forward_hook(lambda _, __, output: seen.append(output.detach().clone()))
    assert_same_run(ours, theirs, image(device))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    x, grads = image(device).requires_grad_(), []
    for model in twins(Residual(), device):
        with convolt.options(vendor=False):
            checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
        grads.append([model.conv1.weight.grad, model.bn2.bias.grad, *model.buffers()])
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_hook_may_go_before_a_checkpoint_is_recomputed(device):
    x, grads = image(device).requires_grad_(), []
    for model in twins(Residual(), device):
        with convolt.options(vendor=False):
            with model.relu.register_forward_hook(lambda *_: None):
                y = checkpoint(model, x, use_reentrant=False)
            grads += torch.autograd.grad(y.sin().sum(), x)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


class Unpacks(Residual):
    def forward(self, x):
        first, second = self.relu(self.bn1(self.conv1(x))).split(1)
        return first + second


def test_unpacking_counts_its_values(device):
    ours, theirs = twins(Unpacks(), device)
    assert_same_run(ours, theirs, image(device))
    with pytest.raises(ValueError, match="too many values"):
        ours(torch.randn(3, 4, 2, 2, device=device))


def test_a_frozen_norm_keeps_only_its_output(device):
    ours, theirs = twins(
        nn.Sequential(conv(), nn.BatchNorm2d(4).requires_grad_(False), nn.ReLU()).eval(), device
    )
    assert assert_same_run(ours, theirs, image(device))["convolt.norm_backward"] == 1
    with convolt.options(vendor=False):
        y = ours(image(device))
    assert [
        each.data_ptr() for each in y.grad_fn.saved_tensors if each is not None and each.dim() > 1
    ] == [y.data_ptr()]


def test_batch_statistics_without_gradients(device):
    with torch.no_grad():
        assert warm_run(Residual(), device)["convolt.norm"] == 2


@pytest.mark.gpu
def test_no_float32_result_is_written_for_a_convolution(device, monkeypatch):
    ours, theirs = twins(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv()), device)
    dtypes, bind = [], norm_calls.bind

    def record(norm, output, terms):
        dtypes.append(output.dtype)
        return bind(norm, output, terms)

    monkeypatch.setattr(norm_calls, "bind", record)
    with torch.autocast("cuda", torch.float16):
        assert_same_run(ours, theirs, image(device).half(), tolerance=2e-2)
    assert dtypes == [torch.float16]


# Code that no graph can hold, in inference


class Diffusion(nn.Module):
    """As in Diffusers: extra arguments, a deprecation, and a scale that is mostly 1."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)
        self.conv1, self.conv2, self.shortcut = conv(), conv(), conv(1)
        self.act, self.dropout, self.scale = nn.SiLU(), nn.Dropout(0.5), scale

    def forward(self, x, cache=None, **kwargs):
        if kwargs.get("scale") is not None:
            message = "scale is deprecated"
            deprecate(message)
        h = self.act(self.norm1(x))
        if cache is not None:
            cache[0] = h[:, :, -1:].clone()
        h = self.conv2(self.dropout(self.act(self.norm2(self.conv1(h)))))
        return (self.shortcut(x) + h) / self.scale, *(cache or ())


class WritesTheSource(Diffusion):
    def forward(self, x, cache):
        cache[0] = view = x[:1]
        h, y = self.norm1(x), self.conv1(x)
        view.mul_(2)
        return h, y, cache


class WritesAWeight(Diffusion):
    def forward(self, x, cache):
        cache[0] = h = self.conv1(self.norm1(x))
        self.conv1.weight.mul_(0.5)
        return h, self.conv1(x)


class UsesTwice(Diffusion):
    def forward(self, x, cache):
        cache[0] = y = self.conv1(x)
        h = self.norm1(y)
        return self.conv2(h), self.act(h), h, y + x, y + y, cache


class WorksInPlace(Diffusion):
    def forward(self, x, cache):
        cache[0] = h = self.norm1(x)
        F.relu(h, inplace=True)
        y = alias = self.conv1(h)
        y += x
        copy = y * 1
        y.relu_()
        x += self.conv2(h)
        return alias, copy, cache


class ShowsAnExtension(Diffusion):
    def forward(self, x, cache):
        h = self.norm1(x)
        return h * first_value(h)


class Upsampling(nn.Upsample):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


@torch.no_grad()
@pytest.mark.parametrize("cache", [None, [None]])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_diffusion_block_runs_without_elementwise_kernels(cache, order, device):
    ran = warm_run(Diffusion().eval(), device, cache, order=order)
    assert ran["convolt.norm"] == 2 and ran["convolt.conv_forward"] == 3
    # On a GPU, torch's group norm is channels-first, and then the two terms differ in order.
    is_mixed = device.type == "cuda" and order is torch.channels_last
    assert sum(ran[name] for name in ELEMENTWISE) == 2 * is_mixed


@torch.no_grad()
def test_a_scale_computes_no_convolution_twice(device):
    assert warm_run(Diffusion(2.0).eval(), device)["convolt.conv_forward"] == 3


@torch.no_grad()
@pytest.mark.parametrize(
    "block", [WritesTheSource, WritesAWeight, UsesTwice, WorksInPlace, ShowsAnExtension]
)
def test_awkward_code_in_inference(block, device):
    assert warm_run(block().eval(), device, [None])["convolt.norm"]


@torch.no_grad()
def test_a_hook_is_shown_no_placeholder(device):
    ours, theirs = twins(Diffusion().eval(), device)
    for model in (ours, theirs):
        model.act.register_forward_pre_hook(lambda _, args: args[0] + first_value(args[0]))
    assert_same_run(ours, theirs, image(device))


def test_weights_that_are_no_parameters_get_gradients(device):
    """As in a replica of `DataParallel`."""
    grads, x = [], image(device)
    for model in twins(Diffusion().eval().requires_grad_(False), device):
        weight = model.conv2._parameters.pop("weight").data.requires_grad_()
        model.conv2.weight = weight * 1
        with convolt.options(vendor=False):
            grads += torch.autograd.grad(model(x)[0].sin().sum(), weight)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_diffusion_block_trains_on_our_norms(device):
    assert warm_run(Diffusion().eval(), device)["convolt.norm_backward"] == 2


class Conditioned(Diffusion):
    """Its deprecation is on a branch that a graph need not hold."""

    def forward(self, x, time, *args, **kwargs):
        if len(args) > 0 or kwargs.get("scale") is not None:
            message = "scale is deprecated"
            deprecate(message)
        h = self.conv1(self.act(self.norm1(x)))
        if time is not None:
            h = h + time
        return (x + self.conv2(self.dropout(self.act(self.norm2(h))))) / self.scale


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("has_time", [False, True])
def test_a_block_with_optional_arguments_trains_as_a_graph(has_time, by_keyword, device):
    ours, theirs = twins(Conditioned().eval(), device)
    time = torch.randn(2, 4, 1, 1, device=device) if has_time else None
    args, kwargs = ((), {"time": time}) if by_keyword else ((time,), {})
    for _ in range(2):
        with operators_of() as ran:
            y = ours(x := image(device), *args, **kwargs)
        assert ran["convolt.norm"] == 2 and not (ran["aten::silu"] or ran["aten::div"])
        results = [(y, ours), (theirs(x, *args, **kwargs), theirs)]
        grads = [torch.autograd.grad(y.sin().sum(), model.norm1.weight) for y, model in results]
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_scale_that_is_no_longer_one(device):
    ours, theirs = twins(Conditioned().eval(), device)
    for ours.scale in (1, 1, 2):
        theirs.scale = ours.scale
        assert_same_run(ours, theirs, image(device), None)


def test_a_deprecation_warns_at_every_call(device):
    ours, _ = twins(Conditioned().eval(), device)
    for _ in range(3):
        with pytest.warns(UserWarning, match="deprecated") as seen, convolt.options(vendor=False):
            ours(x := image(device), None, scale=x)
        assert [each.category for each in seen].count(UserWarning) == 1


def test_a_dropout_that_starts_to_drop(device):
    ours, theirs = twins(
        nn.Sequential(nn.GroupNorm(2, 4), nn.Dropout(0.0), nn.SiLU()).append(conv()), device
    )
    for share in (0.0, 0.0, 1.0):
        ours[1].p = theirs[1].p = share
        assert_same_run(ours, theirs, image(device))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("layer", "is_folded"),  # in inference, and in training
    [
        (nn.Upsample(scale_factor=2), (True, True)),
        (nn.Upsample(size=(3, 16)), (True, False)),
        (Upsampling(scale_factor=(2.0, 2.0), mode="nearest-exact"), (True, False)),
        (nn.Upsample(scale_factor=2.1), (False, False)),
        (nn.Upsample(scale_factor=2, mode="bilinear"), (False, False)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_upsampling_before_a_convolution(layer, is_folded, dtype, trains, device):
    ours, theirs = (model.to(dtype) for model in twins(nn.Sequential(layer, conv()), device))
    tolerance = 2e-2 if trains and dtype is torch.float16 else 3e-3  # the loss amplifies rounding
    with torch.set_grad_enabled(trains):
        ran = assert_same_run(ours, theirs, image(device).to(dtype), tolerance=tolerance)
    assert ran["convolt.fold_weight"] == is_folded[trains]


class Decoding(nn.Module):
    """Awkward things to do around an upsampling that records gradients."""

    def __init__(self, deed):
        super().__init__()
        self.conv, self.deed = conv(), deed

    def forward(self, x):
        y = F.interpolate(x, scale_factor=2.0)
        if self.deed == "overwrites the source first":
            x.mul_(2)
        if self.deed == "overwrites the result":
            y.relu_()
        if self.deed == "asks for its gradient" and not y.requires_grad:
            return x
        if self.deed == "reads it without gradients":
            torch.set_grad_enabled(False)
            y.abs()
            torch.set_grad_enabled(True)
        kept = y if self.deed in ("adds it", "returns it") else x
        y = self.conv(y)
        if self.deed == "overwrites the source later":
            x.mul_(2)
        if self.deed == "adds it":
            return y + kept
        return (y, kept) if self.deed == "returns it" else y.relu_()


@pytest.mark.parametrize(
    ("deed", "is_folded"),
    [
        ("nothing", True),
        ("overwrites the source first", False),
        ("overwrites the result", False),
        ("asks for its gradient", False),
        ("reads it without gradients", False),
        ("overwrites the source later", True),
        ("adds it", False),
    ],
)
def test_awkward_code_around_an_upsampling_in_training(deed, is_folded, device):
    ran = warm_run(Decoding(deed), device, tolerance=1e-3)
    assert ran["convolt.fold_weight"] == is_folded


def test_an_upsampled_tensor_that_is_kept_gets_the_convolutions_gradient(device):
    grads, x = [], image(device).requires_grad_()
    for model in twins(Decoding("returns it"), device):
        with convolt.options(vendor=False):
            y, large = model(x)
            large.register_hook(torch.neg)
            grads.append(torch.autograd.grad(y.sin().sum(), (x, large)))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_folded_weight_takes_batched_gradients(device):
    grads, x, batch = [], image(device), torch.randn(2, 2, 4, 6, 8, device=device)
    for model in twins(nn.Sequential(nn.Upsample(scale_factor=2), conv()), device):
        with convolt.options(vendor=False):
            grads += torch.autograd.grad(model(x), model[1].weight, batch, is_grads_batched=True)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_in_training_a_block_either_folds_or_joins_its_norm(mode, device):
    layers = nn.Upsample(scale_factor=2, mode=mode), conv(), nn.BatchNorm2d(4), nn.ReLU()
    ran = warm_run(nn.Sequential(*layers), device, tolerance=1e-3)
    assert ran["convolt.norm"]
    assert bool(ran["convolt.fold_weight"]) == bool(ran["aten::relu"]) == (mode == "nearest")


def test_diffusers_upsampling_trains_folded_and_twice_over(device):
    layer = pytest.importorskip("diffusers.models.upsampling").Upsample2D(4, use_conv=True)
    grads, x = [], image(device).requires_grad_()
    with operators_of() as ran:
        for model in twins(layer, device):
            (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
            grads.append((first, *torch.autograd.grad(first.square().sum(), model.conv.weight)))
    assert ran["convolt.fold_weight"]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("name", ["AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLLTXVideo"])
def test_the_decoders_of_diffusers(name, device):
    settings, shape = {
        "AutoencoderKL": (
            {
                "block_out_channels": (4, 4),
                "norm_num_groups": 2,
                "down_block_types": ("DownEncoderBlock2D",) * 2,
                "up_block_types": ("UpDecoderBlock2D",) * 2,
            },
            (1, 4, 2, 2),
        ),
        "AutoencoderKLWan": (
            {
                "base_dim": 4,
                "z_dim": 2,
                "dim_mult": [1, 1],
                "num_res_blocks": 1,
                "temperal_downsample": [True],
            },
            (1, 2, 1, 2, 2),
        ),
        "AutoencoderKLLTXVideo": (
            {
                "latent_channels": 2,
                "block_out_channels": (4,) * 4,
                "decoder_block_out_channels": (4,) * 4,
                "layers_per_block": (1,) * 5,
                "decoder_layers_per_block": (1,) * 5,
                "decoder_spatio_temporal_scaling": (False,) * 4,
                "patch_size": 1,
            },
            (1, 2, 2, 2, 2),
        ),
    }[name]
    model = getattr(pytest.importorskip("diffusers"), name)(**settings).decoder.eval()
    ours, theirs = twins(model, device)
    assert assert_same_run(ours, theirs, torch.randn(shape, device=device))["convolt.norm"] >= 9
