"""Finds everything that a twin is made from, without compiling, and takes its fingerprint.

The walk follows what each function reads, and the overloads of what it calls. If it meets an
object that it does not understand there is no fingerprint, and the twin is not cached.
"""

import enum
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.resources import files
from inspect import ismodule
from types import CodeType, FunctionType, ModuleType
from weakref import ReferenceType, WeakSet

import llvmlite
import numba
import numpy as np
import scipy
from numba.core import config, dispatcher, entrypoints, extending, imputils, ir, registry, types
from numba.core.typing.templates import Signature, builtin_registry
from numba.np.ufunc.ufunc_base import UfuncBase
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher
from numba.stencils.stencil import StencilFunc

from flattape.native.cache.reads import reads_of
from flattape.native.llvm import machine
from flattape.ops.table import BY_NAME
from flattape.origins import OURS, is_installed, is_pure, is_stable
from flattape_kernels import cache_files

LARGEST_FROZEN = 10**6  # bytes; Numba refers to a larger global array by its address
_ATOMS = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...), np.dtype)


def _contents(value: object) -> object:
    """Return a summary of `value` that stays equal, in this process, until the value changes."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        is_frozen = value.nbytes <= LARGEST_FROZEN
        data = hashlib.sha256(value.tobytes()).hexdigest() if is_frozen else id(value)
        return repr(value.dtype), value.shape, value.strides, data
    if isinstance(value, tuple | list):
        return [_contents(item) for item in value]
    if isinstance(value, dict):
        return [(_contents(key), _contents(item)) for key, item in value.items()]
    return repr(value) if isinstance(value, _ATOMS) else id(value)


class Sources:
    """The code and the values that a function is compiled from, for arguments of given types.

    With None for the function, these are the sources of the types alone.
    """

    def __init__(
        self, function: dispatcher.Dispatcher | None, numba_types: tuple[types.Type, ...]
    ) -> None:
        entrypoints.init_all()
        self.dispatchers: WeakSet[registry.CPUDispatcher | UFuncDispatcher] = WeakSet()
        self.classes: list[type] = []  # the user's
        self.class_types: list[types.ClassType] = []  # of jitclasses
        self.reads: dict[FunctionType, dict[str, object]] = {}
        self.contents: dict[FunctionType, object] = {}  # a summary of each function's reads
        self.is_complete = True  # whether the fingerprint tells all
        self._hash = hashlib.sha256(_platform().encode())
        self._note([(op.partials, op.formula, op.llvm) for op in BY_NAME.values()])
        self._seen: dict[int, tuple[int, object]] = {}
        self._in_library = False
        self._overloads, extensions = _foreign_registrations()
        self._is_shown = True
        self._visit((function, numba_types))
        self.has_hidden_code = not self._is_shown  # C, an intrinsic, or an overload of the user's
        self._visit((extensions, config.BOUNDSCHECK, config.NRT_STATS))
        del self._seen, self._overloads

    def key(self, *details: object) -> str | None:
        """Return the cache key for these sources and these literals, or None if there is none."""
        if not self.is_complete:
            return None
        return hashlib.sha256(repr((self._hash.digest(), details)).encode()).hexdigest()

    def is_current(self) -> bool:
        """Say whether every function still reads the values that it read during the walk."""
        return all(_contents(reads_of(f)) == then for f, then in self.contents.items())

    def covers(self, compiled: Iterable[CodeType]) -> bool:
        """Say whether the walk saw the file of each of these functions, which may be nested."""
        seen = {function.__code__.co_filename for function in self.reads}
        return all(code.co_filename in seen for code in compiled)

    def _note(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _visit(self, value: object) -> None:
        """Add `value` and all that it refers to to the fingerprint."""
        self._note(type(value).__name__)
        if isinstance(value, enum.Enum):
            self._visit((type(value), value.name))
        elif isinstance(value, _ATOMS):
            self._note(value)
        elif isinstance(value, np.ndarray | np.generic):
            self.is_complete &= value.nbytes <= LARGEST_FROZEN and not value.dtype.hasobject
            self._note(_contents(value))
        elif isinstance(value, tuple):
            self._note(len(value))
            for item in (*value, type(value)) if hasattr(value, "_fields") else value:
                self._visit(item)
        elif isinstance(value, set | frozenset):
            self._visit(tuple(sorted(value, key=repr)))
        elif isinstance(value, CodeType):
            self._note(value.co_code, value.co_linetable, value.co_exceptiontable, value.co_flags)
            self._note(value.co_filename, value.co_qualname, value.co_firstlineno, value.co_names)
            self._note(value.co_varnames, value.co_freevars, value.co_cellvars, value.co_argcount)
            self._visit((value.co_kwonlyargcount, value.co_consts))
        elif isinstance(value, types.Type) and not isinstance(value, types.DeferredType):
            if isinstance(value, types.ClassType):
                self.class_types.append(value)
            self._visit(_parts_of_type(value))
        elif id(value) in self._seen:
            self._note(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._visit_object(value)

    def _visit_object(self, value: object) -> None:
        """Visit an object that has an identity, when the walk first meets it."""
        if isinstance(value, ModuleType):
            self._note(value.__name__)
            self._require(is_pure(value.__name__))  # which of its attributes are read is unknown
        elif isinstance(value, FunctionType | partial) and hasattr(value, "_numba_type_"):
            self._visit(value._numba_type_)  # a gradient
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, registry.CPUDispatcher):
            self.dispatchers.add(value)
            signatures = None if value._can_compile else value.nopython_signatures
            self._visit(
                (value.__name__, value.py_func, value.targetoptions, value.locals, signatures)
            )
        elif isinstance(value, dispatcher.Dispatcher):  # a private copy
            self._visit(value.original())
        elif isinstance(value, UFuncDispatcher):
            self.dispatchers.add(value)
            self._visit((value.py_func, value.targetoptions))
        elif (parts := _parts_of_object(value)) is not None:
            if isinstance(value, extending._Intrinsic):
                self._is_shown &= is_stable(value._defn.__module__)
            self._visit(parts)
        elif hasattr(value, "__name__") and is_stable(getattr(value, "__module__", "numpy")):
            module = getattr(value, "__module__", "numpy")  # it is a ufunc or a built-in
            self._note(module, value.__name__)
            self._require(is_pure(module))
        else:
            self._require(False)

    def _require(self, is_understood: bool) -> None:
        """Give up the fingerprint for what is not understood, except in an installed library."""
        self._is_shown &= is_understood
        self.is_complete &= is_understood or self._in_library  # whose files have been noted

    def _visit_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if is_stable(module) and not function.__closure__:
            self._require(is_pure(module))
            return self._visit((module, function.__code__))
        reads = self.reads[function] = reads_of(function)
        self.contents[function] = _contents(reads)
        filename, was_in_library = function.__code__.co_filename, self._in_library
        version = stamp(filename) if is_installed(filename) else None
        self._in_library = version is not None and not function.__closure__
        self._visit((version, function.__code__, function.__defaults__, function.__kwdefaults__))
        # The attributes that it reads of a module are among the reads themselves.
        self._visit({name: x.__name__ if ismodule(x) else x for name, x in reads.items()})
        self._visit(vars(function))
        self._in_library = was_in_library
        self._visit_overloads(function)

    def _visit_overloads(self, key: FunctionType | type) -> None:
        for template in self._overloads.get(key, ()):
            self._is_shown &= is_stable(_definition_of(template).__module__)  # register_jitable
            self._visit((_definition_of(template), getattr(template, "_jit_options", None)))
            for compiled, _ in getattr(template, "_impl_cache", {}).values():
                if isinstance(compiled, registry.CPUDispatcher):
                    self.dispatchers.add(compiled)

    def _visit_class(self, cls: type) -> None:
        self._note(cls.__module__, cls.__qualname__)
        if is_stable(cls.__module__) and not hasattr(cls, "class_type"):
            return
        self.classes.append(cls)
        self._visit(cls.__bases__)
        self._visit_overloads(cls)
        if issubclass(cls, tuple):
            self._visit((getattr(cls, "_fields", None), getattr(cls, "_field_defaults", None)))
        elif issubclass(cls, enum.Enum):
            self._visit(tuple((name, x.value) for name, x in cls.__members__.items()))
        elif hasattr(cls, "class_type"):  # a jitclass
            self._visit(cls.class_type)
        elif not issubclass(cls, BaseException):
            members = ((name, x) for name, x in vars(cls).items() if not name.startswith("_abc"))
            self._visit(tuple(x for x in members if callable(x[1]) or x[0][:2] != "__"))


def _parts_of_type(numba_type: types.Type) -> tuple[object, ...]:
    """Return what tells a Numba type from others, with no address in it."""
    if isinstance(numba_type, types.ClassInstanceType):
        return (numba_type.class_type,)
    if isinstance(numba_type, types.ClassType):
        members = numba_type.jit_methods, numba_type.jit_props, numba_type.jit_static_methods
        return numba_type.class_name, numba_type.struct, *members
    if isinstance(numba_type, types.Omitted | types.Literal):
        return type(numba_type), numba_type.value if isinstance(
            numba_type, types.Omitted
        ) else numba_type.literal_value
    if isinstance(numba_type, types.Function):
        return (numba_type.typing_key,)
    if isinstance(numba_type, types.Record):
        return (
            numba_type.size,
            numba_type.aligned,
            {name: tuple(field) for name, field in numba_type.fields.items()},
        )
    return type(numba_type), numba_type.key


def _parts_of_object(value: object) -> tuple[object, ...] | None:
    """Return what an object is made from, or None if its class is not one that the walk knows."""
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, ReferenceType):
        return (value(),)
    if isinstance(value, types.DeferredType):
        return (value.get(),)
    if isinstance(value, Signature):
        return value.return_type, value.args
    if isinstance(value, property | staticmethod | classmethod):
        return (value.fget if isinstance(value, property) else value.__func__,)
    if isinstance(value, extending._Intrinsic):
        return (value._defn,)
    if isinstance(value, UfuncBase):
        inner = value._dispatcher
        loops = [x.signature for x in inner.overloads.values()] if value._frozen else None
        return inner, loops, value.signature, value.identity
    if isinstance(value, StencilFunc):
        statements = [
            s for basic_block in value.kernel_ir.blocks.values() for s in basic_block.body
        ]
        sources = [getattr(statement, "value", None) for statement in statements]
        frozen = [x.value for x in sources if isinstance(x, ir.Global | ir.FreeVar)]
        return value.kernel_ir.func_id.func, frozen, value.mode, value.options
    return None


def _foreign_registrations() -> tuple[dict[object, list[type]], list[Callable[..., object]]]:
    """Return what others have taught Numba: their own functions' overloads, and all the rest."""
    overloads, rest = defaultdict(list), []
    for template in (*builtin_registry.functions, *builtin_registry.attributes):
        definition = _definition_of(template)
        if hasattr(template, "_definition_func"):  # an intrinsic is walked where it is called
            continue
        key = template.key
        is_own = isinstance(key, FunctionType | type) and not is_stable(key.__module__)
        if is_own and not (isinstance(key, type) and issubclass(key, types.Type)):
            overloads[key].append(template)
        elif not is_stable(definition.__module__):
            rest.append(definition)
    lowering = imputils.builtin_registry
    for entries in (lowering.functions, lowering.getattrs, lowering.casts, lowering.constants):
        rest += [entry[0] for entry in entries if not is_stable(entry[0].__module__)]
    return overloads, rest


def _definition_of(template: type) -> Callable[..., object]:
    """Return the function behind an `@overload`'s template, or any other template itself."""
    return getattr(template, "_overload_func", template)


def stamp(filename: str) -> tuple[int, int] | None:
    """Return a file's size and time of change, or None if it cannot be found."""
    try:
        status = os.stat(filename)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@cache
def _platform() -> str:
    """Describe what all twins depend on: the versions, the processor, and flattape's own source.

    The user is among them, so that users who share a folder share no file.
    """
    own = [cache_files.source_digest(files(package)) for package in sorted(OURS)]
    versions = [module.__version__ for module in (numba, llvmlite, np, scipy)]
    return repr((sys.version, versions, machine.codegen().magic_tuple(), own, cache_files.user()))
