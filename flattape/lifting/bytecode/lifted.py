"""A function's twin: lifted code with the same globals, closure and defaults."""

from types import CodeType, FunctionType
from typing import Any
from weakref import ref

from flattape.eager.values.callers import is_lifted, why_not_lifted
from flattape.lifting.bytecode.rewrite import RULES, CannotLift, Rule, rewritten

# By ids, because equal code objects may come from different files. A race only rewrites twice.
_lifted: dict[tuple[int, int], tuple[Any, CodeType | None]] = {}


def lifted_code(code: CodeType, rules: dict[str, Rule] = RULES) -> CodeType | None:
    key = id(code), id(rules)
    if key not in _lifted:
        try:
            lifted = rewritten(code, rules)
        except CannotLift as reason:
            lifted, why_not_lifted[code.co_filename, code.co_firstlineno] = None, str(reason)
        _lifted[key] = ref(code, lambda _, drop=_lifted.pop: drop(key, None)), lifted  # type: ignore[misc]
    return _lifted[key][1]


def lifted_of(function: FunctionType) -> FunctionType | None:
    if is_lifted(function.__code__):
        return function
    code = lifted_code(function.__code__)
    if code is None:
        return None
    twin = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    return twin
