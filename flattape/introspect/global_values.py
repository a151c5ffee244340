"""Noticing that a global which a function reads has changed since its first run.

A new run would usually give another value, but not where the global only scales a zero.
"""

from typing import Any

import numpy as np

from flattape.introspect.objects import named_parts
from flattape.introspect.search import nearby_state

_MOST_ENTRIES = 10_000


class Globals:
    """The names themselves, and the floats and small arrays that are, or are just inside, them."""

    def __init__(self, root: Any) -> None:
        self._reads = nearby_state(root)
        self.generators = self._reads.generators
        self._seen = self._look()

    def end_first_run(self) -> None:
        """What the function changes itself is left to the comparison of values."""
        now = self._look()
        self._seen = {key: old for key, old in self._seen.items() if _is_same(old, now.get(key))}

    def have_changed(self) -> bool:
        now = self._look()
        return not all(_is_same(old, now.get(key)) for key, old in self._seen.items())

    def _look(self) -> dict[Any, Any]:
        seen: dict[Any, Any] = {}
        for namespace, name in self._reads.names:
            value = namespace.get(name)
            seen[id(namespace), name] = _contents(value)
            is_small = not isinstance(value, dict | list) or len(value) <= _MOST_ENTRIES
            for key, part in named_parts(value).items() if is_small else ():
                is_read = type(value) is list or key in self._reads.words
                if is_read and type(part) in (float, np.float64, np.ndarray):
                    seen[id(namespace), name, key] = _contents(part)
        return seen


def _contents(value: Any) -> Any:
    is_small = type(value) is np.ndarray and value.size <= _MOST_ENTRIES
    return value.tobytes() if is_small else value


def _is_same(old: Any, new: Any) -> bool:
    is_atom = type(old) is type(new) and type(old) in (float, int, str, bytes, np.float64)
    return old is new or (is_atom and old == new)
