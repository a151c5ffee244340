"""Compares what Numba has kept of the globals that it froze with what a twin is made from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from numbers import Number

import numpy as np
from numba.core import ir, registry
from numba.core.codegen import CodeLibrary

from flattape.native.cache.reads import with_nested
from flattape.native.cache.sources import LARGEST_FROZEN, Sources

_ARRAY_DATA = re.compile(r'constant \[(\d+) x i8\] (?:c"([^"]*)"|zeroinitializer)')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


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
            for theirs in _globals_in(getattr(compiled.type_annotation, "blocks", {}).values()):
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
    return _array_that_differs(sources)


def _globals_in(basic_blocks: Iterable[ir.Block]) -> Iterator[ir.Global | ir.FreeVar]:
    """Yield the loads of globals and closure variables in Numba's IR.

    A compilation that came from disk has no IR, and so yields none.
    """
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


def _array_that_differs(sources: Sources) -> str | None:
    """Describe a global array that has changed in place since Numba froze it, if one is found.

    Its old bytes are still in the compiled module, unless they were folded away.
    """
    ours = {
        function: [(name, data) for name, value in values.items() for data in _bytes_of(value)]
        for function, values in sources.reads.items()
    }
    known = {data for arrays in ours.values() for _, data in arrays}
    for function in sources.dispatchers:
        for compiled in function.overloads.values() if ours.get(function.py_func) else ():
            theirs = set(_constant_arrays(compiled.library))
            for name, data in ours[function.py_func]:
                if data not in theirs and len(data) in map(len, theirs - known):
                    return f"{function.py_func.__name__} was compiled with other entries in {name}"
    return None


def _bytes_of(value: object) -> Iterator[bytes]:
    """Yield the bytes of each array in `value` that Numba would freeze."""
    if isinstance(value, tuple):
        for item in value:
            yield from _bytes_of(item)
    elif isinstance(value, np.ndarray) and value.flags.forc and value.nbytes <= LARGEST_FROZEN:
        yield value.tobytes("A")


def _constant_arrays(library: CodeLibrary) -> Iterator[bytes]:
    """Yield the bytes of each array that is frozen in a compiled library."""
    for variable in library._get_module_for_linking().global_variables:
        match = variable.name.startswith(".const.array.data") and _ARRAY_DATA.search(str(variable))
        if match and match[2] is None:
            yield bytes(int(match[1]))
        elif match:
            yield _ESCAPE.sub(_unescaped, match[2].encode())


def _unescaped(match: re.Match[bytes]) -> bytes:
    return match[1] if len(match[1]) == 1 else bytes.fromhex(match[1].decode())
