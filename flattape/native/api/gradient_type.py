"""Gradients inside `@njit` code: the Numba type of what `grad` and `value_and_grad` return."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from numba.core import errors, imputils, types, typing
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from flattape.errors import FlattapeError
from flattape.native.api.gradient import GradientSpec, emit_gradient
from flattape.native.calls import call
from flattape.native.llvm import emitting
from flattape.native.llvm.convention import function_of
from flattape.native.runtime import inputs, slots
from flattape.native.twins.globals_audit import Audit
from flattape.native.twins.twin import Twin, forget, twins_of

# Takes `argnums`, `has_aux`, whether the value is wanted, and the number of arguments.
Reader = Callable[..., GradientSpec]


class GradientType(types.Callable, types.Opaque):
    def __init__(self, of: Any, options: tuple[Any, ...], read: Reader) -> None:
        """`of` is the type of the function, or the name of one that is not compiled."""
        self.of, self.options, self._read = of, options, read
        super().__init__(f"{'value_and_grad' if options[2] else 'grad'}({of}, *{options[:2]})")

    @property
    def key(self) -> Any:
        return self.of, self.options

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return GradientType

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if isinstance(self.of, str):
            raise errors.TypingError(
                f"Compiled code can only differentiate compiled code: put @njit on {self.of}."
            )
        pysig = None
        if kws:
            by_position = self._wanted(len(args))
            pysig, args = self._function(len(args)).fold_argument_types(args, kws)
            if self._wanted(len(args)) != by_position:
                raise errors.TypingError("With keyword arguments, count argnums from 0.")
        kinds = tuple(types.unliteral(kind) for kind in args)
        wanted, twin = self.plan(kinds)
        result = wanted.result_type(kinds, twin.return_type)
        return typing.signature(result, *kinds, recvr=self).replace(pysig=pysig)

    def plan(self, kinds: tuple[Any, ...]) -> tuple[GradientSpec, Twin]:
        from flattape.native.frontend import copies, target

        wanted, function = self._wanted(len(kinds)), self._function(len(kinds))
        for position in wanted.positions:
            if not inputs.is_real(kinds[position]):
                raise errors.TypingError(
                    f"In compiled code, a gradient is taken in real numbers, arrays and tuples of "
                    f"them. Argument {position} of {function.__name__} is {kinds[position]}."
                )
        call.check_signatures(function, wanted.positions)
        own = [copies.with_functions(target.original_of, x) for x in wanted.twin_types(kinds)]
        if not function.overloads and not twins_of(function).is_current():
            forget(function)  # Numba has frozen nothing, so the globals of this moment hold
        twin = twins_of(function).get(tuple(own), (slots.INDEX_BYTES,))
        Audit(twin)
        if not wanted.accepts(twin.return_type):
            needs = "a pair of a number and aux" if wanted.has_aux else "one number"
            raise errors.TypingError(
                f"A gradient needs {needs}, but {function.__name__} returns {twin.return_type}. "
                "Reduce it (with np.sum, say), or set has_aux for further results."
            )
        return wanted, twin

    def _wanted(self, count: int) -> GradientSpec:
        try:
            return self._read(*self.options, count)
        except FlattapeError as error:
            raise errors.TypingError(str(error)) from None

    def _function(self, count: int) -> Any:
        from flattape.native.frontend.target import original_of

        if isinstance(self.of, GradientType):
            return call.caller_of(self.of.stand_in, count)
        return original_of(self.of.dispatcher)

    @cached_property
    def stand_in(self) -> Any:
        """A Python object of this type."""

        def gradient() -> None: ...

        gradient._numba_type_ = self  # type: ignore[attr-defined]
        return gradient


register_model(GradientType)(models.OpaqueModel)


unbox(GradientType)(lambda kind, value, context: NativeValue(value))


@imputils.lower_constant(GradientType)
def _constant(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    return context.get_dummy_value()


@lower_builtin(GradientType, GradientType, types.VarArg(types.Any))
def _call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    gradient, *kinds = signature.args
    wanted, twin = gradient.plan(tuple(kinds))
    if context.target_name == emitting.TARGET:  # the twin's IR joins the caller's, to be recorded
        forwards = twin.taped.with_tangents() if wanted.is_slope else None
        wanted = wanted._replace(has_tangents=bool(forwards))
        (text, callee), notes = forwards or twin.taped.nestable(), twin.taped.notes
        context.active_code_library.notes.update(notes)
        context.active_code_library.notes.inner_twins[callee] = text
    else:
        callee = twin.address
    own = signature.return_type(*kinds)
    body = function_of(own, partial(emit_gradient, wanted, twin, callee, kinds))
    compiled = context.compile_subroutine(builder, body, own, caching=False)
    return context.call_internal(builder, compiled.fndesc, own, args[1:])


def type_of_gradient(f: Any, options: tuple[Any, bool, bool], read: Reader) -> GradientType:
    of = types.Dispatcher(f) if call.is_compiled(f) else getattr(f, "_numba_type_", None)
    is_compiled = isinstance(of, types.Dispatcher | GradientType)
    return GradientType(of if is_compiled else getattr(f, "__name__", "f"), options, read)


def compile_as_transform(transform: Any, with_value: bool, read: Reader) -> None:
    """Let compiled code call `grad` or `value_and_grad` itself."""

    def typer(f: Any, argnums: Any = None, has_aux: Any = None) -> Any:
        if not isinstance(f, types.Dispatcher | GradientType):
            raise errors.TypingError(f"{transform.__name__} needs an @njit function, not {f}.")
        return GradientType(f, (_literal(argnums, 0), _literal(has_aux, False), with_value), read)

    type_callable(transform)(lambda context: typer)
    lower_builtin(transform, types.VarArg(types.Any))(_constant)


def _literal(kind: Any, default: Any) -> Any:
    if kind is None or isinstance(kind, types.Omitted | types.NoneType):
        return default
    if isinstance(kind, types.BaseTuple):
        return tuple(_literal(member, default) for member in kind)
    if not isinstance(kind, types.Literal):
        raise errors.TypingError("In compiled code, argnums and has_aux must be constants.")
    return kind.literal_value
