"""The benchmark's blurs: their inputs, their peers, and their rows."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import convolt
from convolt.tools.bench.blur_cases import (
    PEERS,
    BlurInput,
    blur_error,
    noise,
    read_photos,
    tilings,
)
from convolt.tools.bench.layers import DTYPES, BlurLayer, load_layers, load_suite
from tools.bench.saved_results import measurements

LAYERS = """\
[blurs]
rgb = { op = "blur", input = [2, 3, 12, 17], dtype = "uint8", sigma = 1 }
planes = { op = "blur", input = [3, 2, 12, 17], order = "first", dtype = "float32", sigma = 2, min_sigma = 0.1, kernel_size = 5 }
ragged = { op = "blur", input = [3, 3, 20, 24], min_size = 9, dtype = "uint8", sigma = 1, min_sigma = 0.2 }
grey = { op = "blur", input = [1, 1, 12, 17], dtype = "uint16", sigma = 1 }
volume = { op = "blur", input = [1, 1, 6, 7, 9], dtype = "float32", sigma = 1 }
"""  # noqa: E501

pytestmark = pytest.mark.usefixtures("layer_file", "blurred_by_torch")


def test_a_run_reports_both_kinds_of_data_and_can_be_shown_again(bench, device):
    result = bench("layers.toml", "--name", "r*", "--json", "out.json", "--plot", "out.svg")
    assert result.exit_code == 0, result.output
    assert len(measurements()) == 2 * 2
    for (name, *_), row in measurements().items():
        assert row["error"] <= row["tolerance"]
        assert None not in (row["floor_us"], row["convolt_us"])
        assert (row["uniform_us"] is not None) == (name == "ragged")
        assert (row["host_us"] is not None) == (device.type == "cuda")
        assert row["peer_us"].keys() ^ row["peer_failures"].keys() == PEERS[device.type].keys()
    assert measurements()["rgb", "photos", "last"]["result_bytes"] == 2 * 3 * 12 * 17
    assert bench("--load", "out.json").stdout == result.stdout


def test_a_peer_that_is_missing_or_unable_shows_as_such(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    result = bench("layers.toml", "--name", "volume", "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert "n/a for SciPy: scipy is not installed" in result.stdout
    assert "n/a for OpenCV: ValueError: it blurs 2-D images only" in result.stdout


@pytest.mark.parametrize(
    "fault",
    [
        lambda samples: [*samples[:-1], samples[-1].flip(0)],
        lambda samples: samples[:-1],
        lambda samples: [each.float() for each in samples],
    ],
)
def test_a_wrong_blur_is_not_timed(bench, monkeypatch, fault):
    real, plan = convolt.gaussian_blur, convolt.plan
    monkeypatch.setattr(convolt, "plan", lambda _, *x, **options: plan(real, *x, **options))
    monkeypatch.setattr(convolt, "gaussian_blur", lambda *x, **options: fault(real(*x, **options)))
    result = bench("layers.toml", "--name", "ragged", "--json", "out.json")
    assert result.exit_code == 1
    for row in measurements().values():
        assert row["failure"].startswith("Wrong result")
        assert (row["convolt_us"], row["peer_us"]) == (None, {})


@pytest.mark.parametrize(
    ("peer", "name"),
    [
        pytest.param(peer, name, marks=[pytest.mark.gpu] if peer in PEERS["cuda"] else [])
        for peer in ("SciPy", "OpenCV", "CuPy", "torchvision")
        for name in ("rgb", "planes", "ragged", "grey", "volume")
        if name != "volume" or peer in ("SciPy", "CuPy")
    ],
)
def test_every_peer_computes_the_same_blur(device, peer, name):
    device = torch.device("cpu") if peer in PEERS["cpu"] else device
    (layer,) = (each for each in load_layers(Path("layers.toml")) if each.name == name)
    pytest.importorskip({"OpenCV": "cv2"}.get(peer, peer.lower()))
    dtype = DTYPES[layer.dtype]
    source = BlurInput.empty(layer, dtype, device).fill(noise(device))
    parts = [torch.from_dlpack(part).double() for part in PEERS[device.type][peer](source)()]
    if peer == "torchvision":  # which is given planes
        parts = map(source.stored, parts)
    values = torch.cat([part.flatten() for part in parts])
    stored = [source.stored(sample) for sample in source.batch]
    samples = values.split([each.numel() for each in stored])
    result = [sample.view(each.shape) for sample, each in zip(samples, stored, strict=True)]
    # SciPy and CuPy round integers down after each axis.
    allowed = 1e-4 if dtype.is_floating_point else 2
    assert blur_error(source, result) <= allowed


def test_a_nan_is_an_infinite_error(device):
    layer = BlurLayer(name="a", family="a", op="blur", input=(2, 1, 5), order="first", sigma=1)
    source = BlurInput(layer, torch.zeros(layer.input, device=device))
    result = source.batch.clone()
    assert blur_error(source, result) == 0
    result[-1, 0, -1] = math.nan
    assert blur_error(source, result) == math.inf


@pytest.mark.parametrize("shape", [(3, 9), (4, 11, 13), (1, 3, 11, 13)])
def test_a_photo_is_repeated_to_fill_a_sample(device, shape):
    Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3)).save("photo.png")
    sample = (tilings(read_photos(["photo.png"]), device)(shape) * 255).round()
    assert sample.shape == shape
    assert torch.equal(sample[..., :-5], sample[..., 5:])
    assert set(sample.diff().unique().tolist()) == {3, -12}


def test_the_users_photos_are_used(bench):
    Image.new("L", (4, 4), 0).save("black.png")
    only = ["--name", "planes", "--json", "out.json"]
    assert bench("layers.toml", *only, "--photo", "black.png").exit_code == 0
    photos, random = (measurements()["planes", data, "first"] for data in ("photos", "random"))
    assert photos["error"] == 0 < random["error"]
    refused = bench("layers.toml", "--photo", "layers.toml")
    assert refused.exit_code == 2
    assert "Cannot read the photo layers.toml" in refused.stderr


def test_the_ragged_batch_is_compared_with_as_many_pixels():
    (layer,) = (each for each in load_suite("filters") if each.min_size)
    assert len(set(layer.sigmas)) == 256
    assert max(layer.sigmas) <= 2
    assert {side // 100 for size in layer.sizes for side in size} - {6} == {2, 3, 4, 5}
    uniform = layer.uniform()
    assert uniform.sigmas == layer.sigmas
    pixels = sum(map(math.prod, layer.sizes))
    assert math.prod(uniform.input) == pytest.approx(3 * pixels, rel=0.002)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("kernel_size = 3", "sigma is missing"),
        ("sigma = [1, 2]", "sigma takes one number above 0"),
        ("sigma = nan", "sigma takes one number above 0"),
        ("sigma = 1, min_sigma = 2", "must be at most sigma"),
        ("sigma = 1, kernel_size = 4", "must be odd"),
        ("sigma = 1, min_size = 0", "min_size takes whole numbers from 1 up"),
        ("sigma = 1, min_size = 9", "min_size=9 exceeds"),
        ("sigma = 1, order = 'NHWC'", "order 'NHWC' is not one of"),
        ("sigma = 1, dtype = 'int64'", "dtype 'int64' is not one of"),
    ],
)
def test_a_bad_blur_is_explained(keys, message):
    Path("layers.toml").write_text(f"[f]\na = {{ op = 'blur', input = [1, 3, 8, 8], {keys} }}")
    with pytest.raises(ValueError, match=f"layer 'a' in 'f'.*{message}"):
        load_layers(Path("layers.toml"))
