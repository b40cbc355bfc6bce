"""What holds for all operators alike."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import convolt
from convolution.api.checks import raises

pytestmark = pytest.mark.usefixtures("without_interpreter")


def batch_norm(x, weight, bias):
    """In inference, where samples are independent."""
    ones = torch.ones(4, device=x.device if isinstance(x, torch.Tensor) else None)
    return convolt.batch_norm(x, ones, ones, weight, bias)


IMAGE, WEIGHT = (2, 4, 6, 8), (4, 4, 3, 3)
# Each with the shapes of its tensors, the batch first.
OPERATORS = {
    "conv": (partial(convolt.conv, padding=1), [IMAGE, WEIGHT, (4,)]),
    "conv_transpose": (partial(convolt.conv_transpose, stride=2), [IMAGE, WEIGHT, (4,)]),
    "deform_conv": (partial(convolt.deform_conv, padding=1), [IMAGE, (2, 18, 6, 8), WEIGHT, (4,)]),
    "unfold": (partial(convolt.unfold, kernel_size=3), [IMAGE]),
    "fold": (partial(convolt.fold, output_size=(6, 8), kernel_size=3), [(2, 18, 24)]),
    "max_pool": (partial(convolt.max_pool, kernel_size=3, padding="same"), [IMAGE]),
    "avg_pool": (partial(convolt.avg_pool, kernel_size=3, padding="same"), [IMAGE]),
    "gaussian_blur": (partial(convolt.gaussian_blur, sigma=1.0, layout="NCHW"), [IMAGE]),
    "laplacian": (partial(convolt.laplacian, layout="NCHW"), [IMAGE]),
    "batch_norm": (batch_norm, [IMAGE, (4,), (4,)]),
    "group_norm": (lambda x, *affine: convolt.group_norm(x, 2, *affine), [IMAGE, (4,), (4,)]),
    "instance_norm": (lambda x, w: convolt.instance_norm(x, weight=w), [IMAGE, (4,)]),
    "channel_norm": (partial(convolt.channel_norm, activation="silu"), [IMAGE, (4,), (4,)]),
    "causal_conv1d_fn": (convolt.causal_conv1d_fn, [(2, 4, 8), (4, 3), (4,)]),
    "to_channels_last": (convolt.to_channels_last, [IMAGE]),
}


@pytest.fixture(params=OPERATORS)
def call(request, device):
    function, shapes = OPERATORS[request.param]
    with convolt.options(vendor=device.type == "cpu"):
        yield function, [torch.randn(shape, device=device) for shape in shapes]


def both_passes(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, result.detach())


def test_an_empty_batch(call):
    function, tensors = call
    batched = [each[:0] if len(each) == IMAGE[0] else each for each in tensors]
    result, *grads = both_passes(function, batched)
    assert result.shape == (0, *function(*tensors).shape[1:])
    assert all(map(torch.equal, grads, map(torch.zeros_like, batched)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_value_is_kept_and_stays_in_its_sample(value, call):
    function, tensors = call
    tensors[0][1, :, 2] = value
    result, grad, *_ = both_passes(function, tensors)
    for values in (result, grad):
        assert values[0].isfinite().all() and not values[1].isfinite().all()


def test_threads_and_streams_get_their_own_results(call, device):
    function, tensors = call
    inputs = [[each * (thread + 1) for each in tensors] for thread in range(4)]
    start, on_gpu = threading.Barrier(len(inputs)), device.type == "cuda"
    main = on_gpu and torch.cuda.current_stream()

    def work(own):
        stream = on_gpu and torch.cuda.Stream()
        if on_gpu:
            stream.wait_stream(main)
        with torch.cuda.stream(stream) if on_gpu else contextlib.nullcontext():
            start.wait()  # so that they also plan at once
            with convolt.options(vendor=not on_gpu):
                runs = [both_passes(function, own) for _ in range(3)]
            return [[each.cpu() for each in run] for run in runs]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for own, runs in zip(inputs, list(pool.map(work, inputs)), strict=True):
            alone = [each.cpu() for each in both_passes(function, own)]
            torch.testing.assert_close(runs, [alone] * 3, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name, (_, shapes) in OPERATORS.items() if shapes[1:]])
def test_a_tensor_of_another_kind_is_refused(name, device):
    function, shapes = OPERATORS[name]
    for odd in range(1, len(shapes)):
        tensors = [torch.ones(shape, device=device) for shape in shapes]
        for kind, error, word in ((torch.int64, TypeError, "int64"), ("meta", ValueError, "meta")):
            with raises(error, word):
                function(*tensors[:odd], tensors[odd].to(kind), *tensors[odd + 1 :])


X, W, HUGE = torch.ones(1, 2, 8, 8), torch.ones(2, 2, 3, 3), 2**70
ABSURD = [
    ("stride", lambda: convolt.conv(X, W, stride=HUGE)),
    ("stride", lambda: convolt.max_pool(X, 2, stride=2**31)),
    ("stride", lambda: convolt.deform_conv(X, torch.zeros(1, 18, 1, 1), W, stride=HUGE)),
    ("dilation", lambda: convolt.conv_transpose(X, W, dilation=2**40)),
    ("padding", lambda: convolt.unfold(X, 3, padding=HUGE)),
    ("repeats", lambda: convolt.conv(X[..., 0], W[..., 0], padding=2**30, padding_mode="reflect")),
    ("2**40", lambda: convolt.conv(X, W, padding=10**6)),
    ("2**40", lambda: convolt.conv_transpose(X, W, stride=10**6)),
    ("2**40", lambda: convolt.conv(X[..., :1, :1].expand(1, 2, 2**30, 2**30), W)),
    ("2**40", lambda: convolt.grad.conv_weight(X, (2, 2, 10**6, 10**6), X, padding="same")),
    ("2**40", lambda: convolt.unfold(X, 10**4, padding=10**4)),
    ("2**40", lambda: convolt.fold(torch.ones(1, 9, 1), (2**30, 2**30), 3, stride=2**30)),
    ("2**40", lambda: convolt.avg_pool(X, 10**6, stride=1, padding="same")),
    ("divisor_override", lambda: convolt.avg_pool(X, 2, divisor_override=HUGE)),
    ("sigma", lambda: convolt.gaussian_blur(X, sigma=1e12, layout="NCHW")),
]


@pytest.mark.parametrize(("word", "absurd"), ABSURD)
def test_absurd_sizes_are_refused(word, absurd):
    with raises(ValueError, word):
        absurd()


def test_a_first_call_may_come_after_the_main_thread_has_ended(device):
    script = f"""
import threading, torch, convolt
x = torch.ones(1, 2, 4, 4, device="{device}")
def late():
    threading.main_thread().join()
    with convolt.options(algorithm="direct"):
        print(convolt.conv(x, x).item())
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "32.0\n"


def test_importing_starts_nothing():
    heavy = {"triton", "numba", "filelock", "platformdirs", "typer", "torch._dynamo"}
    heavy |= {"convolt.convolution.select", "convolt.runtime.compiler", "sympy"}
    script = f"""
import sys, torch
before = set(sys.modules)
import convolt
assert not torch.cuda.is_initialized()
assert not (set(sys.modules) - before) & {heavy}, (set(sys.modules) - before) & {heavy}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_masked_operand_is_refused(name):
    function, shapes = OPERATORS[name]
    for masked in range(len(shapes)):
        arrays = [np.ones(shape, np.float32) for shape in shapes]
        arrays[masked] = np.ma.masked_array(arrays[masked], True)
        with raises(TypeError, "MaskedArray", "mask"):
            function(*arrays)


ROW, CUBE = np.ones(3, np.float32), np.ones((1, 1, 3), np.float32)
SQUARE, OFFSET = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 2, 1, 1), np.float32)
# Each is given the function that masks an array.
MASKED = {
    "input[1]": lambda m: convolt.gaussian_blur([ROW, m(ROW)], 3),
    "out": lambda m: convolt.conv(CUBE, CUBE, padding=1, out=m(CUBE)),
    "out[0]": lambda m: convolt.laplacian([ROW], out=[m(ROW)]),
    "residual": lambda m: convolt.conv(CUBE, CUBE, padding=1, residual=m(CUBE)),
    "grad_output": lambda m: convolt.grad.conv_weight(CUBE, (1, 1, 1), m(CUBE)),
    "mask": lambda m: convolt.deform_conv(SQUARE, OFFSET, SQUARE, mask=m(SQUARE)),
    "stride": lambda m: convolt.conv(CUBE, CUBE, stride=m(np.array(1))),
    "kernel_size": lambda m: convolt.max_pool(CUBE, m(np.array(1))),
    "windows": lambda m: convolt.separable_filter(ROW, m(ROW)),
    "windows, in a list": lambda m: convolt.separable_filter(ROW, [m(ROW)]),
    "windows, as taps": lambda m: convolt.separable_filter(ROW, [list(m(ROW))]),
    "scale": lambda m: convolt.separable_filter(ROW, ROW, scale=m(ROW[:1])),
    "sigma": lambda m: convolt.nn.GaussianBlur(3, m(ROW[:1]))(ROW),
    "input, planning": lambda m: convolt.plan(convolt.laplacian, m(ROW)),
    "input, of a plan": lambda m: convolt.plan(convolt.conv, CUBE, CUBE)(m(CUBE), CUBE),
}


@pytest.mark.parametrize("name", MASKED)
def test_any_other_masked_argument_is_refused(name):
    MASKED[name](np.copy)
    with raises(TypeError, name.partition(",")[0] + " is a Masked", "mask"):
        MASKED[name](lambda array: np.ma.masked_array(array, True))
