"""Notices that a global which a function reads has changed since its first run.

A new run would usually give another value, but not where the global only scales a zero.
"""

from typing import Any

import numpy as np

from flattape.introspect.changes import LARGE_ABOVE, ArraySnapshot, LargeArrays
from flattape.introspect.objects import named_parts
from flattape.introspect.search import nearby_state

# The id of a namespace, a name in it, and perhaps a key or an attribute of that global.
_Key = tuple[int, str] | tuple[int, str, object]


class Globals:
    """A record of the globals that the user's functions near `root` read.

    It has what each name refers to, the floats and arrays just inside that, and the contents of the
    small arrays.
    """

    def __init__(self, root: object) -> None:
        self._reads = nearby_state(root)
        self.generators = self._reads.generators
        self._seen = self._look()
        arrays = {key: value for key, value in self._seen.items() if type(value) is np.ndarray}
        self._contents = ArraySnapshot(arrays, LargeArrays.IGNORED)

    def end_first_run(self) -> None:
        """Forget what the function has changed itself, which the comparison of results covers."""
        for key in self._changed():
            del self._seen[key]

    def have_changed(self) -> bool:
        return bool(self._changed())

    def _changed(self) -> list[_Key]:
        now = self._look()
        return [key for key in self._seen if not self._is_as_it_was(key, now.get(key))]

    def _is_as_it_was(self, key: _Key, new: Any) -> bool:
        old = self._seen[key]
        if type(old) is type(new) is np.ndarray:
            return (old is new or old.size <= LARGE_ABOVE) and self._contents.matches(key, new)
        is_atom = type(old) is type(new) and type(old) in (float, int, str, bytes, np.float64)
        return old is new or (is_atom and old == new)

    def _look(self) -> dict[_Key, Any]:
        """Return the globals' values now, and the floats and arrays in them that may be read."""
        seen: dict[_Key, Any] = {}
        for namespace, name in self._reads.names:
            value = namespace.get(name)
            seen[id(namespace), name] = value
            is_small = not isinstance(value, dict | list) or len(value) <= LARGE_ABOVE
            for key, part in named_parts(value).items() if is_small else ():
                is_read = type(value) is list or key in self._reads.mentioned
                if is_read and type(part) in (float, np.float64, np.ndarray):
                    seen[id(namespace), name, key] = part
        return seen
