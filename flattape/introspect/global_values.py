"""Noticing that a global which a function reads has changed since its first run.

A new run would usually give another value, but not where the global only scales a zero.
"""

from typing import Any

import numpy as np

from flattape.introspect.changes import LARGE_ABOVE, ArraySnapshot, LargeArrays
from flattape.introspect.objects import named_parts
from flattape.introspect.search import nearby_state


class Globals:
    """The names themselves, and the floats and small arrays that are, or are just inside, them."""

    def __init__(self, root: Any) -> None:
        self._reads = nearby_state(root)
        self.generators = self._reads.generators
        self._seen = self._look()
        arrays = {key: value for key, value in self._seen.items() if type(value) is np.ndarray}
        self._contents = ArraySnapshot(arrays, LargeArrays.IGNORED)

    def end_first_run(self) -> None:
        """Leave what the function changes itself to the comparison of its results."""
        for key in self._changed():
            del self._seen[key]

    def have_changed(self) -> bool:
        return bool(self._changed())

    def _changed(self) -> list[Any]:
        now = self._look()
        return [key for key in self._seen if not self._is_as_it_was(key, now.get(key))]

    def _is_as_it_was(self, key: Any, new: Any) -> bool:
        old = self._seen[key]
        if type(old) is type(new) is np.ndarray:
            return (old is new or old.size <= LARGE_ABOVE) and self._contents.matches(key, new)
        is_atom = type(old) is type(new) and type(old) in (float, int, str, bytes, np.float64)
        return old is new or (is_atom and old == new)

    def _look(self) -> dict[Any, Any]:
        seen: dict[Any, Any] = {}
        for namespace, name in self._reads.names:
            value = namespace.get(name)
            seen[id(namespace), name] = value
            is_small = not isinstance(value, dict | list) or len(value) <= LARGE_ABOVE
            for key, part in named_parts(value).items() if is_small else ():
                is_read = type(value) is list or key in self._reads.words
                if is_read and type(part) in (float, np.float64, np.ndarray):
                    seen[id(namespace), name, key] = part
        return seen
