"""Has `stop_gradient` return in a probe what it did at the user's point.

A probe's values then follow its slopes, although some of those were dropped on purpose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

# If set, it maps each leaf that `stop_gradient` would return to the one that it does.
held_constants: ContextVar[Callable[[object], object] | None] = ContextVar("held", default=None)


@contextmanager
def holding(constants: list[object]) -> Iterator[None]:
    """Within a `with` statement, use these constants in turn. If there are none, collect them."""
    earlier = iter(constants) if constants else None

    def held(leaf: object) -> object:
        if earlier is None:
            constants.append(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
            return leaf
        old = next(earlier, None)
        if isinstance(old, np.ndarray) and isinstance(leaf, np.ndarray):
            return old.copy() if old.shape == leaf.shape else leaf
        return old if isinstance(old, float) and isinstance(leaf, float) else leaf

    token = held_constants.set(held)
    try:
        yield
    finally:
        held_constants.reset(token)
