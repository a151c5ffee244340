"""The door from Python to a function's twins.

It is an ordinary `@njit` function, so Numba does the dispatch on types, the conversion of
arguments and results, and the raising of the user's exceptions.
"""

from collections.abc import Callable
from typing import Any
from weakref import ReferenceType

from llvmlite import ir
from numba import njit
from numba.core import cgutils, imputils, registry, types
from numba.core.errors import ForceLiteralArg, NumbaError
from numba.extending import intrinsic

from flattape.errors import NoRuleError, describe
from flattape.native import marks
from flattape.native.twin import Twin, compile_twin, forwarder
from flattape.tape.storage import Field


class GaveUp(Exception):
    """A twin left a fault in a header."""


class DoesNotCompile(Exception):
    """The plain call would fail too, with the error that this one holds."""


class NewlyCompiled(Exception):
    """Nothing ran: the call met new argument types. Check the new twin, and call again."""


def make_entry(
    function: ReferenceType[Any], index_bytes: tuple[int, ...], count: int
) -> Callable[..., Any]:
    """`entry(headers, *args)` for `count` arguments. Headers come innermost first."""
    twins: dict[Any, Twin] = {}

    @intrinsic
    def call_twin(typing_context: Any, headers: Any, *kinds: Any) -> Any:
        if kinds not in twins:
            twins[kinds] = _compile(function(), kinds, index_bytes)
            raise NewlyCompiled
        twin = twins[kinds]
        return twin.return_type(headers, types.StarArgTuple(kinds)), lambda *lowering: _emit_call(
            twin, *lowering
        )

    return njit(nogil=True, no_cfunc_wrapper=True)(forwarder(call_twin, 1 + count))


def _compile(function: Any, kinds: tuple[Any, ...], index_bytes: tuple[int, ...]) -> Twin:
    try:
        for kind in kinds:
            _check_searchable(kind, is_result=False)
        twin = compile_twin(function, kinds, index_bytes)
        _check_searchable(twin.return_type, is_result=True)
    except (NumbaError, NotImplementedError) as error:
        try:
            context = registry.cpu_target.typing_context
            if types.Dispatcher(function).get_call_type(context, kinds, {}) is None:
                raise TypeError(f"No matching definition for argument type(s) {kinds}")
        except ForceLiteralArg:
            pass  # a plain call would go on to compile for the argument's value
        except Exception as plain_error:
            raise DoesNotCompile(plain_error) from None
        cause = f"{function.__name__} uses something that cannot be recorded in compiled code:"
        fix = (
            "Numba itself compiles it. Replace any @vectorize, @guvectorize, @stencil or jitclass "
            "with @njit helpers, arrays and tuples (see docs/operations.md)."
        )
        raise NoRuleError(describe(f"{cause}\n{str(error).strip()}", fix)) from None
    return twin


def _check_searchable(kind: Any, is_result: bool) -> None:
    """Handles must be found again in whatever crosses to Python."""
    if isinstance(kind, types.BaseTuple):
        parts = list(kind)
    elif isinstance(kind, types.Optional):
        parts = [kind.type]
    elif isinstance(
        kind, types.List if is_result else types.List | types.ListType | types.DictType
    ):
        parts = [kind.value_type if isinstance(kind, types.DictType) else kind.dtype]
    elif isinstance(kind, types.Array | types.Number) or (
        isinstance(kind, types.Buffer | types.Record) and not is_result
    ):
        parts = []
    elif marks.holds_doubles(kind) or isinstance(kind, types.Generator):
        raise NotImplementedError(f"{'a result' if is_result else 'an argument'} of type {kind}")
    else:
        parts = []
    for part in parts:
        _check_searchable(part, is_result)


def _emit_call(twin: Twin, context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    addresses = cgutils.unpack_tuple(builder, operands[0])
    headers = [builder.inttoptr(address, marks.INTEGER.as_pointer()) for address in addresses]

    def field(header: Any, which: Field) -> Any:
        return builder.gep(header, [marks.INTEGER(int(which))])

    builder.store(marks.INTEGER(twin.written), field(headers[0], Field.WRITTEN))

    kinds = [signature.args[1]]
    plain = context.call_conv.get_function_type(twin.return_type, kinds)
    pointers = tuple(header.type for header in headers)
    taped = ir.FunctionType(plain.return_type, pointers + tuple(plain.args))
    callee = builder.inttoptr(marks.INTEGER(twin.address), taped.as_pointer())
    result = cgutils.alloca_once(builder, plain.args[0].pointee, zfill=True)
    exception = cgutils.alloca_once(builder, plain.args[1].pointee, zfill=True)
    arguments = context.get_arg_packer(kinds).as_arguments(builder, [operands[1]])
    code = builder.call(callee, [*reversed(headers), result, exception, *arguments])

    for header in headers:
        fault = builder.load(field(header, Field.FAULT))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, fault)):
            context.call_conv.return_user_exc(builder, GaveUp)
    status = context.call_conv._get_return_status(builder, code, builder.load(exception))
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    value = context.get_returned_value(builder, twin.return_type, builder.load(result))
    return imputils.fix_returning_optional(context, builder, signature, status, value)
