"""Prints small functions for Numba, with as many further arguments as a call has.

With `*args` instead, Numba would turn the functions among them into first-class values.
"""

from functools import lru_cache
from types import FunctionType
from typing import Any

from numba import njit
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher

from flattape.native.cache.sources import Sources
from flattape.native.twins.twin import plain_versions


def printed(parameters: str, body: str, count: int, **scope: object) -> FunctionType:
    """Return a Python function with these `parameters`, `count` further ones, and this `body`.

    In `body`, `{args}` stands for the further arguments, each after a comma. The names in `scope`
    are its closure.
    """
    args = "".join(f", a{i}" for i in range(count))
    lines = [f"def make({', '.join(scope)}):", f"  def function({parameters}{args}):"]
    lines += [f"    {line}" for line in body.format(args=args).splitlines()]
    names: dict[str, Any] = {"__name__": __name__}
    exec("\n".join([*lines, "  return function"]), names)
    return names["make"](**scope)


def wrapper_of(
    f: CPUDispatcher, parameters: str, body: str, count: int, **scope: object
) -> CPUDispatcher:
    """Return an `@njit` function whose `body` calls `f`: a new one if `f` has been recompiled."""
    wrapper, seen, sources = _wrapper(f, parameters, body, count, **scope)
    current = {id(version): version for version in plain_versions(f)}
    if seen.keys() != current.keys() and (seen.keys() - current.keys() or not sources.is_current()):
        _wrapper.cache_clear()
        return wrapper_of(f, parameters, body, count, **scope)
    seen.update(current)
    return wrapper


@lru_cache(maxsize=32)
def _wrapper(
    f: CPUDispatcher, parameters: str, body: str, count: int, **scope: object
) -> tuple[CPUDispatcher, dict[int, CompileResult], Sources]:
    """Return a wrapper, a table for the compilations of `f` that it has met, and what `f` reads."""
    wrapper = printed(parameters, body, count, f=f, **scope)
    wrapper.__name__ = f.__name__
    return njit(wrapper, nogil=True), {}, Sources(f, ())
