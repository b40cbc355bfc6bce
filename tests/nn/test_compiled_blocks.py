"""Inductor's passes join an accelerated model's norms, sums, activations and upsampling."""

import collections
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import post_grad
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.convolution import joined
from convolt.core import script_op
from convolt.nn import graph_fusion
from ecosystem.test_private_names import run
from nn.layer_checks import assert_same_run, twins
from nn.test_norms import CHANNELS, NORMS, OTHERS

ORDERS = {"first": convolt.to_channels_first, "last": convolt.to_channels_last}


@pytest.fixture(autouse=True)
def _compiled_anew():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def compiled(model, runs=True, fullgraph=True, **settings):
    """By Inductor's passes but not its code generator, with a count of the graphs' operators."""
    counts = collections.Counter()

    def count(graph, *_, **__):
        post_grad.pass_patterns[2].apply(graph)
        graph.graph.lint()
        graph.recompile()
        names = (str(node.target).removesuffix(".default") for node in graph.graph.nodes)
        counts.update(re.sub(r"^\w+\._?(packed_)?", "", name) for name in names)
        for node in graph.graph.find_nodes(op="call_function", target=script_op.OPERATOR):
            for step in script_op.Steps.read(node.args[1]).steps:
                family, name = re.fullmatch(r"convolt\.(\w+)\.joined:(\w+)", step.kind).groups()
                counts[f"our {family}{'_backward' * (name == 'BACKWARD')}"] += 1
        if not runs:
            raise NotImplementedError("counted")
        return make_boxed_func(graph)

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=count)

    return torch.compile(model, backend=backend, fullgraph=fullgraph, **settings), counts


class Block(nn.Module):
    """Its `forward` is the function that it is given."""

    def __init__(self, code, norm=None, rank=2):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.conv, self.side = conv(CHANNELS, CHANNELS, 3, padding=1), conv(CHANNELS, CHANNELS, 1)
        self.norm, self.code = norm or nn.BatchNorm2d(CHANNELS), code

    def forward(self, x):
        return self.code(self, x)


def ran_in(block, device, *, trains, order="first", rank=2, **options):
    ours, theirs = twins(block.train(trains), device, **options)
    x = ORDERS[order](torch.randn(2, CHANNELS, *(2, 3, 4)[-rank:], device=device))
    fast, counts = compiled(ours)
    with torch.set_grad_enabled(trains):
        for _ in range(2):  # the second call runs the linked script
            assert_same_run(fast, theirs, x)
    return counts


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("trains", [False, True])
def test_a_norm_is_found_in_the_graph(name, trains, device):
    counts = ran_in(Block(lambda m, x: m.norm(m.side(x)), NORMS[name]()), device, trains=trains)
    is_frozen = name == "frozen" or (name in ("batch", "with activation") and not trains)
    assert counts["our norm"] == (not is_frozen)
    assert counts["our norm_backward"] == (trains and not is_frozen)
    assert bool(counts["rsqrt"] + counts["sqrt"]) == (is_frozen and trains)


@pytest.mark.parametrize("name", OTHERS)
def test_other_code_keeps_its_meaning(name, device):
    ours, theirs = twins(Block(lambda m, x: m.norm(m.side(x)), OTHERS[name]()), device)
    fast = compiled(ours, fullgraph=False)[0]
    assert_same_run(fast, theirs, torch.randn(2, CHANNELS, 4, 4, device=device))


def bottleneck(m, x):
    y = m.norm(m.conv(x))
    y += x
    return F.relu(y, inplace=True)


def with_shortcut(m, x):
    y = m.conv(x)
    y += m.norm(m.side(x))
    return y.relu_()


def leaky_sum(m, x):
    return F.leaky_relu(x + m.norm(m.conv(x)), 0.2)


def norm_first(m, x):
    return (x + m.conv(F.dropout(F.silu(m.norm(x)), 0.0, m.training, False))) / 1.0


@pytest.mark.parametrize("code", [bottleneck, with_shortcut, leaky_sum, norm_first])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("trains", [False, True])
def test_a_block_leaves_inductor_no_activation(code, order, trains, device):
    norm = nn.GroupNorm(2, CHANNELS) if code is norm_first else None
    counts = ran_in(Block(code, norm), device, trains=trains, order=order)
    assert not {"relu", "where.self", "sigmoid", "exp", "var_mean.correction"} & counts.keys()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_no_copy_lies_between_our_operators(rank, channels_last, device):
    def code(m, x):
        return m.side(F.silu(m.norm(m.conv(F.silu(m.norm(m.side(x)))))))

    ours, theirs = twins(Block(code, nn.GroupNorm(2, CHANNELS), rank), device)
    convolt.accelerate(ours, channels_last=channels_last)
    x = torch.randn(2, CHANNELS, *(2, 3, 4)[-rank:], device=device)
    fast, counts = compiled(ours)
    with torch.no_grad(), convolt.options(vendor=False):
        torch.testing.assert_close(fast(x), theirs(x), rtol=1e-4, atol=1e-4)
        assert fast(x).stride() == ours(x).stride()
    assert (counts["script"], counts["our convolution"], counts["our norm"]) == (1, 3, 2)
    assert counts["<built-in function getitem>"] == 1  # the script frees all other results
    assert counts["clone"] == (1 if channels_last else 2 * (rank == 2))


def kept(m, x):
    y = m.norm(m.conv(x))
    return F.relu(y), y


def changed_unseen(m, x):
    y = m.norm(m.conv(x))
    y.add_(1)
    return F.relu(y)


def into_the_input(m, x):
    y = m.norm(m.conv(x * 1.5))
    x += y
    return F.relu(x)


def term_changed_between(m, x):
    y = m.norm(m.conv(x * 1.5))
    x.add_(1)
    return F.relu(y + x)


def shared(m, x):
    return F.relu(m.norm(m.norm(m.conv(x)))) + m.norm(m.side(x))


def twice_activated(m, x):
    return F.silu(F.relu(m.norm(m.conv(x)))) + x


def broadcast(m, x):
    return F.relu(m.norm(m.conv(x)) + x.mean((2, 3), keepdim=True))


def doubled(m, x):
    y = m.norm(m.conv(x))
    return torch.add(y + y, x, alpha=2)


def overwritten_afterwards(m, x):
    y = m.conv(x)
    z = F.gelu(m.norm(y.mul(2)) + y)
    y.zero_()
    return z


def transposed_in_place(m, x):
    return m.norm(m.conv(x)).mul(1).transpose_(2, 3)


def added_without_gradient(m, x):
    y = m.side(x)
    with torch.no_grad():
        y += m.norm(x)
    return y


def source_overwritten(m, x):
    source = convolt.to_channels_last(x * 2)
    y = m.conv(F.interpolate(source, scale_factor=2.0))
    return y, source.zero_()


def in_a_branch(m, x):
    def branch(y):
        return (F.relu(m.conv(F.pad(y, (1, 1, 1, 1)))) + 1).clone()

    return torch.cond(x.sum() > 0, branch, lambda y: -branch(y), (x,))


def checkpointed(m, x):
    return checkpoint(lambda y: F.relu(m.norm(m.conv(y))), x, use_reentrant=False)


TRAPS = [
    *(kept, changed_unseen, into_the_input, term_changed_between, shared, twice_activated),
    *(broadcast, doubled, overwritten_afterwards, transposed_in_place),
    *(added_without_gradient, source_overwritten, in_a_branch),
]


@pytest.mark.parametrize("code", TRAPS)
@pytest.mark.parametrize("trains", [False, True])
def test_writes_and_second_uses_end_a_chain(code, trains, device):
    ran_in(Block(code), device, trains=trains)


def gated(m, x):
    pooled = F.silu(m.side(m.norm(x.mean((2, 3), keepdim=True))))
    return x * m.side(pooled).sigmoid(), pooled, m.side(F.adaptive_avg_pool2d(x, 1))


@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.GroupNorm(1, CHANNELS), lambda: None])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("trains", [False, True])
def test_layers_on_a_pooled_batch_join_and_keep_their_strides(norm, order, trains, device):
    counts = ran_in(Block(gated, norm()), device, trains=trains, order=order)
    assert trains or (counts["our convolution"] >= 2 and not counts["exp"])


def test_a_checkpoint_recomputes_our_norm(device):
    counts = ran_in(Block(checkpointed, nn.GroupNorm(2, CHANNELS)), device, trains=True)
    assert (counts["our norm"], counts["our norm_backward"]) == (2, 1)


@pytest.mark.parametrize(
    ("upsample", "is_folded"),
    [
        (lambda x: F.interpolate(x, scale_factor=2.0), True),
        (lambda x: F.interpolate(x.double(), None, (1, 4), "nearest-exact").type_as(x), True),
        (lambda x: F.interpolate(x, (6, 8)), True),
        (lambda x: F.interpolate(x, (6, 9)), False),
        (lambda x: F.interpolate(x, scale_factor=1.5), False),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), False),
        (lambda x: F.interpolate(x, scale_factor=2).to(torch.half).float(), False),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_nearest_upsampling_is_folded(upsample, is_folded, trains, device, monkeypatch):
    ours, theirs = twins(Block(lambda m, x: m.conv(upsample(x))), device)
    factors, convolve = set(), joined.convolve
    monkeypatch.setattr(joined, "convolve", lambda *a: factors.add(a[1][-1]) or convolve(*a))
    x = torch.randn(2, CHANNELS, 3, 4, device=device)
    with torch.set_grad_enabled(trains):
        assert_same_run(compiled(ours)[0], theirs, x, tolerance=2e-3)
    assert bool(factors - {1}) == is_folded


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_symbolic_sizes_need_one_graph(rank, device):
    def code(m, x):
        return m.conv(F.interpolate(norm_first(m, x), scale_factor=2.0))

    norm = getattr(nn, f"BatchNorm{rank}d")(CHANNELS)
    ours, theirs = twins(Block(code, norm, rank), device)
    fast, counts = compiled(ours, dynamic=True)
    for batch, *size in [(2, 3, 4, 5), (3, 2, 3, 2)]:
        assert_same_run(fast, theirs, torch.randn(batch, CHANNELS, *size[:rank], device=device))
    assert (counts["our norm"], counts["unsafe_index.Tensor"]) == (1, 0)


class Instance(nn.Module):
    def forward(self, x):
        return F.instance_norm(x)


@torch.no_grad()
def test_a_symbolic_number_of_channels_is_not_fixed(device):
    ours, theirs = twins(
        Block(lambda m, x: (m.side(x[:, :CHANNELS]), m.norm(x)), Instance()), device
    )
    fast = compiled(ours, dynamic=True)[0]
    for channels in (8, 16):
        assert_same_run(fast, theirs, torch.randn(2, channels, 3, 4, device=device))


def test_under_autocast_an_optimiser_may_step_before_backward(device):
    models = twins(Block(lambda m, x: m.norm(m.conv(x)), nn.GroupNorm(2, CHANNELS)), device)
    fast, counts = compiled(models[0])
    x, grads = torch.randn(2, CHANNELS, 3, 4, device=device, requires_grad=True), []
    for step, model in zip((fast, models[1]), models, strict=True):
        with convolt.options(vendor=False), torch.autocast(device.type, torch.float16):
            loss = step(x).float().sin().sum()
        with torch.no_grad():
            model.conv.weight.neg_()
        grads.append(torch.autograd.grad(loss, [x, *model.conv.parameters()]))
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.05)
    assert counts["our convolution_backward"] == 1


def test_a_stored_graph_needs_only_the_import_of_convolt():
    """As after `torch.compiler.load_compiled_function`, which runs no pass of Inductor's."""
    call = ("conv", (1, 0, 1, 1, "zeros", False, None, 0, None, False, 1), "", "relu", None)
    step = script_op.Step("convolt.convolution.joined:FORWARD", call, (0, 1, None, None))
    script = """
import sys, torch, convolt
x, weight = torch.randn(2, 3, 5), torch.randn(4, 3, 2)
(result,) = torch.ops.convolt._script([x, weight], sys.argv[1])
torch.testing.assert_close(result, torch.conv1d(x, weight).relu())
"""
    run(script, script_op.Steps((step,)).spelt())


def test_fuse_false_joins_nothing(device):
    counts = ran_in(Block(bottleneck), device, trains=False, fuse=False)
    assert (counts["relu"], counts["script"]) == (1, 0)


def test_a_norm_that_was_not_accelerated_stays(device):
    block = Block(norm_first, nn.GroupNorm(2, CHANNELS)).to(device)
    convolt.accelerate(copy.deepcopy(block))
    convolt.accelerate(block.conv)
    fast, counts = compiled(block)
    with convolt.options(vendor=False):
        fast(torch.randn(2, CHANNELS, 3, 4, device=device))
    assert counts["convolution"] + counts["our convolution"] == 1
    assert not counts["our norm"]


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_gradient_penalty(device):
    def penalty(m, x):
        (grad,) = torch.autograd.grad(bottleneck(m, x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), m.conv.weight)[0].detach()

    ours, theirs = twins(Block(penalty, nn.GroupNorm(2, CHANNELS)), device)
    x = torch.randn(2, CHANNELS, 3, 4, device=device, requires_grad=True)
    with convolt.options(vendor=False):
        torch.testing.assert_close(compiled(ours)[0](x), theirs(x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_autocast_does_not_round_a_frozen_norms_terms(device):
    block = Block(lambda m, x: m.norm(m.side(x))).to(device).eval()
    nn.init.eye_(block.side.weight[..., 0, 0])
    nn.init.zeros_(block.side.bias)
    block.norm.running_mean.fill_(1000.25)
    fast, counts = compiled(convolt.accelerate(block))
    with convolt.options(vendor=False), torch.autocast(device.type, torch.float16):
        result = fast(torch.full((2, CHANNELS, 3, 4), 1001.0, device=device))
    assert (counts["our convolution"], counts["sub.Tensor"]) == (1, 0)
    assert result.unique().tolist() == [0.75]


def test_weights_are_read_at_each_call(device):
    ours, theirs = twins(Block(bottleneck).eval(), device)
    fast, x = compiled(ours)[0], torch.randn(2, CHANNELS, 3, 4, device=device)
    with torch.inference_mode():
        for _ in range(2):
            assert_same_run(fast, theirs, x)
            for model in (ours, theirs):
                model.norm.running_var.data += 1


@pytest.mark.parametrize(
    ("captures", "batch", "joined"), [(False, 1, 4), (True, 1, 0), (True, 512, 4)]
)
def test_a_cuda_graph_leaves_small_norms_to_inductor(captures, batch, joined, device, monkeypatch):
    monkeypatch.setattr(graph_fusion, "takes_norms", lambda _: True)
    layers = [each for _ in range(4) for each in (nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64))]
    model = convolt.accelerate(nn.Sequential(*layers).to(device, torch.float16))
    fast, counts = compiled(model, runs=False)
    x = torch.empty(batch, 64, 64, 64, device=device, dtype=torch.float16)
    settings = torch._inductor.config.patch({"triton.cudagraphs": captures})
    with settings, pytest.raises(Exception, match="counted"):
        fast(x)
    assert counts["our norm"] == joined
    assert counts["script"] == (0 if not joined else 1 if batch == 1 else 8)  # for their memory


@pytest.mark.parametrize(
    ("batch", "groups", "layers", "norms"), [(8, 1, 0, 0), (8, 64, 1, 0), (128, 1, 2, 1)]
)
def test_in_float32_only_a_large_norm_moves_layers_that_cudnn_runs(
    batch, groups, layers, norms, device, monkeypatch
):
    monkeypatch.setattr(graph_fusion, "takes_norms", lambda _: True)
    first = nn.Conv2d(64, 64, 3, 1, 1, groups=groups), nn.ReLU()
    model = nn.Sequential(*first, nn.GroupNorm(2, 64), nn.Conv2d(64, 64, 1))
    fast, counts = compiled(convolt.accelerate(model.to(device)), runs=False)
    with torch.no_grad(), pytest.raises(Exception, match="counted"):
        fast(torch.empty(batch, 64, 32, 32, device=device))
    assert (counts["our convolution"], counts["our norm"]) == (layers, norms)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_inductor_runs_them_under_autocast(dynamic, trains, device):
    def code(m, x):
        x = m.conv(F.silu(m.group(m.conv(x))))
        return bottleneck(m, m.conv(F.interpolate(x, scale_factor=2.0)))

    block = Block(code)
    block.group = nn.GroupNorm(2, CHANNELS)
    ours, theirs = twins(block.train(trains), device)
    fast, x = torch.compile(ours, dynamic=dynamic), torch.randn(4, CHANNELS, 9, 8, device=device)
    with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.float16):
        _, (forward, *_) = run_and_get_code(assert_same_run, fast, theirs, x, tolerance=0.03)
    assert (
        "".join(re.findall(r"= torch.ops.convolt._script.*", forward)).count("norm.joined:FORWARD")
        == 1 + trains
    )
