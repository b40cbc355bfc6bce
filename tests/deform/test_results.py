"""Results and gradients by Triton and by torch, against the reference."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.deform import torch_ops
from deform.deform_checks import NAMES, SMALL, Case, assert_near, leaves

HALF = torch.float16
CASES = {
    "plain": Case(),
    "bare": Case(bias=False, mask=False),
    "three-channels": Case(channels=(3, 8), dtype=HALF),
    "wide": Case((4, 5), (128, 72), (1, 3), padding=(0, 1), dtype=HALF),
    "wide-channels-last": Case((4, 5), (64, 32), 2, dtype=HALF, channels_last=True),
    "many-outputs": Case((4, 4), (16, 300), (1, 2), dtype=HALF),
    "many-pixels": Case((19, 21), kernel=(1, 2), padding=0),
    "uneven": Case((9, 8), kernel=(2, 3), stride=(2, 1), padding=((0, 2), 1), dilation=(1, 2)),
    "same": Case((9, 8), kernel=(4, 3), stride=2, padding="same"),
    "weight-groups": Case(channels=(8, 6), groups=2),
    "offset-groups": Case(channels=(8, 6), offset_groups=2),
    "crossing-groups": Case((3, 4), (24, 4), 2, groups=2, offset_groups=3),
    "depthwise": Case((4, 5), (6, 6), groups=6, offset_groups=2),
    "depthwise-wide": Case((3, 4), (48, 48), 2, groups=48, dtype=HALF, channels_last=True),
    "channel-multiplier": Case((4, 5), (2, 4), groups=2),
    "volume": Case((3, 4, 5), kernel=(2, 3, 2), stride=(1, 2, 1), padding="causal"),
    "volume-groups": Case((3, 3, 4), (32, 8), (2, 1, 2), 1, 0, offset_groups=2, dtype=HALF),
    "float64": Case(dtype=torch.float64),
    "bfloat16": Case(channels=(32, 32), dtype=torch.bfloat16),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(case, algorithm, device):
    case.check(case.tensors(device))


@pytest.mark.parametrize("wanted", NAMES)
def test_each_gradient_alone(wanted, algorithm, device):
    SMALL.check(SMALL.tensors(device), [wanted])


def test_pieces_of_a_batch_join_up(without_kernels, monkeypatch, device):
    monkeypatch.setattr(torch_ops, "_PIECE_ELEMENTS", 200)
    case = replace(SMALL, batch=5)
    case.check(case.tensors(device))


@pytest.mark.parametrize("name", ["bare", "uneven", "volume", "bfloat16"])
def test_zero_offsets_give_the_plain_convolution(name, algorithm, device):
    case = replace(CASES[name], mask=False)
    tensors = case.tensors(device)
    tensors["offset"].zero_()
    exact = [t if t is None else t.double().cpu() for t in map(tensors.get, NAMES)]
    with convolt.options(algorithm="vendor"):
        expected = convolt.conv(exact[0], exact[2], exact[3], **case.settings)
    assert_near(case.run(tensors).cpu(), expected, 2e-2 if name == "bfloat16" else 1e-5)


def test_whole_offsets_take_the_slope_towards_the_next_pixel(algorithm, device):
    """Training starts there, with taps on the padding at -1."""
    tensors = SMALL.tensors(device)
    tensors["offset"].round_()
    SMALL.check(tensors)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_count_the_outermost_axis_first(axis, without_kernels):
    input = torch.arange(27.0).view(1, 1, 3, 3, 3)
    offset = torch.zeros(1, 3, 3, 3, 3)
    offset[0, axis] = 0.5
    weight = torch.ones(1, 1, 1, 1, 1)
    result = Case(padding=0).run({"input": input, "offset": offset, "weight": weight})
    assert result[0, 0, 0, 0, 0] == (9, 3, 1)[axis] / 2


def test_any_strides(algorithm, device):
    def scrambled(tensor):
        """Axes in reverse order, with gaps, and starting one element into a buffer of NaN."""
        shape = [2 * size + 1 for size in reversed(tensor.shape)]
        buffer = tensor.new_full(shape, torch.nan).permute(*reversed(range(tensor.dim())))
        return buffer[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)

    SMALL.check({name: scrambled(tensor) for name, tensor in SMALL.tensors(device).items()})


def test_broadcast_tensors_and_gradient(algorithm, device):
    tensors = SMALL.tensors(device)
    tensors |= {name: tensors[name][:1].expand_as(tensors[name]) for name in ("offset", "mask")}
    ours, exact = leaves(tensors), leaves(tensors, dtype=torch.float64)
    SMALL.run(ours).sum().backward()
    SMALL.expect(exact).sum().backward()
    for name in NAMES:
        assert_near(ours[name].grad, exact[name].grad, 1e-5, name)


def test_float32_offsets_beside_half_tensors(algorithm, device):
    case = CASES["three-channels"]
    tensors = case.tensors(device)
    case.check(tensors | {"offset": torch.randn_like(tensors["offset"], dtype=torch.float32)})


def test_far_pixels_keep_their_fractions(algorithm, device):
    """Float32 cannot hold 2**24 + 0.25."""
    case = Case((1, 2), (4, 6), (1, 1), (1, 2**24), ((0, 0), (2**24, 0)), batch=1)
    tensors = case.tensors(device)
    tensors["offset"][0, :, 0] = torch.tensor([[0.0, 0.0], [2.0**24, 0.25]])
    case.check(tensors)


def test_deterministic_mode_gives_the_same_bits(deterministic, device):
    case = CASES["plain"]
    tensors, runs = case.tensors(device), []
    case.check(tensors)
    for _ in range(2):
        ours = leaves(tensors)
        runs.append(torch.autograd.grad(case.run(ours).square().sum(), list(ours.values())))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("wanted", [["input"], ["input", "mask"]], ids="-".join)
def test_deterministic_mode_leaves_the_inputs_gradient_to_torch(
    wanted, deterministic, device, monkeypatch
):
    asked, backward = [], torch_ops.backward
    monkeypatch.setattr(torch_ops, "backward", lambda *a: asked.append(a[2]) or backward(*a))
    SMALL.check(SMALL.tensors(device), wanted)
    assert asked == [[True, False, False, False]]


@pytest.mark.gpu
def test_tf32_follows_the_switch(monkeypatch, device):
    case = Case((20, 20), (64, 64), kernel=1, padding=0, bias=False, mask=False)
    tensors = case.tensors(device)
    tensors["offset"].zero_()
    tensors["weight"] = torch.eye(64, device=device).view(64, 64, 1, 1)
    assert torch.equal(case.run(tensors), tensors["input"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert not torch.equal(case.run(tensors), tensors["input"])
    case.check(case.tensors(device), tolerance=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
def test_a_layer_that_fills_the_gpu(dtype, device):
    case = Case((64, 64), (256, 256), batch=3, dtype=dtype, channels_last=dtype != HALF)
    case.check(case.tensors(device))


@pytest.mark.gpu
def test_the_last_image_past_2_to_the_31_gives_what_it_gives_alone(device):
    case = Case((2900, 2896), (64, 64), 2, 16, 0, batch=1, dtype=HALF)
    alone = leaves(replace(case, channels=(1, 64)).tensors(device))
    alone["weight"] = torch.randn(64, 64, 2, 2, device=device).half().div(16).requires_grad_()
    alone["input"] = alone["input"].detach().repeat(1, 64, 1, 1).requires_grad_()
    batch = dict(alone)
    for name in ("input", "offset", "mask"):
        batch[name] = alone[name].new_zeros(5, *alone[name].shape[1:])
        batch[name][-1] = alone[name].detach()
    batch = leaves(batch)
    assert batch["input"][-1].storage_offset() > 2**31
    expected, result = case.run(alone), case.run(batch)[-1:]
    assert_near(result, expected, 2e-3)
    grad = torch.randn_like(result) / 16
    torch.autograd.backward([expected, result], [grad, grad])
    assert_near(batch["weight"].grad, alone["weight"].grad, 2e-3)
    for name in ("input", "offset", "mask"):
        assert_near(batch[name].grad[-1:, :, -40:], alone[name].grad[:, :, -40:], 2e-3, name)


@pytest.mark.parametrize("name", ["plain", "bare", "crossing-groups", "depthwise"])
@pytest.mark.parametrize("whole", [False, True])
def test_matches_torchvision(name, whole, device):
    ops = pytest.importorskip("torchvision.ops")
    case = CASES[name]
    tensors = case.tensors(device)
    if whole:
        tensors["offset"].round_()
    ours, theirs = leaves(tensors), leaves(tensors)
    result, expected = case.run(ours), ops.deform_conv2d(**theirs, **case.settings)
    grad = torch.randn_like(result)
    torch.autograd.backward([result, expected], [grad, grad])
    assert_near(result, expected, 1e-4)
    for key, tensor in theirs.items():
        if tensor is not None:
            assert_near(ours[key].grad, tensor.grad, 1e-4, key)


@pytest.mark.parametrize(
    "changes", [{"batch": 0}, {"channels": (4, 0)}, {"size": (0, 4)}], ids=["batch", "out", "image"]
)
def test_empty_tensors(changes, device):
    case = replace(SMALL, **changes)
    tensors = leaves(case.tensors(device))
    result = case.run(tensors)
    assert result.shape == (case.batch, case.channels[1], case.size[0] + 1, 3)
    assert torch.equal(result, tensors["bias"].view(-1, 1, 1).expand_as(result))
    result.sum().backward()
    for name in ("input", "offset", "weight", "mask"):
        assert torch.equal(tensors[name].grad, torch.zeros_like(tensors[name]))
