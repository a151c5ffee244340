"""Keeps each function's recording twins, which come from the disk cache or are newly compiled."""

from collections import defaultdict
from collections.abc import ValuesView
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType, WeakKeyDictionary, ref

from numba.core import registry, types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import ForceLiteralArg, NumbaError
from numba.core.registry import CPUDispatcher
from numba.core.typing import Signature

from flattape.errors import NoRuleError, TieError, describe
from flattape.native import versions
from flattape.native.cache import disk
from flattape.native.cache.sources import Sources
from flattape.native.llvm import faults, machine, markers
from flattape.native.llvm.notes import OBJECT_MODE
from flattape.native.runtime import word_locations

if TYPE_CHECKING:
    from flattape.native.twins.build import TwinIr
    from flattape.native.twins.entry_points import EntryPoint, EntryPoints

_IDENTITY = "the twin of "
_uncached = count()
# By a twin's identity: its functions with their types, and the cached twins that take its gradient.
_origins: dict[int, list[tuple[ReferenceType[CPUDispatcher], tuple[types.Type, ...]]]] = (
    defaultdict(list)
)
_takers: dict[int, list[ReferenceType["Twin"]]] = defaultdict(list)


class Twin:
    """A twin is the compiled recorder of an `@njit` function, for one tuple of argument types.

    `index_bytes` has the index width of each level that it writes to, innermost first.
    """

    return_type: types.Type
    written: frozenset[int]  # the arguments in which handles may be left
    effects: set[str]

    def __init__(
        self,
        function: CPUDispatcher,
        numba_types: tuple[types.Type, ...],
        index_bytes: tuple[int, ...],
    ) -> None:
        versions.check_numba()
        if index_bytes[-1] == markers.CHECKS_NANS:
            # The import compiles what such a twin calls.
            import_module("flattape.native.rewrite.nan_checks")
        self.function, self.name = ref(function), function.__name__
        self.name_code = faults.code(self.name)
        self.numba_types, self._index_bytes = numba_types, index_bytes
        self.sources = Sources(function, numba_types)
        self.is_audited = False  # see `globals_audit`
        self.entry_points: dict[object, EntryPoint] = {}  # by their purpose
        self._address = self._identity = 0
        self._ir: TwinIr | None = None
        if not self._load():
            self.return_type, self.written = self.ir.return_type, self.ir.written
            self.effects = self.ir.notes.effects

    @property
    def signature(self) -> Signature:
        return self.return_type(*self.numba_types)

    @property
    @global_compiler_lock
    def ir(self) -> "TwinIr":
        """Return the twin's IR, compiling it if it is not at hand."""
        from flattape.native.twins.build import build_ir  # slow, and not needed with a warm cache

        try:
            if self._ir is None:
                self._ir = build_ir(
                    self.function(), self.numba_types, self._index_bytes, self.sources
                )
            for numba_type in (*self.numba_types, self._ir.return_type):
                if not word_locations.can_walk(numba_type):
                    raise NotImplementedError(f"an argument or result of type {numba_type}")
        except ForceLiteralArg:
            raise
        except (NumbaError, NotImplementedError) as error:
            raise self._explained(error) from None
        return self._ir

    @property
    @global_compiler_lock
    def address(self) -> int:
        """Return the address of the twin's machine code, which is made and cached if need be.

        The code takes a header for each level, outermost first, then Numba's usual arguments.
        """
        if not self._address:
            text, entry, notes = self.ir.text, self.ir.entry, self.ir.notes
            code = machine.assemble(markers.reveal(text), entry, notes.environments)
            is_portable = code.is_portable and OBJECT_MODE not in notes.effects
            if not (is_portable and self.sources.covers(notes.compiled)):
                self.sources.is_complete = False
            facts = code, self.return_type, self.written, self.effects, faults.used_in(text)
            disk.write(self.sources.key(self._index_bytes), self.sources.classes, facts)
            self._address, self._ir = machine.load(code), None
        return self._address

    def identity(self) -> int:
        """Return a number for `origin_of`, which is the same in any process if it may be cached."""
        if not self._identity:
            is_covered = self._ir is None or self.sources.covers(self._ir.notes.compiled)
            key = (is_covered and self.sources.key()) or str(next(_uncached))
            self._identity = faults.code(f"{_IDENTITY}{key}")
            _origins[self._identity].append((self.function, self.numba_types))
        return self._identity

    def _load(self) -> bool:
        """Load the twin from the disk cache, and say whether that worked."""
        found = disk.read(self.sources.key(self._index_bytes), self.sources.classes)
        if found is None:
            return False
        code, self.return_type, self.written, self.effects, meanings = found
        faults.meanings.update(meanings)
        for number, meaning in meanings.items():
            if isinstance(meaning, str) and meaning.startswith(_IDENTITY):
                _takers[number].append(ref(self))
        try:
            self._address = machine.load(code)
        except LookupError:
            return False
        return True

    def _explained(self, error: Exception) -> Exception:
        """Return the plain call's own error if that would fail too, and otherwise ours."""
        from flattape.native.frontend.target import separately

        try:
            with separately():
                context, given = registry.cpu_target.typing_context, self.numba_types
                if types.Dispatcher(self.function()).get_call_type(context, given, {}) is None:
                    raise TypeError(f"No matching definition for argument type(s) {given}")
        except Exception as plain_error:
            return plain_error
        cause = f"{self.name} uses something that cannot be recorded in compiled code:"
        fix = "Numba itself compiles it. See docs/numba.md for the exceptions."
        return NoRuleError(describe(f"{cause}\n{str(error).strip()}", fix))


class Twins:
    """Holds the twins and entry points of one function, for as long as they stay true to it."""

    def __init__(self, function: CPUDispatcher) -> None:
        self._function = ref(function)
        self._by_key: dict[tuple[tuple[types.Type, ...], tuple[int, ...]], Twin] = {}
        # For each call's types, the positions of the arguments that must be compiled for by value.
        self._literals: dict[tuple[types.Type, ...], set[int]] = {}
        self.entry_points: dict[object, EntryPoints] = {}  # by purpose and argument count
        # Numba's plain compilations when last checked, or None once the twins are forgotten.
        self.overloads: tuple[CompileResult, ...] | None = tuple(plain_versions(function))

    def get(
        self, numba_types: tuple[types.Type, ...], index_bytes: tuple[int, ...], values: Any = None
    ) -> Twin:
        """Return the twin for these types and index widths, making it if need be.

        `values` are the arguments themselves, if known, in case the function needs one `literally`.
        """
        by_value = self._literals.get(numba_types, ()) if values is not None else ()
        own = tuple(
            types.literal(values[i]) if i in by_value else x for i, x in enumerate(numba_types)
        )
        with global_compiler_lock:
            try:
                if (own, index_bytes) not in self._by_key:
                    self._by_key[own, index_bytes] = Twin(self._function(), own, index_bytes)
            except ForceLiteralArg as request:
                if values is None or request.requested_args <= set(by_value):
                    raise
                self._literals[numba_types] = {*by_value, *request.requested_args}
                return self.get(numba_types, index_bytes, values)
            return self._by_key[own, index_bytes]

    def inherit(self, earlier: "Twins") -> None:
        """Take over the twins from before Numba's last compilation, which need a new audit."""
        self._by_key, self._literals = earlier._by_key, earlier._literals
        for twin in self.all():
            twin.is_audited = False

    def all(self) -> list[Twin]:
        return list(self._by_key.values())

    def is_current(self) -> bool:
        """Say whether all that the twins have read from outside still has the same value."""
        return all(twin.sources.is_current() for twin in self.all())


_twins: WeakKeyDictionary[CPUDispatcher, Twins] = WeakKeyDictionary()


def plain_versions(function: CPUDispatcher) -> ValuesView[CompileResult]:
    """Return a live view of Numba's own compilations of a function.

    The view that their ordered dict gives would hash the types, which is slow.
    """
    return dict.values(function.overloads)


def twins_of(function: CPUDispatcher) -> Twins:
    """Return a function's twins. They start afresh if Numba has since frozen other globals."""
    twins = _twins.get(function) or _twins.setdefault(function, Twins(function))
    if twins.overloads == tuple(plain_versions(function)):
        return twins
    # Numba has compiled it since, with the globals of that time.
    renewed = Twins(function)
    if twins.is_current():
        renewed.inherit(twins)
    _twins[function], twins.overloads = renewed, None
    return renewed


def origin_of(identity: int) -> tuple[CPUDispatcher, tuple[types.Type, ...]]:
    """Return the function and the argument types of the twin with this identity."""
    for taker in [None, *_takers[identity]]:
        if taker and (twin := taker()) and twin.function():
            _ = twin.ir  # it came from the disk, so the gradients in it have not been typed yet
        for weak, numba_types in reversed(_origins[identity]):
            if function := weak():
                return function, numba_types
    cause = "A compiled gradient met a tie, and its function is gone or has changed."
    raise TieError(describe(cause, "Keep a reference to the @njit function."))


def forget(function: CPUDispatcher) -> None:
    """Drop a function's twins, so that the next call makes them anew."""
    if twins := _twins.pop(function, None):
        twins.overloads = None  # for whoever has kept them
