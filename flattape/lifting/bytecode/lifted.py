"""Makes lifted functions: rewritten code with the original's globals, closure and defaults."""

from types import CodeType, FunctionType
from weakref import ref

from flattape.eager.values.callers import is_lifted, why_not_lifted
from flattape.lifting.bytecode.rewrite import RULES, CannotLift, Rule, rewritten

# By ids, because equal code objects may come from different files. A race only rewrites twice.
_lifted: dict[tuple[int, int], tuple[ref[CodeType], CodeType | None]] = {}


def lifted_code(code: CodeType, rules: dict[str, Rule] = RULES) -> CodeType | None:
    """Return `code` rewritten by `rules`, or None if it cannot be. The answer is remembered."""
    key = id(code), id(rules)
    if key not in _lifted:
        try:
            lifted = rewritten(code, rules)
        except CannotLift as reason:
            lifted, why_not_lifted[code.co_filename, code.co_firstlineno] = None, str(reason)
        _lifted[key] = ref(code, lambda _, drop=_lifted.pop: drop(key, None)), lifted  # type: ignore[misc]
    return _lifted[key][1]


def lifted_of(function: FunctionType) -> FunctionType | None:
    """Return a lifted copy of `function`, or None if its code cannot be lifted."""
    if is_lifted(function.__code__):
        return function
    code = lifted_code(function.__code__)
    if code is None:
        return None
    copy = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy
