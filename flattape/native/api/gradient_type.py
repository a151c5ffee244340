"""Lets `@njit` code take gradients, by giving a Numba type to the functions that `grad` returns."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from llvmlite.ir import IRBuilder, Value
from numba.core import errors, imputils, types, typing
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context, Signature
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from flattape.errors import FlattapeError
from flattape.native.api.gradient import GradientSpec, emit_gradient
from flattape.native.calls import call
from flattape.native.llvm import emitting
from flattape.native.llvm.convention import function_of
from flattape.native.runtime import inputs, slots
from flattape.native.twins.globals_audit import audit
from flattape.native.twins.twin import Twin, forget, twins_of

# Takes `argnums`, `has_aux`, `with_value`, and the number of arguments.
Reader = Callable[..., GradientSpec]


class GradientType(types.Callable, types.Opaque):
    """Types what `grad` or `value_and_grad` returns, for one function and one set of options."""

    def __init__(self, of: types.Type | str, options: tuple[object, ...], read: Reader) -> None:
        """Take the function's type as `of`, or its name if it is not compiled."""
        self.of, self.options, self._read = of, options, read
        super().__init__(f"{'value_and_grad' if options[2] else 'grad'}({of}, *{options[:2]})")

    @property
    def key(self) -> tuple[types.Type | str, tuple[object, ...]]:
        return self.of, self.options

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> type:
        return GradientType

    def get_call_type(
        self,
        context: Context,
        args: Sequence[types.Type],
        kws: Mapping[str, types.Type] | Sequence[tuple[str, types.Type]],
    ) -> Signature:
        if isinstance(self.of, str):
            raise errors.TypingError(
                f"Compiled code can only differentiate compiled code: put @njit on {self.of}."
            )
        pysig = None
        if kws:
            by_position = self._spec_for(len(args))
            pysig, args = self._function(len(args)).fold_argument_types(args, kws)
            if self._spec_for(len(args)) != by_position:
                raise errors.TypingError("With keyword arguments, count argnums from 0.")
        numba_types = tuple(types.unliteral(numba_type) for numba_type in args)
        spec, twin = self.spec_and_twin(numba_types)
        result = spec.result_type(numba_types, twin.return_type)
        return typing.signature(result, *numba_types, recvr=self).replace(pysig=pysig)

    def spec_and_twin(self, numba_types: tuple[types.Type, ...]) -> tuple[GradientSpec, Twin]:
        """Return what a call with these types asks for, and its twin, or raise a typing error."""
        from flattape.native.frontend import copies, target

        spec, function = self._spec_for(len(numba_types)), self._function(len(numba_types))
        for position in spec.positions:
            if not inputs.is_real(numba_types[position]):
                raise errors.TypingError(
                    f"In compiled code, a gradient is taken in real numbers, arrays and tuples of "
                    f"them. Argument {position} of {function.__name__} is {numba_types[position]}."
                )
        call.check_signatures(function, spec.positions)
        own = [copies.with_functions(target.original_of, x) for x in spec.twin_types(numba_types)]
        if not function.overloads and not twins_of(function).is_current():
            forget(function)  # Numba has frozen nothing, so the globals of this moment hold
        twin = twins_of(function).get(tuple(own), (slots.INDEX_BYTES,))
        audit(twin)
        if not spec.accepts(twin.return_type):
            needs = "a pair of a number and aux" if spec.has_aux else "one number"
            raise errors.TypingError(
                f"A gradient needs {needs}, but {function.__name__} returns {twin.return_type}. "
                "Reduce it (with np.sum, say), or set has_aux for further results."
            )
        return spec, twin

    def _spec_for(self, count: int) -> GradientSpec:
        try:
            return self._read(*self.options, count)
        except FlattapeError as error:
            raise errors.TypingError(str(error)) from None

    def _function(self, count: int) -> CPUDispatcher:
        """Return the `@njit` function to differentiate. An inner gradient is wrapped in one."""
        from flattape.native.frontend.target import original_of

        if isinstance(self.of, GradientType):
            return call.caller_of(self.of.instance, count)
        return original_of(self.of.dispatcher)  # type: ignore[union-attr]  # never a name

    @cached_property
    def instance(self) -> Callable[[], None]:
        """Return a Python object that Numba gives this type."""

        def gradient() -> None: ...

        gradient._numba_type_ = self  # type: ignore[attr-defined]
        return gradient


register_model(GradientType)(models.OpaqueModel)


unbox(GradientType)(lambda numba_type, value, context: NativeValue(value))


@imputils.lower_constant(GradientType)
def _constant(
    context: BaseContext, builder: IRBuilder, _: types.Type | Signature, value: object
) -> Value:
    """Lower a gradient function to a dummy, since its type says all about it."""
    return context.get_dummy_value()


@lower_builtin(GradientType, GradientType, types.VarArg(types.Any))
def _call(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
) -> Value:
    """Lower a call of a gradient function."""
    gradient, *numba_types = signature.args
    spec, twin = gradient.spec_and_twin(tuple(numba_types))
    if context.target_name == emitting.TARGET:  # the twin's IR joins the caller's, to be recorded
        forwards = twin.ir.with_tangents() if spec.is_slope else None
        spec = spec._replace(has_tangents=bool(forwards))
        (text, callee), notes = forwards or twin.ir.nestable(), twin.ir.notes
        context.active_code_library.notes.update(notes)
        context.active_code_library.notes.inner_twins[callee] = text
    else:
        callee = twin.address
    own = signature.return_type(*numba_types)
    body = function_of(own, partial(emit_gradient, spec, twin, callee, numba_types))
    compiled = context.compile_subroutine(builder, body, own, caching=False)
    return context.call_internal(builder, compiled.fndesc, own, args[1:])


def type_of_gradient(f: object, options: tuple[object, bool, bool], read: Reader) -> GradientType:
    """Return the Numba type of a gradient of `f`. A call fails to type unless `f` is compiled."""
    of = types.Dispatcher(f) if call.is_compiled(f) else getattr(f, "_numba_type_", None)
    is_compiled = isinstance(of, types.Dispatcher | GradientType)
    return GradientType(of if is_compiled else getattr(f, "__name__", "f"), options, read)


def compile_as_transform(transform: Callable[..., object], with_value: bool, read: Reader) -> None:
    """Let compiled code call `grad` or `value_and_grad` itself."""

    def typer(
        f: types.Type, argnums: types.Type | None = None, has_aux: types.Type | None = None
    ) -> GradientType:
        if not isinstance(f, types.Dispatcher | GradientType):
            raise errors.TypingError(f"{transform.__name__} needs an @njit function, not {f}.")
        return GradientType(f, (_literal(argnums, 0), _literal(has_aux, False), with_value), read)

    type_callable(transform)(lambda context: typer)
    lower_builtin(transform, types.VarArg(types.Any))(_constant)


def _literal(numba_type: types.Type | None, default: int) -> object:
    """Return the constant that an option's type stands for, or `default` if it was left out."""
    if numba_type is None or isinstance(numba_type, types.Omitted | types.NoneType):
        return default
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_literal(member, default) for member in numba_type)
    if not isinstance(numba_type, types.Literal):
        raise errors.TypingError("In compiled code, argnums and has_aux must be constants.")
    return numba_type.literal_value
