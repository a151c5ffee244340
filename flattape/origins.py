"""Says whose code a module, a function or a frame is: the user's, a library's or flattape's."""

import os
import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)

_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
# These parts of the standard library pass the user's values and functions along.
_STANDARD_BUT_LIFTED = {
    *("collections", "contextlib", "copy", "copyreg", "dataclasses", "functools", "heapq"),
    *("inspect", "random", "reprlib", "statistics", "typing"),
}
_NEVER_LIFTED = {"pandas", "numba", "llvmlite"}
OURS = frozenset({"flattape", "flattape_kernels"})
_DEPENDENCIES = frozenset({"numpy", "scipy", "numba", "llvmlite"})
_NEVER_THE_USERS = OURS | _DEPENDENCIES | {"optree", "pandas"} | sys.stdlib_module_names
# The objects of these packages are machinery, such as loggers, locks and tapes.
_HOLD_NO_DATA = OURS | {"numba"} | sys.stdlib_module_names
# These parts of the standard library tell nothing of the world outside, as `os.getenv` does.
_STANDARD_AND_PURE = {
    *("abc", "builtins", "cmath", "collections", "enum", "functools", "heapq", "itertools"),
    *("math", "numbers", "operator", "random", "string", "textwrap", "typing", "warnings"),
}
_COMPILED_FUNCTIONS = "cython_function_or_method", "fused_cython_function", "nb_func"


class Origin(Enum):
    """The owner of some code, as far as that decides whether the code is lifted."""

    USER = auto()  # always lifted
    LIBRARY = auto()  # lifted if it can reach a traced value
    FAMILIAR = auto()  # lifted like a library, but keeps none of the user's arrays in its globals
    SEALED = auto()  # never lifted, and keeps none of the user's arrays
    OURS = auto()


def package_of_module(name: object) -> str:
    """Return the first part of a module's dotted name."""
    return str(name).partition(".")[0]


def package_of(value: object) -> str:
    """Return the package that defines a function or a class, or the class of another object."""
    return package_of_module(getattr(value, "__module__", None))


def module_of_frame(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_ours(module: object) -> bool:
    """Say whether the module of this name is part of flattape."""
    return package_of_module(module) in OURS


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def may_be_the_users(frame: FrameType) -> bool:
    """Say whether an error may point at this frame: it is in no library that flattape knows."""
    return package_of_module(module_of_frame(frame)) not in _NEVER_THE_USERS


def holds_no_data(cls: type) -> bool:
    """Say whether the objects of a class are machinery, which is not worth searching."""
    return package_of(cls) in _HOLD_NO_DATA


def is_numba_object(item: object) -> bool:
    """Say whether an object is one of Numba's: a typed container, a jitclass or a function."""
    return package_of(type(item)) == "numba" and hasattr(type(item), "_numba_type_")


def is_written_in_c(cls: type) -> bool:
    """Say whether a class has methods of its own that are compiled."""
    return any(
        (type(x) is BuiltinFunctionType and x.__self__ is cls)
        or (type(x) in (MethodDescriptorType, WrapperDescriptorType) and x.__objclass__ is cls)
        for x in vars(cls).values()
    )


def is_extension(item: object) -> bool:
    """Say whether a function, class or object is compiled, and not Python's, NumPy's or SciPy's."""
    cls = type(item)
    if cls in (BuiltinFunctionType, MethodWrapperType) or cls.__name__ in _COMPILED_FUNCTIONS:
        if type(module := getattr(item, "__module__", None)) is str:
            return may_keep_arrays(origin_of_module(module))
        item = getattr(item, "__self__", None)
    return _has_compiled_base(item if isinstance(item, type) else type(item))


@lru_cache(maxsize=1024)
def _has_compiled_base(cls: type) -> bool:
    if not may_keep_arrays(origin_of_module(cls.__module__)):
        return cls.__name__ == "fortran"  # f2py's claim to be built in
    bases = [base for base in cls.__mro__ if may_keep_arrays(origin_of_module(base.__module__))]
    return any(map(is_written_in_c, bases))


def is_stable(module: str | None) -> bool:
    """Say whether a module's contents follow from the versions in the key of the disk cache."""
    package = package_of_module(module)
    if package not in sys.stdlib_module_names:
        return package in OURS or package in _DEPENDENCIES
    filename = getattr(sys.modules.get(package), "__file__", None)  # a script may have its name
    return filename is None or filename.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_pure(module: str | None) -> bool:
    """Say whether a module is stable, and its functions tell nothing of the world outside."""
    package = package_of_module(module)
    is_standard = package in sys.stdlib_module_names
    return is_stable(module) and (not is_standard or package.strip("_") in _STANDARD_AND_PURE)


@lru_cache(maxsize=4096)
def _origin(module: str, filename: str) -> Origin:
    package = package_of_module(module)
    if package in OURS:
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


def origin_of_module(name: str) -> Origin:
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name in sys.stdlib_module_names and filename is None:  # built into the interpreter
        return Origin.SEALED
    return _origin(str(name), str(filename))


def may_keep_arrays(origin: Origin) -> bool:
    """Say whether code of this origin may keep the user's arrays in its globals or attributes."""
    return origin is Origin.USER or origin is Origin.LIBRARY
