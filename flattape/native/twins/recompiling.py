"""Has Numba compile a function again with today's globals, to see if the same code comes out.

The user's dispatcher and Numba's disk cache are left alone.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType
from typing import TypeAlias

from numba.core import ccallback, compiler, errors, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import builtin_registry
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from flattape.native.cache.plain_code import Fingerprint, fingerprint, is_mutual
from flattape.native.cache.reads import with_nested
from flattape.native.frontend.target import separately
from flattape.origins import is_stable

Function: TypeAlias = CPUDispatcher | UFuncDispatcher
_TEMPLATE_CACHES = ("_impl_cache", "_compiled_overloads", "_inline_overloads", "_overload_cache")


def comes_out_the_same(
    function: Function, compiled: CompileResult, others: Iterable[Function]
) -> bool:
    """Say whether a function compiles as it once did. `others` are all that it may call.

    Its callees stay as they are, and need the same test. The code of a mutual recursion depends on
    where Numba began, so each beginning is tried, the earliest first.
    """
    starts = [(function, compiled)]
    if is_mutual(compiled.library):
        starts = [(f, x) for f in others for x in f.overloads.values() if is_mutual(x.library)]
        starts.sort(key=lambda start: start[1].fndesc.uid)

    def afresh(first: Function, version: CompileResult) -> CodeLibrary | None:
        copies = _compiled_copies(first, version, {f for f, _ in starts})
        found = copies[function].overloads.values() if function in copies else ()
        return next((x.library for x in found if x.signature.args == compiled.signature.args), None)

    return any(_is_repeated(compiled.library, partial(afresh, *start)) for start in starts)


def cfunc_comes_out_the_same(function: ccallback.CFunc) -> bool:
    """Say whether a `@cfunc` compiles as it once did."""

    def afresh() -> CodeLibrary:
        signature, old = (function._sig.args, function._sig.return_type), function._compiler
        new = ccallback.CFunc(function._pyfunc, signature, old.locals, old.targetoptions)
        new.compile()
        return new._library

    return _is_repeated(function._library, afresh)


def load_plain(function: CPUDispatcher, numba_types: tuple[types.Type, ...]) -> None:
    """Have Numba prepare a plain call with these types, and so load what it has cached."""
    with separately(), _quietly(), suppress(errors.NumbaError):  # then there is no such call
        types.Dispatcher(function).get_call_type(function.typingctx, numba_types, {})


def _is_repeated(library: CodeLibrary, afresh: Callable[[], CodeLibrary | None]) -> bool:
    """Compare a library with a new one, apart from addresses that differ in every compilation."""

    def again() -> Fingerprint:
        with separately(), _quietly(), _overloads_forgotten(), suppress(errors.NumbaError):
            if (new := afresh()) is not None:
                return fingerprint(new)
        return Fingerprint("", [])

    old, new = fingerprint(library), again()
    if old == new or old.digest != new.digest or len(old.addresses) != len(new.addresses):
        return old == new
    triples = zip(old.addresses, new.addresses, again().addresses, strict=True)
    return all(first == second or second != third for first, second, third in triples)


def _compiled_copies(
    function: Function, compiled: CompileResult, cycle: set[Function]
) -> dict[Function, Function]:
    """Compile a copy of a function as it was once compiled, and return all the copies that took."""
    old, options = compiled.signature, _inherited_options(compiled)
    is_inferred = getattr(function, "_can_compile", False)
    may_be_cast = isinstance(old.return_type, types.Number | types.Array)
    for signature in (old.args, old) if is_inferred else (old,):
        copies: dict[Function, Function] = {}
        _copy(function, cycle, copies, options).compile(signature)
        returned = [x.signature.return_type for x in copies[function].overloads.values()]
        if not may_be_cast or old.return_type in returned:
            break
    return copies


def _inherited_options(compiled: CompileResult) -> dict[str, object]:
    """Return the options that a compilation may have taken from its first caller or its ufunc."""
    flags = compiler.Flags.demangle(compiled.fndesc.abi_tags[0])
    fastmath = re.search(r"fastmath=\w+\(([^)]*)", flags)
    options: dict[str, object] = {
        x: True for x in ("boundscheck", "forceinline") if f"{x}=True" in flags
    }
    options["fastmath"] = set(re.findall(r"'(\w+)'", fastmath[1])) if fastmath else False
    return options | {"error_model": "numpy" if "error_model=numpy" in flags else "python"}


def _copy(
    function: Function,
    cycle: set[Function],
    done: dict[Function, Function],
    inherited: dict[str, object],
) -> Function:
    """Return a new dispatcher for a function. Within the `cycle`, copies call each other."""
    if function in done:
        return done[function]
    old, known = function.py_func, function.targetdescr.options
    names, cells = dict(old.__globals__), [CellType() for _ in old.__closure__ or ()]
    new = FunctionType(old.__code__, names, old.__name__, old.__defaults__, tuple(cells))
    new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
    options = function.targetoptions | {x: inherited[x] for x in inherited if hasattr(known, x)}
    if isinstance(function, CPUDispatcher):
        pipeline = function._compiler.pipeline_class
        done[function] = CPUDispatcher(new, function.locals, options, pipeline)
    else:
        done[function] = UFuncDispatcher(new, function.locals, options)

    def replaced(value: object) -> object:
        is_copied = isinstance(value, CPUDispatcher) and value in cycle
        return _copy(value, cycle, done, {}) if is_copied else value

    for name in names.keys() & {x for code in with_nested(old.__code__) for x in code.co_names}:
        names[name] = replaced(names[name])
    for cell, source in zip(cells, old.__closure__ or (), strict=True):
        cell.cell_contents = replaced(source.cell_contents)
    return done[function]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the warnings that the user has had from the first compilation."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _overloads_forgotten() -> Iterator[None]:
    """Have the user's overloads and intrinsics defined anew, since they freeze globals too."""
    caches = [
        getattr(template, name)
        for template in builtin_registry.functions
        if _is_the_users(template)
        for name in _TEMPLATE_CACHES
        if hasattr(template, name)
    ]
    before = [dict(cache) for cache in caches]
    try:
        for cache in caches:
            cache.clear()
        yield
    finally:
        for cache, entries in zip(caches, before, strict=True):
            cache.clear()
            cache.update(entries)


def _is_the_users(template: type) -> bool:
    parts = [
        getattr(template, name, None) for name in ("_overload_func", "_definition_func", "key")
    ]
    return any(isinstance(x, FunctionType) and not is_stable(x.__module__) for x in parts)
