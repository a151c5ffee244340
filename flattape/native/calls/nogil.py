"""Lets the user's compiled functions run on several threads at once."""

import re
from typing import Any
from weakref import WeakKeyDictionary

from numba.core.codegen import CodeLibrary
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher

from flattape.native.cache.sources import Sources
from flattape.native.calls.call import is_compiled
from flattape.native.twins.twin import plain_versions, twins_of
from flattape.native.twins.wrappers import wrapper_of

_FUNCTIONS = re.compile(r"^define [^@\n]*@([^(]*)\(.*?^}$", re.M | re.S)
_FOR_PYTHON = re.compile("cpython|cfunc|__excinfo")
_EFFECT = re.compile(r'@"?(Py(?!_FatalError)|\w*random_state|numba_parallel_for|numba\.dynamic)')
_verdicts: WeakKeyDictionary[CodeLibrary, bool] = WeakKeyDictionary()
_hidden: WeakKeyDictionary[object, bool] = WeakKeyDictionary()


def is_self_contained(function: CPUDispatcher) -> bool:
    """Say whether a function has compiled code, with no Python, C, threads or random numbers."""
    twins, versions = twins_of(function).all(), list(plain_versions(function))
    if any(twin.effects for twin in twins) or not (twins or versions):
        return False
    for library in [version.library for version in versions]:
        if library not in _verdicts:
            parts = _FUNCTIONS.finditer(str(library._get_module_for_linking()))
            _verdicts[library] = not any(
                _EFFECT.search(part[0]) for part in parts if not _FOR_PYTHON.search(part[1])
            )
        if not _verdicts[library]:
            return False
    return True


def has_hidden_code(function: Any) -> bool:
    """Say whether one of Numba's functions can run code that its source does not show, as C."""
    if function not in _hidden:
        _hidden[function] = Sources(function, ()).has_hidden_code
    return _hidden[function]


def call_without_gil(function: Any, first: object, *args: object) -> Any:
    """Call a function, releasing the GIL if it is compiled and cannot need it."""
    holds_gil = is_compiled(function) and not function.targetoptions.get("nogil")
    if holds_gil and is_self_contained(function):
        try:
            return wrapper_of(function, "first", "return f(first{args})", len(args))(first, *args)
        except NumbaError:  # the plain call explains it better
            pass
    return function(first, *args)
