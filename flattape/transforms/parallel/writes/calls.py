"""Follows a call into the functions that it calls, and collects the objects that they write to."""

import ast
import inspect
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from flattape.introspect.objects import attributes_of
from flattape.introspect.recipes import recipe_of
from flattape.native.calls.call import is_compiled, method_behind
from flattape.native.calls.containers import readable_fields
from flattape.origins import (
    is_ours,
    may_keep_arrays,
    origin_of_module,
    package_of,
    package_of_module,
)
from flattape.transforms.core.user_code import Function
from flattape.transforms.parallel.writes.bodies import (
    Body,
    Definition,
    definitions_of,
    positional_names,
)
from flattape.transforms.parallel.writes.referents import (
    COLLECTIONS,
    SYNCHRONISED,
    Arguments,
    Bound,
    Existing,
    LibraryMethod,
    Made,
    Nested,
    Referent,
    Referents,
    existing,
    is_data,
    is_used_up,
    some_of,
)

# The functions and methods of Python, NumPy, SciPy and pandas, by what they do to their operands.
_VIEWS = """
    T as_strided asanyarray asarray ascontiguousarray asfortranarray atleast_1d atleast_2d base
    ctypes data diagonal expand_dims flat flip frombuffer imag mT memoryview moveaxis nditer ravel
    real reshape split squeeze swapaxes to_numpy transpose view
"""
_CHANGES = """
    __delitem__ __setitem__ appendleft at clear copyto delattr delitem discard fill fill_diagonal
    fit heapify heappop heappush heappushpop heapreplace iadd imul insort integrate isub itruediv
    place pop popitem popleft put putmask remove reverse rotate setattr setdefault setitem shuffle
    step update
"""
_VIEWING, _CHANGING = frozenset(_VIEWS.split()), frozenset(_CHANGES.split())
_APPENDING = "append", "add", "extend"
_PICKING = "get", "pop", "next", "setdefault"
_LISTING = "list", "tuple", "sorted", "reversed", "iter", "values", "dict", "copy"
_PAIRING = "zip", "enumerate", "items"
# Numba gives each thread its own, and their use from Python is refused.
_GLOBAL_GENERATORS = [getattr(f, "__self__", f) for f in (np.random.normal, random.gauss)]
_MOST_READ = 1000  # calls, after which the rest is taken to write


def written_by(f: Function, shards: Iterable[object], params: Iterable[object]) -> list[object]:
    """Return the existing objects that `f(shard, *params)` may write to, as far as sources show.

    Code that cannot be read is taken to write to all that it gets. A list that is only appended to
    does not count.
    """
    calls = Calls()
    given = Arguments([some_of(shards), *map(existing, params)], {}, set())
    calls.call(existing(f), given, None)
    return calls.written()


class Calls:
    """The calls that have been followed so far, and what they may write to."""

    def __init__(self) -> None:
        self._written: Referents = set()
        self._uses, self._appends = Counter[Referent](), Counter[Referent]()
        self._made: dict[Hashable, Made] = {}
        self._results: dict[Hashable, Referents] = {}
        self.for_effect: set[ast.AST | None] = set()  # the calls whose result is dropped

    def written(self) -> list[object]:
        read_back = {x for x, count in self._appends.items() if self._uses[x] != count}
        return [x.item for x in self._written | read_back if type(x) is Existing]

    def write(self, targets: Referents) -> None:
        self._written |= targets

    def write_data(self, targets: Referents) -> None:
        self.write({x for x in targets if type(x) is Existing and is_data(x.item)})

    def used(self, found: Referents) -> Referents:
        self._uses.update(found)
        return found

    def store(self, owners: Referents, key: Hashable, found: Referents) -> None:
        self.write(owners)
        for owner in owners:
            if type(owner) is Made:
                owner.held[key] |= found

    def container(
        self, site: Hashable, held: Mapping[Hashable, Referents], cls: type = list
    ) -> Referents:
        """Return the referent of what is made at `site`, which may now hold these too."""
        made = self._made.setdefault((site, cls), Made(cls))
        for key, found in held.items():
            made.held[key] |= found
        return {made}

    def entries(self, owners: Referents, key: Hashable = None) -> Referents:
        """Return the entries of containers and arrays, at one key or else at any."""
        found = self.special(owners, ("__getitem__", "__iter__"), set())
        for owner in owners:
            if type(owner) is Made:
                found.update(*[x for k, x in owner.held.items() if key is None or k in (key, None)])
            elif type(owner) is Existing:
                found |= self._entries_of(owner, key)
        return found

    def _entries_of(self, owner: Existing, key: Any) -> Referents:
        item = owner.item
        if isinstance(item, dict):
            if isinstance(item, defaultdict):  # reading may add an entry, which all will share
                return {owner}
            return some_of(item.values()) if key is None else existing(item.get(key))
        if isinstance(item, list | tuple) and type(key) is int:
            return existing(*item[key : key + 1])
        if isinstance(item, (tuple, *COLLECTIONS)):
            return some_of(item)
        if is_used_up(item):
            self.write({owner})
        return {replace(owner, ndim=max(owner.ndim - 1, 0))} if is_data(item) else set()

    def attribute(self, owners: Referents, name: str) -> Referents:
        found: Referents = set()
        for owner in owners:
            if type(owner) is Made:
                found.update(*[x for key, x in owner.held.items() if key in (name, None)])
                found |= self._of_class(owner, owner.cls, name)
            elif type(owner) is Existing:
                found |= self._attribute_of(owner, name)
        return found

    def _attribute_of(self, owner: Existing, name: str) -> Referents:
        item = owner.item
        if isinstance(item, np.ndarray):
            is_method = callable(getattr(type(item), name, None))
            return (
                {LibraryMethod(name, owner)}
                if is_method
                else {owner}
                if name in _VIEWING
                else set()
            )
        if isinstance(item, type):
            found = inspect.getattr_static(item, name, None)
            is_bound = isinstance(found, staticmethod | classmethod)
            return existing(getattr(item, name) if is_bound else found)
        own = vars(item) if isinstance(item, ModuleType) else attributes_of(item)
        if name in own:
            return existing(own[name])
        is_jitclass = package_of(type(item)) == "numba" and not callable(item)
        fields = getattr(getattr(item, "_numba_type_", None), "struct", ()) if is_jitclass else ()
        if name in fields and name not in readable_fields(item):
            self.write({owner})  # it cannot be looked at, so it may lead to anything
            return set()
        if name in getattr(type(item), "_fields", ()) or is_jitclass:
            found = getattr(item, name, None)
            compiled = method_behind(found, item) if type(found) is MethodType else None
            return {Bound(x, owner) for x in existing(compiled)} or existing(found)
        if not hasattr(type(item), name) and hasattr(type(item), "__getattr__"):
            return self._entries_of(owner, None) | some_of(own.values())
        return self._of_class(owner, type(item), name)

    def _of_class(self, owner: Existing | Made, cls: type, name: str) -> Referents:
        """Return an attribute as all the bases define it, since `super()` can reach those too."""
        found: Referents = set()
        for base in [base for base in cls.__mro__ if name in vars(base)]:
            member, on_owner = vars(base)[name], Arguments([{owner}], {}, set())
            if not _is_readable(base.__module__):
                is_part = inspect.isdatadescriptor(member)
                found |= _some_part_of(owner) if is_part else {LibraryMethod(name, owner)}
            elif isinstance(member, property):
                found |= self.call(existing(member.fget), on_owner, None)
            elif isinstance(member, cached_property):  # what it makes will be shared
                found |= {owner} | self.call(existing(member.func), on_owner, None)
            elif isinstance(member, staticmethod | classmethod):
                found |= existing(getattr(base, name))
            elif callable(member) and hasattr(type(member), "__get__"):
                found.update(Bound(x, owner) for x in existing(member))
            elif inspect.isdatadescriptor(member):
                found |= _some_part_of(owner)
            else:
                found |= existing(member)
        return found

    def special(self, owners: Referents, names: Iterable[str], operands: Referents) -> Referents:
        """Follow those special methods of the objects that can be read."""
        methods = {x for name in names for x in self.attribute(owners, name) if type(x) is Bound}
        return self.call(set(methods), Arguments([operands], {}, set()), None) if methods else set()

    def call(self, callees: Referents, given: Arguments, site: ast.AST | None) -> Referents:
        """Follow a call, and return what its result may refer to."""
        self.write_data(given.named.get("out", set()) | given.named.get("output", set()))
        if not callees:  # a method of something new
            return self._callbacks(given, site)
        return set().union(*[self._call(callee, given, site) for callee in callees])

    def _call(self, callee: Referent, given: Arguments, site: ast.AST | None) -> Referents:
        if isinstance(callee, Bound):
            return self._call(callee.function, given.after({callee.owner}), site)
        if isinstance(callee, Nested):
            return self._read(callee.node, callee.outer.function, given, callee.outer)
        if isinstance(callee, LibraryMethod):
            return self._library_method(*callee, given, site)
        if isinstance(callee, Made):
            return self.call(self._of_class(callee, callee.cls, "__call__"), given, site)
        item = callee.item
        if recipe := recipe_of(item):
            return self.call(existing(recipe.f), given, site)
        if isinstance(item, partial):
            named = {name: existing(x) for name, x in item.keywords.items()} | given.named
            given = given.after(*map(existing, item.args))._replace(named=named)
            return self.call(existing(item.func), given, site)
        if type(item) is MethodType and _is_readable(getattr(item, "__module__", None)):
            return self.call(existing(item.__func__), given.after(existing(item.__self__)), site)
        owner = (
            getattr(item, "__self__", None)
            if type(item) in (MethodType, BuiltinMethodType)
            else None
        )
        if any(owner is generator for generator in _GLOBAL_GENERATORS):
            return self._library(item.__name__, "numpy", given, site)
        if not isinstance(owner, ModuleType | None):
            methods = {
                LibraryMethod(item.__name__, x) for x in existing(owner) if type(x) is Existing
            }
            return self.call(set(methods), given, site)
        if is_compiled(item):  # its globals are frozen, so only its arguments can be written to
            return self._function(item.py_func, given, True) if given.all() else set()
        if type(item) is FunctionType and _is_readable(item.__globals__.get("__name__")):
            return self._function(item, given, False)
        if isinstance(item, type) and _is_readable(item.__module__):
            return self._constructed(item, given, site)
        method = inspect.getattr_static(type(item), "__call__", None)
        if (
            callable(item)
            and type(method) is not WrapperDescriptorType
            and _is_readable(type(item).__module__)
        ):
            return self.call(self.attribute({callee}, "__call__"), given, site)
        return self._other(callee, given, site)

    def _function(self, function: FunctionType, given: Arguments, is_frozen: bool) -> Referents:
        if not (nodes := definitions_of(function)):
            is_generated = function.__name__ in ("__init__", "__new__")
            self.write_data(given.all() if is_frozen else set())
            self.write(set() if is_frozen or is_generated else existing(function))
        return set().union(*[self._read(node, function, given, None) for node in nodes])

    def _read(
        self, node: Definition, function: FunctionType, given: Arguments, outer: Body | None
    ) -> Referents:
        """Read a definition, once for each set of referents that its parameters get."""
        order, names = positional_names(node), dict[str, Referents]()
        if outer:
            defaults = list(map(outer.visit, node.args.defaults))
        else:
            defaults = list(map(existing, function.__defaults__ or ()))
            names = {name: existing(x) for name, x in (function.__kwdefaults__ or {}).items()}
        names |= zip(reversed(order), reversed(defaults), strict=False)
        for name in [*order, *(x.arg for x in node.args.kwonlyargs)]:
            names[name] = given.named.get(name, names.get(name, set()) | given.anywhere)
        names |= zip(order, given.positional, strict=False)
        if rest := node.args.vararg:
            held: dict[Hashable, Referents] = dict(enumerate(given.positional[len(order) :]))
            held[None] = given.anywhere
            names[rest.arg] = self.container((rest, *map(frozenset, held.values())), held)
        if rest := node.args.kwarg:
            held = {None: given.anywhere.union(*given.named.values())}
            names[rest.arg] = self.container((rest, frozenset(held[None])), held)
        key = node, outer or function, *map(frozenset, names.values())
        if len(self._results) > _MOST_READ:
            self.write(existing(function))
            return set()
        if key not in self._results:
            self._results[key] = set()  # for a call of itself
            self._results[key] = Body(
                self, function, {**outer.names, **names} if outer else names
            ).read(node)
        return self._results[key]

    def _constructed(self, cls: type, given: Arguments, site: ast.AST | None) -> Referents:
        fields = list(getattr(cls, "_fields", getattr(cls, "__dataclass_fields__", ())))
        held: dict[Hashable, Referents] = dict(enumerate(given.positional)) if fields else {}
        held |= zip(fields, given.positional, strict=False)
        held |= {name: given.named.get(name, set()) for name in fields if name not in held}
        made = self.container(site, held | {None: given.anywhere}, cls)
        for name in ("__init__", "__post_init__"):
            for method in [x for x in self.attribute(made, name) if type(x) is Bound]:
                self._call(method, given, site)
        return made

    def _other(self, callee: Existing, given: Arguments, site: ast.AST | None) -> Referents:
        """Follow a call of a library's function, or of a wrapper that a library has made."""
        item, module = callee.item, str(getattr(callee.item, "__module__", None))
        name = str(getattr(item, "__name__", ""))
        if hasattr(item, "nin"):  # a ufunc
            self.write_data(set().union(*given.positional[item.nin :]))
            return set()
        own = attributes_of(item) if not isinstance(item, type) else {}
        inner = own.get("pyfunc", own.get("__wrapped__"))
        if inner is not None and (is_ours(type(item).__module__) or _is_readable(module)):
            found = self.call(existing(inner), given, site)
            rules = [x for x in own.values() if type(x) is tuple]  # those of a custom_vjp
            self._callbacks(given.after(self.entries(existing(*rules))), site)
            return found | {callee} if hasattr(item, "cache_info") else found
        if not callable(item):
            return set()
        return self._library(name, module, given, site)

    def _library_method(
        self, name: str, owner: Existing | Made, given: Arguments, site: ast.AST | None
    ) -> Referents:
        if isinstance(owner, Made):
            owner.held[None] |= given.all() if name in (*_APPENDING, "insert") else set()
            return self._library(name, "builtins", given.after({owner}), site)
        if isinstance(owner.item, COLLECTIONS) and name in _APPENDING:
            self._appends[owner] += 1
            return set()
        if isinstance(owner.item, np.ufunc):
            return self._library(name, "numpy", given, site)
        if not is_data(owner.item) and not is_used_up(owner.item):
            return self._callbacks(given, site)
        return self._library(name, type(owner.item).__module__, given.after({owner}), site, True)

    def _library(
        self,
        name: str,
        module: str,
        given: Arguments,
        site: ast.AST | None,
        is_method: bool = False,
    ) -> Referents:
        """Follow a call that is known only by its name. A method's object is its first argument."""
        first, operands = given.at(0), given.all()
        if name in ("print", "isinstance", "len", "id", "seed", "type"):
            return set()
        self.write({x for x in operands if type(x) is Existing and is_used_up(x.item)})
        is_unknown = may_keep_arrays(origin_of_module(module)) or module == "ctypes"
        if is_unknown or any(key.startswith("overwrite") for key in given.named):
            within = operands | self.entries(operands)
            self.write_data({x for x in within if type(x) is Existing and x.ndim})
        elif name == "dot":
            self.write_data(given.at(2))
        elif (
            name in _CHANGING
            or (name in ("insert", "partition", "resize", "sort") and is_method)
            or name.startswith("set_")
            or (site in self.for_effect and "out" not in given.named)
        ):
            self.write(first) if name in ("setattr", "delattr") else self.write_data(first)
        return self._callbacks(given, site) | self._result(name, given, site)

    def _result(self, name: str, given: Arguments, site: ast.AST | None) -> Referents:
        """Return those operands, or parts of them, that a library's function may hand back."""
        first = given.at(0)
        if name in _VIEWING:
            wider = {replace(x, ndim=2) for x in first if type(x) is Existing and name == "reshape"}
            return first | wider
        if name in ("getattr", "vars"):
            own = [attributes_of(x.item).values() for x in first if type(x) is Existing]
            return set().union(first if name == "vars" else (), *map(some_of, own))
        if name in _PICKING:
            return self.entries(first)
        if name in _LISTING:
            lists = {x for x in first if not isinstance(getattr(x, "item", None), np.ndarray)}
            held = self.entries(lists if name == "copy" else first).union(*given.named.values())
            return self.container(site, {None: held}) if held else set()
        if name in _PAIRING:
            columns = enumerate(map(self.entries, given.positional), name != "zip")
            return self.container(site, {None: self.container(site, dict(columns), tuple)})
        return set()

    def _callbacks(self, given: Arguments, site: ast.AST | None) -> Referents:
        """Follow the functions among the arguments as if called with the others, and return them.

        The result of `grad` or `partial` thus stands for the function within.
        """
        operands = given.all()
        functions = {x for x in operands if self._is_function(x)}
        if functions:
            others = operands - functions
            self.call(functions, Arguments([], {}, others | self.entries(others)), None)
        return functions

    def _is_function(self, referent: Referent) -> bool:
        if isinstance(referent, Existing):
            return callable(referent.item) and not isinstance(referent.item, type)
        return not isinstance(referent, Made) or "__call__" in dir(referent.cls)


def _some_part_of(owner: Existing | Made) -> Referents:
    """Return what stands for a part that only the object's own code could pick out."""
    return {replace(owner, ndim=0)} if isinstance(owner, Existing) else set()


def _is_readable(module: object) -> bool:
    """Say whether a module's source is followed. NumPy's, say, goes by its functions' names."""
    is_synchronised = package_of_module(module) in SYNCHRONISED
    return may_keep_arrays(origin_of_module(str(module))) and not is_synchronised
