"""Reads the statements of one function, and tells a `Calls` of their stores and calls."""

import ast
import builtins
import dis
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from types import CodeType, FunctionType
from typing import TYPE_CHECKING

import numpy as np

from flattape.native.cache.reads import with_nested
from flattape.transforms.parallel.writes.referents import (
    Arguments,
    Existing,
    Made,
    Nested,
    Referents,
    existing,
)

if TYPE_CHECKING:
    from flattape.transforms.parallel.writes.calls import Calls

Definition = ast.FunctionDef | ast.Lambda
_PLACES = ast.Attribute, ast.Subscript
_ALL_AXES = 100  # more than any array has


def definitions_of(function: FunctionType) -> list[Definition]:
    """Return a function's syntax tree: several for lambdas of one line.

    There is none without its source, or if the file has been edited since the function was made.
    """
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    parameters = code.co_varnames[: code.co_argcount]
    nodes = _definitions_in(source).get((code.co_firstlineno, code.co_name, *parameters), [])
    return nodes if nodes and _is_shown(code, tuple(nodes)) else []


@lru_cache(maxsize=1024)
def _is_shown(code: CodeType, nodes: tuple[Definition, ...]) -> bool:
    """Say whether the syntax has each of the code's names and stores, on the same line."""
    shown: set[tuple[object, int]] = set()
    for node in [x for root in nodes for x in ast.walk(root) if hasattr(x, "lineno")]:
        words = [getattr(node, "id", None), getattr(node, "attr", None), type(node)]
        words.append(type(getattr(node, "ctx", None)) if type(node) in _PLACES else None)
        lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
        shown.update(product(words, lines))
    for step in [step for part in with_nested(code) for step in dis.get_instructions(part)]:
        line, name = step.positions and step.positions.lineno, step.opname
        if name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "STORE_GLOBAL"):
            word: object = re.sub(
                r"^_[^_].*?(__.*[^_])$", r"\1", step.argval
            )  # as before name mangling
        elif name in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"):
            word = ast.Store
        elif name == "BINARY_OP" and step.argrepr.endswith("="):
            word = ast.AugAssign
        else:
            continue
        if line and shown.isdisjoint([(word, line), (ast.Assert, line)]):  # pytest rewrites those
            return False
    return True


@lru_cache(maxsize=64)
def _definitions_in(source: str) -> dict[tuple[int | str, ...], list[Definition]]:
    found = defaultdict(list)
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, Definition):
                line = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
                found[line, getattr(node, "name", "<lambda>"), *positional_names(node)].append(node)
    return found


def positional_names(node: Definition) -> list[str]:
    return [x.arg for x in node.args.posonlyargs + node.args.args]


class Body(ast.NodeVisitor):
    """One call of a function, which may be nested. Visiting an expression gives its referents."""

    def __init__(self, calls: "Calls", function: FunctionType, names: dict[str, Referents]) -> None:
        self._calls, self.function, self.names = calls, function, names
        self.results: Referents = set()

    def read(self, node: Definition) -> Referents:
        """Read a definition's body, and return what its result may refer to."""
        if isinstance(node, ast.Lambda):
            return self.visit(node.body)
        self._each(node.body)
        return self.results

    def generic_visit(self, node: ast.AST) -> Referents:
        return self._each(ast.iter_child_nodes(node))

    def _each(self, nodes: Iterable[ast.AST | None]) -> Referents:
        return set().union(*[self.visit(node) or () for node in nodes if node])

    def _perhaps(self, nodes: Iterable[ast.AST]) -> bool:
        """Read what may not run, and say whether a name may now refer to something more."""
        before = dict(self.names)
        self._each(nodes)
        self.names.update({x: old | self.names[x] for x, old in before.items()})
        return self.names != before

    def visit_If(self, node: ast.stmt) -> None:
        for _, part in ast.iter_fields(node):
            self._perhaps(part if isinstance(part, list) else [part])

    visit_Try = visit_TryStar = visit_Match = visit_If

    def visit_For(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.While):
            self.visit(node.test)
        else:
            self._assign(node.target, self._calls.entries(self.visit(node.iter)))
        while self._perhaps(node.body):  # the next turn starts with what this one left
            pass
        self._perhaps(node.orelse)

    visit_While = visit_For

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self._assign(node.target, self._calls.entries(self.visit(node.iter)))
        self._each(node.ifs)

    def visit_withitem(self, node: ast.withitem) -> None:
        managers = self.visit(node.context_expr)
        entered = self._calls.special(managers, ("__enter__", "__exit__"), set())
        self._assign(node.optional_vars, managers | entered)

    def visit_Global(self, node: ast.stmt) -> None:
        self._calls.doubt_unless(False)

    visit_Nonlocal = visit_ClassDef = visit_AsyncFunctionDef = visit_Global

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar) -> None:
        self._calls.doubt_unless(node.name is None)

    visit_MatchStar = visit_MatchAs

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.names[alias.asname or name] = self._module(name)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        package = str(self.function.__globals__.get("__package__"))
        path = package.rsplit(".", node.level - 1)[:1] if node.level else []
        module = self._module(".".join(filter(None, [*path, node.module])))
        for alias in node.names:
            self.names[alias.asname or alias.name] = self._calls.attribute(module, alias.name)

    def _module(self, name: str) -> Referents:
        self._calls.doubt_unless(name in sys.modules)
        return existing(sys.modules.get(name))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self._calls.doubt_unless(not node.decorator_list)
        self.names[node.name] = {Nested(node, self)}

    def visit_Lambda(self, node: ast.Lambda) -> Referents:
        return {Nested(node, self)}

    def visit_Return(self, node: ast.Return) -> None:
        self.results |= self._each([node.value])

    def visit_Yield(self, node: ast.Yield) -> None:
        found = self._each([node.value])
        self.results |= found | self._calls.container(node, {None: found})  # `with`, and `for`

    def visit_YieldFrom(self, node: ast.YieldFrom) -> None:
        self.results |= self.visit(node.value)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> Referents:
        found = self._each([node.value])
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._assign(target, found)
        return found

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self._assign(target, set())

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        operands, found = self.visit(node.value), self.visit(node.target)
        made: Referents = {x for x in found if type(x) is Made}
        self._calls.store(made, None, self._calls.entries(operands) if made else set())
        self._calls.write_data({x for x in found if type(x) is Existing and x.ndim})
        self._assign(node.target, found)

    def _assign(self, target: ast.expr | None, found: Referents) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = found
        elif isinstance(target, ast.Starred):
            self._assign(target.value, self._calls.container(target, {None: found}))
        elif isinstance(target, ast.Tuple | ast.List):
            for key, part in _by_position(target):
                self._assign(part, self._calls.entries(found, key))
        elif isinstance(target, ast.Attribute):
            self._calls.store(self.visit(target.value), target.attr, found)
        elif isinstance(target, ast.Subscript):
            self.visit(target.slice)
            self._calls.store(self.visit(target.value), _key_of(target.slice), found)

    def visit_Name(self, node: ast.Name) -> Referents:
        name, function = node.id, self.function
        if name in self.names:
            return self._calls.used(self.names[name])
        if name not in function.__code__.co_freevars:
            item = function.__globals__.get(name, getattr(builtins, name, None))
            return self._calls.used(existing(item))
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        with suppress(ValueError):  # it is empty
            return self._calls.used(existing(cell.cell_contents))
        return set()

    def visit_Constant(self, node: ast.Constant) -> Referents:
        return set()

    def visit_Attribute(self, node: ast.Attribute) -> Referents:
        return self._calls.used(self._calls.attribute(self.visit(node.value), node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> Referents:
        owners, found = self.visit(node.value), Referents()
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        dropped = sum(map(self._axes_dropped_by, parts))
        for owner in owners:
            if type(owner) is Existing and isinstance(owner.item, np.ndarray):
                is_copy = dropped >= _ALL_AXES
                found |= set() if is_copy else {replace(owner, ndim=max(owner.ndim - dropped, 0))}
            elif isinstance(node.slice, ast.Slice):
                found |= self._calls.container(node, {None: self._calls.entries({owner})})
            else:
                found |= self._calls.entries({owner}, _key_of(node.slice))
        return self._calls.used(found)

    def _axes_dropped_by(self, index: ast.expr) -> int:
        """Return 0 for a slice or a field, more than any array has for an index array, else 1."""
        found = self.visit(index)
        arrays = [x for x in found if type(x) is Existing and isinstance(x.item, np.ndarray)]
        if found and sum(x.ndim > 0 for x in arrays) == len(found):
            return _ALL_AXES
        is_other = isinstance(index, ast.Constant) and type(index.value) is not int
        is_other |= type(index) is ast.Slice or getattr(index, "attr", "") == "newaxis"
        return not is_other and len(arrays) == len(found)

    def visit_Starred(self, node: ast.Starred) -> Referents:
        return self._calls.entries(self.visit(node.value))

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Referents:
        held: dict[Hashable, Referents] = defaultdict(set)
        for key, part in _by_position(node):
            held[key] |= self.visit(part)
        return self._calls.container(node, held)

    visit_List = visit_Set = visit_Tuple

    def visit_Dict(self, node: ast.Dict) -> Referents:
        held: dict[Hashable, Referents] = defaultdict(set)
        for key, part in zip(node.keys, node.values, strict=True):
            found = self.visit(part)
            held[key and _key_of(key)] |= found if key else self._calls.entries(found)
        return self._calls.container(node, held)

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Referents:
        before = dict(self.names)
        self._each(node.generators)
        found = self.visit(node.value if isinstance(node, ast.DictComp) else node.elt)
        self.names = before
        return self._calls.container(node, {None: found})

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_BinOp(self, node: ast.BinOp) -> Referents:
        operands, name = self.generic_visit(node), type(node.op).__name__.lower()
        name = {"mult": "mul", "matmult": "matmul", "div": "truediv"}.get(name, name)
        found = self._calls.special(operands, (f"__{name}__", f"__r{name}__"), operands)
        lists = {x for x in operands if isinstance(getattr(x, "item", None), list | tuple | dict)}
        if lists:
            found |= self._calls.container(node, {None: self._calls.entries(lists)})
        return found | {x for x in operands if type(x) is Made}

    def visit_Compare(self, node: ast.expr) -> Referents:
        self.generic_visit(node)
        return set()

    visit_UnaryOp = visit_JoinedStr = visit_Slice = visit_Compare

    def visit_IfExp(self, node: ast.IfExp) -> Referents:
        self.visit(node.test)
        return self._each([node.body, node.orelse])

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Call):
            self._calls.for_effect.add(node.value)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> Referents:
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            return self.names.get(self.function.__code__.co_varnames[0], set())
        callees, given = self.visit(node.func), Arguments([], {}, set())
        for i, part in enumerate(node.args):
            if any(type(x) is ast.Starred for x in node.args[: i + 1]):
                given.anywhere.update(self.visit(part))
            else:
                given.positional.append(self.visit(part))
        for keyword in node.keywords:
            if keyword.arg:
                given.named[keyword.arg] = self.visit(keyword.value)
            else:
                given.anywhere.update(self._calls.entries(self.visit(keyword.value)))
        return self._calls.call(callees, given, node)


def _key_of(index: ast.expr) -> Hashable:
    """Return an index if it is a constant, and otherwise None, which stands for any."""
    return index.value if isinstance(index, ast.Constant) else None


def _by_position(node: ast.Tuple | ast.List | ast.Set) -> list[tuple[int | None, ast.expr]]:
    is_fixed = not any(isinstance(part, ast.Starred) for part in node.elts)
    return [(i if is_fixed else None, part) for i, part in enumerate(node.elts)]
