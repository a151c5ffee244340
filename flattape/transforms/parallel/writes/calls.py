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
from flattape.native.calls.nogil import has_hidden_code
from flattape.origins import (
    is_ours,
    package_of,
)
from flattape.transforms.core.user_code import Function
from flattape.transforms.parallel.writes.bodies import (
    Body,
    Definition,
    definitions_of,
    positional_names,
)
from flattape.transforms.parallel.writes.libraries import (
    RESHAPING,
    VIEWING,
    library_function,
    library_method,
)
from flattape.transforms.parallel.writes.referents import (
    COLLECTIONS,
    Arguments,
    Bound,
    Existing,
    LibraryMethod,
    Made,
    Nested,
    Referent,
    Referents,
    classes_of,
    entries_among,
    existing,
    is_data,
    is_known,
    is_opaque,
    is_readable,
    is_used_up,
    special_methods,
)

# Numba gives each thread its own, and their use from Python is refused.
_GLOBAL_GENERATORS = [getattr(f, "__self__", f) for f in (np.random.normal, random.gauss)]
_MOST_READ = 1000  # calls, after which the rest is taken to write
ANYTHING = object()  # stands for whatever code may write to that cannot be followed


def written_by(f: Function, *choices: Iterable[object]) -> list[object]:
    """Return the existing objects that `f` may write to. `choices` has each argument's values.

    They include `ANYTHING` if some of its code cannot be followed. A list that is only appended to
    does not count.
    """
    calls = Calls()
    try:
        calls.follow(existing(f), Arguments([existing(*x) for x in choices], {}, set()))
    except Exception:  # an object cannot be looked at, or the calls go too deep
        return [ANYTHING]
    return calls.written()


class Calls:
    """The calls that have been followed so far, and what they may write to."""

    def __init__(self) -> None:
        self._written: Referents = set()
        self._uses, self.appends = Counter[Referent](), Counter[Referent]()
        self._made: dict[Hashable, Made] = {}
        self._results: dict[Hashable, Referents] = {}
        self.for_effect: set[ast.AST | None] = set()  # the calls whose result is dropped

    def follow(self, callee: Referents, given: Arguments) -> None:
        """Follow the outermost call, and what Python calls unasked on the objects that it meets."""
        for _ in range(2):  # a container may have been read before it was filled
            self._results.clear()
            self.call(self.used(callee), given, None)
            seen: Referents = set()
            while new := {*self._uses, *self._made.values()} - seen:
                seen |= new
                for owner in new:
                    self._follow_unasked(owner)
            if not any(any(made.held.values()) for made in self._made.values()):
                break

    def _follow_unasked(self, owner: Referent) -> None:
        """Follow an object's special methods. If those are in C, they may do anything."""
        if type(owner) is Existing:
            self.doubt_unless(not is_opaque(owner.item))
            cls: type = type(owner.item)
            operands, methods = set[Referent](), special_methods(cls, False)
        elif type(owner) is Made:
            operands = set().union(*owner.held.values())
            methods = special_methods(owner.cls, True)
        else:
            return
        for method in methods:
            self.call(existing(method), Arguments([{owner}], {}, operands), None)

    def doubt_unless(self, is_followed: bool) -> None:
        if not is_followed:
            self.write(existing(ANYTHING))

    def written(self) -> list[object]:
        read_back = {x for x, count in self.appends.items() if self._uses[x] != count}
        return [x.item for x in self._written | read_back if type(x) is Existing]

    def write(self, targets: Referents) -> None:
        self._written |= targets

    def write_data(self, targets: Referents) -> None:
        self.write({x for x in targets if type(x) is Existing and is_data(x.item)})

    def write_output(self, targets: Referents) -> None:
        """Note a write to the arrays that are among `targets`, or in a tuple or list there."""
        within = targets | self.entries({x for x in targets if type(x) is Made})
        self.write_data({x for x in within if type(x) is Existing and x.ndim})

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
            return entries_among(item.values()) if key is None else existing(item.get(key))
        if isinstance(item, list | tuple) and type(key) is int:
            return existing(*item[key : key + 1])
        if isinstance(item, (tuple, *COLLECTIONS)):
            return entries_among(item)
        if is_used_up(item):
            self.write({owner})
        return {replace(owner, ndim=max(owner.ndim - 1, 0))} if is_data(item) else set()

    def attribute(self, owners: Referents, name: str) -> Referents:
        if name == "__class__":
            return classes_of(owners)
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
        if type(item) is np.ndarray:
            if callable(getattr(np.ndarray, name, None)):
                return {LibraryMethod(name, owner)}
            return {owner} if name in VIEWING or name in RESHAPING else set()
        if isinstance(item, type):
            found = inspect.getattr_static(item, name, None)
            is_bound = isinstance(found, staticmethod | classmethod)
            return existing(getattr(item, name) if is_bound else found)
        own = vars(item) if isinstance(item, ModuleType) else attributes_of(item)
        if name in own:
            return existing(own[name])
        if isinstance(item, ModuleType):  # it may load its parts on demand
            self.doubt_unless(is_known(item.__name__))
            return existing(getattr(item, name, None) if is_known(item.__name__) else None)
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
            return self._entries_of(owner, None) | entries_among(own.values())
        return self._of_class(owner, type(item), name)

    def _of_class(self, owner: Existing | Made, cls: type, name: str) -> Referents:
        """Return an attribute as all the bases define it, since `super()` can reach those too."""
        found: Referents = set()
        for base in [base for base in cls.__mro__ if name in vars(base)]:
            member, on_owner = vars(base)[name], Arguments([{owner}], {}, set())
            if not is_readable(base.__module__):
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
        self.write_output(given.named.get("out", set()) | given.named.get("output", set()))
        if not callees:  # a method of something new
            name = getattr(getattr(site, "func", None), "attr", "")
            return library_method(self, name, None, given, site)
        return set().union(*[self._call(callee, given, site) for callee in callees])

    def _call(self, callee: Referent, given: Arguments, site: ast.AST | None) -> Referents:
        if isinstance(callee, Bound):
            return self._call(callee.function, given.after({callee.owner}), site)
        if isinstance(callee, Nested):
            return self._read(callee.node, callee.outer.function, given, callee.outer)
        if isinstance(callee, LibraryMethod):
            return library_method(self, *callee, given, site)
        if isinstance(callee, Made):
            return self.call(self._of_class(callee, callee.cls, "__call__"), given, site)
        item = callee.item
        if recipe := recipe_of(item):
            return self.call(existing(recipe.f), given, site)
        if isinstance(item, partial):
            named = {name: existing(x) for name, x in item.keywords.items()} | given.named
            given = given.after(*map(existing, item.args))._replace(named=named)
            return self.call(existing(item.func), given, site)
        if type(item) is MethodType and is_readable(getattr(item, "__module__", None)):
            return self.call(existing(item.__func__), given.after(existing(item.__self__)), site)
        owner = (
            getattr(item, "__self__", None)
            if type(item) in (MethodType, BuiltinMethodType)
            else None
        )
        if any(owner is generator for generator in _GLOBAL_GENERATORS):
            return library_method(self, item.__name__, None, given, site)
        if not isinstance(owner, ModuleType | None):
            methods = {
                LibraryMethod(item.__name__, x) for x in existing(owner) if type(x) is Existing
            }
            return self.call(set(methods), given, site)
        if is_compiled(item):  # its globals are frozen, so only its arguments can be written to
            self.doubt_unless(not has_hidden_code(item))
            return self._function(item.py_func, given, True) if given.all() else set()
        self.doubt_unless(not is_opaque(item))
        if type(item) is FunctionType and is_readable(item.__globals__.get("__name__")):
            return self._function(item, given, False)
        if isinstance(item, type) and is_readable(item.__module__):
            return self._constructed(item, given, site)
        method = inspect.getattr_static(type(item), "__call__", None)
        if (
            callable(item)
            and type(method) is not WrapperDescriptorType
            and is_readable(type(item).__module__)
        ):
            return self.call(self.attribute({callee}, "__call__"), given, site)
        return self._other(callee, given, site)

    def _function(self, function: FunctionType, given: Arguments, is_frozen: bool) -> Referents:
        if not (nodes := definitions_of(function)):
            is_generated = function.__name__ in ("__init__", "__new__")
            self.write_data(given.all() if is_frozen else set())
            self.doubt_unless(is_frozen or is_generated)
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
            self.doubt_unless(False)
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
        makers = [vars(base).get("__new__") for base in cls.__mro__ if is_readable(base.__module__)]
        makers = [x.__func__ for x in makers if isinstance(x, staticmethod) and not fields]
        if inspect.isfunction(type(cls).__call__) and is_readable(type(cls).__call__.__module__):
            makers.append(type(cls).__call__)
        for maker in existing(*makers):  # it may hand out an object that exists already
            made = made | self._call(maker, given.after(existing(cls)), site)
        return made

    def _other(self, callee: Existing, given: Arguments, site: ast.AST | None) -> Referents:
        """Follow a call of a library's function, or of a wrapper that a library has made."""
        item = callee.item
        own = attributes_of(item) if not isinstance(item, type) else {}
        inner = own.get("pyfunc", own.get("__wrapped__"))
        is_wrapper = is_ours(type(item).__module__) or isinstance(item, np.vectorize)
        is_wrapper |= is_readable(getattr(item, "__module__", None))
        if inner is not None and is_wrapper and package_of(type(item)) != "numba":
            found = self.call(existing(inner), given, site)
            rules = [x for x in own.values() if type(x) is tuple]  # those of a custom_vjp
            self.callbacks(given.after(self.entries(existing(*rules))), site)
            return found | {callee} if hasattr(item, "cache_info") else found
        if not callable(item):
            return set()
        self.callbacks(given.after(existing(*filter(_is_users_callable, own.values()))), site)
        return library_function(self, item, given, site)

    def callbacks(self, given: Arguments, site: ast.AST | None) -> Referents:
        """Follow the functions among the arguments as if called with the others.

        They are returned with their results, so that the result of `grad` or `partial` stands for
        the function within.
        """
        operands = given.all()
        functions = {x for x in operands if self._is_function(x)}
        if not functions:
            return set()
        others = operands - functions
        found = self.call(functions, Arguments([], {}, others | self.entries(others)), None)
        return functions | found | self.container(site, {None: found})

    def _is_function(self, referent: Referent) -> bool:
        if isinstance(referent, Existing):
            item = referent.item
            self.doubt_unless(item is not object)  # an array of objects may hold anything
            return callable(item) and not (isinstance(item, type) and is_known(item.__module__))
        return not isinstance(referent, Made) or "__call__" in dir(referent.cls)


def _some_part_of(owner: Existing | Made) -> Referents:
    """Return what stands for a part that only the object's own code could pick out."""
    return {replace(owner, ndim=0)} if isinstance(owner, Existing) else set()


def _is_users_callable(item: object) -> bool:
    return callable(item) and not is_known(getattr(item, "__module__", None) or "builtins")
