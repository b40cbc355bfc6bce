"""Run the kernels on the GPU if there is one, and in Triton's interpreter otherwise."""

import dataclasses
import gc
import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    """Spare the interpreter the two things that take most of its time.

    It patches the language anew at each call of a helper, although the launch has done so, and it
    works out overflow checks that it then never applies.
    """
    if HAS_GPU:
        return
    from triton.runtime import interpreter

    patching_call = interpreter.InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn.__module__.startswith("convolt."):
            return function.rewrite()(*args, **kwargs)
        return patching_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session", autouse=True)
def _remembered_types():
    """The interpreter works out a NumPy dtype and the type of a shape anew for every operation."""
    if HAS_GPU:
        return
    from triton.language import core
    from triton.runtime import interpreter

    numpy_dtype, tuple_type = interpreter._get_np_dtype, core._type_for_tuple_values
    dtypes, shapes = {}, {}

    def remembered_dtype(dtype):
        name = dtype.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, numpy_dtype(dtype))

    def remembered_shape(values, fields=None):
        key = tuple([(type(each), getattr(each, "value", each)) for each in values])
        if fields is not None or any(type(length) is not int for _, length in key):
            return tuple_type(values, fields)
        return shapes[key] if key in shapes else shapes.setdefault(key, tuple_type(values))

    interpreter._get_np_dtype, core._type_for_tuple_values = remembered_dtype, remembered_shape


@pytest.fixture(scope="session", autouse=True)
def _boolean_masks():
    """The interpreter spreads a scalar comparison as integers, which Triton 3.9's then refuses."""
    if HAS_GPU:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def keeping_booleans(builder, tile_type, scalar):
        is_boolean = scalar.data.dtype == bool
        return splat(
            builder, tile_type, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar
        )

    InterpreterBuilder.create_splat = keeping_booleans


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")


# Large grids, which take most of the time where kernels are interpreted or cross-compiled.
SAMPLED = (
    "api/test_autocast.py",
    "api/test_megengine_grids.py",
    "api/test_out.py",
    "api/test_passes.py",
    "api/test_upsample.py",
    "causal/test_kernels.py",
    "deform/test_footprints.py",
    "deform/test_results.py",
    "device/test_copies.py",
    "filters/test_triton.py",
    "fused/test_eight_bits.py",
    "fused/test_epilogues.py",
    "fused/test_padding_in_place.py",
    "kernels/test_compiling.py",
    "kernels/test_depthwise.py",
    "kernels/test_im2col.py",
    "kernels/test_narrow.py",
    "kernels/test_nonfinite.py",
    "kernels/test_random_layers.py",
    "kernels/test_paths.py",
    "kernels/test_strip_gemm.py",
    "kernels/test_tilings.py",
    "kernels/test_winograd.py",
    "nn/test_blocks.py",
    "nn/test_compiled_blocks.py",
    "nn/test_norms.py",
    "nn/test_precision.py",
    "nn/test_replays.py",
    "nn/test_strides.py",
    "norm/test_kernels.py",
    "patches/test_patches.py",
    "pooling/test_pooling.py",
)


def pytest_collection_modifyitems(config, items):
    """Without a GPU, a run that names no path takes a fixed quarter of each large grid."""
    if HAS_GPU or config.args_source is not pytest.Config.ArgsSource.TESTPATHS:
        return
    for item in items:
        is_in_grid = hasattr(item, "callspec") and item.path.as_posix().endswith(SAMPLED)
        if is_in_grid and zlib.crc32(item.name.encode()) % 12 not in (0, 3, 6):
            item.add_marker(pytest.mark.skip(reason="not sampled; `pytest tests` runs it"))


def pytest_collection_finish():
    """Spare the garbage collector torch's objects and pytest's, which it would visit for ever."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _memory_returned(request):
    """Other test processes share the GPU, and some of the tests that need it take a quarter."""
    yield
    if request.node.get_closest_marker("gpu"):
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Gives a build's shared memory and PTX, from a process in which Triton does not interpret."""
    from convolution.kernels.kernel_cases import (
        shared_bytes_and_ptx,  # once the interpreter is chosen
    )

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.delenv("TRITON_STORE_BINARY_ONLY", raising=False)
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            pool.submit(int).result()  # starts the process
        yield lambda build: pool.submit(shared_bytes_and_ptx, build).result()


@pytest.fixture(autouse=True)
def _repeatable_and_exact(monkeypatch):
    """Seed every test, and keep float32 exact unless a test asks for TF32."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def fresh_plans():
    """For a test that changes what the planners see."""
    from convolt.core.plans import forget_plans  # once the interpreter is chosen

    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def without_interpreter(monkeypatch, fresh_plans):
    """A CPU then runs what it does for users. The interpreter is slow, and serves one thread."""
    from convolt.core.devices import describe  # once the interpreter is chosen

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    describe.cache_clear()
    yield
    describe.cache_clear()


@pytest.fixture
def blurred_by_torch(monkeypatch, device, fresh_plans):
    """For tests of the tools, most of whose time Triton's interpreter would take."""
    from convolt.filters import select  # once the interpreter is chosen

    if device.type == "cpu":
        kept = [each for each in select.ALGORITHMS if each.name == "torch"]
        monkeypatch.setattr(select, "ALGORITHMS", kept)


@pytest.fixture
def onednn_takes_epilogues(monkeypatch):
    """By default a CPU joins no convolution, and a test of joined ones would see none."""
    from convolt.nn import chains

    declines = chains._may_decline
    monkeypatch.setattr(chains, "_may_decline", lambda layer, x: x.is_cuda and declines(layer, x))
