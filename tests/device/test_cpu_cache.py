"""Numba's cache on disk: whatever is wrong with it costs a compile, and never the call."""

import ctypes
import errno
import functools
import importlib
import inspect

import numba
import numpy as np
import pytest
from numba.core import caching

from convolt.core.failures import KernelError
from convolt.device.cpu import compiler
from convolt.device.cpu.pointers import pointer_to

MARK = 0x1122334455667788


def write_mark(address):
    pointer_to(address, np.int64)[0] = MARK


def by_entry():
    return compiler.entry.__wrapped__(write_mark, numba.int64)


def by_callback():
    compiled = compiler.callback(write_mark, numba.int64)
    return lambda address: compiled.ctypes(address)


@pytest.fixture(params=[by_entry, by_callback])
def compiles(request, monkeypatch, tmp_path):
    """Builds the kernel as a new process would, checks it, and says whether that took a compile."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def build():
        with numba.core.event.install_recorder("numba:run_pass") as passes:
            run = request.param()
        result = ctypes.c_int64()
        run(ctypes.addressof(result))
        assert result.value == MARK
        return bool(passes.buffer)

    return build


def test_the_cache_misses_once_any_source_changes(compiles, monkeypatch):
    assert [compiles(), compiles()] == [True, False]
    monkeypatch.setattr(compiler, "_sources", lambda _: b"changed")
    assert compiles()


@pytest.mark.parametrize("changed", ["pooling.cpu", "device.cpu.casts", "core.geometry"])
def test_the_key_covers_all_that_a_kernel_imports(changed, monkeypatch):
    name, read = importlib.import_module("convolt.pooling.cpu").__name__, inspect.getsource
    before = compiler._sources(name)
    monkeypatch.setattr(compiler, "_sources", functools.cache(compiler._sources.__wrapped__))
    monkeypatch.setattr(
        inspect, "getsource", lambda m: read(m) + "#" * m.__name__.endswith(changed)
    )
    assert compiler._sources(name) != before


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(suffix, compiles, tmp_path):
    assert compiles()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[::-1]):
        path.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]


def test_damaged_machine_code_never_runs(compiles, tmp_path):
    assert compiles()
    (path,) = tmp_path.rglob("*.nbc")
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1  # it still unpickles
    path.write_bytes(damaged)
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    ("owner", "method", "code"),
    [
        (caching.IndexDataCacheFile, "_open_for_write", errno.ENOSPC),
        (caching.IndexDataCacheFile, "_load_index", errno.EACCES),
        (caching._CacheLocator, "ensure_cache_path", errno.EROFS),
    ],
    ids=["full", "unreadable", "read-only"],
)
def test_a_cache_that_cannot_be_used_is_passed_over(owner, method, code, compiles, monkeypatch):
    def refuse(*_):
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(owner, method, refuse)
    assert [compiles(), compiles()] == [True, True]


def test_a_failed_compile_is_the_error_on_which_calls_fall_back():
    with pytest.raises(KernelError, match="compile write_mark with Numba"):
        compiler.callback(write_mark, numba.types.unicode_type)


def test_calls_also_fall_back_if_a_kernels_source_cannot_be_read(monkeypatch):
    def refuse(_):
        raise OSError("could not get source code")

    monkeypatch.setattr(compiler, "_sources", refuse)
    with pytest.raises(KernelError, match="could not get source code"):
        by_callback()
