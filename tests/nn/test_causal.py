"""Causal layers give the same frames however a clip is cut into chunks."""

import functools
import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import convolt
from convolt import nn
from nn.layer_checks import assert_close, in_float64, is_channels_last, on_our_kernels

CUTS = [(11,), (1,) * 11, (0, 2, 0, 5, 1, 3), (4, 7)]


def stream(layer, x, cuts, state=None):
    time, outputs = x.dim() - len(layer.kernel_size), []
    for chunk in x.split(cuts, time):
        y, state = layer.step(chunk, state)
        outputs.append(y)
    return torch.cat(outputs, time)


@pytest.mark.parametrize("rank", [1, 3])
def test_the_constructor_and_state_are_torchs(rank):
    ours, theirs = getattr(nn, f"CausalConv{rank}d"), getattr(torch.nn, f"Conv{rank}d")
    assert issubclass(ours, getattr(nn, f"Conv{rank}d"))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    layer = pickle.loads(pickle.dumps(ours(2, 4, 3)))
    layer.load_state_dict(theirs(2, 4, 3).state_dict())
    assert type(layer) is ours
    assert layer.padding == "causal"


@pytest.mark.parametrize(
    ("padding", "widths"),
    [("causal", (1, 1, 1, 1)), ("valid", (0, 0, 0, 0)), ((5, (2, 0), 1), (1, 1, 2, 0))],
)
def test_time_is_causal_whatever_the_padding(padding, widths, device):
    layer = nn.CausalConv3d(2, 3, 3, padding=padding, dilation=(2, 1, 1), device=device)
    x = torch.randn(1, 2, 4, 5, 4, device=device)
    reference = in_float64(layer)
    padded = F.pad(x.cpu().double(), (*widths, 4, 0))
    assert_close(layer(x), F.conv3d(padded, reference.weight, reference.bias, dilation=(2, 1, 1)))


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(1, 1, 1), (3, 1, 1), (3, 1, 3), (4, 2, 1), (3, 3, 1), (1, 3, 1), (2, 5, 2)],
)
def test_chunks_join_to_the_whole_clip(kernel, stride, dilation, mode, device):
    layer = nn.CausalConv1d(2, 4, kernel, stride, dilation=dilation, padding_mode=mode)
    x = torch.randn(2, 2, 11)
    expected = in_float64(layer)(x.double())
    layer, x = layer.to(device), x.to(device)
    with torch.no_grad():
        for cuts in CUTS:
            assert_close(stream(layer, x, cuts), expected)
        assert_close(stream(layer, x[0], CUTS[2]), expected[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"padding_mode": ("replicate", "zeros", "reflect"), "stride": 2},
        {"padding": (0, 1, (0, 2)), "padding_mode": "replicate", "groups": 2},
    ],
)
def test_video_with_gradients_through_the_state(settings, device):
    layer = nn.CausalConv3d(2, 4, 3, **settings, device=device)
    reference = in_float64(layer)
    x = torch.randn(1, 2, 6, 4, 5, device=device, requires_grad=True)
    x64 = x.detach().cpu().double().requires_grad_()
    y, y64 = stream(layer, x, (0, 1, 1, 3, 1)), reference(x64)
    assert_close(y, y64)
    grad_y = torch.randn_like(y64)
    actual = torch.autograd.grad(y, [x, *layer.parameters()], grad_y.to(y))
    expected = torch.autograd.grad(y64, [x64, *reference.parameters()], grad_y)
    for gradient, gradient64 in zip(actual, expected, strict=True):
        assert_close(gradient, gradient64)


@torch.no_grad()
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "groups"), [(3, 1, 2, 1), (4, 2, 1, 2), (2, 3, 1, 1)]
)
def test_our_kernels_read_the_state(kernel, stride, dilation, groups, mode, device):
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    layer = nn.CausalConv1d(2, 2, kernel, padding_mode=mode, **settings)
    x = torch.randn(2, 2, 11)
    padded = F.pad(x, (dilation * (kernel - 1), 0), "constant" if mode == "zeros" else mode)
    expected = F.conv1d(padded.double(), layer.weight.double(), layer.bias.double(), **settings)
    layer, x = layer.to(device), x.to(device)
    with on_our_kernels():
        assert_close(layer(x), expected)
        assert_close(stream(layer, x, (2, 1, 8)), expected)


@pytest.mark.parametrize("order", [convolt.to_channels_first, convolt.to_channels_last])
def test_our_kernels_train_on_a_stream_of_video(order, device):
    layer = nn.CausalConv3d(2, 2, 3, padding_mode=("replicate", "zeros", "zeros"), device=device)
    x = order(torch.randn(1, 2, 4, 3, 3, device=device)).requires_grad_()
    leaves = [x, layer.weight, layer.bias]
    x64, *weights64 = leaves64 = [t.detach().cpu().double().requires_grad_() for t in leaves]
    y64 = F.conv3d(F.pad(x64, (0, 0, 0, 0, 2, 0), "replicate"), *weights64, padding=(0, 1, 1))
    grad_y = torch.randn_like(y64)
    with on_our_kernels():
        y = stream(layer, x, (1, 3))
        actual = y, *torch.autograd.grad(y, leaves, grad_y.to(y))
    expected = y64, *torch.autograd.grad(y64, leaves64, grad_y)
    for result, result64 in zip(actual, expected, strict=True):
        assert_close(result, result64)


def test_a_stream_under_autocast(device):
    layer, x = nn.CausalConv1d(2, 4, 3, 2, device=device), torch.randn(1, 2, 11, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(stream(layer, x, CUTS[2]), layer(x))
        assert layer.step(x[..., :0])[0].dtype == torch.bfloat16


def test_the_state_is_read_in_place_and_shares_no_memory(device, calls):
    layer, x = nn.CausalConv1d(2, 4, 3, device=device), torch.randn(1, 2, 6, device=device)
    expected = layer(x)
    chunk = x[..., :2].clone()
    _, state = layer.step(chunk)
    chunk.copy_(x[..., 2:4])  # as a caller who reuses a buffer would
    for _ in range(2):
        y, _ = layer.step(chunk, state)
        torch.testing.assert_close(y, expected[..., 2:4])
    assert calls[-1].history is state
    assert calls[-1].input is chunk


@pytest.mark.parametrize("rank", [1, 3])
def test_memory_order(rank, device):
    layer = getattr(nn, f"CausalConv{rank}d")(2, 4, 4, device=device)
    clip = torch.randn(2, 2, *(2, 4, 4)[:rank], device=device)
    for asked, given in itertools.product([False, True], repeat=2):
        convolt.accelerate(layer, channels_last=asked)
        x, state = convolt.to_channels_last(clip) if given else clip, None
        for _ in range(2):
            y, state = layer.step(x, state)
            assert y.stride() == layer(x).stride()
            assert is_channels_last(state) if given else state.is_contiguous()


def test_steps_compile(device):
    layer, x = nn.CausalConv1d(2, 4, 3, device=device), torch.randn(1, 2, 11, device=device)
    torch.compiler.reset()
    _, state = layer.step(x[..., :4])
    y, _ = torch.compile(layer.step, fullgraph=True, backend="aot_eager")(x[..., 4:], state)
    torch.testing.assert_close(y, layer(x)[..., 4:])


@pytest.mark.parametrize(
    ("x", "state", "error", "message"),
    [
        (torch.ones(1, 2, 4), torch.ones(1, 2, 3), ValueError, "state has shape.*keeps 2 frames"),
        (torch.ones(1, 2, 4), torch.ones(3, 2, 2), ValueError, "state has shape"),
        (torch.ones(1, 2, 4), torch.ones(2, 2), ValueError, "state has shape"),
        (torch.ones(1, 2, 4), torch.ones(1, 2, 2).half(), TypeError, "state is torch.float16"),
        (torch.ones(1, 2, 4), (), TypeError, "state is a tuple"),
        (torch.ones(1, 3, 0), None, ValueError, "input has shape.*2 channels"),
        ([1.0], None, TypeError, "input is a list"),
    ],
)
def test_a_step_refuses_what_does_not_fit(x, state, error, message):
    with pytest.raises(error, match=message):
        nn.CausalConv1d(2, 4, 3).step(x, state)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "circular"])
def test_a_step_cannot_look_ahead(mode):
    with pytest.raises(ValueError, match=f"padding_mode='{mode}'.*whole clip"):
        nn.CausalConv1d(2, 4, 3, padding_mode=mode).step(torch.ones(1, 2, 4))


@torch.no_grad()
@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_runs_the_layers_hooks(compiles, device):
    """Pruning and the older weight norm compute the weight in one."""
    layer = prune.l1_unstructured(nn.CausalConv1d(2, 2, 3, device=device), "weight", 0.5)
    layer.register_forward_hook(lambda _, args, y: y + 1)
    layer.weight_orig.neg_()
    x, step = torch.randn(1, 2, 7, device=device), layer.step
    if compiles:
        torch.compiler.reset()
        step = torch.compile(step, backend="aot_eager")
    first, state = step(x[..., :3])
    streamed = torch.cat([first, step(x[..., 3:], state)[0]], 2)
    torch.testing.assert_close(streamed, layer(x), rtol=1e-4, atol=1e-4)


def summing_pairs(device):
    layer = nn.CausalConv1d(1, 1, 2, bias=False, device=device)
    torch.nn.init.ones_(layer.weight)
    return layer, torch.tensor([[[1.0, 2, 3, 4]]], device=device)


def checkpointed(forward):
    return functools.partial(checkpoint, forward, use_reentrant=False)


WRAPPERS = {
    "checkpoint": checkpointed,
    "drops keywords": lambda forward: lambda x, **_: forward(x),
    "takes no keyword": lambda forward: lambda x: forward(x),
}


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_step_of_a_layer_whose_forward_is_wrapped(wrap, is_labelled, device):
    layer, x = summing_pairs(device)
    wrapper = wrap(layer.forward)
    layer.forward = functools.update_wrapper(wrapper, layer.forward) if is_labelled else wrapper
    y, state = layer.step(x[..., 2:], layer.step(x[..., :2])[1])
    y.sum().backward()
    assert y.flatten().tolist() == layer.weight.grad.flatten().tolist() == [5, 7]
    assert state.item() == 4


def test_a_step_runs_a_wrapper_that_loads_the_weights(device):
    layer, x = summing_pairs(device)
    forward = layer.forward

    @functools.wraps(forward)
    def loading(*args, **kwargs):
        torch.nn.init.constant_(layer.weight, 2)
        return forward(*args, **kwargs)

    layer.forward = loading
    assert layer.step(x)[0].flatten().tolist() == [2, 6, 10, 14]


def test_a_patched_forward_may_step(device):
    (layer, x), state = summing_pairs(device), None

    def streaming(chunk):
        nonlocal state
        y, state = layer.step(chunk, state)
        return y

    layer.forward = streaming
    assert [layer(chunk).flatten().tolist() for chunk in x.chunk(2, 2)] == [[1, 3], [5, 7]]


@torch.no_grad()
def test_a_causal_layer_is_fused(device, calls):
    model = torch.nn.Sequential(nn.CausalConv1d(2, 2, 3), torch.nn.ReLU()).to(device).eval()
    x = torch.randn(1, 2, 7, device=device)
    torch.testing.assert_close(model(x), nn.accelerate(model, fuse=True)(x), rtol=1e-4, atol=1e-4)
    assert calls[-1].activation == "relu"


PACKED_LAYERS = {
    "depthwise": {"groups": 4},
    "dense": {"bias": False},
    "grouped and dilated": {"groups": 2, "dilation": 2},
}


@pytest.mark.parametrize("kind", PACKED_LAYERS)
def test_packed_sequences_are_convolved_apart(kind, device):
    layer = nn.CausalConv1d(4, 4, 3, device=device, **PACKED_LAYERS[kind])
    x, lengths = torch.randn(2, 4, 12, device=device, requires_grad=True), [1, 6, 2, 3]
    seq_idx = torch.repeat_interleave(torch.tensor(lengths, device=device)).expand(2, 12)
    found, expected = layer(x, seq_idx), torch.cat([*map(layer, x.split(lengths, 2))], 2)
    torch.testing.assert_close(found, expected)
    leaves, grad = (x, *layer.parameters()), torch.randn_like(found)
    grads = [torch.autograd.grad(each, leaves, grad) for each in (found, expected)]
    torch.testing.assert_close(*grads)
    torch.testing.assert_close(layer(x[0], seq_idx[0]), expected[0])

    spoilt = x.detach().index_fill(2, torch.tensor([6, 11], device=device), torch.nan)
    output = layer(spoilt, seq_idx.where(seq_idx < 3, -1))
    torch.testing.assert_close(output[..., 7:], F.pad(expected[..., 7:9], (0, 3)))


def test_a_traced_layer_is_packed_or_not(device):
    layer, x = nn.CausalConv1d(4, 4, 3, groups=4, device=device), torch.randn(1, 4, 6).to(device)
    seq_idx = torch.tensor([[0, 0, 0, 1, 1, 1]], device=device)
    traced = torch.fx.symbolic_trace(layer)
    torch.testing.assert_close((traced(x), traced(x, seq_idx)), (layer(x), layer(x, seq_idx)))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.CausalConv1d(4, 4, 3, stride=2), (1, 6), r"stride=\(2,\)"),
        (nn.CausalConv1d(4, 4, 3, padding_mode="replicate"), (1, 6), "'replicate'"),
        (nn.CausalConv1d(4, 4, 3), (1, 5), "seq_idx has shape"),
        (nn.CausalConv1d(2, 4, 3), (1, 6), "pass 2 channels"),
        (nn.CausalConv3d(4, 4, 3), (1, 6), "a 1-D layer"),
    ],
)
def test_what_cannot_be_packed_is_refused(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(torch.ones(1, 4, 6), torch.zeros(shape, dtype=torch.int32))


def test_a_float32_state_stays_one_beside_sixteen_bits(device):
    layer = nn.CausalConv1d(4, 4, 3, groups=4, device=device, dtype=torch.float16)
    x = torch.randn(2, 4, 5, device=device).half()
    first, state = layer.step(x[..., :4], torch.zeros(2, 4, 2, device=device))
    assert state.dtype is torch.float32 and torch.equal(state, x[..., 2:4].float())
    torch.testing.assert_close(torch.cat([first, layer.step(x[..., 4:], state)[0]], 2), layer(x))
