"""Calls what cannot be lifted: compiled code, pandas, and most of the standard library."""

import ctypes
import sys
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType
from typing import Any

from flattape.eager.values.addresses import RAW_MODULES, is_raw
from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import borrow, borrowed_at, loans
from flattape.eager.values.callers import is_lifted
from flattape.eager.values.operands import plain, traced_within
from flattape.eager.values.traced import COMPILED_CODE
from flattape.errors import FlattapeError, LostDerivativeError, qualified_name_of
from flattape.introspect.search import (
    ADDRESS_TYPES,
    LEAVES,
    are_plain_data,
    check_nothing_hidden,
    is_long,
    may_keep_pointers,
    safe_code,
)
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.kept_pointers import call_watched
from flattape.lifting.hooks.views import carries_traced, plain_views, traced_view, traced_views
from flattape.origins import package_of_module

__tracebackhide__ = True


def handle_checked(function: Callee, args: Arguments) -> Callee:
    """Choose for code that cannot be lifted, with a handle check if handles could reach it."""
    if not are_plain_data(args) and (
        loans
        or any(map(is_long, args))  # the wrapper costs less than a look at each item
        or carries_traced(args)
        or any(map(_is_lifted_generator, args))
    ):
        return partial(_call_handle_checked, function)
    if loans:
        if _takes_addresses(function) or may_keep_pointers(function):
            return partial(_call_handle_checked, function)
        if not _is_closed(function):
            check_nothing_hidden(function, function)
        check_no_address(function, args)
    return function


def _integers_in(args: tuple[Any, ...]) -> list[int]:
    return [int(x) for x in args if type(x) in ADDRESS_TYPES]


def check_no_address(function: object, args: Arguments) -> None:
    """Raise if an integer among the arguments is the address of an array that holds handles."""
    for number in _integers_in(args):
        if borrowed_at(number, False) is not None:
            check_nothing_hidden(function, number)


def _is_of_c_library(function: object) -> bool:
    """Say whether ctypes or cffi has made this function, for one in a C library."""
    owner = function.__self__ if type(function) is BuiltinFunctionType else function
    return is_raw(type(owner))


def _takes_addresses(function: object) -> bool:
    """Say whether a function belongs to ctypes or cffi, to which any integer may be a pointer."""
    return _is_of_c_library(function) or getattr(function, "__module__", None) in RAW_MODULES


def _is_closed(function: Any) -> bool:
    """Say whether a function is compiled, and bound to nothing that could hold an array."""
    if type(function) is BuiltinFunctionType:
        return type(function.__self__) in LEAVES or type(function.__self__) is ModuleType
    return type(function).__name__ == "cython_function_or_method" and not function.__closure__


def _is_lifted_generator(value: object) -> bool:
    return type(value) is GeneratorType and is_lifted(value.gi_code)


def _viewing(generator: Iterator[object]) -> Iterator[object]:
    """Yield a lifted generator's items in a form that is safe for a consumer that is not lifted."""
    for item in generator:
        item = traced_views(item, tuple)
        check_nothing_hidden("The consumer of a generator", item)
        yield item


safe_code.add(_viewing.__code__)


def _package_behind(function: Callee) -> str:
    if type(function).__name__ == "fortran":  # it claims to be built in
        return "f2py"
    owner = getattr(function, "__self__", getattr(function, "__objclass__", None))
    for source in (function, owner, type(function if owner is None else owner)):
        if type(module := getattr(source, "__module__", None)) is str:
            return package_of_module(module)
    return ""


def _handed(argument: Any, is_numeric: bool) -> object:
    """Make an argument safe for unlifted code. Lists are not copied, since it may change them."""
    if _is_lifted_generator(argument):
        return _viewing(argument)
    argument = traced_views(argument, tuple)
    if is_numeric and type(argument) is Array and not argument.is_active():
        borrow(argument.words, argument.recording)  # the callee may keep a view of it
        return argument.words
    return argument


def _call_handle_checked(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call code that is not lifted. If it fails on an active argument, say that it has no rule."""
    package = _package_behind(function)
    if package == "optree":  # it only takes containers apart and puts them together
        return function(*args, **kwargs)
    if package == "pandas" and getattr(function, "__name__", "").startswith("is_"):
        return function(*plain(traced_views(args)), **kwargs)  # a question about types
    # The standard library uses a value through its special methods, which raise if they must.
    is_numeric = package.lstrip("_") == "ctypes" or package not in sys.stdlib_module_names
    is_numeric |= function is memoryview
    is_numeric &= package == "pandas" or type(function) is not FunctionType
    args = tuple([_handed(argument, is_numeric) for argument in args])
    kwargs = {name: _handed(argument, is_numeric) for name, argument in kwargs.items()}
    check_nothing_hidden(function, function, args, kwargs)
    run = function
    if loans and _takes_addresses(function):
        check_nothing_hidden(function, list(map(ctypes.c_void_p, _integers_in(args))))
    if loans and may_keep_pointers(function):
        run = partial(call_watched, function)
    try:
        return plain_views(run(*args, **kwargs))
    except Exception as error:
        if not is_numeric or (isinstance(error, FlattapeError) and not _is_conversion(error)):
            raise
        for traced in traced_within([args, list(kwargs.values())]):
            if traced.is_active():
                if _is_conversion(traced.recording.refusal):
                    traced.recording.refusal = None  # this one names the callee
                name = qualified_name_of(function)
                if package in _OTHER_ARRAYS:
                    traced.lack_rule(f"{_OTHER_ARRAYS[package]}'s {name}", _USE_NUMPY)
                traced.lack_rule(name, PANDAS if package == "pandas" else COMPILED_CODE)
        raise


PANDAS = "pandas objects can only hold passive data: compute with .to_numpy() instead."
_OTHER_ARRAYS = {"jax": "JAX", "jaxlib": "JAX", "torch": "PyTorch"}
_USE_NUMPY = "Write this step with NumPy, or give it a rule with custom_vjp."


def _is_conversion(error: BaseException | None) -> bool:
    return isinstance(error, LostDerivativeError) and str(error).startswith("Converting")


def operand(value: object, what: object) -> Any:
    """Make `value` safe for an operator that is not lifted. An error calls the operator `what`."""
    value = traced_view(value)
    check_nothing_hidden(what, value)
    return value
