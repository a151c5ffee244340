"""Whose code a function is, which decides when it is lifted."""

import os
import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any

from flattape.errors import is_installed

_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
# These parts of the standard library pass the user's values and functions along.
_STANDARD_BUT_LIFTED = {
    *("collections", "contextlib", "copy", "copyreg", "dataclasses", "functools", "heapq"),
    *("inspect", "random", "reprlib", "statistics", "typing"),
}
_NEVER_LIFTED = {"pandas", "numba", "llvmlite"}
_OURS = {"flattape", "flattape_kernels"}


class Origin(Enum):
    USER = auto()  # always lifted
    LIBRARY = auto()  # lifted if it can reach a traced value
    FAMILIAR = auto()  # likewise, and known to keep none of the user's arrays in its globals
    SEALED = auto()  # never lifted, and keeps none either
    OURS = auto()


@lru_cache(maxsize=4096)
def _origin(module: str, filename: str) -> Origin:
    package = module.partition(".")[0]
    if package in _OURS:
        return Origin.OURS
    if package in _NEVER_LIFTED:
        return Origin.SEALED
    if package in ("numpy", "scipy"):
        return Origin.FAMILIAR
    if is_installed(filename):
        return Origin.LIBRARY
    if package in sys.stdlib_module_names and filename.startswith(_STANDARD):
        return Origin.FAMILIAR if package in _STANDARD_BUT_LIFTED else Origin.SEALED
    return Origin.USER


def origin_of(function: FunctionType) -> Origin:
    return _origin(str(function.__globals__.get("__name__")), function.__code__.co_filename)


def origin_of_module(name: Any) -> Origin:
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name in sys.stdlib_module_names and filename is None:  # built into the interpreter
        return Origin.SEALED
    return _origin(str(name), str(filename))


def may_keep_arrays(origin: Origin) -> bool:
    return origin is Origin.USER or origin is Origin.LIBRARY
