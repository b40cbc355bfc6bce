"""NumPy, CuPy and JAX arrays, through every operator."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import convolt
from convolution.api.checks import raises

pytestmark = pytest.mark.usefixtures("on_a_quick_algorithm")

X, W, BIAS, Y = (
    np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for shape in [(2, 3, 5, 6), (4, 3, 2, 2), (4,), (2, 4, 4, 5)]
)
CALLS = {
    "conv": lambda to: convolt.conv(to(X), to(W), to(BIAS)),
    "conv2d": lambda to: convolt.conv2d(to(X), to(W), padding=1),
    "conv_transpose": lambda to: convolt.conv_transpose(to(Y), to(W)),
    "conv_input": lambda to: convolt.grad.conv_input(X.shape, to(W), to(Y)),
    "conv_weight": lambda to: convolt.grad.conv_weight(to(X), W.shape, to(Y)),
    "to_channels_last": lambda to: convolt.to_channels_last(to(X)),
    "to_channels_first": lambda to: convolt.to_channels_first(to(X)),
    "conv plan": lambda to: convolt.plan(convolt.conv, to(X), to(W), to(BIAS))(to(-X), to(W)),
    "blur": lambda to: convolt.gaussian_blur(to(X), 3, to(abs(BIAS[:2])), layout="NCHW"),
    "separable": lambda to: convolt.separable_filter(to(X[0, 0]), [to(BIAS), to(BIAS[1:])]),
    "list": lambda to: convolt.laplacian([to(X[0, 0, :3, :3]), to(Y[0, 0])])[1],
    "filter plan": lambda to: convolt.plan(convolt.laplacian, to(BIAS))(to(-BIAS)),
}


@pytest.fixture(params=["numpy", "cupy", "jax.numpy"])
def library(request, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    return pytest.importorskip(request.param)


@pytest.fixture(params=["numpy", "cupy"])
def strided_library(request):
    return pytest.importorskip(request.param)


def assert_close(array, tensor):
    np.testing.assert_allclose(array.tolist(), tensor.numpy(), atol=1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_the_same_kind_comes_back(name, library):
    result = CALLS[name](library.asarray)
    assert type(result) is type(library.asarray(X))
    assert_close(result, CALLS[name](torch.tensor))


@pytest.mark.parametrize("name", CALLS)
def test_negative_strides(name, strided_library):
    def reversed_twice(array):
        return strided_library.asarray(array[..., ::-1].copy())[..., ::-1]

    assert_close(CALLS[name](reversed_twice), CALLS[name](torch.tensor))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [read_only, unaligned, in_records, lambda a: a.astype(">f4")])
@pytest.mark.parametrize("name", ["conv", "blur"])
def test_odd_numpy_arrays(name, form):
    assert_close(CALLS[name](form), CALLS[name](torch.tensor))


def test_nothing_is_copied():
    for array in (X, read_only(X)):
        assert np.shares_memory(convolt.to_channels_first(array), array)
    assert convolt.to_channels_last(X).strides[1] == X.itemsize


@pytest.mark.parametrize("step", [1, -1, 2])
def test_out(step, strided_library):
    def target(shape):
        return strided_library.zeros((*shape[:-1], shape[-1] * abs(step)), "float32")[..., ::step]

    x, w, out = strided_library.asarray(X), strided_library.asarray(W), target(Y.shape)
    assert convolt.conv(x, w, out=out) is out
    assert_close(out, convolt.conv(torch.tensor(X), torch.tensor(W)))
    outs = [target((5, 6)), target((5, 6))]
    assert convolt.laplacian([x[0, 0], x[1, 1]], out=outs) is outs
    assert_close(outs[1], convolt.laplacian(torch.tensor(X[1, 1])))


def test_kinds_may_be_mixed():
    weight, exact = torch.tensor(W, requires_grad=True), CALLS["conv2d"](torch.tensor)
    assert_close(convolt.conv(X, weight, padding=1), exact)
    assert torch.equal(convolt.conv(torch.tensor(X), W, padding=1), exact)
    out = np.empty(exact.shape, np.float32)
    assert_close(convolt.conv(torch.tensor(X), torch.tensor(W), padding=1, out=out), exact)
    assert convolt.laplacian(BIAS, out_dtype=np.int16).dtype == np.int16


def test_what_cannot_be_written_or_passed():
    with raises(ValueError, "out is a read-only"):
        convolt.laplacian(BIAS, out=read_only(BIAS))
    with raises(TypeError, "input is an array of object"):
        convolt.laplacian(BIAS.astype(object))
    with raises(TypeError, "NumPy has no bfloat16"):
        convolt.laplacian(BIAS, out_dtype=torch.bfloat16)


@pytest.mark.parametrize("library", ["jax.numpy"], indirect=True)
def test_jax_arrays_are_never_written(library):
    with raises(ValueError, "out is a read-only"):
        convolt.laplacian(library.asarray(BIAS), out=library.asarray(BIAS))


@pytest.mark.gpu
def test_cupy_and_torch_on_different_streams():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        x, out = cupy.zeros((2, 2048, 2048), "float32")
        for level in range(1, 4):
            for _ in range(50):
                x += 1
            torch.cuda._sleep(10**7)  # so that whoever does not wait for torch reads stale elements
            convolt.separable_filter(x, [[1]], out=out)
            assert (out == 50 * level).all()
            torch.cuda._sleep(10**7)
            assert (convolt.separable_filter(x, [[1]], scale=2) == 100 * level).all()


def test_neither_cupy_nor_jax_is_imported():
    code = (
        "import sys, numpy, convolt; convolt.to_channels_last(numpy.ones((2, 3, 4))); "
        "sys.exit(bool({'cupy', 'jax'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
