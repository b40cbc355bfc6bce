"""Checks that the tests of layers and of `accelerate` share."""

import collections
import contextlib
import copy
import io

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import convolt


class _Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.libraries = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "conv" in func.__name__ or func.namespace == "convolt":
            self.libraries.add(func.namespace)
        return func(*args, **(kwargs or {}))


def convolves_with(model, *args, **kwargs):
    """Whose convolutions a call of the model runs: a subset of {"convolt", "aten"}."""
    with _Convolutions() as seen:
        model(*args, **kwargs)
    return seen.libraries


def our_passes(model, *args):
    """How many passes of ours an eager call runs. Unlike a mode, the profiler changes no path."""
    with (
        convolt.options(vendor=False),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        model(*args)
    return sum(event.name.startswith("convolt.") for event in profile.events())


@contextlib.contextmanager
def on_our_kernels():
    """By default a CPU, or a small layer, runs on torch, which would be compared with itself."""
    with convolt.options(vendor=False), torch.autograd.profiler.profile() as profile:
        yield
    names = {event.name for event in profile.function_events}
    assert any(name.startswith("convolt.") for name in names)
    assert names.isdisjoint({"aten::convolution", "aten::convolution_backward"})


def _through_numpy(tensor):
    if tensor.is_cuda:  # DLPack shares its memory as NumPy does a CPU's
        torch.from_dlpack(tensor.detach()).mul_(2).add_(0.5)
    else:
        array = tensor.detach().numpy()
        array[...] = 2 * array + 0.5


def _as_adapters_merge(tensor):
    tensor.data += tensor.data + 0.5


# Ways to turn `t` into `2 * t + 0.5` that leave the tensor's version as it is.
WRITES = {
    "in place": _as_adapters_merge,
    "new data": lambda tensor: setattr(tensor, "data", 2 * tensor.data + 0.5),
    "shared memory": _through_numpy,
}


def in_float64(model):
    """An independent copy on the CPU, to serve as the reference."""
    return copy.deepcopy(model).to("cpu", torch.float64)


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def is_channels_last(tensor):
    return tensor.movedim(1, -1).is_contiguous()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.to("cpu", torch.float64), expected, rtol=1e-4, atol=1e-4)


def assert_matches(model, reference, x, **kwargs):
    """The output and all gradients equal those of the float64 reference model."""
    x = x.detach().requires_grad_()
    x64 = x.detach().to("cpu", torch.float64).requires_grad_()
    y, y64 = model(x, **kwargs), reference(x64, **kwargs)
    assert_close(y, y64)

    grad_y = torch.randn_like(y64)
    actual = torch.autograd.grad(y, [x, *model.parameters()], grad_y.to(y))
    expected = torch.autograd.grad(y64, [x64, *reference.parameters()], grad_y)
    for gradient, gradient64 in zip(actual, expected, strict=True):
        assert_close(gradient, gradient64)


def twins(model, device, **options):
    """An accelerated copy and the model itself. Every bias and statistic is made to count."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and (tensor.dim() < 4 or "weight" not in name):
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
    model.to(device)
    return convolt.accelerate(copy.deepcopy(model), **options), model


@contextlib.contextmanager
def operators_of():
    """Counts, by name, what runs in the block on our kernels and on torch's."""
    counts = collections.Counter()
    with convolt.options(vendor=False), torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(event.name.partition(" ")[0] for event in profile.function_events)


def assert_same_run(ours, theirs, x, *args, tolerance=2e-4):
    """Results, strides, buffers, the input afterwards, and any gradients. Gives what ran."""

    def run(model):
        leaf = x.clone().requires_grad_(torch.is_grad_enabled())
        input = leaf.clone()
        results = torch.utils._pytree.tree_leaves(model(input, *copy.deepcopy(args)))
        sources = [leaf, *(each for each in model.parameters() if each.requires_grad)]
        grads = ()
        if leaf.requires_grad:
            loss = sum(each.float().mul(3).sin().sum() for each in results)
            grads = torch.autograd.grad(loss, sources, materialize_grads=True)
        return [each.stride() for each in results], [*results, input, *model.buffers()], grads

    with operators_of() as ran:
        strides, values, grads = run(ours)
    expected = run(theirs)
    assert strides == expected[0]
    for found, wanted in ((values, expected[1]), (grads, expected[2])):
        scale = max((each.abs().max().item() for each in wanted), default=0)
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance * scale)
    return ran
