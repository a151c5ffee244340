"""Settings for the tapes that a thread records and sweeps."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from flattape.device import Device, device_named
from flattape.errors import ArgumentError, describe


class Settings(NamedTuple):
    """The options of `config`, checked and in the form in which recordings read them."""

    index_bytes: int = 4
    max_bytes: int | None = None  # None: half the memory available to the process
    device: Device | None = None  # None: the CPU
    debug_nans: bool = False
    probe: bool = True


DEFAULTS = Settings()
_SETTINGS = ContextVar("flattape_settings", default=DEFAULTS)
current_settings = _SETTINGS.get

# How many uses of `config` are open in any thread. If none is, compiled code need not ask Python.
open_configs = np.zeros(1, np.int64)
_counting = threading.Lock()


def options_in_force() -> dict[str, Any]:
    """Return the arguments with which `config` sets these settings in another thread or process.

    The dict is empty if nothing has been set.
    """
    settings = current_settings()
    return (
        {}
        if settings is DEFAULTS
        else {
            "index_dtype": f"i{settings.index_bytes}",
            "max_bytes": settings.max_bytes,
            "device": settings.device and "cuda",
            "debug_nans": settings.debug_nans,
            "probe": settings.probe,
        }
    )


def settings_with(
    index_dtype: DTypeLike | EllipsisType,
    max_bytes: int | EllipsisType | None,
    device: str | EllipsisType | None = ...,
    debug_nans: bool | EllipsisType = ...,
    probe: bool | EllipsisType = ...,
) -> Settings:
    """Return the current settings, changed where an argument is not `...`."""
    settings = current_settings()
    if index_dtype is not ...:
        settings = settings._replace(index_bytes=_index_bytes(index_dtype))
    if max_bytes is not ...:
        settings = settings._replace(max_bytes=None if max_bytes is None else _count(max_bytes))
    if device is not ...:
        settings = settings._replace(device=device_named(device))
    if debug_nans is not ...:
        settings = settings._replace(debug_nans=_flag("debug_nans", debug_nans))
    if probe is not ...:
        settings = settings._replace(probe=_flag("probe", probe))
    return settings


@contextmanager
def config(
    *,
    max_bytes: int | EllipsisType | None = ...,
    index_dtype: DTypeLike | EllipsisType = ...,
    device: str | EllipsisType | None = ...,
    debug_nans: bool | EllipsisType = ...,
    probe: bool | EllipsisType = ...,
) -> Iterator[None]:
    """Change how this thread records and sweeps tapes, until the `with` statement ends.

    `max_bytes` bounds the size of each tape; `None` means half the memory available to the
    process. `index_dtype` is `np.int32` or `np.int64`. `device` is "cpu" or "cuda", where reverse
    sweeps and plans run. With `debug_nans`, a derivative that is not finite raises an error that
    says where that began. With `probe=False`, a function runs exactly once, and its derivative at a
    tie is that of the path taken. An omitted option keeps its value.
    """
    token = _SETTINGS.set(settings_with(index_dtype, max_bytes, device, debug_nans, probe))
    with _counting:
        open_configs[0] += 1
    try:
        yield
    finally:
        with _counting:
            open_configs[0] -= 1
        _SETTINGS.reset(token)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(describe(f"{name} cannot be {value!r}.", "Pass True or False."))
    return bool(value)


def _index_bytes(index_dtype: DTypeLike) -> int:
    try:
        dtype = np.dtype(index_dtype)
    except (TypeError, ValueError):
        pass
    else:
        if dtype in (np.int32, np.int64):
            return dtype.itemsize
    raise ArgumentError(
        describe(f"index_dtype cannot be {index_dtype!r}.", "Pass np.int32 or np.int64.")
    )


def _count(max_bytes: SupportsIndex | float) -> int:
    try:
        count = int(max_bytes) if isinstance(max_bytes, float) else operator.index(max_bytes)
    except (TypeError, ValueError, OverflowError):
        count = 0
    if count <= 0 or isinstance(max_bytes, bool):
        fix = "Pass a positive number of bytes, or None for the default."
        raise ArgumentError(describe(f"max_bytes cannot be {max_bytes!r}.", fix))
    return count
