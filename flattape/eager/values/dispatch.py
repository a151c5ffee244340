"""The one point through which NumPy's calls on traced values pass, and its tables of rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flattape.eager.values.announcements import announcing, nan_checkers
from flattape.registry import Table

# A NumPy function or ufunc, or a pair of a ufunc and one of its methods' names.
RULES: Table[Any, Callable[..., Any]] = Table()
NO_RULE = "no rule"  # the key of the rule for all the rest, which also takes the callable


rule = RULES.register  # a rule takes the same arguments as what it stands in for


def dispatch(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = RULES.get(key)
    if found is None:
        found = partial(RULES[NO_RULE], getattr(*key) if type(key) is tuple else key)
    if not nan_checkers:
        return found(*args, **kwargs)
    with announcing(key, args):
        return found(*args, **kwargs)
