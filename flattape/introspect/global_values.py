"""Notices that a global, a class or a module that a function reads has changed since its first run.

A new run would usually give another value, but not where the change only scales a zero.
"""

import dis
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from flattape.eager.values.borrowed import root_of
from flattape.introspect.changes import ArraySnapshot, LargeArrays
from flattape.introspect.draws import generators_among
from flattape.introspect.objects import named_parts
from flattape.introspect.search import LEAVES, NUMBER_TYPES, nearby_state, one_step_from, reachable
from flattape.native.calls.call import Dispatcher
from flattape.native.calls.containers import readable_fields
from flattape.origins import is_numba_object, may_keep_arrays, origin_of_module, package_of

# The id of a namespace or of another holder, then the names, keys and positions that lead on.
_Path = tuple[object, ...]
_WATCHED = {float, np.float64, np.ndarray}
_SETTINGS = {int, bool, str}  # watched only in a class or a module
_LONG = 300  # entries


class Globals:
    """A record of what the user's functions near `root` read, and no copy of `root` would keep.

    It has what each global refers to, and the floats and arrays within reach of the globals,
    and of the classes, modules and Numba's objects among `objects`.
    """

    def __init__(self, root: object, objects: Collection[object] = ()) -> None:
        self._reads = nearby_state(root)
        self._assigned = set().union(*(_assigned_by(f.__code__) for f in self._reads.functions))
        examples = {type(item): item for item in objects}
        shared: set[type] = {cls for cls in examples if issubclass(cls, type | ModuleType)}
        shared.update(cls for cls, item in examples.items() if is_numba_object(item))
        self._holders = [*examples, *(item for item in objects if type(item) in shared)]
        self._seen, found = self._look()
        self.generators = generators_among([*self._reads.generators, *objects, *found])
        arrays = {key: value for key, value in self._seen.items() if type(value) is np.ndarray}
        self._contents = ArraySnapshot(arrays, LargeArrays.HASHED)

    def end_first_run(self) -> None:
        """Forget what the function has changed itself, which the comparison of results covers."""
        for key in self._changed():
            del self._seen[key]

    def have_changed(self) -> bool:
        return bool(self._changed())

    def _changed(self) -> list[_Path]:
        now = self._look()[0] if self._seen else {}
        return [key for key in self._seen if not self._is_as_it_was(key, now.get(key))]

    def _is_as_it_was(self, key: _Path, new: Any) -> bool:
        old = self._seen[key]
        if type(old) is type(new) is np.ndarray:
            return self._contents.matches(key, new)
        is_atom = type(old) is type(new) and type(old) in (float, int, str, bytes, np.float64)
        return old is new or (is_atom and old == new)

    def _look(self) -> tuple[dict[_Path, Any], list[object]]:
        """Return the globals' values and the floats and arrays that may be read, and all else."""
        seen: dict[_Path, Any] = {(id(x), name): x.get(name) for x, name in self._reads.names}
        holders = [*seen.items(), *(((id(item),), item) for item in self._holders)]
        found, visited = [item for _, item in holders], set[int]()
        for path, holder in holders:
            if type(holder) in LEAVES or id(holder) in visited:
                continue
            visited.add(id(holder))
            is_shared = issubclass(type(holder), type | ModuleType)
            for name, part in _parts_read(holder, self._reads.mentioned).items():
                is_watched = type(part) in _WATCHED or (is_shared and type(part) in _SETTINGS)
                if is_watched and name not in self._assigned:
                    seen[*path, name] = part
                else:
                    found.append(part)
                    holders.append(((*path, name), part))
        return seen, found


@lru_cache(maxsize=4096)
def _assigned_by(code: CodeType) -> set[str]:
    """Return the attributes that some code assigns to, as a whole or by entries."""
    steps = list(dis.get_instructions(code))
    targets = {_start_of(x) for x in steps if x.opname in ("STORE_SUBSCR", "STORE_SLICE")}
    return {
        x.argval
        for x in steps
        if x.opname == "STORE_ATTR" or (x.opname == "LOAD_ATTR" and _start_of(x) in targets)
    }


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _parts_read(holder: Any, mentioned: set[str]) -> Mapping[Any, object]:
    """Return by name, key or position the parts that code with these names and strings may read."""
    cls = type(holder)
    if issubclass(cls, ModuleType):
        is_open = may_keep_arrays(origin_of_module(holder.__name__))
        parts = vars(holder) if is_open else {}
    elif issubclass(cls, type):
        bases = [x for x in holder.__mro__ if may_keep_arrays(origin_of_module(x.__module__))]
        parts = {name: part for base in reversed(bases) for name, part in vars(base).items()}
    elif issubclass(cls, list | tuple | dict):
        return _entries_of(holder, mentioned)
    elif cls is Dispatcher:
        live = one_step_from(holder)
        return {id(x): x for x in live if type(x) in (Dispatcher, np.ndarray)}
    elif is_numba_object(holder):
        if isinstance(holder, Mapping | Sequence):
            return _entries_of(holder, set())
        return {name: getattr(holder, name) for name in readable_fields(holder)}
    elif package_of(cls) in ("scipy", "pandas"):  # their own code reads what it likes
        return _arrays_by_id(reachable([holder]))
    elif issubclass(cls, np.ndarray):
        return {}
    elif named := named_parts(holder):
        return {
            key: x
            for key, x in (dict(_parts_read(cls, mentioned)) | named).items()
            if type(key) is not str or key in mentioned
        }
    else:
        return _parts_read(cls, mentioned)
    return {name: parts[name] for name in sorted(mentioned.intersection(parts))}


def _entries_of(holder: Any, mentioned: set[str]) -> Mapping[Any, object]:
    """Return a container's entries, and a long sequence of numbers as one array."""
    if isinstance(holder, Mapping):
        entries = dict(holder.items())
        named = {key: x for key, x in entries.items() if type(key) is not str or key in mentioned}
        return named or entries  # its keys must then be in variables
    items = list(holder)
    if len(items) > _LONG and NUMBER_TYPES.issuperset(map(type, items)):
        return {None: np.array(items)}
    return dict(enumerate(items))


def _arrays_by_id(items: Iterable[object]) -> dict[int, np.ndarray]:
    """Return the arrays that own the memory of those among `items`, whose views may not last."""
    owners = [root_of(item)[0] for item in items if type(item) is np.ndarray]
    return {id(owner): owner for owner in owners}
