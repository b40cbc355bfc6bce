"""The few calls of CUDA's driver that load and launch a kernel. They use the current context.

Triton's launcher would need a C compiler for each signature, and parse every argument and encode
every descriptor again at each launch.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p

from convolt.runtime.arguments import Descriptor

# Values of the enumerations in cuda.h.
_MAX_DYNAMIC_SHARED_BYTES = 8
_PREFER_SHARED = 1
_PROGRAMMATIC_SERIALIZATION = 6
_BITS_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by element size
_TF32_TYPE = 11  # which rounds, where the tensor cores would truncate
_PROMOTE_TO_128_BYTES = 2

_USUAL_SHARED_BYTES = 48 * 1024  # a kernel has to ask for more
_MAP_BYTES = 128  # and its alignment

# Drivers up to this one set a bit in the descriptor of a small tensor that can make TMA fault.
_LAST_FAULTY_DRIVER = 13010
_SMALL_TENSOR_BYTES = 2**17
_FAULTY_BIT = 1 << 21


class _Attribute(Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )

    @classmethod
    def of(cls, threads: int, shared_bytes: int, *, starts_early: bool) -> "LaunchConfig":
        early = ctypes.pointer(_Attribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
        return cls((1, 1, 1), (threads, 1, 1), shared_bytes, None, early, starts_early)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error(name, status)


def error(name: str, status: int) -> RuntimeError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


def load(binary: bytes, name: str, shared_bytes: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), binary)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    if shared_bytes > _USUAL_SHARED_BYTES:
        _call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def launcher(
    config: LaunchConfig, function: c_void_p, parameters: "ctypes.Array[c_void_p]"
) -> Callable[[], int]:
    """Each call launches with what they hold then, and returns a status. The driver copies them."""
    return functools.partial(library().cuLaunchKernelEx, byref(config), function, parameters, None)


@functools.cache
def _version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value


class TensorMaps:
    """TMA descriptors in host memory, each of the tensor that a variable points to."""

    def __init__(self) -> None:
        self._encoders: list[functools.partial[int]] = []
        self._movers: list[functools.partial[int]] = []
        self._faulty: list[ctypes.Array[c_uint64]] = []

    def __len__(self) -> int:
        return len(self._encoders)

    def add(
        self, descriptor: Descriptor, box: Sequence[int], swizzle: int, address: c_void_p
    ) -> int:
        """Returns where the descriptor lies."""
        view, itemsize = descriptor.view, descriptor.view.dtype.itemsize
        memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        start = -ctypes.addressof(memory) % _MAP_BYTES
        words = (c_uint64 * (_MAP_BYTES // 8)).from_buffer(memory, start)
        # The driver counts axes from the innermost, and takes no pitch for that one.
        encode = functools.partial(
            library().cuTensorMapEncodeTiled,
            words,
            _TF32_TYPE if descriptor.round_to_tf32 else _BITS_TYPES[itemsize],
            view.rank,
            address,
            (c_uint64 * view.rank)(*view.shape[::-1]),
            (c_uint64 * view.rank)(*(itemsize * stride for stride in view.strides[-2::-1])),
            (c_uint * view.rank)(*box[::-1]),
            (c_uint * view.rank)(*(1,) * view.rank),
            0,  # not interleaved
            swizzle,
            _PROMOTE_TO_128_BYTES,
            0,  # zeros lie outside
        )
        self._encoders.append(encode)
        self._movers.append(functools.partial(library().cuTensorMapReplaceAddress, words, address))
        if (view.reach + 1) * itemsize < _SMALL_TENSOR_BYTES and _version() <= _LAST_FAULTY_DRIVER:
            self._faulty.append(words)
        return ctypes.addressof(words)

    def update(self, *, anew: bool) -> None:
        """Once the addresses have changed. To move a descriptor is quicker than to encode it."""
        for write in self._encoders if anew else self._movers:
            if status := write():
                raise error(write.func.__name__, status)
        for words in self._faulty:
            words[1] &= ~_FAULTY_BIT
