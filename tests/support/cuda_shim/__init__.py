"""A stand-in for the few CuPy calls that flattape makes. It runs the real kernels on the CPU.

Unlike CuPy, it checks a kernel's arguments against its parameters.
"""

import ctypes
import re
import subprocess
import tempfile
import threading
import weakref
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numba.extending import get_cython_function_address
from scipy.special import cython_special

from tests.support.cuda_shim.arrays import DeviceArray

_HEADER = Path(__file__).with_name("threads.h")
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(\w+\) )?(\w+)")
_launching = threading.Lock()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class StandIn:
    """Takes the place of the module `cupy`."""

    ndarray, __version__ = DeviceArray, "stand-in"

    def __init__(self, edit=lambda code: code):
        """`edit` changes each source before it is compiled."""
        self._edit = edit
        self.seed = 0  # of the order in which threads run
        self.free_bytes = 1 << 40
        self.n_launches = self.n_products = self.bytes_up = self.bytes_down = 0
        runtime = SimpleNamespace(
            getDeviceCount=lambda: 1,
            getDevice=lambda: 0,
            getDeviceProperties=lambda number: {"name": b"the CPU shim"},
            driverGetVersion=lambda: 0,
            runtimeGetVersion=lambda: 0,
            CUDARuntimeError=CUDARuntimeError,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
        )

    def asarray(self, array, order="C", *, blocking):
        assert type(array) is np.ndarray and blocking, "the host may reuse its memory at once"
        self.bytes_up += array.nbytes
        return self.allocated(np.array(array, order=order))

    def zeros(self, count, dtype):
        return self.allocated(np.zeros(count, dtype))

    def empty(self, count, dtype):
        return self.allocated(np.full(count, -7e77, dtype))

    def asnumpy(self, array, out=None):
        self.bytes_down += array.memory.nbytes
        if out is None:
            return array.memory.copy()
        assert (out.shape, out.dtype) == (array.shape, array.dtype) and out.flags.c_contiguous
        out[...] = array.memory
        return out

    def copyto(self, target, source):
        np.copyto(target.memory, source.memory)

    def matmul(self, a, b, out):
        self.n_products += 1
        with np.errstate(all="ignore"):
            np.matmul(a.memory, b.memory, out=out.memory)

    def einsum(self, subscripts, a, b):
        self.n_products += 1
        return a.apply(np.einsum, subscripts, a, b)

    def argsort(self, keys, axis):
        if 3 * keys.memory.nbytes > self.free_bytes:
            raise MemoryError("std::bad_alloc")  # as Thrust does
        return keys.apply(np.argsort, keys, axis=axis, kind="stable")

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None)

    def RawModule(self, *, code, options):
        def get_function(name):
            return partial(self._launch, _compiled(self._edit(code), options), name)

        return SimpleNamespace(get_function=get_function)

    def allocated(self, memory):
        if memory.nbytes > self.free_bytes:
            raise OutOfMemoryError
        self.free_bytes -= memory.nbytes
        weakref.finalize(memory, self._free, memory.nbytes)
        return DeviceArray(self, memory)

    def _free(self, size):
        self.free_bytes += size

    def _launch(self, library, name, grid, block, args):
        parameters = library[f"parameters_of_{name}"]
        parameters.restype = ctypes.c_char_p
        expected, given = parameters().decode().split(), [_type_name(x) for x in args]
        if given != expected:
            raise TypeError(f"{name} takes {expected}, but got {given}.")
        (n_blocks,), (n_threads,) = grid, block
        assert 0 < n_blocks < 2**31 and 0 < n_threads <= 1024 and n_threads % 32 == 0
        cells = b"".join(_cell(x).tobytes().ljust(8, b"\0") for x in args)
        with _launching:
            self.n_launches += 1
            if not library[f"launch_{name}"](n_blocks, n_threads, cells, self.seed):
                raise RuntimeError(f"Not all threads of {name} reached a barrier or a shuffle.")


def _type_name(argument):
    if type(argument) is DeviceArray:
        assert argument.memory.flags.c_contiguous, "CuPy would ignore the strides"
        return "*" + argument.memory.dtype.str[1:]
    return argument.dtype.str[1:] if isinstance(argument, np.generic) else type(argument).__name__


def _cell(argument):
    return np.uint64(argument.memory.ctypes.data) if type(argument) is DeviceArray else argument


@cache
def _compiled(code, options):
    exports = "".join(f"\nEXPORT({name})" for name in _KERNEL.findall(code))
    flags = [x for x in options if x.startswith("-D")]
    flags += ["-ffp-contract=off"] * ("--fmad=false" in options)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-include", _HEADER, *flags]
        subprocess.run(
            [*command, "-xc++", "-", "-o", library], input=code + exports, text=True, check=True
        )
        loaded = ctypes.CDLL(library)
    for name in ("erfcx", "erfinv", "erfcinv", "ndtr", "ndtri"):  # CUDA has these, and C does not
        ctypes.c_void_p.in_dll(loaded, f"scipy_{name}").value = _real_function(name)
    return loaded


def _real_function(name):
    (symbol,) = [
        symbol
        for symbol, capsule in cython_special.__pyx_capi__.items()
        if re.fullmatch(rf"(__pyx_fuse_\d)?{name}", symbol) and '"double (double,' in repr(capsule)
    ]
    return get_cython_function_address(cython_special.__name__, symbol)
