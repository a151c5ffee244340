"""Runs work on the GPU. Only this module calls CuPy, and imports it when a device is asked for."""

import re
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from sys import modules
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, TypeVarTuple
from weakref import WeakSet

import numpy as np

from flattape.errors import (
    ArgumentError,
    DeviceError,
    DeviceWarning,
    Line,
    TapeMemoryError,
    describe,
    user_line,
)
from flattape_kernels import cuda

if TYPE_CHECKING:
    from cupy import RawKernel, ndarray

    DeviceArray: TypeAlias = ndarray
else:

    class DeviceArray:
        """The name of CuPy's `ndarray` in annotations, which must not import CuPy."""


_INSTALL = 'Install flattape with its "cuda" extra: pip install ".[cuda]" in its folder.'
_OLD_OR_NO_DRIVER, _STUB_DRIVER = 35, 34  # of cudaError_t
# How Thrust, cuBLAS, the driver and the runtime say that memory is full.
_FULL = re.compile("bad_alloc|ALLOC_FAILED|OUT_OF_MEMORY|cudaErrorMemoryAllocation")
# By the model in docs/gpu.md, a level costs the device as much as this many edges cost the CPU.
_EDGES_PER_LEVEL = 400
_LEVELS_PER_TRIP = 30  # what a trip to the host and back costs
_DEEP_FROM = 100  # levels; shallower work gets no warning

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class ResidentPlan(Protocol):
    """A plan that keeps memory on the device between its runs."""

    def give_way(self) -> bool:
        """Free the memory that no run is using, and say whether there was any."""


resident_plans: WeakSet[ResidentPlan] = WeakSet()
_warned_lines: set[Line] = set()


class NoRoomError(TapeMemoryError, DeviceError):
    """The GPU's memory is full."""


def _explained(
    method: Callable[["Device", *Arguments], Result],
) -> Callable[["Device", *Arguments], Result]:
    """Make a method raise CuPy's errors as flattape's, so that no replay blames the function."""

    @wraps(method)
    def call(self: "Device", *args: *Arguments) -> Result:
        try:
            return method(self, *args)
        except Exception as error:
            is_full = isinstance(error, self._cupy.cuda.memory.OutOfMemoryError)
            if not (is_full or _FULL.search(str(error))):
                cause = f"CuPy has failed ({type(error).__name__}: {error})."
                fix = f"If a compiler or a library is missing: {_INSTALL}"
                raise DeviceError(describe(cause, fix)) from error
            cause = f"The GPU has no room. {error}"  # the traceback would hold what did fit
        self._cupy.get_default_memory_pool().free_all_blocks()  # for what allocates outside it
        fix = 'Free some of its memory, give it less at a time, or use device="cpu".'
        raise NoRoomError(describe(cause, fix))

    return call


class Device:
    """The current CUDA device and stream of whichever thread uses it."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy
        self._kernels: dict[tuple[str, str], RawKernel] = {}

    @property
    def number(self) -> int:
        """Return CUDA's number for this thread's current device."""
        return int(self._cupy.cuda.runtime.getDevice())

    @_explained
    def upload(self, *arrays: np.ndarray) -> list[DeviceArray]:
        """Copy the arrays to the device: all of them or, if it has no room, none."""
        return [self._cupy.asarray(x, order="C", blocking=True) for x in arrays]

    @_explained
    def zeros(self, count: int) -> DeviceArray:
        return self._cupy.zeros(count, np.float64)

    @_explained
    def empty(self, count: int) -> DeviceArray:
        return self._cupy.empty(count, np.float64)

    @_explained
    def download(self, array: DeviceArray) -> np.ndarray:
        return np.asarray(self._cupy.asnumpy(array))

    @_explained
    def move(self, source: DeviceArray | np.ndarray, target: DeviceArray | np.ndarray) -> None:
        """Copy `source` into `target`, floats of the same shape. One of them may be on the host."""
        if not target.size:
            return
        if type(target) is np.ndarray:
            self._cupy.asnumpy(source, out=target)
        elif type(source) is not np.ndarray:
            self._cupy.copyto(target, source)
        elif target.flags.c_contiguous:
            target.set(np.asarray(source, np.float64))  # type: ignore[union-attr]
        else:
            floats = np.asarray(source, np.float64)  # the device would flush a tiny float32
            self._cupy.copyto(target, self._cupy.asarray(floats, order="C", blocking=True))

    @_explained
    def any(self, array: DeviceArray) -> bool:
        return bool(array.any())

    @_explained
    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        self._cupy.matmul(a, b, out=out)

    @_explained
    def einsum(self, subscripts: str, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        self._cupy.copyto(out, self._cupy.einsum(subscripts, a, b))

    @_explained
    def argsort(self, keys: DeviceArray, out: DeviceArray) -> None:
        """Write to `out` the order that sorts `keys` along the first axis. The sort is stable."""
        self._cupy.copyto(out, self._cupy.argsort(keys, axis=0))

    @_explained
    def wait(self) -> None:
        """Wait until the device has done all the work of the current stream."""
        self._cupy.cuda.get_current_stream().synchronize()

    @_explained
    def kernel(self, code: str, name: str) -> Callable[..., None]:
        """Compile the kernel `name` of `code`, once, and return a function that launches it.

        That function takes a number of thread blocks, then the kernel's arguments. It passes
        integers as int64.
        """
        if (code, name) not in self._kernels:
            module = self._cupy.RawModule(code=code, options=cuda.OPTIONS)
            self._kernels[code, name] = module.get_function(name)
        return partial(self._launch, self._kernels[code, name])

    @_explained
    def _launch(self, kernel: "RawKernel", n_thread_blocks: int, *args: DeviceArray | int) -> None:
        kernel(
            (n_thread_blocks,),
            (cuda.THREAD_BLOCK,),
            tuple(np.int64(x) if type(x) is int else x for x in args),
        )


def is_cupy_loaded() -> bool:
    return "cupy" in modules


def is_on_device(value: object) -> bool:
    """Say whether a value is an array of CuPy's, without importing CuPy."""
    return type(value) is getattr(modules.get("cupy"), "ndarray", None)


def axis_order(array: DeviceArray) -> list[int]:
    """Return an array's axes, from the slowest in memory to the fastest."""
    axes = range(array.ndim)
    return (
        list(axes)
        if array.flags.c_contiguous
        else sorted(axes, key=lambda i: -abs(array.strides[i]))
    )


def template_of(array: DeviceArray) -> np.ndarray:
    """Return an unfilled array on the host, with the shape and the order of axes of `array`."""
    order = axis_order(array)
    return np.empty([array.shape[i] for i in order], bool).transpose(np.argsort(order).tolist())


def is_device_error(error: BaseException) -> bool:
    """Say whether an error comes from the GPU, and not from the user's function.

    CuPy's own `OutOfMemoryError` counts: its arrays also allocate outside `Device`, as when they
    are indexed.
    """
    is_full = is_cupy_loaded() and type(error).__name__ == "OutOfMemoryError"
    return is_full or isinstance(error, DeviceError | DeviceWarning)


def making_room(work: Callable[[], Result]) -> Result:
    """Return `work()`. If the device is full, free what plans keep between runs, and try again."""
    while True:
        try:
            return work()
        except NoRoomError as error:  # its traceback holds the memory that it did get
            message = str(error)
        if not [plan for plan in list(resident_plans) if plan.give_way()]:
            raise NoRoomError(message)


def warn_once(cause: str, fix: str) -> None:
    """Give a `DeviceWarning`, once for each line of the user's."""
    if (line := user_line()) not in _warned_lines:
        _warned_lines.add(line)
        warnings.warn_explicit(describe(cause, fix, line), DeviceWarning, *line)


def warn_if_narrow(what: str, unit: str, n_units: int, n_levels: int, n_trips: int) -> None:
    """Warn if a tape or a plan has too little work in each level to gain from a GPU."""
    depth = n_levels + _LEVELS_PER_TRIP * n_trips
    if depth >= _DEEP_FROM and n_units < _EDGES_PER_LEVEL * depth:
        cause = (
            f"This {what} is too deep and narrow to gain from a GPU: it has {n_units:,} {unit} "
            f"in {n_levels:,} levels, and {n_trips:,} steps on the host. "
            "Those run one after another."
        )
        warn_once(cause, 'Use device="cpu".')


def device_named(name: object) -> Device | None:
    """Return the GPU for "cuda", and None for "cpu" or None. Refuse any other name."""
    if name is not None and not (isinstance(name, str) and name in ("cpu", "cuda")):
        raise ArgumentError(describe(f"device cannot be {name!r}.", 'Pass "cpu" or "cuda".'))
    return cuda_device() if name == "cuda" else None


def cuda_device() -> Device:
    """Import CuPy and return the device, or raise a `DeviceError` that says what is missing."""
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise DeviceError(describe(f'device="cuda" needs CuPy: {error}', _INSTALL)) from error
    return _opened(cupy)


@cache
def _opened(cupy: ModuleType) -> Device:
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
