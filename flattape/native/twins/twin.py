"""A function's recording twins: from memory, from the disk cache, or newly compiled."""

from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary, ref

from numba.core import registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import ForceLiteralArg, NumbaError

from flattape.errors import NoRuleError, describe
from flattape.native import versions
from flattape.native.cache import disk
from flattape.native.cache.sources import Sources
from flattape.native.llvm import faults, machine, markers
from flattape.native.llvm.notes import OBJECT_MODE
from flattape.native.runtime import word_locations


class Twin:
    """For one tuple of argument types, and one index width for each level, innermost first."""

    return_type: Any
    written: frozenset[int]  # the arguments in which handles may be left
    effects: set[str]

    def __init__(self, function: Any, kinds: tuple[Any, ...], index_bytes: tuple[int, ...]) -> None:
        versions.check_numba()
        if index_bytes[-1] == markers.CHECKS_NANS:
            import_module(
                "flattape.native.rewrite.nan_checks"
            )  # which compiles what such a twin calls
        self.function, self.name = ref(function), function.__name__
        self.name_code = faults.code(self.name)
        self.kinds, self._index_bytes = kinds, index_bytes
        self.sources = Sources(function, kinds)
        self.is_audited, self.trials = False, 0  # see `frozen`
        self.doors: dict[Any, Any] = {}  # by their purpose
        self._address = 0
        self._taped: Any = None
        if not self._load():
            self.return_type, self.written = self.taped.return_type, self.taped.written
            self.effects = self.taped.notes.effects

    @property
    def signature(self) -> Any:
        return self.return_type(*self.kinds)

    @property
    @global_compiler_lock
    def taped(self) -> Any:
        from flattape.native.twins.build import taped  # slow, and not needed with a warm cache

        try:
            if self._taped is None:
                self._taped = taped(self.function(), self.kinds, self._index_bytes, self.sources)
            for kind in (*self.kinds, self._taped.return_type):
                if not word_locations.can_walk(kind):
                    raise NotImplementedError(f"an argument or result of type {kind}")
        except ForceLiteralArg:
            raise
        except (NumbaError, NotImplementedError) as error:
            raise self._explained(error) from None
        return self._taped

    @property
    @global_compiler_lock
    def address(self) -> int:
        """It takes a header for each level, outermost first, then Numba's usual arguments."""
        if not self._address:
            text, entry, notes = self.taped.text, self.taped.entry, self.taped.notes
            code = machine.assemble(markers.reveal(text), entry, notes.environments)
            is_portable = code.is_portable and OBJECT_MODE not in notes.effects
            if not (is_portable and self.sources.covers(notes.compiled)):
                self.sources.is_complete = False
            facts = code, self.return_type, self.written, self.effects, faults.used_in(text)
            disk.write(self.sources.key(self._index_bytes), self.sources.classes, facts)
            self._address, self._taped = machine.load(code), None
        return self._address

    def _load(self) -> bool:
        found = disk.read(self.sources.key(self._index_bytes), self.sources.classes)
        if found is None:
            return False
        code, self.return_type, self.written, self.effects, meanings = found
        faults.meanings.update(meanings)
        try:
            self._address = machine.load(code)
        except LookupError:
            return False
        return True

    def _explained(self, error: Exception) -> Exception:
        """The plain call's own error if it would fail too, and otherwise ours."""
        from flattape.native.frontend.target import separately

        try:
            with separately():
                context = registry.cpu_target.typing_context
                if types.Dispatcher(self.function()).get_call_type(context, self.kinds, {}) is None:
                    raise TypeError(f"No matching definition for argument type(s) {self.kinds}")
        except Exception as plain_error:
            return plain_error
        cause = f"{self.name} uses something that cannot be recorded in compiled code:"
        fix = "Numba itself compiles it. See docs/numba.md for the exceptions."
        return NoRuleError(describe(f"{cause}\n{str(error).strip()}", fix))


class Twins:
    """All that has been made for one function, for as long as it stays true to that function."""

    def __init__(self, function: Any) -> None:
        self._function = ref(function)
        self._by_key: dict[Any, Twin] = {}
        self._literals: dict[Any, Any] = {}  # the arguments that must be compiled for by value
        self.doors: dict[Any, Any] = {}
        self.overloads: Any = tuple(plain_versions(function))  # the plain ones, when last checked

    def get(self, kinds: tuple[Any, ...], index_bytes: tuple[int, ...], values: Any = None) -> Twin:
        """`values` are the arguments themselves, if known, in case it needs them `literally`."""
        wanted = self._literals.get(kinds, ()) if values is not None else ()
        own = tuple(types.literal(values[i]) if i in wanted else x for i, x in enumerate(kinds))
        with global_compiler_lock:
            try:
                if (own, index_bytes) not in self._by_key:
                    self._by_key[own, index_bytes] = Twin(self._function(), own, index_bytes)
            except ForceLiteralArg as request:
                if values is None or request.requested_args <= set(wanted):
                    raise
                self._literals[kinds] = {*wanted, *request.requested_args}
                return self.get(kinds, index_bytes, values)
            return self._by_key[own, index_bytes]

    def all(self) -> list[Twin]:
        return list(self._by_key.values())

    def is_current(self) -> bool:
        return all(twin.sources.is_current() for twin in self.all())


_twins: WeakKeyDictionary[Any, Twins] = WeakKeyDictionary()


def plain_versions(function: Any) -> Any:
    """A live view of Numba's compilations. That of its ordered dict would hash the types."""
    return dict.values(function.overloads)


def twins_of(function: Any) -> Twins:
    twins = _twins.get(function) or _twins.setdefault(function, Twins(function))
    overloads = tuple(plain_versions(function))
    if twins.overloads != overloads:  # Numba has compiled it since, with the globals of that time
        if not twins.is_current():
            forget(function)
            return twins_of(function)
        twins.overloads = overloads
    return twins


def forget(function: Any) -> None:
    if twins := _twins.pop(function, None):
        twins.overloads = None  # for whoever has kept them
