"""Says what a call does whose source is not read: one of Python, NumPy, SciPy or pandas.

Those go by their names and parameters. Any other, such as a C function, may write to anything.
"""

import ast
import inspect
import re
import sys
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.native.calls.nogil import has_hidden_code
from flattape.origins import package_of, package_of_module
from flattape.transforms.parallel.writes.referents import (
    COLLECTIONS,
    Arguments,
    Existing,
    Made,
    Referents,
    classes_of,
    is_data,
    is_known,
    is_used_up,
)

if TYPE_CHECKING:
    from flattape.transforms.parallel.writes.calls import Calls


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These may return their operand's memory: with its axes or fewer, and with any number of axes.
VIEWING = _names("""
    T array_split asanyarray asarray asarray_chkfinite ascontiguousarray asformat asfortranarray
    conj conjugate ctypes data diag diagonal diff double dsplit flat flip fliplr flipud float64
    getfield histogram histogram_bin_edges hsplit imag mT matrix_power matrix_transpose memoryview
    moveaxis permute_dims polyder polyint ravel real real_if_close rollaxis rot90 split squeeze
    swapaxes tocoo tocsc tocsr transpose trim_zeros unstack vsplit
""")
RESHAPING = _names("""
    as_strided asmatrix atleast_1d atleast_2d atleast_3d base broadcast_arrays broadcast_to einsum
    expand_dims frombuffer from_dlpack ix_ require reshape sliding_window_view to_numpy view
""")
_CHANGING = _names("""
    __delitem__ __setitem__ appendleft at byteswap clear copyto delitem discard extendleft fill
    fill_diagonal fit heapify heappop heappush heappushpop heapreplace integrate move_to_end place
    pop popitem popleft put put_along_axis putmask remove resample reverse rotate rvs shuffle step
""")
_CHANGING_TOO = re.compile(
    r"set(?!diff1d|xor1d).+|insort.*|.*update|_*i(add|sub|mul|matmul|\w+div|pow|mod|and|x?or)_*"
)
_CHANGING_METHODS = _names("add append extend insert partition random resize sort")
# What these reach, in the program or on disk, is told only by a value.
_UNFORESEEABLE = re.compile(
    r"__import__|attrgetter|dump|eval|exec|frompyfunc|globals|locals|memmap|methodcaller|open.*|"
    r"save.*|tofile|to_(csv|excel|feather|hdf|json|parquet|pickle|sql)|vars|write.*"
)
_INERT = _names("print isinstance len id seed")
_APPENDING = _names("append add extend")
_PICKING = _names("get pop next setdefault choice")
_LISTING = _names("list tuple sorted reversed iter values dict copy")
_PAIRING = _names("zip enumerate items")
_COMPUTING = _names("abs all any bool complex deepcopy divmod float int pow range round str sum")
_PASSING_ON = _names("bisect builtins collections contextlib copy dataclasses functools heapq")
_PASSING_ON |= _names("itertools operator optree random types typing")


def library_function(
    calls: "Calls", function: Any, given: Arguments, site: ast.AST | None
) -> Referents:
    """Follow a call of a function or a class, and return what its result may refer to."""
    name, package = str(getattr(function, "__name__", "")), package_of(function)
    if isinstance(function, np.ufunc):
        owners = np, np.strings, sys.modules.get("scipy.special")
        calls.doubt_unless(
            any(x is function for owner in owners if owner for x in vars(owner).values())
        )
    elif package_of(type(function)) == "numba" and not isinstance(function, type):
        calls.doubt_unless(not has_hidden_code(function))
    else:
        calls.doubt_unless(is_known(package))
    if hasattr(function, "nin"):
        calls.write_output(given.anywhere.union(*given.positional[function.nin :]))
        return set()
    return _by_name(calls, function, name, package, given, site)


def library_method(
    calls: "Calls", name: str, owner: Existing | Made | None, given: Arguments, site: ast.AST | None
) -> Referents:
    """Follow a call of a method. Without an `owner`, it belongs to a new array or the like."""
    if owner is None:
        if name == "shuffle":
            calls.write_data(given.at(0))
        method = getattr(np.ndarray, name, None)
        return _by_name(calls, method, name, "numpy", given.after(set()), site)
    if isinstance(owner, Made):
        if name not in _PICKING or name == "setdefault":
            owner.held[None] |= given.all() | calls.entries(given.all())
        return _by_name(calls, None, name, "builtins", given.after({owner}), site)
    item = owner.item
    if isinstance(item, COLLECTIONS) and name in _APPENDING:
        calls.appends[owner] += 1
        return set()
    method = getattr(item if isinstance(item, type) else type(item), name, None)
    if isinstance(item, np.ufunc | type):
        return _by_name(calls, getattr(item, name), name, "numpy", given, site)
    base = next((x for x in type(item).__mro__ if name in vars(x)), type(item))
    calls.doubt_unless(is_known(base.__module__))
    if name in _CHANGING_METHODS:
        calls.write_data({owner})
    if not is_data(item) and not is_used_up(item) and not isinstance(item, np.ndarray | tuple):
        calls.doubt_unless(not _UNFORESEEABLE.fullmatch(name))
        return calls.callbacks(given, site)
    return _by_name(calls, method, name, base.__module__, given.after({owner}), site)


def _by_name(
    calls: "Calls", function: object, name: str, module: str, given: Arguments, site: ast.AST | None
) -> Referents:
    """Follow a call by what its name and parameters say. A method's object is its first operand."""
    first, operands = given.at(0), given.all()
    if name in _INERT:
        return set()
    calls.doubt_unless(not _UNFORESEEABLE.fullmatch(name))
    calls.write({x for x in operands if type(x) is Existing and is_used_up(x.item)})
    parameters = _parameters_of(function) if operands else ()
    passed = {*given.named, *parameters[: len(given.positional)]}
    for position in [i for i, x in enumerate(parameters) if x in ("out", "output")]:
        calls.write_output(given.at(position))
    if any(x.startswith("overwrite") or x == "inplace" for x in passed) or (
        name == "nan_to_num" and "copy" in passed
    ):
        calls.write_output(operands)
    elif name in ("setattr", "delattr", "__setattr__", "setitem", "__setitem__"):
        calls.store(first, None, given.at(2))
    elif (
        name in _CHANGING
        or _CHANGING_TOO.fullmatch(name)
        or (site in calls.for_effect and "out" not in given.named)
    ):
        calls.write_data(first)
    found = calls.callbacks(given, site)
    if name in VIEWING:
        return found | first
    if name in RESHAPING or "copy" in passed:
        return found | {replace(x, ndim=64) if type(x) is Existing else x for x in operands}
    passes_on = isinstance(function, type) or package_of_module(module).strip("_") in _PASSING_ON
    is_number = name in _COMPUTING or (isinstance(function, type) and np.generic in function.mro())
    return found | _result(calls, name, given, site, passes_on and not is_number)


def _result(
    calls: "Calls", name: str, given: Arguments, site: ast.AST | None, passes_on: bool
) -> Referents:
    """Return those operands, or parts of them, that a call may hand back or put in a container."""
    first = given.at(0)
    if name == "type":
        return classes_of(first)
    if name == "getattr":
        key = site.args[1] if isinstance(site, ast.Call) and len(site.args) > 1 else None
        calls.doubt_unless(isinstance(key, ast.Constant))
        return calls.attribute(first, str(getattr(key, "value", ""))) | given.at(2)
    if name in _PICKING or (name in ("max", "min") and len(given.positional) == 1 and passes_on):
        return calls.entries(first) | (given.at(2) | given.at(1) if passes_on else set())
    if name in _PAIRING:
        columns: dict[Hashable, Referents] = {None: calls.entries(given.anywhere)}
        columns.update(enumerate(map(calls.entries, given.positional), name != "zip"))
        return calls.container(site, {None: calls.container(site, columns, tuple)})
    if name == "copy":  # of an array, it is new
        first = {x for x in first if not isinstance(getattr(x, "item", None), np.ndarray)}
        if not passes_on:
            return set()
        shallow = {replace(x, ndim=0) for x in first if type(x) is Existing and _has_fields(x.item)}
        made: Referents = {x for x in first if type(x) is Made}
        return shallow | made | calls.container(site, {None: calls.entries(first)})
    if name in _LISTING:
        return calls.container(site, {None: calls.entries(first).union(*given.named.values())})
    if not passes_on:
        return set()
    operands = given.all()
    if name in ("max", "min"):
        return operands
    held = operands | calls.entries(operands)
    made = calls.container(site, {None: held})
    return calls.container(site, {None: made}) | operands if held else made


def _has_fields(item: object) -> bool:
    return not isinstance(item, (*COLLECTIONS, dict, tuple))


def _parameters_of(function: Any) -> tuple[str, ...]:
    """Return the names of the parameters that a function takes by position, as far as is known."""
    try:
        return _cached_parameters(function)
    except TypeError:  # it cannot be hashed
        return ()


@lru_cache(maxsize=1024)
def _cached_parameters(function: Any) -> tuple[str, ...]:
    with suppress(TypeError, ValueError):
        found = inspect.signature(function).parameters.values()
        if not any(x.kind is x.VAR_POSITIONAL for x in found) or inspect.isfunction(function):
            return tuple(x.name for x in found if x.kind <= x.POSITIONAL_OR_KEYWORD)
    # Before NumPy 2.4, a function in C has its signature only in its docstring.
    match = re.match(r"\s*(\w+\.)?\w+\((.*?)[*)]", str(function.__doc__), re.S)
    names = re.findall(r"(?:^|,)\s*(\w+)", match[2]) if match else []
    return ("self", *names) if match and match[1] else tuple(names)
