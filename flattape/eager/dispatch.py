"""The one point through which NumPy's calls on traced values pass, and its tables of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A NumPy function or ufunc, or a pair of a ufunc and one of its methods' names.
RULES: dict[Any, Callable[..., Any]] = {}
NO_RULE = "no rule"  # the key of the rule for all the rest, which also takes the callable


def rule(*keys: Any) -> Callable[[Rule], Rule]:
    """Register a rule. It takes the same arguments as what it stands in for."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


def dispatch(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = RULES.get(key)
    if found is None:
        return RULES[NO_RULE](getattr(*key) if type(key) is tuple else key, *args, **kwargs)
    return found(*args, **kwargs)
