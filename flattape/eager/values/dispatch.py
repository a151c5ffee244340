"""The one point through which NumPy's calls on traced values pass, and its tables of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A NumPy function or ufunc, or a pair of a ufunc and one of its methods' names.
RULES: dict[Any, Callable[..., Any]] = {}
NO_RULE = "no rule"  # the key of the rule for all the rest, which also takes the callable


def registrar(table: dict[Any, Callable[..., Any]]) -> Callable[..., Callable[[Rule], Rule]]:
    """Makes `@decorator(*keys)`, which enters a function in `table` under each of the keys."""

    def decorator(*keys: Any) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            table.update(dict.fromkeys(keys, function))
            return function

        return register

    return decorator


rule = registrar(RULES)  # a rule takes the same arguments as what it stands in for


def dispatch(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = RULES.get(key)
    if found is None:
        return RULES[NO_RULE](getattr(*key) if type(key) is tuple else key, *args, **kwargs)
    return found(*args, **kwargs)
