"""The GPU. This is the only module that calls CuPy, which it imports when a device is asked for."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from flattape.errors import ArgumentError, DeviceError, TapeMemoryError, describe
from flattape_kernels import cuda

_INSTALL = 'Install flattape with its "cuda" extra: pip install ".[cuda]" in its folder.'
_OLD_OR_NO_DRIVER, _STUB_DRIVER = 35, 34  # of cudaError_t

DeviceArray = Any


class Device:
    """The current CUDA device of whichever thread uses it."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._out_of_memory = cupy, cupy.cuda.memory.OutOfMemoryError
        self._kernels: dict[tuple[str, str, int], Any] = {}

    @property
    def number(self) -> int:
        return int(self._cupy.cuda.runtime.getDevice())

    def upload(self, *arrays: np.ndarray) -> list[DeviceArray]:
        """All of them or, if the device has no room, none."""
        with suppress(self._out_of_memory):  # its traceback would hold the arrays that did fit
            return [self._cupy.asarray(x, order="C", blocking=True) for x in arrays]
        raise _no_room(sum(x.nbytes for x in arrays))

    def zeros(self, count: int) -> DeviceArray:
        with suppress(self._out_of_memory):
            return self._cupy.zeros(count, np.float64)
        raise _no_room(8 * count)

    def download(self, array: DeviceArray) -> np.ndarray:
        return np.asarray(self._cupy.asnumpy(array))

    def kernel(self, file: str, name: str, index_bytes: int) -> Callable[..., None]:
        """A function of a number of blocks and the kernel's arguments, whose integers are int64."""
        key = file, name, index_bytes
        if key not in self._kernels:
            module = self._cupy.RawModule(code=cuda.source(file), options=cuda.options(index_bytes))
            try:
                self._kernels[key] = module.get_function(name)
            except Exception as error:
                cause = f"CuPy could not compile or load a kernel: {error}"
                raise DeviceError(describe(cause, _INSTALL)) from error
        kernel = self._kernels[key]

        def launch(n_blocks: int, *args: Any) -> None:
            typed = tuple(np.int64(x) if type(x) is int else x for x in args)
            kernel((n_blocks,), (cuda.BLOCK,), typed)

        return launch


def _no_room(n_bytes: int) -> TapeMemoryError:
    fix = 'Free some of its memory, record less with checkpoints, or use device="cpu".'
    return TapeMemoryError(describe(f"The GPU has no room for {n_bytes:,} more bytes.", fix))


def device_named(name: Any) -> Device | None:
    """None for the CPU."""
    if name is not None and not (isinstance(name, str) and name in ("cpu", "cuda")):
        raise ArgumentError(describe(f"device cannot be {name!r}.", 'Pass "cpu" or "cuda".'))
    if name != "cuda":
        return None
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise DeviceError(describe(f'device="cuda" needs CuPy: {error}', _INSTALL)) from error
    return _opened(cupy)


@cache
def _opened(cupy: Any) -> Device:
    try:
        count, reason = cupy.cuda.runtime.getDeviceCount(), "it counts none"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status in (_OLD_OR_NO_DRIVER, _STUB_DRIVER):
            cause = f'device="cuda" found no NVIDIA driver that is new enough: {error}'
            fix = "Install the driver for the CUDA version of your CuPy; nvidia-smi shows yours."
            raise DeviceError(describe(cause, fix)) from error
        count, reason = 0, str(error)
    if not count:
        cause = f'device="cuda" found a driver but no GPU that it can use: {reason}'
        fix = 'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device="cpu".'
        raise DeviceError(describe(cause, fix))
    return Device(cupy)
