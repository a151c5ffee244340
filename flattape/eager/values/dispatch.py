"""Holds the table of rules, and the one point through which NumPy's calls on traced values pass."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flattape.eager.values.announcements import announcing, nan_checkers
from flattape.registry import Table

# A function or a ufunc; a ufunc and the name of one of its methods; or a name such as `NO_RULE`.
RuleKey = Callable[..., object] | tuple[Callable[..., object], str] | str
RULES: Table[RuleKey, Callable[..., Any]] = Table()
NO_RULE = "no rule"  # the key of the rule for all the rest, which also takes the callable


rule = RULES.register  # a rule takes the same arguments as what it stands in for


def dispatch(key: RuleKey, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """Call the rule for `key`, or the rule `NO_RULE` if it has none."""
    found = RULES.get(key)
    if found is None:
        found = partial(RULES[NO_RULE], getattr(*key) if type(key) is tuple else key)
    if not nan_checkers:
        return found(*args, **kwargs)
    with announcing(key, args):
        return found(*args, **kwargs)
