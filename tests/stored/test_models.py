"""Models that users have pickled must open in every later release."""

import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import convolt

# `torch.save(build())` by release 0.1. Never write it again: for a new format, add a file.
STORED = Path(__file__).with_name("model-0.1.pt")
STORED_FUSED = Path(__file__).with_name("fused-model-0.1.pt")  # likewise, of `build_fused()`
STORED_USED = Path(__file__).with_name("used-model-0.1.pt")  # and of `build_used()`

NAMES = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
CAUSAL_NAMES = ["CausalConv1d", "CausalConv3d"]


def build():
    layers = {name: getattr(convolt.nn, name)(2, 2, 2, padding="causal") for name in NAMES}
    accelerated = convolt.accelerate(torch.nn.Conv1d(2, 2, 2), channels_last=True)
    model = torch.nn.ModuleDict({**layers, "accelerated": accelerated})
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    return model


def build_fused():
    nn = torch.nn
    block = nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2, eps=0.25), nn.ReLU6())
    block[1].running_var.fill_(99.75)
    causal = {name: getattr(convolt.nn, name)(2, 2, 2) for name in CAUSAL_NAMES}
    model = nn.ModuleDict({"block": block, **causal})
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return convolt.accelerate(model.eval(), fuse=True, precision="int8")


@torch.no_grad()
def build_used():
    """Release 0.1 reordered such a model's weights, and left attributes on it at the first call."""
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    model[0].weight.copy_(torch.linspace(-1, 2, 24).view(3, 2, 2, 2))
    model[0].bias.fill_(1)
    convolt.accelerate(model.eval(), fuse=True, channels_last=True)(torch.ones(1, 2, 3, 3))
    return model


def test_a_stored_model_opens_and_runs():
    model = torch.load(STORED, weights_only=False)
    assert all(type(a) is type(b) for a, b in zip(model.values(), build().values(), strict=True))
    x = torch.tensor([[[1.0, 2, 3], [10, 20, 30]]])
    assert model["Conv1d"](x).tolist() == [[[12, 34, 56]] * 2]
    assert model["ConvTranspose1d"](x).tolist() == [[[34, 56, 34]] * 2]

    layer = model["accelerated"]
    assert layer(x).tolist() == [[[34, 56]] * 2]
    assert layer(x).stride(1) == 1
    assert type(convolt.restore(layer)) is torch.nn.Conv1d
    assert layer(x).tolist() == [[[34, 56]] * 2]


@torch.no_grad()
def test_a_stored_fused_model_opens_and_runs():
    model, fresh = torch.load(STORED_FUSED, weights_only=False), build_fused()
    for stored, new in zip(model.modules(), fresh.modules(), strict=True):
        is_norm = isinstance(new, torch.nn.BatchNorm1d)  # which 0.1 left in torch's class
        assert type(stored) is (torch.nn.BatchNorm1d if is_norm else type(new))
    x = torch.tensor([[[1.0, 2, 3], [10, 20, 30]]])
    torch.testing.assert_close(model["block"](x), torch.tensor([[[4.4, 6.0]] * 2]))
    assert model["block"][0]._convolt_precision == fresh["block"][0]._convolt_precision
    assert model["CausalConv1d"].step(x)[0].tolist() == [[[12, 34, 56]] * 2]
    assert type(convolt.restore(model)["block"]) is torch.nn.Sequential


@pytest.mark.usefixtures("onednn_takes_epilogues")
@torch.no_grad()
def test_a_stored_model_that_had_run_follows_its_weights():
    model, plain = torch.load(STORED_USED, weights_only=False), convolt.restore(build_used())
    x = torch.randn(2, 2, 5, 5)
    for _ in range(2):
        torch.testing.assert_close(model(x), plain(x))
        for each in (model, plain):
            each[0].weight.data.neg_()
    torch.testing.assert_close(convolt.restore(model)(x), plain(x))


def test_pickles_name_no_inner_module():
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("convolt"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps([build(), build_fused()]))).load()
    fixed = (*NAMES, *CAUSAL_NAMES, "_new_accelerated", "_new_fused", "_new_norm")
    assert names == {f"convolt.nn.{name}" for name in fixed}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("convolution", "conv2d"),
        ("deform", "deform_conv"),
        ("filters", "gaussian_blur"),
        ("memory_order", "to_channels_last"),
        ("patches", "unfold"),
        ("pooling", "max_pool"),
    ],
)
def test_a_function_that_a_model_of_release_0_1_holds_opens(module, name):
    assert pickle.loads(f"cconvolt.functional.{module}\n{name}\n.".encode()) is getattr(
        convolt, name
    )
    assert pickle.dumps(getattr(convolt, name), 0).startswith(f"cconvolt\n{name}\n".encode())


def test_such_a_pickle_may_be_what_imports_convolt():
    script = "import pickle; pickle.loads(b'cconvolt.functional.pooling\\nmax_pool\\n.')"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("general", ["conv", "conv_transpose", "max_pool", "avg_pool"])
def test_a_drop_in_is_a_function_of_its_own(general):
    for name in (f"{general}2d", f"{general}3d"):
        function = getattr(convolt, name)
        assert function.__name__ == function.__qualname__ == function.__code__.co_name == name
        assert f"torch.nn.functional.{name}" in function.__doc__
        assert inspect.signature(function) == inspect.signature(getattr(convolt, general))
        assert pickle.loads(pickle.dumps(function)) is function
