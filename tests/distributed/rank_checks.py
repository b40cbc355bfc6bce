"""Checks that every rank runs. Each makes the same whole tensors, and compares its own shard."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convolt
from convolt import distributed
from convolt.convolution import api


def random(mesh, *shape, dtype=torch.float64):
    if not dtype.is_floating_point:
        return torch.randint(100, shape, device=mesh.device_type).to(dtype)
    return torch.randn(shape, device=mesh.device_type).to(dtype)


def spread(mesh, tensor, dim=None):
    """Sharded along the mesh's last axis, or replicated."""
    placements = [Replicate()] * (mesh.ndim - 1) + [Replicate() if dim is None else Shard(dim)]
    result = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def assert_same(actual, whole, dim=None, **tolerances):
    """A DTensor must hold the very shard that torch's own rule gives this rank."""
    if isinstance(actual, DTensor):
        expected = spread(actual.device_mesh, whole, dim)
        assert actual.shape == expected.shape, actual.shape
        assert actual.placements == expected.placements, actual.placements
        actual, whole = actual.to_local(), expected.to_local()
    assert_close(actual, whole, **tolerances)


def compare(mesh, name, tensors, dims, result_dim=None, **settings):
    """The result and all gradients. `dims` names the tensors that become DTensors."""
    result_dim = dims["input"] if result_dim is None else result_dim
    ours = {
        k: spread(mesh, v, dims[k]) if k in dims else copy.deepcopy(v) for k, v in tensors.items()
    }
    expected = getattr(convolt, name)(**tensors, **settings)
    actual = getattr(distributed, name)(**ours, **settings)
    assert isinstance(actual, DTensor)
    assert_same(actual, expected, result_dim)
    if learned := [key for key, tensor in tensors.items() if tensor.requires_grad]:
        grad = torch.randn_like(expected)
        wanted = torch.autograd.grad(expected, [tensors[key] for key in learned], grad)
        actual.backward(spread(mesh, grad, result_dim))
        for key, whole in zip(learned, wanted, strict=True):
            assert isinstance(ours[key].grad, DTensor) == (key in dims)
            assert_same(ours[key].grad, whole, dims.get(key))


def conv_matches(mesh, shape, kernel, dim, *, learned=("input", "weight", "bias"), **settings):
    tensors = {
        "input": random(mesh, *shape),
        "weight": random(mesh, *kernel),
        "bias": random(mesh, kernel[0]),
    }
    for name in learned:
        tensors[name].requires_grad_()
    compare(mesh, "conv", tensors, {"input": dim}, **settings)


def blur_matches(mesh, shape, dim, dtype=torch.float64, **settings):
    image = random(mesh, *shape, dtype=dtype).requires_grad_(dtype.is_floating_point)
    compare(mesh, "gaussian_blur", {"input": image}, {"input": dim}, **settings)


def conv_matches_or_refuses(mesh, cases):
    """Nearly all of these 1-D layers fit their shards; the others must say why not."""
    refused = 0
    for size, taps, settings in cases:
        try:
            conv_matches(mesh, (1, 2, size), (2, 2, taps), 2, **settings)
        except ValueError as error:
            assert "thinner than its halo" in str(error)
            refused += 1
        except AssertionError as error:
            raise AssertionError(f"size {size}, {taps} taps, {settings}") from error
    assert refused < len(cases) / 2


def epilogue_matches(mesh, size, residual_shape, residual_dims, **settings):
    shapes = {"input": (2, 3, size, 5), "weight": (4, 3, 3, 1), "bias": (4,), "scale": (4,)}
    shapes["residual"] = residual_shape
    tensors = {name: random(mesh, *shape).requires_grad_() for name, shape in shapes.items()}
    dims = {"input": 2, "weight": None, "bias": None, **residual_dims}
    compare(mesh, "conv", tensors, dims, activation="silu", **settings)


def int8_matches(mesh):
    x, w = random(mesh, 1, 4, 11, dtype=torch.int8), random(mesh, 2, 4, 3, dtype=torch.int8)
    compare(mesh, "conv", {"input": x, "weight": w}, {"input": 2}, padding=1)
    out = spread(mesh, torch.zeros(1, 2, 9, dtype=torch.int8), 2)
    distributed.conv(spread(mesh, x, 2), w.numpy(), scale=1e-3, out=out)
    assert_same(out, convolt.conv(x, w, scale=1e-3, out_dtype=torch.int8), 2)


def sigma_is_learned(mesh, size, kernel_size, dims):
    sigma = torch.tensor([[0.6, 1.0], [0.9, 0.4]], dtype=torch.float64, device=mesh.device_type)
    tensors = {"input": random(mesh, 2, size, 6), "sigma": sigma.requires_grad_()}
    compare(mesh, "gaussian_blur", tensors, dims, kernel_size=kernel_size, layout="NHW")


def out_may_be_the_input(mesh):
    x, w = random(mesh, 2, 2, 11, dtype=torch.float32), random(mesh, 2, 2, 3, dtype=torch.float32)
    ours = spread(mesh, x, 2)
    with torch.autocast("cpu"):
        assert distributed.conv(ours, w, padding=1).dtype == torch.bfloat16
        assert distributed.conv(ours, w, padding=1, out=ours) is ours
    assert distributed.gaussian_blur(ours, 3, layout="NCW", out=ours) is ours
    assert_same(ours, convolt.gaussian_blur(convolt.conv(x, w, padding=1), 3, layout="NCW"), 2)


def memory_order_is_kept(mesh):
    x, w = random(mesh, 2, 3, 11, 4), random(mesh, 4, 3, 3, 3)
    last = convolt.to_channels_last
    ours = spread(mesh, x, 2)
    ours_last = spread(mesh, x.movedim(1, -1).contiguous(), 1).movedim(-1, 1)
    blurs = [convolt.gaussian_blur(last(x), 3, layout="NCHW")]
    blurs.append(distributed.gaussian_blur(ours_last, 3, layout="NCHW"))
    for expected, actual in (
        (convolt.conv(x, w), distributed.conv(ours, w)),
        (convolt.conv(x, last(w)), distributed.conv(ours, last(w))),
        (convolt.conv(last(x), w), distributed.conv(ours_last, w)),
        blurs,
    ):
        assert_same(actual, expected, 2)
        assert actual.stride() == expected.stride()
        assert actual.to_local().stride()[2:] == expected.stride()[2:]


def layers_chain(mesh, checkpointed):
    """With torch's own operators around them. Rank 0 of a causal layer only sends."""

    def loss(library, x, first, second):
        def block(x):
            x = library.conv(x, first, padding="causal").relu_()
            x = library.gaussian_blur(x, 3, layout="NCW", padding_mode="circular")
            return library.conv(x * 2, second, stride=2, padding="causal")

        y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return y.square().sum()

    x, *weights = [random(mesh, *s).requires_grad_() for s in ((2, 3, 23), (4, 3, 3), (2, 4, 5))]
    expected = torch.autograd.grad(loss(convolt, x, *weights), [x, *weights])
    ours = spread(mesh, x, 2)
    total = loss(distributed, ours, *weights).full_tensor()
    # Asking for some of the gradients must leave no message behind.
    assert_same(torch.autograd.grad(total, weights[1], retain_graph=True)[0], expected[2])
    for actual, whole in zip(torch.autograd.grad(total, [ours, *weights]), expected, strict=True):
        assert_same(actual, whole, 2)


def compiled_code_may_call_them(mesh):
    def block(library, x, w):
        return library.gaussian_blur(library.conv(x, w, padding=1), 3, layout="NCW")

    x, w = random(mesh, 2, 3, 17), random(mesh, 4, 3, 3)
    actual = torch.compile(block, backend="eager")(distributed, spread(mesh, x, 2), w)
    assert_same(actual, block(convolt, x, w), 2)


def redistributed_operands_are_awaited(mesh):
    x, w = random(mesh, 3, 2, 12).requires_grad_(), random(mesh, 3, 2, 3).requires_grad_()
    leaves = [spread(mesh, x, 0), spread(mesh, w, 0)]
    moved = [
        leaf.redistribute(placements=[placement], async_op=True)
        for leaf, placement in zip(leaves, (Shard(2), Replicate()), strict=True)
    ]
    actual = torch.autograd.grad(distributed.conv(*moved).full_tensor().square().sum(), leaves)
    expected = torch.autograd.grad(convolt.conv(x, w).square().sum(), [x, w])
    for grad, whole in zip(actual, expected, strict=True):
        assert_close(grad.full_tensor(), whole)


def only_halos_travel_while_the_interior_runs(mesh):
    events, batch, conv = [], dist.batch_isend_irecv, api.conv

    class LoggedWork:
        def __init__(self, work):
            self.work = work

        def wait(self):
            events.append("wait")
            self.work.wait()

    def logged_batch(messages):
        events.append({m.group_peer: m.tensor.nbytes for m in messages if m.op is dist.isend})
        return [LoggedWork(work) for work in batch(messages)]

    def logged_conv(pixels, **settings):
        name = "interior" if pixels.shape[2] == 10 else "border"
        events.append(name)
        pixels.register_hook(lambda _: events.append(name))
        return conv(pixels, **settings)

    x = spread(mesh, random(mesh, 1, 3, 10 * mesh.size(), 7).requires_grad_(), 2)
    with (
        mock.patch.object(dist, "batch_isend_irecv", logged_batch),
        mock.patch.object(api, "conv", logged_conv),
    ):
        y = distributed.conv(x, random(mesh, 2, 3, 5, 3), padding="same")
        y.backward(torch.ones_like(y))
    rank, two_rows = mesh.get_local_rank(), 2 * 3 * 7 * 8
    sent = {peer: two_rows for peer in (rank - 1, rank + 1) if 0 <= peer < mesh.size()}
    steps = [event for i, event in enumerate(events) if i == 0 or event != events[i - 1]]
    assert steps == [sent, "interior", "wait", "border", sent, "interior", "wait"]


def bad_calls_fail_on_every_rank(mesh):
    whole, w = random(mesh, 2, 3, 12, 6), random(mesh, 4, 3, 3, 3)
    x, conv, blur = spread(mesh, whole, 2), distributed.conv, distributed.gaussian_blur
    y = conv(x, w)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    is_last = mesh.get_local_rank() == mesh.size() - 1
    short = x.to_local()[:, :, int(is_last) :]  # the other ranks see nothing amiss
    misshapen = DTensor.from_local(short, mesh, [Shard(2)], shape=x.shape, stride=x.stride())
    unsized = DTensor.from_local(short, mesh, [Shard(2)])
    square, convolved = w[:3], functools.partial(conv, x)
    learned = w.clone().requires_grad_()
    # Only the last shard is thin, and only its neighbour would notice by itself.
    uneven = spread(mesh, random(mesh, {2: 5, 3: 7}[mesh.size()]), 0)
    for error, message, call in (
        (ValueError, "thinner than its halo", lambda: conv(x, w, padding="same", dilation=(7, 1))),
        (ValueError, "thinner than its halo", lambda: blur(x, sigma=3, layout="NCHW")),
        (ValueError, "thinner than its halo", lambda: blur(uneven, 7, padding_mode="zeros")),
        (TypeError, "input is a Tensor; pass a DTensor", lambda: conv(whole, w)),
        (TypeError, "input is a list; pass a DTensor", lambda: blur([x], 3)),
        (ValueError, "redistribute it to one Shard", lambda: conv(spread(mesh, whole), w)),
        (ValueError, "redistribute it to one Shard", lambda: conv(partial, w)),
        (ValueError, "the C of NCHW", lambda: conv(spread(mesh, whole, 1), w)),
        (ValueError, "the F of NCFW", lambda: blur(x, 3, layout="NCFW")),
        (ValueError, "as torch.chunk does", lambda: conv(misshapen, w)),
        (ValueError, "disagree about the shape of input", lambda: conv(unsized, w, stride=2)),
        (ValueError, "disagree about the shape of input", lambda: blur(unsized, 3, layout="NCHW")),
        (ValueError, "shape of residual", lambda: conv(x, square, padding=1, residual=unsized)),
        (ValueError, "out of shape", lambda: blur(x, 3, layout="NCHW", out=misshapen)),
        (ValueError, "weight has placements", lambda: conv(x, spread(mesh, w, 0))),
        (TypeError, "weight is a NoneType", lambda: conv(x, None)),
        (ValueError, r"\(2, 3, 12, 6\) has 3 channels", lambda: conv(x, w[:, :2])),
        (TypeError, "weight is torch.float32", lambda: conv(x, w.float())),
        (ValueError, "activation='tanh'", lambda: conv(x, w, activation="tanh")),
        (ValueError, "pass odd sizes", lambda: blur(x, 4, layout="NCHW")),
        (ValueError, "pass one that broadcasts", lambda: conv(x, w, residual=x)),
        (
            ValueError,
            "residual has placements",
            lambda: conv(x, w, residual=spread(mesh, y.full_tensor(), 3)),
        ),
        (TypeError, "out is a Tensor", lambda: conv(x, w, out=whole)),
        (ValueError, "out has shape", lambda: conv(x, w, out=x)),
        (TypeError, "out is torch.float32", lambda: conv(x, w, out=y.float())),
        (ValueError, "cannot record gradients", lambda: conv(x, learned, out=y)),
        (RuntimeError, "nor torch.func", lambda: torch.func.jvp(convolved, (w,), (w,))),
        (RuntimeError, "nor torch.func", lambda: torch.func.grad(convolved)(w)),
        (
            RuntimeError,
            "first derivatives only",
            lambda: torch.autograd.grad(conv(x, learned), learned, y, create_graph=True),
        ),
    ):
        with pytest.raises(error, match=message):
            call()
        # The ranks are still in step, and no stale halo stands in for a new one.
        factor = torch.randn(()).item()
        assert_same(conv(x * factor, w), convolt.conv(whole * factor, w), 2)
