"""Makes copies without derivatives in compiled code, for `stop_gradient`, `print` and `raise`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

from flattape.native.llvm import emitting
from flattape.native.llvm.convention import TypedLowering
from flattape.native.runtime import word_locations

Key = TypeVar("Key")
Item = TypeVar("Item")


def can_detach(numba_type: types.Type) -> bool:
    """Say whether `detached` can remove all the derivatives from a value of this type."""
    if not word_locations.holds_doubles(numba_type) or isinstance(
        numba_type, types.Number | types.Array
    ):
        return True
    is_copied = types.BaseTuple | types.Optional | types.List | types.ListType | types.DictType
    return isinstance(numba_type, is_copied) and all(
        map(can_detach, word_locations.parts_of(numba_type))
    )


def detached(
    context: BaseContext, builder: IRBuilder, numba_type: types.Type, value: Value
) -> Value:
    """Return a new reference to `value` without derivatives.

    What is mutable is copied, on any target.
    """

    def on_word(builder: IRBuilder, address: Value, state: Value) -> None:
        address = builder.bitcast(address, emitting.DOUBLE.as_pointer())
        builder.store(emitting.detach(builder, builder.load(address, align=1)), address, align=1)

    if not (word_locations.holds_doubles(numba_type) and can_detach(numba_type)):
        context.nrt.incref(builder, numba_type, value)
        return value
    if isinstance(numba_type, types.BaseTuple):
        for i, part in enumerate(numba_type):
            member = detached(context, builder, part, builder.extract_value(value, i))
            value = builder.insert_value(value, member, i)
        return value
    if isinstance(numba_type, types.Array):
        copied = numba_type.copy(layout="F" if numba_type.layout == "F" else "C", readonly=False)
        copy = (lambda a: a.T.copy().T) if numba_type.layout == "F" else (lambda a: a.copy())
        numba_type, value = (
            copied,
            context.compile_internal(builder, copy, copied(numba_type), [value]),
        )
    elif not isinstance(numba_type, types.Number):
        return context.compile_internal(
            builder, _copier(numba_type), numba_type(numba_type), [value]
        )
    if context.target_name != emitting.TARGET:
        return value
    return word_locations.Walk(context, on_word).value(builder, numba_type, value)


@intrinsic
def without_derivative(typing_context: Context, value: types.Type) -> TypedLowering | None:
    """Return `value` without derivatives, in compiled code."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        return detached(context, builder, value, args[0])

    return (value(value), emit) if can_detach(value) else None


@intrinsic
def _content(typing_context: Context, optional: types.Optional) -> TypedLowering:
    """Return the content of an optional that is not None, without derivatives."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        return detached(context, builder, optional.type, builder.extract_value(args[0], 0))

    return optional.type(optional), emit


def _of_optional(value: Item | None) -> Item | None:
    return None if value is None else _content(value)


def _of_list(items: list[Item]) -> list[Item]:
    copy = items.copy()
    for i in range(len(items)):
        copy[i] = without_derivative(items[i])
    return copy


def _of_dict(table: dict[Key, Item]) -> dict[Key, Item]:
    copy = table.copy()
    for key, item in table.items():
        copy[key] = without_derivative(item)
    return copy


def _copier(numba_type: types.Type) -> Callable[..., object]:
    """Return the function for Numba to compile that detaches an optional, a dict or a list."""
    if isinstance(numba_type, types.Optional):
        return _of_optional
    return _of_dict if isinstance(numba_type, types.DictType) else _of_list


def compile_as_stop_gradient(function: Callable[..., object]) -> None:
    """Let compiled code call `function`, which there returns its argument without derivatives."""

    @overload(function)
    def implementation(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return lambda x: without_derivative(x)
