"""Helps a block to call the user's functions, and to point at them in errors."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

import numpy as np
import optree

from flattape.eager.values.array import Array
from flattape.eager.values.traced import Traced
from flattape.errors import ON_PURPOSE, FlattapeError, InputTypeError, LostDerivativeError, describe
from flattape.tape.recording import refused
from flattape.transforms.core.results import summary

Function = Callable[..., Any]  # the user's, or what a transform has made of it


def any_active(tree: Any) -> bool:
    """Say whether any leaf of a pytree has a derivative."""
    return any(map(is_active, optree.tree_leaves(tree)))


def is_active(leaf: object) -> bool:
    """Say whether `leaf` is a traced value with a node, at any level."""
    if type(leaf) is Array and leaf.start and leaf.size:
        return True  # without writing out its words
    return isinstance(leaf, Traced) and leaf.is_active()


def own(leaf: object) -> Any:
    """Return `leaf` in memory of its own, and plain unless it has a derivative."""
    if isinstance(leaf, Traced) and not is_active(leaf):
        return leaf.plain()
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def code_of(function: Function) -> CodeType | None:
    """Return the bytecode of a function or of a partial's function, or None if it has none."""
    return getattr(getattr(function, "func", function), "__code__", None)


def check_callable(taker: str, function: object) -> None:
    if not callable(function):
        cause = f"{taker} needs a function, but got {summary(function)}."
        raise InputTypeError(describe(cause, "Pass the function itself: f, not f(x)."))


def captured(subject: str, function: Function) -> NoReturn:
    """Raise because a custom rule's `function` got a traced value from outside its arguments."""
    cause = f"{subject} used a traced value that is not among the leaves of its arguments."
    fix = "Pass it as an argument, or in a tuple, list or dict, and have bwd return its cotangent."
    fail(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}", function)


def fail(error: type[FlattapeError], cause: str, fix: str, function: Function) -> NoReturn:
    """Raise `error`, pointing at the line where the user's `function` is defined."""
    code = code_of(function)
    line = None if code is None else (code.co_filename, code.co_firstlineno)
    raise refused(error(describe(cause, fix, line)))
