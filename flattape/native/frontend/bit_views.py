"""Checks views of floats as another type, or the reverse, in which handles would be read as bits.

A handle can be written to that memory long after the view was made. So the view, and whatever may
be a view of it, is searched each time it is used. One that could leave the function is refused.
"""

from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, ir, types
from numba.core.base import BaseContext
from numba.core.lowering import Lower

from flattape.native.frontend import handle_checks, hazards, probes
from flattape.native.llvm import emitting, faults, markers
from flattape.native.llvm.emitting import DOUBLE, INTEGER, VOID
from flattape.native.runtime import word_locations

_WORDS = (types.float64, types.complex128)
_MEMORY = types.Array | types.Record
_FRESH = ("binop", "unary", "arrayexpr")
_ITEMS = (ir.SetItem, ir.StaticSetItem)


class BitViews:
    """Finds the variables that may be such views in the function that `lower` is lowering."""

    def __init__(self, lower: Lower) -> None:
        self._lower, self._typeof = lower, lower.typeof
        self._what: dict[str, str] = {}  # for each variable: how it reinterprets its memory
        self._packed: set[str] = set()  # those whose doubles may lie anywhere
        basic_blocks = lower.func_ir.blocks.values()
        assignments = [s for basic_block in basic_blocks for s in basic_block.find_insts(ir.Assign)]
        for statement in assignments:
            self._note_view(statement)
        while self._what and (aliases := [s for s in assignments if self._is_new_alias(s)]):
            for statement in aliases:
                self._what[statement.target.name] = self._what[self.used_by(statement)[0]]

    def _note_view(self, statement: ir.Assign) -> None:
        """Note the assigned variable, if the statement makes a view that reinterprets words."""
        call, result = statement.value, self._typeof(statement.target.name)
        callee = self._typeof(call.func.name) if hazards.is_call(call) else None
        if hazards.name_of(callee) not in ("array.view", "frombuffer"):
            return
        source = getattr(callee, "this", None) or self._lower.fndesc.calltypes[call].args[0]
        before = getattr(source, "dtype", None)
        if before == result.dtype or (before in _WORDS and result.dtype in _WORDS):
            return
        if word_locations.holds_doubles(source) or (
            word_locations.holds_doubles(result) and result.mutable
        ):
            self._what[statement.target.name] = f"a view of its bits ({before} as {result.dtype})"
            if isinstance(before, types.Record) and word_locations.holds_doubles(before):
                offsets = [before.size, *map(before.offset, before.fields)]
                self._packed |= {statement.target.name} if any(x % 8 for x in offsets) else set()

    def _is_new_alias(self, statement: ir.Assign) -> bool:
        """Say whether the assigned variable may share memory with a view, and is not yet noted."""
        name, used = statement.target.name, self.used_by(statement)
        if name in self._what or not used or getattr(statement.value, "op", None) in _FRESH:
            return False
        numba_type = self._typeof(name)
        memories = [x for x in word_locations.with_parts([numba_type]) if isinstance(x, _MEMORY)]
        if isinstance(statement.value, ir.Var) or not hazards.is_call(statement.value):
            return bool(memories)
        is_view = hazards.name_of(self._typeof(statement.value.func.name)) == "array.view"
        dtypes = {getattr(_array_of(self._typeof(x)), "dtype", None) for x in used}
        return any(is_view or getattr(x, "dtype", x) in dtypes for x in memories)

    def used_by(self, statement: ir.Stmt) -> list[str]:
        """Return the names of the views that a statement uses."""
        source = statement.value if isinstance(statement, ir.Assign) else statement
        if not self._what or isinstance(source, ir.Del) or not isinstance(source, ir.Inst | ir.Var):
            return []
        used = [source] if isinstance(source, ir.Var) else source.list_vars()
        return [variable.name for variable in used if variable.name in self._what]

    def check(self, statement: ir.Stmt, is_done: bool) -> None:
        """Emit the handle checks of the views that a statement uses, as straight-line code.

        They come before the statement, and again when it `is_done`. A handle that it has written
        through a view is then restored before the refusal, since no later walk would find it.
        """
        context, builder = self._lower.context, self._lower.builder
        for name in self.used_by(statement):
            numba_type, reason = self._typeof(name), faults.no_rule(self._what[name])
            if self._escapes(statement, name):
                fix = "Use that view within the function that makes it, or make a copy of it."
                emitting.reject(builder, faults.no_rule(self._what[name], "An array", fix))
            elif not is_done or word_locations.holds_doubles(numba_type):
                values = [self._lower.loadvar(name), *self._position(statement, name)]
                with handle_checks.separate_function(builder, *values) as (body, parameters):
                    _search(context, body, numba_type, reason, is_done, *parameters)

    def _escapes(self, statement: ir.Stmt, name: str) -> bool:
        """Say whether the statement could take a view to where its uses cannot be checked."""
        numba_type = self._typeof(name)
        source: object = getattr(statement, "value", None)
        if (
            name in self._packed
            or _array_of(numba_type) is None
            or isinstance(statement, ir.Return)
        ):
            return True
        if isinstance(statement, (*_ITEMS, ir.SetAttr)):
            target = self._typeof(statement.target.name)
            return statement.value.name == name and not isinstance(target, _MEMORY)
        if not hazards.is_call(source):
            return isinstance(source, ir.Yield)
        callee = self._typeof(source.func.name)
        others = [self._typeof(x.name) for x in source.list_vars() if x.name not in self._what]
        mutable = [
            x for x in word_locations.with_parts(others) if isinstance(x, word_locations.MUTABLE)
        ]
        can_write = isinstance(callee, types.Dispatcher) and any(
            map(word_locations.holds_doubles, mutable)
        )
        return can_write or not all(isinstance(x, types.Buffer) for x in mutable)

    def _position(self, statement: ir.Stmt, name: str) -> list[Value]:
        """Return a list of the index if the statement touches one entry of a vector, or else []."""
        numba_type = self._typeof(name)
        source: Any = getattr(statement, "value", None)
        access = statement if isinstance(statement, ir.SetItem) else source
        is_item = access is statement or getattr(source, "op", None) == "getitem"
        if is_item and isinstance(numba_type, types.Array) and numba_type.ndim == 1:
            index, owner = access.index.name, access.target if access is statement else access.value
            if owner.name == name and isinstance(self._typeof(index), types.Integer):
                lower = self._lower
                return [
                    lower.context.cast(
                        lower.builder, lower.loadvar(index), self._typeof(index), types.intp
                    )
                ]
        return []


def _array_of(numba_type: types.Type) -> types.Array | types.Record | None:
    """Return the array or record type that this type is, is a method of, or iterates over."""
    if isinstance(numba_type, types.BoundFunction | types.ArrayIterator):
        numba_type = (
            numba_type.this
            if isinstance(numba_type, types.BoundFunction)
            else numba_type.array_type
        )
    return numba_type if isinstance(numba_type, _MEMORY) else None


def _search(
    context: BaseContext,
    builder: IRBuilder,
    numba_type: types.Type,
    reason: int,
    restores: bool,
    value: Value,
    index: Value | None = None,
) -> None:
    """Emit a search that refuses any handle in a view, or in its entry at `index`.

    With `restores`, the handles are first turned back into their values.
    """
    if isinstance(numba_type, types.ArrayIterator):
        value = context.make_helper(builder, numba_type, value).array
    numba_type = _array_of(numba_type)

    last = cgutils.alloca_once_value(builder, DOUBLE(0.0))

    def check(dtype: types.Type, address: Value) -> None:
        first = builder.ptrtoint(address, INTEGER)
        if dtype not in _WORDS:
            first = builder.and_(first, INTEGER(-8))
        for offset in range(0, context.get_abi_sizeof(context.get_data_type(dtype)), 8):
            word = builder.inttoptr(builder.add(first, INTEGER(offset)), DOUBLE.as_pointer())
            found = builder.load(word, align=1)
            if not restores:
                emitting.call(builder, markers.REFUSE, VOID, reason, found)
                continue
            with builder.if_then(probes.is_handle(builder, word)):  # no walk would find it there
                builder.store(emitting.detach(builder, found), word, align=1)
                with builder.if_then(builder.not_(probes.is_handle(builder, word))):
                    builder.store(found, last)

    if isinstance(numba_type, types.Record):
        check(numba_type, value)
    elif index is None:
        with word_locations.elements(context, builder, numba_type, value) as address:
            check(numba_type.dtype, address)
    else:
        array = context.make_array(numba_type)(context, builder, value)
        index = builder.select(
            cgutils.is_neg_int(builder, index), builder.add(index, array.nitems), index
        )
        with builder.if_then(builder.icmp_unsigned("<", index, array.nitems)):
            check(
                numba_type.dtype,
                cgutils.get_item_pointer(context, builder, numba_type, array, [index]),
            )
    emitting.call(builder, markers.REFUSE, VOID, reason, builder.load(last))
