"""Notices that a function and its twin were compiled with different globals.

Numba freezes globals when it compiles, so after `K = 2; f(x); K = 5` the function uses 2, and a
twin compiled now uses 5. What Numba froze is compared directly, as far as it has kept that. For the
rest (arrays, modules' attributes, overloads, Numba's disk cache) it compiles the function again,
and the two pieces of code must be the same.
"""

from typing import NoReturn
from weakref import WeakKeyDictionary

from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from flattape.errors import FrozenGlobalError, describe
from flattape.native.cache import disk, frozen_values, plain_code
from flattape.native.cache.reads import reads_of
from flattape.native.cache.sources import Sources, stamp
from flattape.native.twins.twin import Twin, forget

_FIX = "Pass that value as an argument, or call .recompile() on the function and on its callers."
_OTHER_CODE = "{} gives other code when it is compiled again"
# For each compilation that has come out the same again: what all the functions read at that time.
_confirmed: WeakKeyDictionary[CodeLibrary, object] = WeakKeyDictionary()


def audit(twin: Twin, loads_caches: bool = True) -> None:
    """Raise `FrozenGlobalError` unless a twin has the values that Numba has frozen.

    With `loads_caches` that includes what a plain call would load from Numba's disk cache.
    """
    if twin.is_audited:
        return
    with global_compiler_lock:
        sources = twin.sources
        cached = [f for f in sources.dispatchers if loads_caches and _may_load_others(f, sources)]
        must_load = bool(cached) and not disk.read(_key_of_caches(sources, cached), [])
        if must_load:
            from flattape.native.twins.recompiling import load_plain  # a slow import

            load_plain(twin.function(), twin.numba_types)
        if difference := frozen_values.difference(sources) or _difference_in_code(sources):
            for function in sources.dispatchers:
                forget(function)
            _fail(difference, _FIX)
        if must_load:
            disk.write(_key_of_caches(sources, cached), [], True)
        twin.is_audited = True


def audit_cfunc(function: CFunc) -> None:
    """Raise `FrozenGlobalError` unless a `@cfunc` would get the same values if compiled now."""
    if not frozen_values.are_among(reads_of(function._pyfunc), {}):
        from flattape.native.twins.recompiling import cfunc_comes_out_the_same  # a slow import

        if not cfunc_comes_out_the_same(function):
            fix = "Pass that value as an argument, or define the @cfunc again."
            _fail(_OTHER_CODE.format(function.__name__), fix)


def _difference_in_code(sources: Sources) -> str | None:
    """Describe a function that Numba would now compile otherwise, or return None if none is."""
    while doubtful := [
        (function, compiled)
        for function, compiled in frozen_values.doubtful_compilations(sources)
        if _confirmed.get(compiled.library) != sources.contents
    ]:  # compiling one may load its callees from Numba's cache
        prints = sorted(plain_code.fingerprint(compiled.library) for _, compiled in doubtful)
        key = None if any(x.addresses for x in prints) else sources.key("the same code", prints)
        if not disk.read(key, []):
            from flattape.native.twins.recompiling import comes_out_the_same  # a slow import

            for function, compiled in doubtful:
                if not comes_out_the_same(function, compiled, list(sources.dispatchers)):
                    return _OTHER_CODE.format(function.py_func.__name__)
            disk.write(key, [], True)
        _confirmed.update({compiled.library: sources.contents for _, compiled in doubtful})
    return None


def _may_load_others(function: CPUDispatcher, sources: Sources) -> bool:
    """Say whether Numba's disk cache could give a function other values than it reads now."""
    return _index_of(function) is not None and not frozen_values.is_sure(function, {}, sources)


def _index_of(function: CPUDispatcher) -> str | None:
    """Return the path of a function's index in Numba's cache, if it has `cache=True`."""
    cache = getattr(function, "_cache", None) or function.cache  # a ufunc's has that name
    return cache._cache_file._index_path if isinstance(cache, caching.FunctionCache) else None


def _key_of_caches(sources: Sources, cached: list[CPUDispatcher]) -> str | None:
    """Return the key under which a passed audit holds, until Numba writes to its cache again."""
    paths = sorted(filter(None, map(_index_of, cached)))
    return sources.key("Numba's cache", [(path, stamp(path)) for path in paths])


def _fail(difference: str, fix: str) -> NoReturn:
    cause = f"{difference}: a global has changed since Numba compiled it and froze its value."
    raise FrozenGlobalError(describe(cause, fix))
