"""`accelerate` reaches modules that convolve with a layer's weight, and never call the layer."""

import copy
import functools
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.core.devices import is_measured
from convolt.nn import namesakes
from convolt.nn.classes import is_borrower

SCALE = 1.0
CALLS = 0


def passing_on(function):
    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapped


@passing_on
def short_convolution(x, weight, bias=None):
    whole = F.conv1d(x, weight=weight[:, None], bias=bias, padding=3, groups=len(weight))
    return F.silu(whole[..., : x.shape[2]]) * SCALE


class Mixer(nn.Module):
    """As in Transformers."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 4, padding=3, groups=8)

    @passing_on
    def forward(self, x):
        return short_convolution(x, self.conv.weight.squeeze(1), self.conv.bias)


class ByMethod(Mixer):
    def forward(self, x):
        return self.mix(x)

    @torch.autocast("cpu", enabled=False)
    def mix(self, x):
        return torch.nn.functional.conv1d(x, 2 * self.conv.weight, None, (1,), [0], 1, 8)


class BySuper(Mixer):
    def forward(self, x):
        return super().forward(x) + x


class Checkpointed(Mixer):
    def forward(self, x):
        return checkpoint(short_convolution, x, self.conv.weight[:, 0], use_reentrant=False)


class Helper(nn.Module):
    """What the decorators of Hugging Face's `kernels` make of a function."""

    def forward(self, layer, x):
        return short_convolution(x, layer.weight[:, 0], layer.bias)


helper = Helper()


class ByHelper(nn.Module):
    """Its own code names no weight."""

    def __init__(self):
        super().__init__()
        self.conv = Mixer().conv

    def forward(self, x):
        return helper(self.conv, x)


class Deferring(Helper):
    def forward(self, layer, x, own=None):
        return own(layer, x) if own else short_convolution(x, layer.weight[:, 0], layer.bias)


deferring = Deferring()


class ByOwnHelper(ByHelper):
    """As with `kernels`, the global helper passes the call to one of the layer's own."""

    def __init__(self):
        super().__init__()
        self.helpers = {"mix": Helper()}

    def forward(self, x):
        return deferring(self.conv, x, self.helpers["mix"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv1d(8, 4, 3)])

    def forward(self, x):
        return torch.conv_transpose1d(self.layers[0](x), self.layers[0].weight)


class Counting(Mixer):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return F.conv1d(x, self.conv.weight, groups=8)


@pytest.fixture(autouse=True)
def _on_our_kernels():
    with convolt.options(vendor=False):
        yield


def operators_of(call):
    """The names of the convolutions that it runs, of ours and of torch's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        call()
    names = [event.name for event in trace.events()]
    return [name for name in names if name.startswith(("convolt.", "aten::convolution"))]


def both_passes(model, x):
    output = model(x := x.detach().requires_grad_())
    return output, *torch.autograd.grad(output, (x, next(model.parameters())), output.detach())


def pair(cls, device, **options):
    model = cls().to(device)
    return convolt.accelerate(copy.deepcopy(model), **options), model, tokens(device)


def tokens(device):
    return torch.randn(2, 13, 8, device=device).mT


@pytest.mark.parametrize("cls", [Mixer, ByMethod, BySuper, Checkpointed, ByHelper, Tied])
def test_every_convolution_runs_on_ours_with_the_same_answers(cls, device):
    ours, theirs, x = pair(cls, device)
    found, expected = both_passes(ours, x), both_passes(theirs, x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert found[0].stride() == expected[0].stride()
    names = operators_of(lambda: both_passes(ours, x))
    assert names and all(name.startswith("convolt.") for name in names)
    is_general = cls is Tied or (cls is Checkpointed and not is_measured(device))
    assert is_general or {*names} == {"convolt.causal_conv1d", "convolt.causal_conv1d_backward"}


def test_channels_last(device):
    ours, theirs, x = pair(Mixer, device, channels_last=True)
    torch.testing.assert_close(ours(x), theirs(x))
    assert ours(x).stride() == x.stride()


def test_autocast(device):
    ours, theirs, x = pair(Mixer, device)
    with torch.autocast(device.type, torch.float16):
        found, expected = both_passes(ours, x), both_passes(theirs, x)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.01)


def test_later_patches_hold(monkeypatch, device):
    ours, theirs, x = pair(Mixer, device)
    before, this = ours(x), sys.modules[__name__]
    monkeypatch.setattr(this, "SCALE", 3.0)
    torch.testing.assert_close(ours(x), 3 * before)
    monkeypatch.setattr(F, "conv1d", lambda x, **_: x + 1)
    torch.testing.assert_close(ours(x), theirs(x))
    monkeypatch.setattr(this, "short_convolution", lambda x, *_: x)
    assert ours(x) is x
    monkeypatch.setattr(Mixer, "forward", lambda self, x: None)
    assert ours(x) is None


def test_a_hook_on_a_helper_runs(device):
    ours, _, x = pair(ByHelper, device)
    before = ours(x)
    with helper.register_forward_hook(lambda module, inputs, output: -output):
        torch.testing.assert_close(ours(x), -before)


def test_so_does_its_own_call_method(monkeypatch, device):
    ours, _, x = pair(ByHelper, device)
    monkeypatch.setattr(Helper, "__call__", lambda self, layer, x: x)
    assert ours(x) is x


def test_a_checkpoint_is_recomputed_as_it_ran(monkeypatch, device):
    """Whether it starts within a helper, or the options have changed by then."""
    ours, theirs, x = pair(ByHelper, device)
    expected, forward = both_passes(theirs, x), helper.forward
    output = checkpoint(ours, x.requires_grad_(), use_reentrant=False)
    with convolt.options(algorithm="vendor", vendor=True):
        torch.testing.assert_close(torch.autograd.grad(output, x, output)[0], expected[1])
    monkeypatch.setattr(helper, "forward", lambda *a: checkpoint(forward, *a, use_reentrant=False))
    torch.testing.assert_close(both_passes(ours, x), expected)


def test_a_programs_own_mode_sees_torchs_function(device):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is torch.conv1d else result

    ours, theirs, x = pair(Mixer, device)
    ours(x)
    with Doubling():
        torch.testing.assert_close(ours(x), theirs(x))


def test_torchs_refusals_stand(device):
    ours, _, x = pair(Mixer, device)
    with pytest.raises(TypeError, match="float16"):
        ours(x.half())
    with pytest.raises(ValueError, match="channels"):
        ours(x[:, :4])


def test_code_that_writes_a_global_is_left(device):
    ours, _, x = pair(Counting, device)
    before = CALLS
    ours(x)
    assert before + 1 == CALLS


def test_other_modules_are_no_borrowers():
    class ReadsTheDtype(nn.Module):
        def forward(self, x):
            return self.conv(x.to(self.conv.weight.dtype))

    reads, without_layer = ReadsTheDtype(), Mixer()
    reads.conv, without_layer.conv = without_layer.conv, nn.Linear(4, 8)
    assert not is_borrower(reads) and not is_borrower(without_layer)


def test_norms_and_blocks_with_no_other_convolution_keep_their_classes():
    lending = nn.Sequential(nn.BatchNorm1d(8), Mixer())
    mixed = convolt.accelerate(nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), lending))
    assert type(lending) is nn.Sequential and type(lending[0]) is nn.BatchNorm1d
    assert type(mixed) is not nn.Sequential and type(mixed[1]) is not nn.BatchNorm1d


def test_a_helper_that_the_borrower_holds(device):
    ours, theirs, x = pair(ByOwnHelper, device)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(model(x), theirs(x))
        assert operators_of(functools.partial(model, x)) == ["convolt.causal_conv1d"]
    with ours.helpers["mix"].register_forward_hook(lambda module, inputs, output: -output):
        torch.testing.assert_close(ours(x), -theirs(x))
    assert type(convolt.restore(ours).helpers["mix"]) is Helper


def test_report_restore_and_pickle(device):
    ours, theirs, x = pair(BySuper, device)
    assert "not accelerated yet" in convolt.report(theirs).left[""]
    assert convolt.report(ours).taken[""] == "BySuper, its own calls of `F.conv*`"
    opened = pickle.loads(pickle.dumps(ours))
    assert operators_of(lambda: opened(x)) == ["convolt.causal_conv1d"]
    assert type(convolt.restore(ours)) is BySuper and vars(ours).keys() == vars(theirs).keys()


def test_an_offloading_hook_that_kept_the_forward(device):
    model, x = Mixer().to(device), tokens(device)
    model.forward = passing_on(model.forward)
    convolt.accelerate(model)
    assert operators_of(lambda: model(x)) == ["convolt.causal_conv1d"]


@pytest.mark.parametrize("cls", [Mixer, BySuper])
def test_compiled_whole(cls, device):
    torch.compiler.reset()
    ours, theirs, x = pair(cls, device)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    found = both_passes(compiled, x)
    torch.testing.assert_close(found, both_passes(theirs, x), atol=1e-4, rtol=1e-4)
    assert "aten::convolution" not in operators_of(lambda: compiled(x))


SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1}
LANGUAGE_MODELS = {
    "Mamba2": {"num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 4},
    "Qwen3Next": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 0,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "Lfm2": {
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
    },
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_train_prefill_and_generate(name, monkeypatch, device):
    verdicts, trial = [], namesakes._convolves_alike
    monkeypatch.setattr(
        namesakes, "_convolves_alike", lambda *a: verdicts.append(trial(*a)) or verdicts[-1]
    )
    factory = getattr(pytest.importorskip("transformers"), f"{name}ForCausalLM")
    config = factory.config_class(**SMALL | LANGUAGE_MODELS[name], initializer_range=0.3)
    theirs = factory(config).to(device)
    ours, prompt = (
        convolt.accelerate(copy.deepcopy(theirs)),
        torch.randint(3, 32, (2, 6)).to(device),
    )

    def uses(model):
        model.train()(prompt, labels=prompt).loss.backward()
        settings = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        generated = model.eval().generate(prompt, max_new_tokens=3, do_sample=False, **settings)
        return generated.logits, [each.grad for each in model.parameters()]

    torch.testing.assert_close(uses(ours), uses(theirs), atol=1e-4, rtol=1e-3)
    forward, backward = "convolt.causal_conv1d", "convolt.causal_conv1d_backward"
    names, update = operators_of(lambda: uses(ours)), "convolt.causal_conv1d_update"
    assert names == [forward, backward, forward, update, update]
    assert verdicts and all(verdicts)
