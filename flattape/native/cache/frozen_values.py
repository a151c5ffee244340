"""Compares what Numba has kept of the globals that it froze with what a twin is made from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from numbers import Number
from types import ModuleType

import numpy as np
from numba.core import ir, registry, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler import CompileResult
from numba.np.ufunc.ufunc_base import UfuncBase

from flattape.native.cache.reads import with_nested
from flattape.native.cache.sources import Sources
from flattape.origins import is_installed, is_stable

_UNCHANGING = (
    Number | np.bool_ | str | bytes | Enum | type | np.dtype | types.Type | UfuncBase | None
)


def difference(sources: Sources) -> str | None:
    """Describe a global that Numba froze with another value, or return None if none is known."""
    # A compilation also holds the statements of inlined functions, so go by their lines.
    readers = defaultdict(list)
    for function, values in sources.reads.items():
        for code in with_nested(function.__code__):
            for line in {line for _, _, line in code.co_lines()}:
                readers[code.co_filename, line].append(values)
    functions = list(sources.dispatchers)
    for function in functions:
        for compiled in function.overloads.values():
            for theirs in _globals_of(compiled):
                candidates = readers[theirs.loc.filename, theirs.loc.line]
                ours = [values[theirs.name] for values in candidates if theirs.name in values]
                # With a signature, a recursive function is compiled before its name is bound.
                ours = [] if theirs.value is ir.UNDEFINED else ours
                if ours and not any(_same(theirs.value, value) for value in ours):
                    name = function.py_func.__name__
                    return f"{name} was compiled with {theirs.name} = {theirs.value!r}"
                if (
                    isinstance(theirs.value, registry.CPUDispatcher)
                    and theirs.value not in functions
                ):
                    functions.append(theirs.value)  # Numba makes these of nested functions
    return None


def doubtful_compilations(
    sources: Sources,
) -> Iterator[tuple[registry.CPUDispatcher, CompileResult]]:
    """Yield the plain compilations that may hold old values which `difference` cannot see."""
    versions = [(f, x) for f in sources.dispatchers for x in f.overloads.values()]
    current = {compiled.library for _, compiled in versions}
    names = {f.py_func.__qualname__ for f in sources.dispatchers}
    for function, compiled in versions:
        if function.py_func in sources.reads and not compiled.objectmode:
            frozen = {x.name: x.value for x in _globals_of(compiled)}
            # A callee may have been compiled again, and a gradient is called by its twin's address.
            has_old_callee = any(x.name in names for x in _linked(compiled.library) - current)
            may_be_old = has_old_callee or compiled.library.has_dynamic_globals
            if may_be_old or not is_sure(function, frozen, sources):
                yield function, compiled


def is_sure(
    function: registry.CPUDispatcher, frozen: Mapping[str, object], sources: Sources
) -> bool:
    """Say whether a compilation that has kept these `frozen` globals has only today's values."""
    if function.py_func not in sources.reads:  # it is part of a package that the key covers
        return True
    jitted = {f.py_func for f in sources.dispatchers}
    extensions_read = [  # the definitions of overloaded methods, say, which no bytecode names
        value
        for f, reads in sources.reads.items()
        if f not in jitted and not is_installed(f.__code__.co_filename)
        for value in reads.values()
    ]
    return (
        are_among(sources.reads[function.py_func], frozen)
        and all(map(_is_unchanging, function.py_func.__defaults__ or ()))
        and not any(isinstance(x, Number | str | tuple | np.ndarray) for x in extensions_read)
    )


def are_among(reads: Mapping[str, object], frozen: Mapping[str, object]) -> bool:
    """Say whether each value cannot change, and is among the `frozen` or is a library's own."""
    for name, value in reads.items():
        if "." in name:
            is_known = is_stable(name)
        elif isinstance(value, ModuleType):
            is_known = is_stable(value.__name__)
        elif name in frozen:
            is_known = frozen[name] is value and _is_unchanging(value)
        else:
            is_known = _is_a_librarys(value) and getattr(value, "__name__", None) == name
        if not is_known:
            return False
    return True


def _is_unchanging(value: object) -> bool:
    """Say whether a global's identity tells all that Numba freezes of it."""
    if isinstance(value, tuple):
        return all(map(_is_unchanging, value))
    if isinstance(value, registry.CPUDispatcher):
        return value.targetoptions.get("inline", "never") == "never"
    return isinstance(value, _UNCHANGING) or _is_a_librarys(value)


def _is_a_librarys(value: object) -> bool:
    """Say whether a value is a function of NumPy, Numba or the like."""
    module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    is_named = callable(value) and hasattr(value, "__name__")
    return is_named and is_stable(module) and not hasattr(value, "_numba_type_")


def _linked(library: CodeLibrary) -> set[CodeLibrary]:
    """Return all the libraries that were linked into this one."""
    found, pending = set[CodeLibrary](), [library]
    while pending:
        new = set(pending.pop()._linking_libraries) - found
        found |= new
        pending += new
    return found


def _globals_of(compiled: CompileResult) -> Iterator[ir.Global | ir.FreeVar]:
    """Yield a compilation's loads of globals. One that came from disk has no IR, and so none."""
    return _globals_in(getattr(compiled.type_annotation, "blocks", {}).values())


def _globals_in(basic_blocks: Iterable[ir.Block]) -> Iterator[ir.Global | ir.FreeVar]:
    """Yield the loads of globals and closure variables in Numba's IR."""
    for statement in (statement for basic_block in basic_blocks for statement in basic_block.body):
        if hasattr(statement, "loop_body"):  # a parallel loop
            yield from _globals_in([statement.init_block, *statement.loop_body.values()])
        elif isinstance(getattr(statement, "value", None), ir.Global | ir.FreeVar):
            yield statement.value


def _same(a: object, b: object) -> bool:
    """Say whether two frozen values are equal, with NaN equal to NaN. Objects must be identical."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | Number) and isinstance(b, np.ndarray | Number):
        x, y = np.asarray(a), np.asarray(b)
        return np.array_equal(x, y, equal_nan=x.dtype.kind in "fc" and y.dtype.kind in "fc")
    return a == b if isinstance(a, str) else a is b
